"""Validation of the arguments that define a simulation's groups, genes, conditions, samples and batches."""

import reprlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from truecounts._simulation.params import Condition
from truecounts._simulation.pipeline import check_simulation_size
from truecounts._simulation.samples import DonorModel, Variation
from truecounts._simulation.study import CONTROL, Study
from truecounts._utils import check_integer
from truecounts._utils.validation import (
    FRACTION,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    apportion_counts,
    broadcast_to_groups,
    check_proportions,
)

Proportions = int | Sequence[float] | Mapping[str, float]
Sizes = Sequence[int] | Mapping[str, int]
Batches = Proportions | Mapping[str, Mapping[str, float]]

STUDY_DOCS = """\
n_samples, paired
    Draw this many samples of each condition, in `obs["sample"]` and `obs["donor"]`. `n_cells` stays the total. If
    `paired`, each donor gives a sample under every condition.
batches
    The number of equal batches, or their proportions in a sequence or by name. Each has that proportion of every group,
    unless its name maps to a weight for each group: `{"a": {"T": 3, "B": 1}, "b": {"T": 1, "B": 1}}`. A sample is never
    split between batches."""


def read_group_sizes(
    n_cells: int | None,
    proportions: Proportions | None,
    sizes: Sizes | None,
    *,
    default_n_cells: int,
    default_proportions: Proportions,
    group_names: list[str] | None,
) -> tuple[list[str], np.ndarray]:
    """Return the name and the number of cells of each group.

    Parameters
    ----------
    n_cells, proportions, sizes
        The user's arguments.
    default_n_cells, default_proportions
        The values for `n_cells` and `proportions` if those are None and there are no `sizes`.
    group_names
        The names if the model determines them, or None to take them from the arguments.
    """
    if sizes is None:
        n_cells = check_integer(default_n_cells if n_cells is None else n_cells, "n_cells")
        check_simulation_size(n_cells=n_cells)
        proportions = default_proportions if proportions is None else proportions
        names, values = _read_proportions(proportions, "proportions", "group", group_names)
        return names, apportion_counts(n_cells, values)

    names, group_sizes = _read_named_values(
        NON_NEGATIVE_INTEGER.check_each(sizes, "sizes"), "sizes", "group", group_names
    )
    if proportions is not None or n_cells not in (None, group_sizes.sum()):
        raise ValueError(
            f"`sizes` sums to {group_sizes.sum()} cells, and conflicts with `n_cells`={n_cells} or "
            f"`proportions`={proportions}. Pass `sizes` without them."
        )
    if not group_sizes.any():
        raise ValueError(f"`sizes`={sizes} sums to 0 cells. Give at least one group a cell.")
    return names, group_sizes


def _read_proportions(
    proportions: object, parameter: str, label: str, names: list[str] | None = None
) -> tuple[list[str], np.ndarray]:
    """Return names and validated proportions. An integer means that many equal proportions."""
    if isinstance(proportions, int | np.integer):
        n_labels = check_integer(proportions, parameter)
        check_simulation_size(n_terms=n_labels)
        proportions = [1 / n_labels] * n_labels
    names, values = _read_named_values(FRACTION.check_each(proportions, parameter), parameter, label, names)
    return names, check_proportions(values, parameter)


def _read_named_values(
    values: object, parameter: str, label: str, names: list[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return names and their values. Without `names`, they are the keys of `values`, or `label` + 1, 2, ..."""
    if not isinstance(values, tuple | dict) or not values:
        raise ValueError(
            f"`{parameter}` must be a sequence or a mapping with a value for each {label}, not {values!r}."
        )
    if names is None:
        names = list(values) if isinstance(values, dict) else [f"{label}{index + 1}" for index in range(len(values))]
    return names, broadcast_to_groups(values, names, parameter)


def read_var_names(
    var_names: Sequence[str] | None, n_genes: int | None, *, default_n_genes: int, n_groups: int
) -> pd.Index:
    """Return the validated `var_names`, or the default names for `n_genes` genes."""
    if var_names is None:
        n_genes = check_integer(default_n_genes if n_genes is None else n_genes, "n_genes")
        check_simulation_size(n_genes=n_genes, n_terms=n_groups)
        return pd.Index([f"gene{index}" for index in range(n_genes)])
    names = pd.Index([str(name) for name in var_names])
    if isinstance(var_names, str) or names.empty or not names.is_unique:
        raise ValueError(f"`var_names` must be a non-empty list of unique names, not {reprlib.repr(var_names)}.")
    if n_genes not in (None, len(names)):
        raise ValueError(f"`var_names` has {len(names)} names, but `n_genes`={n_genes}. Omit `n_genes`.")
    return names


def check_variation(variation: object) -> Variation:
    """Return `variation`, and raise TypeError unless it is a `Variation`."""
    if not isinstance(variation, Variation):
        raise TypeError(f"`variation` must be a `tc.sim.Variation`, not {variation!r}.")
    return variation


def read_study(
    *,
    conditions: Condition | Sequence[Condition] | None,
    batches: Batches | None,
    n_samples: int | None,
    paired: bool,
    variation: Variation | None,
    donor_model: DonorModel | None,
    fitted_conditions: Mapping[str, np.ndarray],
    group_names: list[str],
    shape: tuple[int, int],
) -> Study:
    """Validate the study design, and check that its model fits in memory.

    Parameters
    ----------
    conditions, batches, n_samples, paired, variation
        The user's arguments.
    donor_model
        The variation between samples, or None without `n_samples`.
    fitted_conditions
        The effects of a twin's conditions, which replace the control.
    group_names
        The groups to which `batches` may refer.
    shape
        The numbers of cells and genes.
    """
    baseline_names = list(fitted_conditions) or [CONTROL]
    condition_list = _read_conditions(conditions, baseline_names)
    batch_weights = _read_batches(batches, group_names)
    if n_samples is not None:
        n_samples = check_integer(n_samples, "n_samples")
    elif paired or variation is not None:
        raise ValueError(
            f"`paired`={paired} and `variation`={variation} apply only to samples, but `n_samples` is None. "
            "Pass `n_samples` too."
        )
    n_total_samples = (n_samples or 0) * (len(baseline_names) + len(condition_list))
    n_terms = len(group_names) * (1 + n_total_samples) + len(batch_weights)
    check_simulation_size(n_cells=shape[0], n_genes=shape[1], n_terms=n_terms)
    return Study(condition_list, batch_weights, n_samples, bool(paired), donor_model, fitted_conditions)


def _read_conditions(
    conditions: Condition | Sequence[Condition] | None, reserved_names: Collection[str]
) -> list[Condition]:
    """Return `conditions` as a list, after checking their type and their names."""
    if isinstance(conditions, Condition):
        conditions = [conditions]
    conditions = conditions or []
    if not isinstance(conditions, Sequence) or not all(isinstance(item, Condition) for item in conditions):
        raise TypeError(f"`conditions` must be a list of `tc.sim.Condition`, not {conditions!r}.")
    names = [condition.name for condition in conditions]
    if len({*reserved_names, *names}) < len(reserved_names) + len(names):
        raise ValueError(f"`conditions` must have unique names other than {list(reserved_names)}, not {names}.")
    return list(conditions)


def _read_batches(batches: Batches | None, group_names: list[str]) -> dict[str, float | np.ndarray]:
    """Return each batch's proportion, or its array of weights for the groups."""
    if isinstance(batches, Mapping) and batches and all(map(_is_per_group, batches.values())):
        weights: dict[str, float | np.ndarray] = {}
        for name, values in batches.items():
            group_weights = broadcast_to_groups(NON_NEGATIVE.check_each(values, "batches"), group_names, "batches")
            if not group_weights.any():
                raise ValueError(f"`batches`: {name!r} has a weight of 0 for every group. Give it a positive weight.")
            weights[str(name)] = group_weights
        return weights
    names, proportions = _read_proportions(1 if batches is None else batches, "batches", "batch")
    return dict(zip(names, proportions, strict=True))


def _is_per_group(value: float | Mapping[str, float]) -> bool:
    """Return whether `value` is a mapping or a sequence, rather than a single number."""
    return isinstance(value, Mapping) or np.ndim(value) > 0
