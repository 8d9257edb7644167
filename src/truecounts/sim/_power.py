"""Power analysis for a planned study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal, TypeVar, cast

import numpy as np
import pandas as pd

from truecounts._differential.power import PseudobulkTest, Simulator, compute_costs, estimate_power
from truecounts._differential.simulated_studies import AbundanceSimulator, ExpressionSimulator, StudyDesign
from truecounts._estimation.pseudobulks import PseudobulkSampler
from truecounts._io import GeneSelector, find_genes, to_name_list
from truecounts._simulation.samples import DonorModel, Variation
from truecounts._utils import Seed, check_choice, check_integer, derive_rng, fill_docstring, logger, resolve_seed
from truecounts._utils.validation import (
    NON_NEGATIVE,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    POSITIVE_INTEGER,
    Range,
    get_group_index,
)

from ._twin import Twin, resolve_donor_model

Number = TypeVar("Number", int, float)

_DEFAULT_REPEATS = {"expression": 12, "abundance": 100}  # A study has many changed genes, but one changed group.
_MAX_MOLECULES = 1e14  # Per sample.
_REPLICATE_COUNT = Range(
    "an integer of at least 2, since one sample has no replicate",
    lambda value: isinstance(value, int | np.integer) and int(value) > 1,
)


@fill_docstring()
def power(
    twin: Twin,
    *,
    outcome: Literal["expression", "abundance"] = "expression",
    n_samples: int | Sequence[int] = (3, 5, 8, 12, 20),
    cells_per_sample: int | Sequence[int] = 1000,
    depth: float | Sequence[float] | None = None,
    fold_change: float | Sequence[float] = 1.5,
    genes: GeneSelector = None,
    group: str | None = None,
    paired: bool = False,
    variation: Variation | None = None,
    fdr: float = 0.05,
    test: PseudobulkTest | None = None,
    costs: Mapping[str, float] | None = None,
    n_repeats: int | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Estimate the power of comparing two conditions, for each design of a grid.

    Studies are drawn from the twin, and tested as :func:`truecounts.tl.compare_expression` or
    :func:`truecounts.tl.compare_abundance` would test them.

    Parameters
    ----------
    twin
        From :func:`fit`, with `sample_key`.
    outcome
        What changes: the `"expression"` of `genes`, or the `"abundance"` of `group` relative to the other groups.
    n_samples, cells_per_sample, depth, fold_change
        Each one value or several: the samples of each condition, their cells of all types, a cell's median molecules
        (by default the pilot's), and the change to detect.
    genes
        The genes that change, up and down in turn. By default each study changes a random tenth of those with a mean
        count of 0.1 or more.
    group
        The cell type that changes. By default all cells are pooled for expression, and each study changes a random type
        for abundance.
    paired
        Whether each donor gives a sample under both conditions. The correlation between those samples is that of a
        paired pilot, or `variation.donor`. Without either, it is zero.
    variation
        A :class:`Variation`, in place of the fitted one. A twin without donors needs one.
    fdr
        The nominal false discovery rate.
    test
        A function from the counts (samples x genes, or samples x groups), and a table of the samples' `condition` and
        `donor`, to a p-value for each column. It replaces the package's own test.
    costs
        The prices of a `"sample"`, a `"cell"` and a `"molecule"`, to add a column `cost`.
    n_repeats
        The number of studies to draw for each design: by default 12 for expression, and 100 for abundance.
    {rng}

    Returns
    -------
    A row for each design, with `power` (the fraction of the changes that is significant, with all genes or groups
    tested), its 95% interval `power_low` and `power_high`, the realized `fdr` and the `nominal_fdr`. The interval
    covers the variation between seeds, but not the sampling error of the pilot.

    Examples
    --------
    >>> import truecounts as tc
    >>> pilot = tc.sim.single(n_cells=600, n_genes=300, n_samples=6, noise=None, rng=0)
    >>> table = tc.sim.power(tc.sim.fit(pilot, sample_key="sample"), n_samples=[3, 20], cells_per_sample=100)
    >>> (table["power"] > 0.5).tolist()
    [False, True]
    """
    if not isinstance(twin, Twin):
        raise TypeError(
            f"`twin` must be a Twin, not {type(twin).__name__}. Fit one: `tc.sim.fit(adata, sample_key=...)`."
        )
    seed = resolve_seed(rng)
    fdr = OPEN_UNIT_INTERVAL.check(fdr, "fdr")
    check_choice(outcome, list(_DEFAULT_REPEATS), "outcome")
    if outcome == "abundance":
        _check_abundance_options(twin, genes)
    n_repeats = check_integer(_DEFAULT_REPEATS[outcome] if n_repeats is None else n_repeats, "n_repeats", minimum=2)
    changed_genes = _read_changed_genes(twin, genes)
    prices = {item: NON_NEGATIVE.check(price, "costs") for item, price in (costs or {}).items()}
    for item in prices:
        check_choice(item, ["sample", "cell", "molecule"], "costs")

    group_names = list(twin.sizes)
    group_sizes = np.array(list(twin.sizes.values()))
    groups = np.arange(len(group_names)) if group is None else np.array([get_group_index(group, group_names, "group")])
    sampler = PseudobulkSampler(twin.model, _draw_donor_model(twin, variation, seed, 0), group_sizes, groups)
    designs = _read_designs(n_samples, cells_per_sample, sampler.median_depth if depth is None else depth, fold_change)
    if paired and variation is None and not twin.paired:
        logger.info(
            "power: the pilot is not paired, so a donor's samples are drawn as uncorrelated. State their correlation "
            "with `variation=tc.sim.Variation(donor=...)`."
        )

    def make_simulator(repeat: int) -> Simulator:
        donor_model = _draw_donor_model(twin, variation, seed, repeat)
        if outcome == "abundance":
            return AbundanceSimulator(donor_model, group_sizes, groups.tolist())
        return ExpressionSimulator(sampler.replace_donor_model(donor_model), changed_genes)

    table = estimate_power(
        make_simulator,
        designs,
        feature_names=group_names if outcome == "abundance" else twin.var_names,
        paired=paired,
        fdr=fdr,
        test=test,
        n_repeats=n_repeats,
        seed=seed,
    )
    if prices:
        table["cost"] = compute_costs(table, **prices)
    return table


def _draw_donor_model(twin: Twin, variation: Variation | None, seed: int, repeat: int) -> DonorModel:
    """Return the fitted variation between samples, or this repeat's own draw of the genes' parts in `variation`."""
    donor_model = resolve_donor_model(twin, variation, resolve_seed(derive_rng(seed, f"variation {repeat}")))
    return replace(donor_model, donor_correlation=0) if variation is None and not twin.paired else donor_model


def _check_abundance_options(twin: Twin, genes: GeneSelector) -> None:
    if genes is not None:
        raise ValueError("`genes` has no effect with `outcome='abundance'`. Name the type that changes with `group`.")
    if len(twin.sizes) < 2:
        raise ValueError("`outcome='abundance'` needs several groups, but the twin has one. Fit it with `groupby`.")


def _read_changed_genes(twin: Twin, genes: GeneSelector) -> np.ndarray | None:
    """Return the unique indices of `genes` in the order given, or None for the default."""
    if genes is None:
        return None
    gene_indices = pd.unique(find_genes(pd.Index(twin.var_names), genes))
    if not len(gene_indices):
        raise ValueError("`genes` selects no gene. Name the genes that change, or pass None.")
    return gene_indices


def _read_designs(
    n_samples: int | Sequence[int],
    cells_per_sample: int | Sequence[int],
    depth: float | Sequence[float],
    fold_change: float | Sequence[float],
) -> list[StudyDesign]:
    """Validate the axes of the design grid, and return all of their combinations."""
    sample_counts = _read_axis(n_samples, _REPLICATE_COUNT, "n_samples")
    cell_counts = _read_axis(cells_per_sample, POSITIVE_INTEGER, "cells_per_sample")
    depths = _read_axis(depth, POSITIVE, "depth")
    fold_changes = _read_axis(fold_change, POSITIVE, "fold_change")
    n_molecules = max(cell_counts) * max(depths) * max(*fold_changes, 1 / min(fold_changes))
    if n_molecules > _MAX_MOLECULES:
        raise ValueError(
            f"`cells_per_sample` x `depth` x `fold_change` gives up to {n_molecules:.3g} molecules per sample, above "
            f"the limit of {_MAX_MOLECULES:g}. Lower one of them."
        )
    return [StudyDesign(*values) for values in product(sample_counts, cell_counts, depths, fold_changes)]


def _read_axis(values: Number | Sequence[Number], allowed: Range, parameter: str) -> list[Number]:
    """Return one value or several as a validated, non-empty list."""
    value_list = to_name_list(values)
    if not value_list:
        raise ValueError(f"`{parameter}`={values!r} is empty. Pass a number, or a sequence of numbers.")
    return [cast("Number", allowed.check(value, parameter)) for value in value_list]
