"""Latent correlations, shrunk toward the values that the gene modules predict.

The prior mean of a pair is the inner product of the two genes' loadings on the modules. The posterior mean deviates
from it only as far as the pair's moment estimate is precise and significant.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from truecounts._stats import shrink_means

from .latent import LatentSums, pool_dispersions
from .loadings import compute_effective_cell_count, estimate_module_loadings
from .pairwise import Correlations, build_symmetric_matrices

_LOADING_PRIOR_VARIANCES = np.append(0, np.geomspace(0.01, 0.5, 5))
# The lower bound on the prior odds that a pair has no correlation beyond that of its modules. The odds are otherwise
# `n_genes`, so the expected number of such correlations is linear in `n_genes`.
_MIN_PRIOR_ODDS = 100
_MODULE_RELATIVE_STD = 0.3  # The correlation of such a pair still deviates from its prior mean by this fraction.
_RESIDUAL_PRIOR_PRECISION = 6.0  # The inverse variance of the additional correlation of the other pairs.
_MAX_ERROR_VARIANCE = 1e6  # Represents a pair without information.


class _MomentEstimates(NamedTuple):
    """The correlations before shrinkage. Each field is a genes x genes matrix, or a tile of one."""

    correlations: np.ndarray
    error_variances: np.ndarray
    zscores: np.ndarray


def _compute_moment_estimates(sums: LatentSums, dispersions: np.ndarray) -> _MomentEstimates:
    slope_factors = sums.compute_slope_factors(dispersions)

    def compute_tile(rows: slice, columns: slice) -> _MomentEstimates:
        corrected_sums = sums.compute_corrected_sums(rows, columns)
        slopes = slope_factors[:, rows].T @ slope_factors[:, columns] + np.float32(1e-6)
        variances = np.minimum(sums.products.compute_variances(rows, columns) / slopes**2, _MAX_ERROR_VARIANCE)
        return _MomentEstimates(
            correlations=corrected_sums / slopes,
            error_variances=np.where(variances > 0, variances, _MAX_ERROR_VARIANCE),
            zscores=sums.products.compute_zscores(corrected_sums, rows, columns),
        )

    estimates = _MomentEstimates(*build_symmetric_matrices(compute_tile, len(dispersions), n_matrices=3))
    np.fill_diagonal(estimates.zscores, 0)
    return estimates


def _fit_prior_loadings(estimates: _MomentEstimates, n_cells: float) -> np.ndarray:
    """Return loadings, genes x modules, whose inner products approximate the moment estimates of the correlations."""
    loadings, loading_variances = estimate_module_loadings(estimates.zscores, n_cells)
    gene_scales = np.diag(estimates.error_variances) ** 0.25  # From the scale of z-scores to that of correlations.
    for module, variance in enumerate(loading_variances):
        loadings[:, module] = shrink_means(
            gene_scales * loadings[:, module], gene_scales**2 * variance, _LOADING_PRIOR_VARIANCES, -gene_scales
        )
    # The z-scores understate strong correlations, so each module is rescaled by weighted least squares.
    weights = 1 / estimates.error_variances
    np.fill_diagonal(weights, 0)
    cross_products = np.vecdot(loadings.T, loadings.T @ (weights * estimates.correlations))
    sums_of_squares = np.vecdot(loadings.T**2, loadings.T**2 @ weights) + 1e-9
    loadings *= np.sqrt((cross_products / sums_of_squares).clip(1, 2))
    return loadings


def _standardize_loadings(loadings: np.ndarray, variances: np.ndarray, variance_errors: np.ndarray) -> np.ndarray:
    """Divide each gene's loadings by the posterior standard deviation of its expression, if that exceeds 1.

    `variances` and their standard errors are on the scale of the squared loadings. A gene's variance is that of its
    modules plus a unique part. That part is positive, so its posterior is a truncated normal distribution, and a gene
    with an imprecise variance cannot have a loading near 1.
    """
    module_variances = (loadings**2).sum(axis=1)
    standardized = (variances - module_variances) / variance_errors
    inverse_mills_ratios = np.sqrt(2 / np.pi) / special.erfcx(-standardized / np.sqrt(2))
    total_variances = variances + variance_errors * inverse_mills_ratios
    return (loadings / np.sqrt(np.maximum(total_variances, 1))[:, None]).astype(np.float32)


def _compute_posterior_means(estimates: _MomentEstimates, prior_means: np.ndarray, prior_odds: int) -> np.ndarray:
    """Return the posterior means. The evidence comes from the z-scores, because the errors have heavy tails."""
    correlations, error_variances, zscores = estimates
    reliabilities = 1 / (1 + _RESIDUAL_PRIOR_PRECISION * error_variances + 1e-6)
    residual_zscores = zscores * np.clip(1 - prior_means / np.where(correlations == 0, 1, correlations), -1, 1)
    # The Bayes factor against an additional correlation. The exponent is capped where it is negligible, before it
    # underflows.
    bayes_factors = np.exp(-np.minimum(reliabilities * residual_zscores**2 / 2, 50)) / np.sqrt(1 - reliabilities)
    module_variances = (_MODULE_RELATIVE_STD * prior_means) ** 2
    data_weights = np.maximum(
        reliabilities / (1 + prior_odds * bayes_factors),
        module_variances / (module_variances + error_variances),
    )
    return prior_means + (correlations - prior_means) * data_weights


def _truncate_posterior_means(means: np.ndarray, error_variances: np.ndarray) -> np.ndarray:
    """Approximate the means of posteriors that are truncated at 1 and -1, which lie inside those bounds."""
    distances = 1 - np.abs(means)
    posterior_variances = 1 / (1 / error_variances + _RESIDUAL_PRIOR_PRECISION)
    upper_bounds = 1 - (distances + np.sqrt(distances**2 + 2.5 * posterior_variances)) / 2
    return np.sign(means) * np.minimum(np.abs(means), np.maximum(upper_bounds, 0.5))


def estimate_latent_correlations(sums: LatentSums) -> Correlations:
    """Return the shrunk latent correlations, with the z-scores and standard errors of the moment estimates."""
    dispersions, dispersion_errors = pool_dispersions([sums])
    estimates = _compute_moment_estimates(sums, dispersions)
    relative_errors = dispersion_errors / dispersions
    cell_variances = np.repeat(sums.stratum_variances, sums.stratum_dof[:, 0])
    n_effective_cells = compute_effective_cell_count(cell_variances, len(dispersions))
    loadings = _fit_prior_loadings(estimates, n_effective_cells)
    loadings = _standardize_loadings(loadings, sums.dispersions / dispersions, relative_errors)
    # The relative variance that the error of one gene's dispersion adds to a correlation, by the delta method.
    relative_variances = (relative_errors**2 / 4).clip(max=0.25).astype(np.float32)
    prior_odds = max(len(dispersions), _MIN_PRIOR_ODDS)

    def compute_tile(rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        tile = _MomentEstimates(*(matrix[rows, columns] for matrix in estimates))
        means = _compute_posterior_means(tile, loadings[rows] @ loadings[columns].T, prior_odds)
        pair_relative_variances = relative_variances[rows, None] + relative_variances[columns]
        variances = tile.error_variances + np.minimum(means**2, 1) * pair_relative_variances
        return _truncate_posterior_means(means, variances), np.sqrt(np.minimum(variances, 1))

    correlations, standard_errors = build_symmetric_matrices(compute_tile, len(loadings), n_matrices=2)
    return Correlations(correlations, estimates.zscores, sums.is_variable, standard_errors, n_effective_cells)
