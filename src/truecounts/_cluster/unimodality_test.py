"""The test of whether two clusters are separated by a dip in density, or are a cut through one population.

The cells are projected onto the axis that best separates the clusters, each by an axis that was fitted without it. If
they were one unimodal population with tails no heavier than Cauchy's, the density f would have a convex 1 / sqrt(f).
That gives a lower bound on the density between the clusters, given the densities at their centers, and a likelihood
ratio tests the number of cells there against that bound.
"""

import numpy as np
from scipy import special

from .discriminant import shrink_covariance

SIGNIFICANCE_LEVEL = 0.01
_N_FOLDS = 5
# In standard deviations from a cluster's median: the half-width of its center, and then further points at which the
# dip may start. Beside a small cluster, the dip lies far out in the large cluster's tail.
_MARGINS = np.array([1.2, 2.2, 3.5, 6])
_DENSITY_RATIOS = np.geomspace(1e-5, 1e5, 101)[:, None]


def project_cross_fitted(components: np.ndarray, is_second: np.ndarray) -> np.ndarray:
    """Return each cell's position on Fisher's axis of the other folds, with the clusters' means at 0 and 1."""
    folds = np.arange(len(components)) % _N_FOLDS
    in_training = folds != np.arange(_N_FOLDS)[:, None]
    first_means, second_means = (
        (mask := in_training & in_cluster) @ components / mask.sum(axis=1, keepdims=True)
        for in_cluster in (~is_second, is_second)
    )
    residuals = components - np.where(is_second[:, None], second_means[:, None], first_means[:, None])
    residuals *= in_training[:, :, None]
    covariances = shrink_covariance(residuals.mT @ residuals, int(in_training[0].sum()))
    differences = second_means - first_means
    axes = np.linalg.solve(covariances, differences[:, :, None])[:, :, 0]
    axes /= np.vecdot(axes, differences)[:, None] + 1e-30
    return np.vecdot(components - first_means[folds], axes[folds])


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the quantiles that are the mean and one standard deviation around it in a normal distribution."""
    return np.interp(np.array([0.16, 0.5, 0.84]) * (len(values) - 1), np.arange(len(values)), np.sort(values))


def compute_dip_pvalue(positions: np.ndarray, is_second: np.ndarray, weights: np.ndarray) -> float:
    """Return the p-value of unimodality against a dip between two clusters.

    Parameters
    ----------
    positions
        The result of `project_cross_fitted`.
    is_second
        Whether each cell is in the second cluster, which must be the smaller one.
    weights
        For each of the two clusters, the number of its cells that one sampled cell represents.
    """
    quantiles = np.array([_compute_quantiles(positions[mask]) for mask in (~is_second, is_second)])
    medians = quantiles[:, 1]
    # Each cluster's standard deviation is measured on the side that faces the other.
    stds = np.maximum([quantiles[0, 2] - medians[0], medians[1] - quantiles[1, 0]], 1e-6)
    half_widths = _MARGINS[0] * stds
    dip_end = medians[1:] - half_widths[1]
    dip_starts = medians[0] + _MARGINS * stds[0]
    dip_starts = dip_starts[dip_starts < dip_end]
    if not len(dip_starts):
        return 1.0

    def count_cells(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return ((starts[:, None] < positions) & (positions < ends[:, None])) @ weights[is_second.astype(int)]

    # The three intervals have Poisson counts of sampled cells. The axes are interval, density ratio and dip start.
    center_counts = count_cells(medians - half_widths, medians + half_widths) / weights
    dip_counts = count_cells(dip_starts, dip_end) / weights.max() + 0.5  # With a continuity correction.
    observed = np.array(np.broadcast_arrays(center_counts[0], dip_counts, center_counts[1]))[:, None]
    fractions = ((dip_starts + dip_end) / 2 - medians[0]) / (medians[1] - medians[0])
    dip_densities = ((1 - fractions) / np.sqrt(_DENSITY_RATIOS) + fractions) ** -2
    first_exposure, second_exposure = 2 * half_widths / weights
    dip_exposures = (dip_end - dip_starts) / weights.max()
    rates = np.array(
        np.broadcast_arrays(first_exposure * _DENSITY_RATIOS, dip_exposures * dip_densities, second_exposure)
    )
    expected = rates / rates.sum(axis=0) * observed.sum(axis=0)

    # The signed root of the deviance, at the most likely ratio of the two centers' densities.
    deviances = 2 * special.kl_div(observed, expected).sum(axis=0)
    signs = np.sign(dip_counts - expected[1, deviances.argmin(axis=0), np.arange(len(dip_starts))])
    return float(special.ndtr(signs * np.sqrt(deviances.min(axis=0).clip(min=0))).min())
