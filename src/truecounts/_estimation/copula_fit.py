"""Fitting and calibration of a low-rank Gaussian copula for each group."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._simulation.copula import MAX_SCORE, CopulaComponent
from truecounts._stats import select_top_k, take_columns
from truecounts._stats.fast_math import draw_keys, draw_normals, float32
from truecounts._stats.negative_binomial import compute_quantiles
from truecounts._utils import get_block_row_count, make_slices, thread_map

from .factor_analysis import MAX_MODULE_GENES, GroupFactors, find_shared_axes, fit_group_factors
from .marginal_fit import Marginals
from .normal_scores import compute_normal_scores

_BLOCK_ENTRIES = 1 << 17
MIN_CELLS = 5  # Fewer cells carry no information on correlation.
_MIN_SCORE_VARIANCE = 0.02  # Dividing normal scores by a smaller variance would amplify noise.
_MAX_COMMUNALITY = 0.95  # No gene is a function of the factors alone.

_CALIBRATION_PRIOR_WEIGHT = 30.0  # A correction is halved where the signal is this many times the noise.
_CALIBRATION_RANGE = (0.6, 1.6)
_NOISE_SCALE_RANGE = (0.4, 2.5)

MIN_JITTER = 0.2  # Keeps cells that share a template from forming a cluster.
# The target distance of a simulated cell from its template, relative to the distance between nearest reference cells.
# A ratio of 1 would blur the structure within groups.
_TARGET_DISTANCE_RATIO = 0.96
_N_DISTANCE_CELLS = 200

_QUADRATURE_RANGE = (-3.0, 4.5)  # In standard deviations. The upper tail carries an overdispersed gene's mean.
_QUADRATURE_RESOLUTION = 150  # The nodes times √templates. It gives a gene with a mean of 0.1 an error of about 3%.
_MIN_QUADRATURE_NODES = 3
_MIN_ADJUSTED_SENSITIVITY = 0.1


class _GroupScores(NamedTuple):
    """The normal scores of one group, with the marginals that they were computed from."""

    means: np.ndarray  # Cells x genes.
    dispersions: np.ndarray
    scores: np.ndarray  # Cells x genes, divided by `gene_scales` and then by `cell_scales`.
    gene_scales: np.ndarray
    cell_scales: np.ndarray  # Cells x 1.


def fit_copulas(
    counts: list[sparse.csr_array], marginals: list[Marginals], gene_indices: np.ndarray, rng: np.random.Generator
) -> list[CopulaComponent]:
    """Fit a copula component to each group that has enough cells.

    Parameters
    ----------
    counts
        For each group, a matrix of shape `(n_cells, n_genes)`.
    marginals
        The fit to each of those matrices.
    gene_indices
        The genes that the copula covers.
    rng
        The generator for the calibration draws.
    """
    groups = [group for group, block in enumerate(counts) if block.shape[0] >= MIN_CELLS]
    if not groups or len(gene_indices) < 2:
        return []
    group_scores = [_compute_scores(counts[group], marginals[group], gene_indices) for group in groups]
    shared = find_shared_axes([item.scores for item in group_scores])
    fits = thread_map(
        lambda item: fit_group_factors(item.scores, shared, select_top_k(item.gene_scales, MAX_MODULE_GENES)),
        group_scores,
    )
    return [
        _calibrate_component(group, gene_indices, scores, fit, draw_keys(rng, len(scores.scores)))
        for group, scores, fit in zip(groups, group_scores, fits, strict=True)
    ]


def _make_blocks(matrix: np.ndarray) -> list[slice]:
    """Split the rows of `matrix` into blocks whose temporary arrays fit in the CPU cache."""
    return make_slices(len(matrix), get_block_row_count(matrix.shape[1], _BLOCK_ENTRIES, 1))


def _compute_scores(counts: sparse.csr_array, marginals: Marginals, gene_indices: np.ndarray) -> _GroupScores:
    """Return the normal scores of one group, standardized by gene and then by cell."""
    means = marginals.predict_means(gene_indices)
    dispersions = marginals.dispersions[gene_indices]
    counts = take_columns(counts, gene_indices)
    scores = np.empty_like(means)

    def process_block(rows: slice) -> None:
        scores[rows] = compute_normal_scores(counts[rows].toarray(), means[rows], dispersions)

    thread_map(process_block, _make_blocks(scores))
    scores -= scores.mean(axis=0)
    gene_scales = np.sqrt(np.maximum(np.einsum("cg,cg->g", scores, scores) / len(scores), _MIN_SCORE_VARIANCE))
    scores /= gene_scales
    # The scores of deep cells have a larger variance, which would otherwise be mistaken for factors.
    cell_scales = np.sqrt(np.maximum(np.vecdot(scores, scores)[:, None] / scores.shape[1], _MIN_SCORE_VARIANCE))
    scores /= cell_scales
    return _GroupScores(means, dispersions, scores, gene_scales, cell_scales)


def _calibrate_component(
    group: int, gene_indices: np.ndarray, reference: _GroupScores, fit: GroupFactors, rng_keys: np.ndarray
) -> CopulaComponent:
    """Calibrate the factors of one group against one simulated draw of each cell."""
    factors = fit.factors * reference.cell_scales
    target_scores = factors @ fit.axes
    # Discretization attenuates a gene's normal variable, and its loadings by the same factor.
    factors, loadings = _whiten_factors(factors, fit.axes / reference.gene_scales)

    # That holds only to first order, so the remaining attenuation is measured on simulated counts.
    noise, simulated_scores = _simulate_scores(reference, factors, loadings, rng_keys)
    gene_slopes, cell_slopes = _estimate_attenuation(simulated_scores, target_scores)
    template_factors, loadings = _whiten_factors(factors / cell_slopes[:, None], loadings / gene_slopes)
    noise_scales = _calibrate_noise_scales(reference, noise, simulated_scores, target_scores)
    signal_sum_of_squares = np.median(np.vecdot(target_scores, target_scores))
    return CopulaComponent(
        group=group,
        gene_indices=gene_indices,
        loadings=np.ascontiguousarray(loadings, float32),
        template_factors=np.ascontiguousarray(template_factors, float32),
        noise_scales=np.ascontiguousarray(noise_scales, float32),
        jitter=_choose_jitter(reference.scores * reference.cell_scales, simulated_scores, signal_sum_of_squares),
    )


def _whiten_factors(factors: np.ndarray, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return uncorrelated unit-variance factors and loadings with the same product, limited to `_MAX_COMMUNALITY`."""
    left, singular_values, right = np.linalg.svd(factors - factors.mean(axis=0), full_matrices=False)
    is_retained = singular_values > 1e-3 * singular_values.max(initial=0)
    scale = math.sqrt(len(factors))
    loadings = (singular_values[is_retained, None] / scale * right[is_retained]) @ loadings
    communalities = (loadings**2).sum(axis=0)
    return left[:, is_retained] * scale, loadings / np.sqrt(np.maximum(communalities / _MAX_COMMUNALITY, 1))


def _simulate_scores(
    reference: _GroupScores, factors: np.ndarray, loadings: np.ndarray, rng_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw new counts for each reference cell, and return their normal noise and their scores over `gene_scales`."""
    noise_stds = np.sqrt(1 - (loadings**2).sum(axis=0))
    noise = np.empty_like(reference.scores)
    scores = np.empty_like(reference.scores)

    def process_block(rows: slice) -> None:
        noise[rows] = draw_normals(rng_keys[rows], len(noise_stds))
        latent = np.minimum(factors[rows] @ loadings + noise_stds * noise[rows], MAX_SCORE, dtype=float32)
        dispersions = np.tile(reference.dispersions, (len(latent), 1))
        counts = compute_quantiles(reference.means[rows], dispersions, latent)
        scores[rows] = compute_normal_scores(counts, reference.means[rows], dispersions)

    thread_map(process_block, _make_blocks(scores))
    scores -= scores.mean(axis=0)
    scores /= reference.gene_scales
    return noise, scores


def _estimate_attenuation(simulated: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope of `simulated` on `target` scores for each gene and for each cell, shrunk toward 1."""
    prior_weight = _CALIBRATION_PRIOR_WEIGHT
    gene_squares = np.einsum("cg,cg->g", target, target)
    gene_slopes = (np.einsum("cg,cg->g", simulated, target) + prior_weight) / (gene_squares + prior_weight)
    cell_slopes = (np.vecdot(simulated, target) + prior_weight) / (np.vecdot(target, target) + prior_weight)
    gene_slopes /= np.average(gene_slopes, weights=gene_squares + 1e-9)  # The cell slopes include the overall slope.
    return np.clip(gene_slopes, *_CALIBRATION_RANGE), np.clip(cell_slopes, *_CALIBRATION_RANGE)


def _calibrate_noise_scales(
    reference: _GroupScores, noise: np.ndarray, simulated_scores: np.ndarray, target_scores: np.ndarray
) -> np.ndarray:
    """Return each cell's relative noise scale, under which its simulated scores have the reference variance.

    `noise` contains the standard normal variables from which `simulated_scores` were drawn, at a noise scale of 1.
    """

    def compute_cell_statistics(rows: slice) -> np.ndarray:
        squares = simulated_scores[rows] ** 2
        simulated_noise = np.maximum(((simulated_scores[rows] - target_scores[rows]) ** 2).mean(axis=1), 1e-6)
        differences = (reference.scores[rows] * reference.cell_scales[rows]) ** 2 - squares
        standard_errors = differences.std(axis=1) / math.sqrt(differences.shape[1])
        # The derivative of an expectation by the log variance of a normal z is its covariance with (z² - 1) / 2.
        derivatives = (squares * (noise[rows] ** 2 - 1)).mean(axis=1) / 2
        return np.array([differences.mean(axis=1), standard_errors, derivatives]) / simulated_noise

    deficits, standard_errors, elasticities = np.hstack(thread_map(compute_cell_statistics, _make_blocks(noise)))
    deficits, _ = remove_error_variance(deficits, standard_errors**2)
    # A rare gene is detected only in the tail, so the variance of its scores grows faster than that of the noise.
    elasticity = max(elasticities.mean(), 1)
    variances = np.clip(np.maximum(1 + deficits, 0) ** (1 / elasticity), *np.square(_NOISE_SCALE_RANGE))
    return np.sqrt(variances / variances.mean())


def remove_error_variance(estimates: np.ndarray, error_variances: np.ndarray) -> tuple[np.ndarray, float]:
    """Center the cells' estimates, and scale them to the variance that they would have without sampling error.

    A simulated cell gets its own sampling error, so posterior means would vary too little and raw estimates too much.

    Returns
    -------
    The scaled estimates, and the z-score of that variance.
    """
    error_variances = error_variances.astype(float) + 1e-12
    weights = 1 / (error_variances + np.median(error_variances)) ** 2
    deviations = estimates - np.average(estimates, weights=weights)
    variance = max(np.average(deviations**2 - error_variances, weights=weights), 0)
    standard_error = np.sqrt(2 * ((weights * error_variances) ** 2).sum()) / weights.sum()
    return deviations * np.sqrt(variance / (variance + error_variances)), variance / standard_error


def _choose_jitter(reference_scores: np.ndarray, simulated_scores: np.ndarray, signal_sum_of_squares: float) -> float:
    """Return the jitter that puts a cell nearly as far from its template as reference cells are from each other."""
    rows = slice(None, None, math.ceil(len(reference_scores) / _N_DISTANCE_CELLS))
    squared_norms = (reference_scores**2).sum(axis=1)
    squared_distances = squared_norms[rows, None] + squared_norms - 2 * reference_scores[rows] @ reference_scores.T
    to_nearest_neighbor = np.partition(squared_distances, 1, axis=1)[:, 1]  # Index 0 is the cell itself.
    to_template = ((simulated_scores[rows] - reference_scores[rows]) ** 2).sum(axis=1)
    deficit = _TARGET_DISTANCE_RATIO**2 * np.median(to_nearest_neighbor) - np.median(to_template)
    template_weight = np.clip(1 - deficit / (2 * signal_sum_of_squares + 1e-9), 0, 1)
    return max(math.sqrt(1 - template_weight**2), MIN_JITTER)


def estimate_mean_adjustments(component: CopulaComponent, marginals: Marginals, rng: np.random.Generator) -> np.ndarray:
    """Return a factor on the mean of each of the component's genes, under which simulated counts average to that mean.

    Reference factor scores are not normal, which biases the means of the genes that depend on them most.
    """
    assert component.noise_scales is not None
    means = marginals.predict_means(component.gene_indices)
    dispersions = marginals.dispersions[component.gene_indices]
    # Noise variances that differ between cells affect the tail of an overdispersed gene as a factor does.
    heteroscedasticity = np.std(component.noise_scales**2)
    tail_sensitivities = dispersions * heteroscedasticity * (means.mean(axis=0) > 0.1) / 3
    sensitivities = (component.loadings**2).sum(axis=0) + tail_sensitivities
    genes = np.flatnonzero(sensitivities > _MIN_ADJUSTED_SENSITIVITY)
    adjustments = np.ones(len(dispersions), float32)
    if len(genes):
        adjustments[genes] = _compute_mean_ratios(component, genes, means, dispersions[genes], rng)
    return adjustments


def _compute_mean_ratios(
    component: CopulaComponent, genes: np.ndarray, means: np.ndarray, dispersions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the total of `means[:, genes]` over the expected total count, for each of the component's `genes`.

    The expectation uses the trapezoidal rule with a random offset for each entry, which is unbiased for step functions.
    """
    assert component.template_factors is not None
    assert component.noise_scales is not None
    template_factors = math.sqrt(1 - component.jitter**2) * component.template_factors
    noise_variances = component.noise_scales[:, None] ** 2
    loadings = component.loadings[:, genes]
    communalities = (loadings**2).sum(axis=0)
    n_nodes = max(round(_QUADRATURE_RESOLUTION / math.sqrt(len(means))), _MIN_QUADRATURE_NODES)
    nodes = np.arange(n_nodes, dtype=float32)[:, None, None]
    lower, upper = _QUADRATURE_RANGE

    def sum_block(job: tuple[slice, np.random.Generator]) -> np.ndarray:
        rows, block_rng = job
        # Given its template, a gene's normal variable has these means and standard deviations.
        centers = template_factors[rows] @ loadings
        stds = np.sqrt(component.jitter**2 * communalities + noise_variances[rows] * (1 - communalities))
        normals = lower + (upper - lower) / n_nodes * (nodes + block_rng.random(centers.shape, float32))
        scores = np.minimum(centers + stds * normals, MAX_SCORE, dtype=float32)
        block_means = np.tile(means[rows].take(genes, axis=1), (n_nodes, 1, 1))
        counts = compute_quantiles(block_means, np.tile(dispersions, (*scores.shape[:2], 1)), scores)
        weights = np.exp(-0.5 * normals**2)
        return np.array([np.einsum("ncg,ncg->g", weights, values) for values in (block_means, counts)], float)

    blocks = make_slices(len(means), get_block_row_count(n_nodes * len(genes), 2 * _BLOCK_ENTRIES, 1))
    mean_totals, count_totals = np.sum(thread_map(sum_block, zip(blocks, rng.spawn(len(blocks)), strict=True)), axis=0)
    return (mean_totals + 1) / (count_totals + 1)
