"""The pipeline that estimates ESCO's parameters, dropout and co-expression from reference counts."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import optimize, sparse

from truecounts._io import CountMatrix, Labels
from truecounts._simulation.baseline import select_housekeeping_genes
from truecounts._simulation.coexpression import HOUSEKEEPING, LowRankCorrelation
from truecounts._simulation.dropout import Dropout, DropoutSampler
from truecounts._simulation.estimate import Estimate
from truecounts._simulation.experiment import Population, build_experiment
from truecounts._simulation.params import Params
from truecounts._simulation.study import Study
from truecounts._stats import sum_rows
from truecounts._utils import derive_rng, limit_blas_threads, logger
from truecounts._utils.validation import apportion_counts

from .baseline_fit import LibraryDistribution, fit_base_means, fit_library_sizes
from .bcv_fit import fit_bcv_and_dropout
from .copula_fit import fit_copulas
from .marginal_fit import fit_marginals
from .marker_fit import find_markers, fit_marker_effects
from .reference_data import ReferenceGroups, compute_pooled_median, load_reference_groups

_MIN_REMAINING_DEPTH = 100  # The counting error of a smaller depth would itself correlate the genes.
_MAX_COEXPRESSED_GENES = 3000
_MAX_FACTORS = 60

_N_CALIBRATION_CELLS = 10_000
_CALIBRATION_ENTRIES = 1 << 21
_ZERO_FRACTION_TOLERANCE = 0.003


def estimate_esco_parameters(
    counts: CountMatrix,
    *,
    groups: Labels | None,
    mean_distribution: Literal["density", "gamma"],
    library_distribution: LibraryDistribution,
    seed: int,
) -> Estimate:
    """Estimate the BCV and dropout, the markers, the baseline distributions and the co-expression, in that order.

    Parameters
    ----------
    counts
        The reference counts.
    groups
        Each cell's group, or None for a single group.
    mean_distribution, library_distribution
        The `means` and `library_sizes` arguments of `sim.estimate`.
    seed
        The seed for subsampling and calibration.
    """
    rng = derive_rng(seed, "fit")
    reference = load_reference_groups(counts, groups, rng)
    proportions = reference.sizes / reference.sizes.sum()
    median_depth = compute_pooled_median(reference.depths, proportions)

    with limit_blas_threads():
        size_factors = [depths / median_depth for depths in reference.depths]
        bcv = fit_bcv_and_dropout(reference.counts, size_factors, proportions)
        params = Params(bcv_common=bcv.common, bcv_trend=bcv.trend, bcv_df=bcv.degrees_of_freedom)

        markers = find_markers(reference.counts, reference.depths)
        params, base_means = fit_marker_effects(params, bcv.true_means, proportions, markers)

        true_totals = bcv.true_means.sum(axis=1)
        library_sizes = [
            depths * total / median_depth for depths, total in zip(reference.depths, true_totals, strict=True)
        ]
        params = fit_library_sizes(params, library_sizes, bcv.library_noise, library_distribution)
        params = fit_base_means(params, base_means)

        coexpression = _estimate_coexpression(reference, base_means, markers, rng)

    params = _calibrate_bcv_trend(params, bcv.dropout, reference)
    if mean_distribution == "gamma":
        params = replace(params, mean_quantiles=None)

    dropout_summary = "no dropout beyond sampling zeros" if bcv.dropout is None else "dropout"
    logger.info(f"Estimated a common BCV of {bcv.common:.2f}, {sum(map(len, markers))} markers and {dropout_summary}.")
    return Estimate(
        params=params,
        noise=bcv.dropout,
        proportions=None if groups is None else dict(zip(reference.names, proportions.tolist(), strict=True)),
        coexpression=coexpression,
        n_cells=int(reference.sizes.sum()),
        n_genes=len(reference.var_names),
    )


def _estimate_coexpression(
    reference: ReferenceGroups, base_means: np.ndarray, markers: list[np.ndarray], rng: np.random.Generator
) -> dict[str, LowRankCorrelation]:
    """Estimate the correlations of the housekeeping genes in all groups, and of each group's markers within it."""
    is_marker = np.isin(np.arange(len(base_means)), np.concatenate(markers))
    housekeeping = select_housekeeping_genes(base_means, is_marker, Params.housekeeping_prob)
    correlations = {HOUSEKEEPING: _estimate_correlation(reference.counts, reference.depths, housekeeping, rng)}
    for name, counts, depths, genes in zip(reference.names, reference.counts, reference.depths, markers, strict=True):
        correlations[name] = _estimate_correlation([counts], [depths], genes, rng)
    return {name: correlation for name, correlation in correlations.items() if correlation is not None}


def _estimate_correlation(
    counts: list[sparse.csr_array], depths: list[np.ndarray], gene_indices: np.ndarray, rng: np.random.Generator
) -> LowRankCorrelation | None:
    """Return the within-group correlation of these genes, averaged over the cells, or None if there are no factors."""
    gene_indices = gene_indices[:_MAX_COEXPRESSED_GENES]
    if len(gene_indices) < 2:
        return None
    counts = [block[:, gene_indices] for block in counts]
    log_depths = [np.log(_exclude_from_depths(*pair)) for pair in zip(counts, depths, strict=True)]
    marginals = fit_marginals(counts, log_depths)
    components = fit_copulas(counts, marginals, np.arange(len(gene_indices)), rng)
    n_cells = sum(map(len, depths))
    weighted_loadings = [
        component.loadings * (len(depths[component.group]) / n_cells) ** 0.5
        for component in components
        if component.n_factors
    ]
    if not weighted_loadings:
        return None
    _, singular_values, axes = np.linalg.svd(np.vstack(weighted_loadings), full_matrices=False)
    return LowRankCorrelation((singular_values[:, None] * axes)[:_MAX_FACTORS])


def _exclude_from_depths(counts: sparse.csr_array, depths: np.ndarray) -> np.ndarray:
    """Return the depths without these genes' `counts`, unless too few counts would remain.

    A depth that includes correlated genes rises with their common factor, and so hides part of their correlation.
    """
    remainders = np.maximum(depths - sum_rows(counts), 0)
    return remainders + 0.5 if np.median(remainders) >= _MIN_REMAINING_DEPTH else depths


def _calibrate_bcv_trend(params: Params, dropout: Dropout | None, reference: ReferenceGroups) -> Params:
    """Adjust `bcv_trend` so that simulations have the reference data's fraction of zeros.

    The simulators model no differences between groups except the markers, and so miss some of the reference zeros.
    """
    n_groups = len(reference.names)
    n_genes = len(reference.var_names)
    proportions = reference.sizes / reference.sizes.sum()
    target_zero_fraction = 1 - proportions @ [block.nnz / np.prod(block.shape) for block in reference.counts]

    group_codes = np.repeat(np.arange(n_groups), apportion_counts(_N_CALIBRATION_CELLS, reference.sizes))
    population = Population("groups", reference.names, group_codes)
    experiment = build_experiment(
        population, params=params, var_names=pd.RangeIndex(n_genes), coexpression=False, study=Study(), seed=0
    )
    model = experiment.model
    cells = experiment.cells.select_representatives(max(_CALIBRATION_ENTRIES // n_genes, 4 * n_groups))
    retention = 1 if dropout is None else 1 - DropoutSampler(dropout, model, cells).compute_dropout_probabilities(cells)

    def compute_excess_zeros(bcv_trend: float) -> float:
        bcv = np.array([params.bcv_common, bcv_trend], model.bcv.dtype)
        detection = replace(model, bcv=bcv).compute_detection_probabilities(cells)
        return 1 - float((detection * retention).mean()) - target_zero_fraction

    excess_zeros = compute_excess_zeros(params.bcv_trend)
    if abs(excess_zeros) < _ZERO_FRACTION_TOLERANCE:
        return params
    bound = 0 if excess_zeros > 0 else 2 * params.bcv_trend + 1
    if excess_zeros * compute_excess_zeros(bound) > 0:  # The root lies beyond the bound.
        return replace(params, bcv_trend=bound)
    return replace(params, bcv_trend=optimize.brentq(compute_excess_zeros, bound, params.bcv_trend, xtol=0.01))
