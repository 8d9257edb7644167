"""Weighted moments of counts, which estimate the covariances of the underlying expression.

A count is Poisson with a mean of the cell's depth times the gene's expression, so sampling adds to the variance of a
gene but not to any covariance. This is the idea of CS-CORE (Su et al. 2023). Here, cells are compared only within
strata of one group and nearly equal depth. The test therefore needs neither Poisson noise nor a mean that is
proportional to depth, which dropout violates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats.negative_binomial import estimate_moment_dispersions

from .blocks import BlockReader
from .depth import Depth
from .residuals import ResidualProducts, Strata, compute_residual_products, compute_stratum_moments

# A stratum has a width of 4 / √n_cells in log depth. The residual effect of depth on a z-score is proportional to
# width² √n_cells. It vanishes with more cells, as does the fraction of degrees of freedom spent on the stratum means.
_STRATUM_WIDTH_SCALE = 4.0
_MIN_STRATUM_WIDTH = 0.04
_MAX_STRATUM_WIDTH = 1.0
_MAX_STRATA = 1000  # Each stratum costs as much time as five cells, and a row in several strata x genes arrays.
_BIAS_ITERATIONS = 3  # Each iteration divides the error by about the number of genes.
# On the scale of a correlation. A gene with a larger bias nearly determines the depth, and the first-order
# approximation fails.
_MAX_BIAS = 0.2
_POOLING_ITERATIONS = 3  # The pooled dispersions enter only their own weights, so they converge quickly.


class LatentSums(NamedTuple):
    """The sums from which the latent correlations are estimated.

    The expectation of a pair's corrected sum is its relative covariance, cov(x, y) / (mean(x) mean(y)), times the
    inner product of the two genes' columns in `attenuations`.
    """

    products: ResidualProducts
    attenuations: np.ndarray  # Strata x genes: the expected counts, weighted like the residuals.
    weighted_means: np.ndarray  # Strata x genes: the observed means, weighted likewise.
    weighted_biases: np.ndarray  # Strata x genes: `weighted_means` times the composition bias.
    expected_counts: np.ndarray  # Strata x genes.
    stratum_dof: np.ndarray  # The degrees of freedom, of shape `(n_strata, 1)`.
    dispersions: np.ndarray  # Unbiased, so some are negative. `pool_dispersions` returns positive ones.
    dispersion_errors: np.ndarray  # Standard errors.
    is_variable: np.ndarray
    stratum_variances: np.ndarray  # Of the weighted residuals. Their mean over a group's cells is 1.

    @property
    def degrees_of_freedom(self) -> int:
        """The number of cells minus the number of strata."""
        return int(self.stratum_dof.sum())

    def compute_corrected_sums(self, rows: slice, columns: slice) -> np.ndarray:
        """Return a tile of the sums of residual products, corrected for the genes' contribution to the depth."""
        corrections = (
            self.weighted_means[:, rows].T @ self.weighted_biases[:, columns]
            + self.weighted_biases[:, rows].T @ self.weighted_means[:, columns]
        )
        max_correction = _MAX_BIAS * self.degrees_of_freedom
        return self.products.sums[rows, columns] + corrections.clip(-max_correction, max_correction)

    def compute_slope_factors(self, dispersions: np.ndarray) -> np.ndarray:
        """Return a strata x genes array whose columns' inner products are the sums expected at a correlation of 1."""
        return (self.attenuations * np.sqrt(dispersions)).astype(np.float32)

    def compute_model_slope_factors(self, dispersions: np.ndarray) -> np.ndarray:
        """Return `compute_slope_factors` with negative binomial variances, which do not depend on the residuals."""
        excess = dispersions * self.expected_counts
        return np.sqrt(self.stratum_dof * excess / (1 + excess))

    def compute_information(self, dispersions: np.ndarray) -> np.ndarray:
        """Return each gene's inverse variance of the dispersion estimate, if its true value is in `dispersions`."""
        weighted_counts = self.expected_counts / (1 + dispersions * self.expected_counts)
        return (self.stratum_dof * weighted_counts**2).sum(axis=0) / 2 + 1e-30


def pool_dispersions(replicates: Sequence[LatentSums]) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's inverse-variance weighted mean dispersion, and its standard error.

    The mean is bounded below by its model-based standard error. Bounding each replicate instead, or weighting it by its
    own estimate, would bias the mean by an amount that depends on depth.
    """
    estimates = np.array([replicate.dispersions for replicate in replicates])
    dispersions = estimates.mean(axis=0)
    for _ in range(_POOLING_ITERATIONS):
        information = np.array([replicate.compute_information(dispersions.clip(min=0)) for replicate in replicates])
        weights = information / information.sum(axis=0)
        dispersions = (weights * estimates).sum(axis=0)
    errors = np.linalg.norm(weights * [replicate.dispersion_errors for replicate in replicates], axis=0)
    return np.maximum(dispersions, information.sum(axis=0) ** -0.5), errors


def _stratify_cells(depths: np.ndarray, groups: np.ndarray) -> tuple[Strata, np.ndarray]:
    """Bin each group by log depth, and return the strata and each stratum's group. Singleton bins are excluded."""
    cells = np.flatnonzero((groups >= 0) & (depths > 0))
    cell_groups = groups[cells]
    group_sizes = np.bincount(cell_groups)[cell_groups]
    log_depths = np.log(depths[cells])
    log_depths -= np.bincount(cell_groups, log_depths)[cell_groups] / group_sizes
    widths = np.clip(_STRATUM_WIDTH_SCALE / np.sqrt(group_sizes), _MIN_STRATUM_WIDTH, _MAX_STRATUM_WIDTH)
    while True:
        depth_bins = np.rint(log_depths / widths).astype(np.intp)
        bin_keys = cell_groups * (np.ptp(depth_bins) + 1) + depth_bins - depth_bins.min()
        _, first_indices, cell_bins, bin_sizes = np.unique(
            bin_keys, return_index=True, return_inverse=True, return_counts=True
        )
        is_stratum = bin_sizes > 1
        if is_stratum.sum() <= _MAX_STRATA or widths.min() == _MAX_STRATUM_WIDTH:
            break
        widths = np.minimum(1.5 * widths, _MAX_STRATUM_WIDTH)
    if not is_stratum.any():
        raise ValueError(
            f"No two of the {len(cells):,} cells have the same group and batch and a similar depth, so "
            "method='latent' cannot compare any. Pass more cells, or fewer labels in `groupby` and `batch_key`."
        )
    codes = np.full(len(depths), -1)
    codes[cells] = np.where(is_stratum, np.cumsum(is_stratum) - 1, -1)[cell_bins]
    bin_depths = np.bincount(cell_bins, depths[cells]) / bin_sizes
    size_factors = np.ones(len(depths))
    size_factors[cells] = depths[cells] / bin_depths[cell_bins]
    return Strata(codes, size_factors), cell_groups[first_indices[is_stratum]]


def _compute_expected_counts(
    means: np.ndarray, n_cells: np.ndarray, stratum_depths: np.ndarray, stratum_groups: np.ndarray
) -> np.ndarray:
    """Return the expected counts, strata x genes, from each gene's rate in the entire group.

    A weight that was computed from the mean of a stratum would be correlated with that stratum's residuals.
    """
    _, group_codes = np.unique(stratum_groups, return_inverse=True)
    cell_counts = sparse.csr_array((n_cells.ravel(), (group_codes, np.arange(len(stratum_groups)))))  # Groups x strata.
    group_rates = (cell_counts @ means) / (cell_counts @ stratum_depths)
    return stratum_depths * (cell_counts.sign().T @ group_rates)


def _compute_relative_variances(sums_of_squares: np.ndarray, dof: np.ndarray, stratum_groups: np.ndarray) -> np.ndarray:
    """Return each stratum's variance over that of its group, or 1 in a group without variance."""
    group_variances = np.bincount(stratum_groups, sums_of_squares) / np.bincount(stratum_groups, dof).clip(min=1)
    expected = dof * group_variances[stratum_groups]
    return np.divide(sums_of_squares, expected, out=np.ones(len(dof)), where=expected > 0)


def _compute_composition_bias(
    expected_counts: np.ndarray, dispersions: np.ndarray, gene_weights: np.ndarray, stratum_depths: np.ndarray
) -> np.ndarray:
    """Return the bias, strata x genes, from conditioning on a depth that is a weighted total of the genes.

    The relative covariance of a pair decreases by the sum of its two entries. To first order, that is each gene's
    covariance with log depth, minus the variance of log depth. The genes that are not tested have an influence of 1,
    by the choice of their weights in the depth.
    """
    influences = gene_weights * (1 + dispersions * expected_counts)
    excess_influence = (gene_weights * expected_counts * (influences - 1)).sum(axis=1, keepdims=True)
    mean_influence = 1 + excess_influence / stratum_depths
    return (influences - mean_influence / 2) / stratum_depths


def compute_latent_sums(
    counts: BlockReader, columns: np.ndarray, groups: np.ndarray, depth: Depth, *, sandwich: bool = False
) -> LatentSums:
    """Compute the weighted moments of all pairs of genes, in two passes over `counts`.

    Parameters
    ----------
    counts
        The counts, cells x genes.
    columns
        The columns of `counts` to correlate.
    groups
        Integer array of shape `(n_cells,)`. Cells are compared within groups, and excluded if theirs is negative.
    depth
        The depth of each row of `counts`, and the weight of each column in it.
    sandwich
        As in `compute_residual_products`.
    """
    strata, stratum_groups = _stratify_cells(depth.cell_depths, groups)
    moments = compute_stratum_moments(counts, columns, strata)
    n_cells = strata.count_cells()
    stratum_dof = n_cells - 1
    degrees_of_freedom = int(stratum_dof.sum())
    stratum_depths = strata.sum_cells(depth.cell_depths) / n_cells
    expected_counts = _compute_expected_counts(moments.means, n_cells, stratum_depths, stratum_groups)
    excess_sums_of_squares = moments.sums_of_squares - stratum_dof * moments.means
    dispersions, model_errors = estimate_moment_dispersions(excess_sums_of_squares, expected_counts, stratum_dof)

    # The weighted residual is the negative binomial score, scaled to unit variance for float32 arithmetic.
    weights = 1 / (1 + np.maximum(dispersions, 0) * expected_counts)
    is_variable = moments.sums_of_squares.sum(axis=0) > 0
    residual_stds = np.sqrt((weights**2 * moments.sums_of_squares).sum(axis=0) / degrees_of_freedom)
    weights /= np.where(is_variable, residual_stds, np.inf)
    products = compute_residual_products(counts, columns, strata, moments, weights, sandwich=sandwich)

    attenuations = np.sqrt(stratum_dof) * weights * expected_counts
    information = (attenuations**2).sum(axis=0) + 1e-30
    bias = np.zeros_like(expected_counts)
    if depth.gene_weights is not None:
        # The bias also lowers the dispersions, on which it depends, so both are found by fixed-point iteration.
        biased_dispersions = dispersions
        information_fractions = attenuations**2 / information
        for _ in range(_BIAS_ITERATIONS):
            bias = _compute_composition_bias(
                expected_counts, np.maximum(dispersions, 0), depth.gene_weights[columns], stratum_depths
            )
            dispersions = biased_dispersions + 2 * (information_fractions * bias).sum(axis=0)
    # The bias is proportional to the observed means, which differ from the expected counts under dropout.
    weighted_means = np.sqrt(stratum_dof) * weights * moments.means * (moments.sums_of_squares > 0)
    # The residuals have unit variance, and their fourth powers give the sampling error of that variance.
    excess_fourth_powers = np.maximum(products.fourth_power_sums - degrees_of_freedom, 0)
    empirical_errors = np.sqrt(excess_fourth_powers) / information * is_variable
    stratum_sums_of_squares = np.vecdot(weights**2, moments.sums_of_squares)
    return LatentSums(
        products=products,
        attenuations=attenuations,
        weighted_means=weighted_means.astype(np.float32),
        weighted_biases=(weighted_means * bias).astype(np.float32),
        expected_counts=expected_counts,
        stratum_dof=stratum_dof,
        dispersions=dispersions,
        dispersion_errors=np.maximum(model_errors, empirical_errors),
        is_variable=is_variable,
        stratum_variances=_compute_relative_variances(stratum_sums_of_squares, stratum_dof[:, 0], stratum_groups),
    )
