"""Factor analysis of standardized normal scores: significant principal components, and small gene modules."""

import math
from typing import NamedTuple

import numpy as np

from truecounts._stats import compute_pca
from truecounts._stats.fast_math import float32

_MAX_FACTORS = 60  # Applies separately to the shared factors and to those of each group.
_N_NOISE_ITERATIONS = 5
_N_PRINCIPAL_AXIS_ITERATIONS = 6

MAX_MODULE_GENES = 1200  # The number of genes whose pairs are screened for small modules.
_MAX_MODULES = 40
_MIN_VARIANCE = 0.1  # Of a gene's scores, in denominators.
_MIN_PAIR_ZSCORE = 4.3  # About six pairs of those genes exceed this by chance.
_RELAXED_THRESHOLD_FACTOR = 0.7  # For further genes of a module, and for a pair's residual correlation.


class SignificantAxes(NamedTuple):
    """The principal axes whose eigenvalues exceed the Marchenko-Pastur edge."""

    axes: np.ndarray  # Factors x genes.
    variances: np.ndarray  # The sample variance along each axis.
    signal_variances: np.ndarray  # The debiased part of that variance which is not noise.
    noise_variance: float


class SharedAxes(NamedTuple):
    """The axes that all groups have in common."""

    axes: np.ndarray  # Factors x genes.
    debiasing_factors: np.ndarray  # The factor on each axis's scores after the noise variance is subtracted.


class GroupFactors(NamedTuple):
    """A low-rank approximation `factors @ axes` to one group's scores."""

    factors: np.ndarray  # Cells x factors.
    axes: np.ndarray  # Factors x genes.


def find_shared_axes(group_scores: list[np.ndarray]) -> SharedAxes:
    """Return the significant axes of the pooled groups, or no axes for a single group.

    Many gene programs are active in all groups, and the pooled cells determine them far better than one group does.
    """
    if len(group_scores) == 1:
        return SharedAxes(np.empty((0, group_scores[0].shape[1]), float32), np.empty(0, float32))
    pooled = _find_significant_axes(np.vstack(group_scores))
    return SharedAxes(pooled.axes, np.sqrt(pooled.signal_variances / (pooled.variances - pooled.noise_variance)))


def fit_group_factors(scores: np.ndarray, shared: SharedAxes, module_genes: np.ndarray) -> GroupFactors:
    """Fit a group's factors: along the shared axes, then along group-specific axes, then for small modules.

    Parameters
    ----------
    scores
        Standardized normal scores, with shape `(n_cells, n_genes)`.
    shared
        The result of `find_shared_axes`.
    module_genes
        The indices of the genes to screen for small modules.
    """
    shared_scores = scores @ shared.axes.T
    residuals = scores - shared_scores @ shared.axes
    specific = _find_significant_axes(residuals)
    specific_scores = residuals @ specific.axes.T

    left, singular_values, right = np.linalg.svd(shared_scores, full_matrices=False)
    denoised_values = np.sqrt(np.maximum(singular_values**2 - specific.noise_variance * len(scores), 0))
    shared_factors = (left * denoised_values) @ right * shared.debiasing_factors
    specific_factors = specific_scores * np.sqrt(specific.signal_variances / specific.variances)
    factors = np.hstack([shared_factors, specific_factors], dtype=float32)
    axes = np.vstack([shared.axes, specific.axes])

    fitted_scores = factors @ axes[:, module_genes]
    module_factors, module_loadings = _find_small_modules(scores[:, module_genes], factors, fitted_scores)
    n_axes = len(axes)
    axes = np.pad(axes, ((0, len(module_loadings)), (0, 0)))
    axes[n_axes:, module_genes] = module_loadings
    return GroupFactors(np.hstack([factors, module_factors]), axes)


def _find_significant_axes(scores: np.ndarray) -> SignificantAxes:
    """Return the principal axes of `scores` above the Marchenko-Pastur edge."""
    n_cells, n_genes = scores.shape
    max_rank = min(_MAX_FACTORS, n_cells // 3, n_genes // 2)
    _, eigenvalues, axes = compute_pca(scores, max_rank, np.random.default_rng(0), n_iter=6)
    total_sum_of_squares = float(np.einsum("ij,ij->i", scores, scores).sum(dtype=float))
    rank = 0
    # Each significant axis lowers the estimate of the noise variance, and with it the edge.
    for _ in range(_N_NOISE_ITERATIONS):
        residual_sum_of_squares = total_sum_of_squares - float(eigenvalues[:rank].sum())
        noise_variance = max(residual_sum_of_squares / ((n_cells - 1 - rank) * (n_genes - rank)), 1e-6)
        edge = noise_variance * (math.sqrt(n_cells) + math.sqrt(n_genes)) ** 2
        rank = int((eigenvalues > edge).sum())

    # Noise inflates sample eigenvalues. This inverts the relation of Baik, Ben Arous and Péché.
    variances = eigenvalues[:rank] / n_cells
    aspect_ratio = n_genes / n_cells
    excess = variances / noise_variance - 1 - aspect_ratio
    signal_variances = noise_variance * (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect_ratio, 0))) / 2
    return SignificantAxes(axes.T[:rank], variances, signal_variances, noise_variance)


def _find_small_modules(
    scores: np.ndarray, known_factors: np.ndarray, fitted_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return unit-variance factors and their loadings, for significant correlations that `fitted_scores` lacks.

    Modules of two to five genes never reach the Marchenko-Pastur edge, yet they are a cell type's strongest pairs.
    """
    n_cells, n_genes = scores.shape
    basis = np.linalg.qr(known_factors)[0]
    residuals = scores - basis @ (basis.T @ scores)
    total_covariance = scores.T @ scores / n_cells
    covariance = total_covariance - fitted_scores.T @ fitted_scores / n_cells
    std_products = _compute_std_products(covariance)
    inflations = _compute_error_inflations(residuals, covariance / std_products)
    scales = std_products * inflations  # Covariances over these are correlations, discounted for heavy tails.
    threshold = math.tanh(_MIN_PAIR_ZSCORE / math.sqrt(max(n_cells - 3, 1)))  # By Fisher's transformation.
    relaxed_threshold = threshold * _RELAXED_THRESHOLD_FACTOR
    # A pair that the factors explain only in part can be significant in total, although its remainder is not.
    is_significant = np.abs(total_covariance) > threshold * _compute_std_products(total_covariance) * inflations
    remainders = np.abs(covariance) / scales
    is_candidate = (remainders > threshold) | (is_significant & (remainders > relaxed_threshold))
    first_genes, second_genes = np.nonzero(np.triu(is_candidate, 1))

    max_modules = min(_MAX_MODULES, n_cells // 4) if len(first_genes) else 0
    factors = np.empty((n_cells, 0), float32)
    loadings = np.zeros((max_modules, n_genes), float32)
    for module in range(max_modules):
        correlations = np.abs(covariance[first_genes, second_genes]) / scales[first_genes, second_genes]
        strongest = correlations.argmax()
        if correlations[strongest] < relaxed_threshold:
            break
        pair = [first_genes[strongest], second_genes[strongest]]
        min_pair_correlations = (np.abs(covariance[pair]) / std_products[pair]).min(axis=0)
        genes = np.union1d(pair, np.flatnonzero(min_pair_correlations > relaxed_threshold))
        gene_loadings = _fit_single_factor(covariance[np.ix_(genes, genes)])
        covariance[np.ix_(genes, genes)] -= np.outer(gene_loadings, gene_loadings) * (1 - np.eye(len(genes)))

        factor = residuals[:, genes] @ gene_loadings
        factor -= factors @ (factor @ factors) / n_cells
        factors = np.column_stack([factors, factor / (factor.std() + 1e-9)]).astype(float32)
        # The largest of a million correlations is biased upward by selection.
        shrinkage = max(1 - (relaxed_threshold / correlations[strongest]) ** 2, 0) ** 0.15
        loadings[module, genes] = gene_loadings * shrinkage
    return factors, loadings[: factors.shape[1]]


def _compute_std_products(covariance: np.ndarray) -> np.ndarray:
    """Return the product of the standard deviations for each pair of genes."""
    stds = np.sqrt(np.maximum(np.diag(covariance), _MIN_VARIANCE))
    return np.outer(stds, stds)


def _compute_error_inflations(residuals: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Return the ratio of each correlation's standard error to that for normal variables, where it exceeds 1.

    Two rare genes that coincide in one cell have a large correlation, but also a large mean of x²y². For standard
    normal variables that mean is 1 + 2r².
    """
    squares = residuals**2
    squares /= np.maximum(squares.mean(axis=0), _MIN_VARIANCE)
    return np.sqrt(np.maximum(squares.T @ squares / (len(squares) * (1 + 2 * correlations**2)), 1))


def _fit_single_factor(covariance: np.ndarray) -> np.ndarray:
    """Return the loadings whose outer product fits the off-diagonal of `covariance`, by principal axis factoring."""
    reduced_covariance = covariance.copy()
    variances = np.diag(covariance)
    for _ in range(_N_PRINCIPAL_AXIS_ITERATIONS):
        eigenvalues, eigenvectors = np.linalg.eigh(reduced_covariance)
        loadings = eigenvectors[:, -1] * np.sqrt(max(eigenvalues[-1], 0))
        np.fill_diagonal(reduced_covariance, np.minimum(loadings**2, variances))
    return loadings
