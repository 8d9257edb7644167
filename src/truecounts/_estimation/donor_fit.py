"""Estimation of the variation between samples, and of the effects of the study design, from pseudobulks.

A gene's variance between samples is the variance of its log totals, minus the parts due to Poisson sampling and to
the dispersion between cells. With few samples that estimate is very uncertain, so it is drawn from its posterior.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from truecounts._simulation.samples import DonorModel, Variation
from truecounts._stats import (
    compute_column_sums,
    compute_grid_posterior,
    compute_group_means,
    make_indicator_matrix,
    normalize_rows,
    relabel_by_size,
    shrink_means,
)
from truecounts._stats.negative_binomial import estimate_moment_dispersions
from truecounts._utils import thread_map

from .batch_fit import BatchPseudobulks, estimate_batch_effects
from .reference_data import ReferenceGroups, SampleTable
from .sample_design import Projection, stack_columns

_MIN_PSEUDOBULK_CELLS = 5  # The minimum for one group in one sample.
_VARIANCE_GRID = np.geomspace(1e-4, 10, 31)
_EFFECT_VARIANCE_GRID = np.append(0, np.geomspace(0.01, 16, 8))
_MAX_CELL_DISPERSION = 50
_MAX_SHARED_AXES = 8
_MIN_VARIANCE_FRACTION = 0.1  # Below this, the covariates and the batches nearly determine a sample's value.


class SampleFit(NamedTuple):
    """The result of `fit_samples`."""

    donor_model: DonorModel | None  # None if the samples are not donors and no model was given.
    condition_effects: np.ndarray  # Conditions x groups x genes of log fold changes.
    covariate_effects: np.ndarray  # Groups x covariate columns x genes.
    batch_effects: np.ndarray | None  # Batches x groups x genes, or None without two batches.
    sample_effects: list[np.ndarray]  # For each group, samples x genes of log fold changes from all but the batches.
    sample_log_depths: np.ndarray  # Each sample's mean log depth, relative to the means of the groups and the batches.


class _Pseudobulks(NamedTuple):
    """The pseudobulks of one group. Arrays have shape samples x genes unless noted."""

    observed: np.ndarray
    expected: np.ndarray  # Under the mean rate of the sample's condition.
    dispersions: np.ndarray  # The part that is due to the dispersion between cells.
    condition_rates: np.ndarray  # Conditions x genes: counts per unit of depth.
    cell_dispersions: np.ndarray  # For each gene, the dispersion between cells.
    batch_depths: np.ndarray  # Samples x batches of total depths.
    projection: Projection
    is_replicate: np.ndarray  # For each sample: the result of `_find_replicates`.

    @property
    def log_ratios(self) -> np.ndarray:
        """The logarithms of observed over expected totals."""
        return np.log((self.observed + 0.5) / (self.expected + 0.5))

    @property
    def attenuation(self) -> np.ndarray:
        """The factor by which the pseudocount shrinks `log_ratios`."""
        return self.expected / (self.expected + 0.5)

    @property
    def log_deviations(self) -> np.ndarray:
        """The `log_ratios`, corrected for each gene's attenuation in a sample of average size."""
        mean_expected = self.expected.mean(axis=0)
        return self.log_ratios * (1 + 0.5 / np.maximum(mean_expected, 0.5))


class _Residuals(NamedTuple):
    """Standardized log ratios of observed to expected pseudobulks. Both arrays are 0 for non-replicates."""

    values: np.ndarray
    reliabilities: np.ndarray  # The fraction of each value's variance that is true variation between samples.


def fit_samples(
    reference: ReferenceGroups,
    samples: SampleTable,
    covariate_bases: Sequence[np.ndarray],
    *,
    has_donors: bool,
    donor_model: DonorModel | None,
    rng: np.random.Generator,
) -> SampleFit:
    """Estimate the variation between samples, the fixed effects, and the effect of each reference sample.

    Parameters
    ----------
    reference, samples
        The reference cells, and their samples.
    covariate_bases
        For each sample-level covariate, an array of shape `(n_samples, n_columns)`.
    has_donors
        Whether the samples are biological replicates.
    donor_model
        The variation between samples if the user specified it, or None to estimate it from the replicates.
    rng
        The generator for the posterior draws of the variances.
    """
    conditions = samples.condition_codes
    n_groups = len(reference.names)
    pseudobulks = [_aggregate_pseudobulks(reference, samples, group, covariate_bases) for group in range(n_groups)]
    projection = Projection.fit(
        conditions, stack_columns(covariate_bases, samples.batch_sizes), np.ones(len(conditions))
    )
    sample_log_depths, depth_errors = _estimate_sample_log_depths(reference, samples)
    donor_pairs = np.argwhere(np.triu(samples.donor_codes[:, None] == samples.donor_codes, 1))

    if donor_model is not None:
        variances = np.array([donor_model.gene_stds[0] ** 2] * n_groups)
    elif has_donors:
        _check_replicates(pseudobulks)
        variances = _draw_group_variances(pseudobulks, conditions, rng)
        depth_std = _estimate_excess_std(sample_log_depths[:, None], depth_errors[:, None], conditions, projection)
        donor_model = _estimate_donor_model(pseudobulks, variances, samples, donor_pairs, depth_std, projection)
    else:
        variances = np.zeros((n_groups, len(reference.var_names)))

    # The variance that a donor's samples share cancels in the difference between conditions.
    donor_correlation = 0 if donor_model is None else donor_model.donor_correlation
    unshared_fraction = 1 - donor_correlation * len(np.unique(donor_pairs)) / samples.n_samples
    covariate_basis = np.hstack([np.empty((samples.n_samples, 0)), *covariate_bases])
    covariate_effects = np.array(
        [
            _estimate_covariate_effects(pseudobulk, conditions, covariate_basis.shape[1], group_variances)
            for pseudobulk, group_variances in zip(pseudobulks, variances, strict=True)
        ],
        np.float32,
    )
    batch_effects = None
    if len(samples.batch_names) > 1:
        batch_pseudobulks = [
            _split_by_batch(
                reference, samples, group, pseudobulk, covariate_basis @ covariate_effects[group], variances[group]
            )
            for group, pseudobulk in enumerate(pseudobulks)
        ]
        batch_effects = estimate_batch_effects(batch_pseudobulks, len(samples.batch_names))

    condition_effects = []
    sample_effects = []
    for group, pseudobulk in enumerate(pseudobulks):
        effects = _estimate_condition_effects(pseudobulk, conditions, unshared_fraction * variances[group])
        condition_effects.append(effects)
        fixed_effects = effects[conditions] + covariate_basis @ covariate_effects[group]
        batch_factors = np.ones((1, 1)) if batch_effects is None else np.exp(batch_effects[:, group])
        exposures = pseudobulk.batch_depths @ batch_factors
        sample_effects.append(_estimate_sample_effects(pseudobulk, exposures, fixed_effects, variances[group]))
    return SampleFit(
        donor_model=donor_model,
        condition_effects=np.stack(condition_effects, axis=1).astype(np.float32),
        covariate_effects=covariate_effects,
        batch_effects=batch_effects,
        sample_effects=sample_effects,
        sample_log_depths=sample_log_depths,
    )


def _estimate_sample_log_depths(reference: ReferenceGroups, samples: SampleTable) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's mean log depth relative to the means of the groups and batches, and its error variance."""
    log_depths = np.concatenate([np.log(depths) - np.log(depths).mean() for depths in reference.depths])
    cell_batches = relabel_by_size(np.concatenate(samples.cell_batches))
    log_depths -= compute_group_means(log_depths[:, None], cell_batches)[cell_batches, 0]
    cell_samples = np.concatenate(samples.cell_samples)
    sample_sizes = np.maximum(np.bincount(cell_samples, minlength=samples.n_samples), 1)
    return np.bincount(cell_samples, log_depths, samples.n_samples) / sample_sizes, log_depths.var() / sample_sizes


def _check_replicates(pseudobulks: list[_Pseudobulks]) -> None:
    """Raise ValueError if the variation between samples cannot be estimated."""
    if not any(pseudobulk.is_replicate.any() for pseudobulk in pseudobulks):
        raise ValueError(
            f"`sample_key` gives {len(pseudobulks[0].observed)} sample(s), but no condition has two samples with "
            f"{_MIN_PSEUDOBULK_CELLS} cells of the same group, beyond those that any `batch_key` and `covariates` "
            "explain. The variation between samples is therefore confounded with those effects. Pass the biological "
            "replicates, or specify `variation=tc.sim.Variation(...)`."
        )


def _find_replicates(n_cells: np.ndarray, conditions: np.ndarray, projection: Projection) -> np.ndarray:
    """Return whether each sample, and another of its condition, has enough cells and a residual under the design."""
    is_usable = (n_cells >= _MIN_PSEUDOBULK_CELLS) & (projection.variance_fractions > _MIN_VARIANCE_FRACTION)
    return is_usable & (np.bincount(conditions, is_usable)[conditions] > 1)


def _aggregate_pseudobulks(
    reference: ReferenceGroups, samples: SampleTable, group: int, covariate_bases: Sequence[np.ndarray]
) -> _Pseudobulks:
    """Sum one group's counts by sample, and estimate the dispersion that the cells contribute to those sums."""
    counts = reference.counts[group]
    depths = reference.depths[group]
    cell_samples = samples.cell_samples[group]
    conditions = samples.condition_codes
    n_samples = len(conditions)
    totals, depth_products, sums_of_squares = compute_column_sums(counts, cell_samples, depths, n_groups=n_samples)
    n_cells = np.bincount(cell_samples, minlength=n_samples)[:, None]
    depth_sums = np.maximum(np.bincount(cell_samples, depths, n_samples)[:, None], 1e-9)
    depth_squares = np.maximum(np.bincount(cell_samples, depths**2, n_samples)[:, None], 1e-18)
    rates = totals / depth_sums

    residual_squares = sums_of_squares - 2 * rates * depth_products + rates**2 * depth_squares
    poisson_squares = totals * (1 - depth_squares / depth_sums**2)
    cell_dispersions, _ = estimate_moment_dispersions(
        residual_squares - poisson_squares, rates, depth_squares, n_iter=1
    )
    cell_dispersions = np.clip(cell_dispersions, 0, _MAX_CELL_DISPERSION)

    # Samples have nearly equal weights, unless they have few cells.
    sample_weights = n_cells[:, 0] / (n_cells[:, 0] + _MIN_PSEUDOBULK_CELLS)
    weights = make_indicator_matrix(conditions).T.toarray() * sample_weights
    condition_rates = weights @ rates / (weights.sum(axis=1, keepdims=True) + 1e-30)
    batch_depths = sparse.coo_array(
        (depths, (cell_samples, samples.cell_batches[group])), samples.batch_sizes.shape
    ).toarray()
    projection = Projection.fit(conditions, stack_columns(covariate_bases, batch_depths), sample_weights)
    return _Pseudobulks(
        observed=totals,
        expected=condition_rates[conditions] * depth_sums + 1e-9,
        dispersions=cell_dispersions * depth_squares / depth_sums**2,
        condition_rates=condition_rates,
        cell_dispersions=cell_dispersions,
        batch_depths=batch_depths,
        projection=projection,
        is_replicate=_find_replicates(n_cells[:, 0], conditions, projection),
    )


def _split_by_batch(
    reference: ReferenceGroups,
    samples: SampleTable,
    group: int,
    pseudobulk: _Pseudobulks,
    covariate_terms: np.ndarray,
    variances: np.ndarray,
) -> BatchPseudobulks:
    """Sum one group's counts by sample and batch. `covariate_terms` contains samples x genes of log fold changes."""
    n_batches = len(samples.batch_names)
    pair_codes, cell_pairs = np.unique(
        samples.cell_samples[group] * n_batches + samples.cell_batches[group], return_inverse=True
    )
    sample_codes, batch_codes = np.divmod(pair_codes, n_batches)
    depths = reference.depths[group]
    depth_sums = np.bincount(cell_pairs, depths)[:, None]
    return BatchPseudobulks(
        observed=compute_column_sums(reference.counts[group], cell_pairs, n_groups=len(pair_codes))[0],
        exposures=depth_sums * np.exp(covariate_terms[sample_codes]),
        cell_dispersions=pseudobulk.cell_dispersions * np.bincount(cell_pairs, depths**2)[:, None] / depth_sums**2,
        sample_variances=variances,
        condition_codes=samples.condition_codes[sample_codes],
        batch_codes=batch_codes,
    )


def _draw_group_variances(
    pseudobulks: list[_Pseudobulks], conditions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return groups x genes of variances between samples. A group without replicates gets the mean of the others."""
    variances = {
        group: _draw_variances(pseudobulk, conditions, rng)
        for group, pseudobulk in enumerate(pseudobulks)
        if pseudobulk.is_replicate.any()
    }
    mean_variances = np.mean(list(variances.values()), axis=0)
    return np.array([variances.get(group, mean_variances) for group in range(len(pseudobulks))])


def _draw_variances(pseudobulk: _Pseudobulks, conditions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each gene's variance of the log mean between samples from its posterior on a grid."""
    observed = pseudobulk.observed[pseudobulk.is_replicate]
    expected = pseudobulk.expected[pseudobulk.is_replicate]
    dispersions = pseudobulk.dispersions[pseudobulk.is_replicate]
    condition_indicator = make_indicator_matrix(relabel_by_size(conditions[pseudobulk.is_replicate])).T
    log_ratios = pseudobulk.projection.remove_columns(pseudobulk.log_ratios)[pseudobulk.is_replicate]
    attenuation = pseudobulk.attenuation[pseudobulk.is_replicate]

    def compute_restricted_log_likelihood(variance: float) -> np.ndarray:
        weights = 1 / (attenuation**2 * (variance + dispersions) + attenuation / (expected + 0.5) + 1e-12)
        weight_sums = condition_indicator @ weights
        weighted_sums = condition_indicator @ (weights * log_ratios)
        normal_terms = (np.log(weights) - weights * log_ratios**2).sum(axis=0)
        fitted_mean_terms = (weighted_sums**2 / weight_sums - np.log(weight_sums)).sum(axis=0)
        return (normal_terms + fitted_mean_terms) / 2

    log_likelihoods = np.column_stack(thread_map(compute_restricted_log_likelihood, _VARIANCE_GRID))
    posterior, _ = compute_grid_posterior(log_likelihoods, observed.sum(axis=0))
    uniforms = rng.random((len(posterior), 1))
    variances = _VARIANCE_GRID[(posterior.cumsum(axis=1)[:, :-1] < uniforms).sum(axis=1)]
    # A gene with only a few counts in total is uninformative, and gets the median of the informative genes.
    is_informative = expected.mean(axis=0) > 1
    median_variance = np.median(variances[is_informative] if is_informative.any() else variances)
    return np.where(is_informative, variances, median_variance)


def _estimate_donor_model(
    pseudobulks: list[_Pseudobulks],
    variances: np.ndarray,
    samples: SampleTable,
    donor_pairs: np.ndarray,
    depth_std: float,
    projection: Projection,
) -> DonorModel:
    """Estimate how the variation between samples is shared by genes, by groups and by the samples of a donor."""
    n_groups, n_genes = variances.shape
    conditions = samples.condition_codes
    group_residuals = [
        _standardize_residuals(pseudobulk, group_variances)
        for pseudobulk, group_variances in zip(pseudobulks, variances, strict=True)
    ]
    values = np.hstack([residuals.values for residuals in group_residuals])
    reliabilities = np.hstack([residuals.reliabilities for residuals in group_residuals])

    degrees_of_freedom = max(round(samples.n_samples - conditions.max() - 1 - projection.column_hat_matrix.trace()), 1)
    loadings = _estimate_shared_loadings(values, reliabilities, degrees_of_freedom).reshape(-1, n_groups, n_genes)
    shared_fraction = np.average((loadings**2).sum(axis=0).ravel(), weights=reliabilities.sum(axis=0) + 1e-9)
    total_correlation = _estimate_correlation(combinations(group_residuals, 2), Variation.across_groups)
    # The shared axes already account for part of the correlation between groups.
    group_correlation = max((total_correlation - shared_fraction) / (1 - shared_fraction + 1e-9), total_correlation / 2)

    sample_residuals = list(map(_Residuals, values, reliabilities))
    paired_residuals = [(sample_residuals[first], sample_residuals[second]) for first, second in donor_pairs]
    return DonorModel(
        gene_stds=np.sqrt(variances).astype(np.float32),
        loadings=loadings.astype(np.float32),
        group_correlations=np.full(n_genes, group_correlation),
        depth_std=depth_std,
        composition_std=_estimate_composition_std(samples, projection),
        donor_correlation=_estimate_correlation(paired_residuals, Variation.donor),
    )


def _standardize_residuals(pseudobulk: _Pseudobulks, variances: np.ndarray) -> _Residuals:
    """Return the residuals of one group, given each gene's variance between samples."""
    total_variances = variances + pseudobulk.dispersions + 1 / pseudobulk.expected
    log_ratios = pseudobulk.projection.remove_columns(pseudobulk.log_ratios + variances / 2)
    is_replicate = pseudobulk.is_replicate[:, None]
    return _Residuals(log_ratios / np.sqrt(total_variances) * is_replicate, variances / total_variances * is_replicate)


def _estimate_shared_loadings(residuals: np.ndarray, reliabilities: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Return the loadings of the columns of `residuals` on their leading axes, with shape `(n_axes, n_columns)`.

    Independent genes would give equal eigenvalues, so the median of the lower half serves as the noise level.
    """
    weighted = residuals * reliabilities.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(weighted @ weighted.T)
    eigenvalues = eigenvalues[::-1][:degrees_of_freedom]
    eigenvectors = eigenvectors[:, ::-1][:, :degrees_of_freedom]
    noise_level = np.median(eigenvalues[degrees_of_freedom // 2 :])
    n_axes = min(degrees_of_freedom // 2 + 1, _MAX_SHARED_AXES)
    signal_fractions = 1 - noise_level / np.maximum(eigenvalues[:n_axes], 1e-30)
    directions = normalize_rows(residuals.T @ eigenvectors).T[:n_axes]
    return directions * np.sqrt(signal_fractions.clip(min=0))[:, None]


def _estimate_correlation(pairs: Iterable[tuple[_Residuals, _Residuals]], default: float) -> float:
    """Return the pooled correlation between the noise-free parts of paired residuals, or `default` without data."""
    cross_product = 0.0
    sum_of_squares = 0.0
    for first, second in pairs:
        weights = np.sqrt(first.reliabilities * second.reliabilities)
        cross_product += (weights * first.values * second.values).sum()
        sum_of_squares += (weights**2 * (first.values**2 + second.values**2)).sum() / 2
    return float(np.clip(cross_product / sum_of_squares, 0, 1)) if sum_of_squares else default


def _estimate_composition_std(samples: SampleTable, projection: Projection) -> float:
    """Return the standard deviation between samples of a group's log abundance."""
    cell_counts = samples.cell_counts + 0.5
    log_counts = np.log(cell_counts)
    log_ratios = log_counts - np.average(log_counts, axis=1, weights=cell_counts.sum(axis=0))[:, None]
    n_groups = cell_counts.shape[1]
    centering_correction = math.sqrt(n_groups / max(n_groups - 1, 1))
    return _estimate_excess_std(log_ratios, 1 / cell_counts, samples.condition_codes, projection) * centering_correction


def _estimate_excess_std(
    values: np.ndarray, error_variances: np.ndarray, conditions: np.ndarray, projection: Projection
) -> float:
    """Return the pooled standard deviation of samples x columns around their fit, net of `error_variances`."""
    residuals = projection.remove_columns(values - compute_group_means(values, conditions)[conditions])
    degrees_of_freedom = len(values) - conditions.max() - 1
    excess_variances = residuals**2 * len(values) / degrees_of_freedom - error_variances
    return math.sqrt(
        max(np.average(excess_variances, weights=projection.variance_fractions[:, None] / (0.1 + error_variances)), 0)
    )


def _estimate_condition_effects(pseudobulk: _Pseudobulks, conditions: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return conditions x genes of shrunken log fold changes over the first condition in which the group occurs."""
    condition_indicator = make_indicator_matrix(conditions).T
    sample_totals = pseudobulk.observed.sum(axis=1, keepdims=True)
    condition_totals = condition_indicator @ sample_totals
    sample_precisions = 1 / _compute_total_variances(pseudobulk, variances)
    gene_totals = pseudobulk.observed.sum(axis=0)
    condition_variances = 1 / (condition_indicator @ sample_precisions)
    log_rates = np.log(pseudobulk.condition_rates + 0.5 / np.maximum(condition_totals, 1))

    coefficient_map = pseudobulk.projection.coefficient_map
    condition_map = pseudobulk.projection.condition_map
    effects = np.zeros(log_rates.shape)
    baseline, *other_conditions = np.flatnonzero(condition_totals[:, 0])
    for condition in other_conditions:
        # The covariates and the batches shift the contrast, and inflate its variance.
        contrast = coefficient_map[condition] - coefficient_map[baseline]
        unadjusted_contrast = condition_map[condition] - condition_map[baseline]
        adjustments = (contrast - unadjusted_contrast) @ pseudobulk.log_deviations
        inflation = (contrast @ contrast) / (unadjusted_contrast @ unadjusted_contrast)
        differences = log_rates[condition] - log_rates[baseline] + adjustments
        error_variances = inflation * (condition_variances[condition] + condition_variances[baseline])
        effects[condition] = _shrink_effects(differences, error_variances, gene_totals)
    return effects


def _estimate_covariate_effects(
    pseudobulk: _Pseudobulks, conditions: np.ndarray, n_columns: int, variances: np.ndarray
) -> np.ndarray:
    """Return covariate columns x genes of shrunken coefficients, given the conditions and the batches."""
    coefficient_map = pseudobulk.projection.coefficient_map[conditions.max() + 1 :][:n_columns]
    estimates = coefficient_map @ pseudobulk.log_deviations
    error_variances = coefficient_map**2 @ _compute_total_variances(pseudobulk, variances) + 1e-12
    gene_totals = pseudobulk.observed.sum(axis=0)
    for column in range(n_columns):
        estimates[column] = _shrink_effects(estimates[column], error_variances[column], gene_totals)
    return estimates


def _compute_total_variances(pseudobulk: _Pseudobulks, variances: np.ndarray) -> np.ndarray:
    """Return samples x genes of variances of the log totals, if no gene differs between the conditions."""
    gene_fractions = (pseudobulk.observed.sum(axis=0) + 0.5) / pseudobulk.observed.sum()
    expected = pseudobulk.observed.sum(axis=1, keepdims=True) * gene_fractions
    return variances + pseudobulk.dispersions + 1 / (expected + 1e-9)


def _shrink_effects(estimates: np.ndarray, error_variances: np.ndarray, gene_totals: np.ndarray) -> np.ndarray:
    """Return each gene's posterior mean effect, or 0 if that is smaller than its standard error."""
    shrunken = shrink_means(estimates, error_variances, _EFFECT_VARIANCE_GRID, gene_totals)
    return shrunken * (shrunken**2 > error_variances)


def _estimate_sample_effects(
    pseudobulk: _Pseudobulks, exposures: np.ndarray, fixed_effects: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return samples x genes of log fold changes: each sample's `fixed_effects` plus its shrunken deviation.

    `exposures` contains each sample's total depth, times the effects of its batches.
    """
    sample_totals = pseudobulk.observed.sum(axis=1, keepdims=True)
    expected = exposures * np.exp(fixed_effects)
    expected *= (pseudobulk.observed + 1e-9).sum(axis=0) / expected.sum(axis=0)
    ratios = pseudobulk.observed / (expected + 1e-30)
    reliabilities = variances / (variances + pseudobulk.dispersions + 1 / (expected + 1e-9))
    deviations = np.log(1 + reliabilities * (ratios - 1) + 1e-6)
    # Normalize the fold changes to a mean of 1 over the samples that contain this group.
    deviations -= special.logsumexp(deviations, axis=0, b=(sample_totals > 0) / np.count_nonzero(sample_totals))
    return (fixed_effects + deviations).astype(np.float32)
