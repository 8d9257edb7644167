"""The study design: conditions, batches and samples, each of which adds terms to the log means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from truecounts._utils import derive_rng
from truecounts._utils.validation import apportion_counts, check_proportions, get_group_index

from .design import TermBlock
from .model import Columns
from .params import Condition, Params
from .samples import DonorModel, assign_cells, make_sample_design, scale_to_margins

CONTROL = "control"
_N_COMPOSITION_ITERATIONS = 1000  # Proportional fitting converges slowly for large fold changes.


@dataclass(frozen=True)
class Study:
    """The validated study design that the user requested."""

    conditions: Sequence[Condition] = ()
    # For each batch, its proportion or an array with its weight for each group.
    batches: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    n_samples: int | None = None  # Per condition.
    paired: bool = False
    donor_model: DonorModel | None = None  # Set exactly if `n_samples` is.
    # A twin's conditions, each with groups x genes of log fold changes. They replace the control.
    fitted_conditions: Mapping[str, np.ndarray] = field(default_factory=dict)
    # For each of `baseline_names`, the groups' relative abundances. They are broadcast.
    baseline_abundances: np.ndarray | float = 1.0
    # A twin's effects of `batches`, as batches x groups x genes. They replace the random effects.
    batch_effects: np.ndarray | None = None
    splits_samples: bool = False  # Whether a sample's cells are distributed over the batches.

    @property
    def baseline_names(self) -> list[str]:
        """The names of the conditions that precede `conditions`."""
        return list(self.fitted_conditions) or [CONTROL]

    @property
    def condition_names(self) -> list[str]:
        """The names of all conditions, in the order of their codes."""
        return [*self.baseline_names, *(condition.name for condition in self.conditions)]

    @property
    def condition_proportions(self) -> np.ndarray:
        """Each condition's fraction of the cells."""
        requested = [None] * len(self.baseline_names) + [condition.proportion for condition in self.conditions]
        return fill_proportions(requested, "conditions' proportions")


class AbundanceTruth(NamedTuple):
    """The true composition of each condition. Both arrays have shape conditions x groups."""

    names: list[str]
    fractions: np.ndarray  # Each row sums to 1.
    fold_changes: np.ndarray  # Over the first condition, before each row is normalized.


class ConditionTruth(NamedTuple):
    """The true condition effects. A fitted condition has one row per group, and an injected one has a single row."""

    names: list[str]  # The condition of each row.
    log_fold_changes: np.ndarray  # Rows x genes.
    is_responding: np.ndarray  # Rows x groups.


class StudyAssignment(NamedTuple):
    """The result of applying a study design to the cells."""

    terms: list[TermBlock]
    obs: Columns
    depth_factors: np.ndarray  # The factor on each cell's library size.
    condition_truth: ConditionTruth | None
    abundance_truth: AbundanceTruth | None


class _SampleAssignment(NamedTuple):
    """The sample of each cell, and the labels of each sample."""

    cell_samples: np.ndarray
    sample_conditions: np.ndarray
    sample_donors: np.ndarray
    sample_batches: np.ndarray


def fill_proportions(values: Sequence[float | None], parameter: str) -> np.ndarray:
    """Return validated proportions, dividing the remainder equally among the entries that are None."""
    proportions = np.array([np.nan if value is None else value for value in values])
    is_missing = np.isnan(proportions)
    proportions[is_missing] = max(1 - np.nansum(proportions), 0) / max(is_missing.sum(), 1)
    return check_proportions(proportions, parameter)


def assign_study(
    study: Study, group_names: list[str], group_codes: np.ndarray, n_genes: int, params: Params, seed: int
) -> StudyAssignment:
    """Assign the cells to conditions, batches and samples, and draw the effects of each.

    Parameters
    ----------
    study
        The study design.
    group_names, group_codes
        The groups, and each cell's index into them.
    n_genes
        The number of genes.
    params
        The source of `batch_loc` and `batch_scale`.
    seed
        The simulation's seed.
    """
    n_groups = len(group_names)
    obs: Columns = {}
    condition_rng = derive_rng(seed, "conditions")
    sample_rng = derive_rng(seed, "samples")
    batch_rng = derive_rng(seed, "batches")

    condition_names = study.condition_names
    condition_proportions = study.condition_proportions
    abundance_weights = compute_abundance_weights(study, group_names)
    abundance = _compute_abundance_truth(study, abundance_weights, np.bincount(group_codes, minlength=n_groups))
    has_abundance_change = np.ptp(abundance_weights, axis=0).any()
    injected = _draw_injected_effects(study.conditions, group_names, n_genes, condition_rng)
    batch_weights = np.array([np.broadcast_to(weight, n_groups) for weight in study.batches.values() or [1.0]])

    samples = None
    if study.n_samples:
        compositions = abundance.fractions if has_abundance_change else np.ones(abundance_weights.shape)
        sample_batch_weights = np.ones((1, n_groups)) if study.splits_samples else batch_weights
        samples = _assign_samples(study, compositions, sample_batch_weights, group_codes, sample_rng)
        condition_codes = samples.sample_conditions[samples.cell_samples]
    elif has_abundance_change:
        expected_table = abundance.fractions * condition_proportions[:, None]
        condition_codes = assign_cells(expected_table, condition_proportions, group_codes, condition_rng)
    else:
        condition_codes = _assign_stratified(group_codes, condition_proportions, condition_rng)

    terms, condition_truth = _make_condition_terms(study, injected, condition_codes, group_codes)
    if condition_truth is not None:
        obs["condition"] = pd.Categorical.from_codes(condition_codes, condition_names)

    if len(batch_weights) > 1 or study.batch_effects is not None:
        batch_effects = study.batch_effects
        if batch_effects is None:
            shape = (len(batch_weights), 1, n_genes)
            magnitudes = batch_rng.normal(params.batch_loc, params.batch_scale, shape)
            batch_effects = magnitudes * batch_rng.choice([-1, 1], shape)
        if samples is not None and not study.splits_samples:
            batch_codes = samples.sample_batches[samples.cell_samples]
        elif np.ptp(batch_weights, axis=1).any():
            batch_sizes = batch_weights @ np.bincount(group_codes, minlength=n_groups)
            batch_codes = assign_cells(batch_weights, batch_sizes, group_codes, batch_rng)
        else:
            strata = group_codes * len(condition_names) + condition_codes
            batch_codes = _assign_stratified(strata, batch_weights[:, 0], batch_rng)
        n_rows_per_batch = batch_effects.shape[1]  # Either one row for all groups, or one for each.
        rows = batch_codes * n_rows_per_batch + group_codes % n_rows_per_batch
        terms.append(TermBlock(batch_effects.reshape(-1, n_genes), rows))
        obs["batch"] = pd.Categorical.from_codes(batch_codes, list(study.batches))

    depth_factors = np.ones(len(group_codes))
    if samples is not None and study.donor_model is not None:
        sample_effects = study.donor_model.draw_effects(samples.sample_donors, sample_rng)
        terms.append(TermBlock(sample_effects.reshape(-1, n_genes), samples.cell_samples * n_groups + group_codes))
        sample_depths = sample_rng.lognormal(0, study.donor_model.depth_std, len(samples.sample_donors))
        depth_factors = sample_depths[samples.cell_samples]
        obs["sample"] = make_numbered_labels(samples.cell_samples, "sample")
        obs["donor"] = make_numbered_labels(samples.sample_donors[samples.cell_samples], "donor")
    abundance_truth = None if condition_truth is None else abundance
    return StudyAssignment(terms, obs, depth_factors, condition_truth, abundance_truth)


def compute_abundance_weights(study: Study, group_names: list[str]) -> np.ndarray:
    """Return conditions x groups of relative abundances. An injected condition modifies the first condition."""
    n_baselines = len(study.baseline_names)
    weights = np.ones((len(study.condition_names), len(group_names)))
    weights[:n_baselines] = study.baseline_abundances
    for row, condition in enumerate(study.conditions, n_baselines):
        weights[row] = weights[0]
        for group, fold_change in (condition.abundance or {}).items():
            weights[row, get_group_index(group, group_names, "abundance")] *= fold_change
    return weights


def _compute_abundance_truth(study: Study, weights: np.ndarray, group_sizes: np.ndarray) -> AbundanceTruth:
    """Return the compositions that have the odds ratios of `weights`, and that sum to `group_sizes`."""
    # A group that has cells, but is absent from all of a twin's selected conditions, is divided among them.
    weights = np.where(weights.any(axis=0), weights, 1)
    for name, condition_weights in zip(study.condition_names, weights, strict=True):
        if not condition_weights @ group_sizes:
            raise ValueError(
                f"`conditions`: {name!r} has an `abundance` of 0 for every group that has cells. "
                "Give at least one of these groups a positive fold change, or give cells to a group that it contains."
            )
    # A condition without cells still has a defined composition.
    condition_sizes = np.maximum(study.condition_proportions, 1e-9) * group_sizes.sum()
    table = scale_to_margins(weights, condition_sizes, group_sizes, n_iter=_N_COMPOSITION_ITERATIONS)
    with np.errstate(divide="ignore", invalid="ignore"):
        fold_changes = np.where(weights == weights[0], 1, weights / weights[0])
    return AbundanceTruth(study.condition_names, table / table.sum(axis=1, keepdims=True), fold_changes)


def make_numbered_labels(codes: np.ndarray, prefix: str) -> pd.Categorical:
    """Return labels named `prefix` + 1, 2, ..., where a code of -1 is missing."""
    return pd.Categorical.from_codes(codes, [f"{prefix}{code + 1}" for code in range(codes.max() + 1)])


def _draw_injected_effects(
    conditions: Sequence[Condition], group_names: list[str], n_genes: int, rng: np.random.Generator
) -> ConditionTruth:
    """Draw the genes that each condition changes. Row 0 is the control, which has no effect."""
    log_fold_changes = np.zeros((len(conditions) + 1, n_genes))
    is_responding = np.zeros((len(conditions) + 1, len(group_names)), bool)
    for row, condition in enumerate(conditions, 1):
        if condition.n_genes > n_genes:
            raise ValueError(
                f"`conditions`: {condition.name!r} has `n_genes`={condition.n_genes}, but the simulation has only "
                f"{n_genes} genes. Lower the condition's `n_genes`."
            )
        genes = rng.permutation(n_genes)[: condition.n_genes]
        downregulated_genes = genes[: round(condition.down_share * len(genes))]
        log_fold_changes[row, genes] = np.log(condition.fold_change)
        log_fold_changes[row, downregulated_genes] *= -1
        for group in group_names if condition.groups is None else condition.groups:
            is_responding[row, get_group_index(group, group_names, "conditions")] = True
    return ConditionTruth([CONTROL, *(condition.name for condition in conditions)], log_fold_changes, is_responding)


def _make_condition_terms(
    study: Study, injected: ConditionTruth, condition_codes: np.ndarray, group_codes: np.ndarray
) -> tuple[list[TermBlock], ConditionTruth | None]:
    """Return the terms of the injected and the fitted condition effects, and their truth if there are any."""
    terms = []
    n_baselines = len(study.baseline_names)
    n_groups = injected.is_responding.shape[1]
    truth = ConditionTruth(injected.names[1:], injected.log_fold_changes[1:], injected.is_responding[1:])
    if study.conditions:
        rows = np.maximum(condition_codes + 1 - n_baselines, 0)
        terms.append(TermBlock(injected.log_fold_changes, rows, injected.is_responding[rows, group_codes]))
    if study.fitted_conditions:
        fitted_effects = np.concatenate(list(study.fitted_conditions.values()))
        # An injected condition modifies the first fitted condition.
        baseline_codes = np.where(condition_codes < n_baselines, condition_codes, 0)
        terms.append(TermBlock(fitted_effects, baseline_codes * n_groups + group_codes))
        truth = ConditionTruth(
            names=np.repeat(study.baseline_names, n_groups).tolist() + truth.names,
            log_fold_changes=np.vstack([fitted_effects, truth.log_fold_changes]),
            is_responding=np.vstack([np.tile(np.eye(n_groups, dtype=bool), (n_baselines, 1)), truth.is_responding]),
        )
    return terms, truth if truth.names else None


def _assign_stratified(strata: np.ndarray, proportions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random label for each cell, such that the labels have these `proportions` within every stratum."""
    order = np.lexsort((rng.random(len(strata)), strata))
    stratum_sizes = np.bincount(strata)
    stratum_sizes = stratum_sizes[stratum_sizes > 0]
    n_assigned = np.zeros(len(proportions))
    sorted_labels = []
    for size, cumulative_size in zip(stratum_sizes, np.cumsum(stratum_sizes), strict=True):
        # Rounding errors carry over to the next stratum, so that the overall proportions are also met.
        label_counts = apportion_counts(size, np.maximum(cumulative_size * proportions - n_assigned, 0))
        n_assigned += label_counts
        sorted_labels.append(np.repeat(np.arange(len(proportions)), label_counts))
    labels = np.empty(len(strata), int)
    labels[order] = np.concatenate(sorted_labels)
    return labels


def _assign_samples(
    study: Study,
    compositions: np.ndarray,
    batch_weights: np.ndarray,
    group_codes: np.ndarray,
    rng: np.random.Generator,
) -> _SampleAssignment:
    """Assign samples to conditions, donors and batches, and cells to samples.

    `compositions` and `batch_weights` contain the groups' relative weights in each condition and in each batch.
    """
    assert study.n_samples is not None
    assert study.donor_model is not None
    conditions, donors = make_sample_design(study.n_samples, len(compositions), paired=study.paired)
    n_total_samples = len(donors)
    n_batches = len(batch_weights)
    if not n_batches <= n_total_samples <= len(group_codes):
        raise ValueError(
            f"`n_samples`={study.n_samples} gives {n_total_samples} samples in total, which must be at least the "
            f"number of `batches` ({n_batches}) and at most `n_cells` ({len(group_codes)})."
        )
    # Interleaving the conditions gives every batch all of them, unless it has fewer samples than there are conditions.
    order = np.lexsort((conditions, np.arange(n_total_samples) % study.n_samples))
    expected_sizes = batch_weights.sum(axis=1) / batch_weights.sum() * n_total_samples
    batch_sizes = 1 + apportion_counts(n_total_samples - n_batches, np.maximum(expected_sizes - 1, 1e-9))
    batches = np.repeat(np.arange(n_batches), batch_sizes)[np.argsort(order)]
    sample_weights = study.donor_model.draw_abundances(donors, rng) * batch_weights[batches] * compositions[conditions]
    cell_samples = assign_cells(sample_weights, study.condition_proportions[conditions], group_codes, rng)
    return _SampleAssignment(cell_samples, conditions, donors, batches)
