"""Size factors of samples: weighted totals of the features that the condition does not change.

As for cells, a feature's weight is the inverse of its Fano factor, here between samples, so that no feature dominates.
It is multiplied by how close the feature's effect is to the mode of all effects (as in LinDA: Zhou et al., 2022), so
that many changes in one direction do not shift the other features the opposite way.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from truecounts._stats.glm import GLMFit

_N_WEIGHT_ITERATIONS = 3
_MIN_INITIAL_DISPERSION = 0.05  # An estimate from few samples is often near zero by chance.
_MIN_DISPERSION = 0.01  # Bounds the weighted count of a feature by 100.
_KERNEL_WIDTH = 1.5  # In standard errors. A feature that is 4 standard errors from the mode keeps 3% of its weight.
_N_MODE_CANDIDATES = 101
_N_MEAN_SHIFT_ITERATIONS = 10
_MIN_NULL_WEIGHT = 1e-3  # Every feature keeps a reference, even if all others differ from the mode.
_PSEUDOCOUNT = 0.5  # Keeps a size factor positive if a sample has no other feature.


def compute_initial_weights(totals: np.ndarray, fano_factors: np.ndarray) -> np.ndarray:
    """Return the inverse Fano factors of the columns of `totals` over all samples, without regard to the design."""
    means = totals.mean(axis=0)
    weights = 1 / (fano_factors + _MIN_INITIAL_DISPERSION * means)
    for _ in range(_N_WEIGHT_ITERATIONS):
        size_factors = totals @ weights
        expected = np.outer(size_factors / size_factors.mean(), means)
        excess_squares = ((totals - expected) ** 2 - fano_factors * expected).sum(axis=0)
        dispersions = np.maximum(excess_squares / (expected**2).sum(axis=0), _MIN_INITIAL_DISPERSION)
        weights = 1 / (fano_factors + dispersions * means)
    return weights


def _compute_null_weights(effects: np.ndarray, standard_errors: np.ndarray) -> np.ndarray:
    """Return a weight from 0 to 1 for each feature: a Gaussian kernel of its distance from the mode of `effects`."""
    bandwidth = stats.median_abs_deviation(effects, scale="normal") * len(effects) ** -0.2  # Silverman's rule.
    variances = (_KERNEL_WIDTH * standard_errors) ** 2 + min(bandwidth, np.median(standard_errors)) ** 2

    def compute_kernels(centers: np.ndarray) -> np.ndarray:
        return np.exp(-((effects - centers) ** 2) / (2 * variances))

    candidates = np.quantile(effects, np.linspace(0, 1, _N_MODE_CANDIDATES))
    mode = candidates[compute_kernels(candidates[:, None]).sum(axis=1).argmax()]
    for _ in range(_N_MEAN_SHIFT_ITERATIONS):
        mode = np.average(effects, weights=compute_kernels(mode) / variances)
    return np.maximum(compute_kernels(mode), _MIN_NULL_WEIGHT)


def compute_reference_weights(
    means: np.ndarray, fano_factors: np.ndarray, dispersions: np.ndarray, fit: GLMFit
) -> np.ndarray:
    """Return the weights of the features, from a fit with the initial size factors."""
    null_weights = _compute_null_weights(fit.effects, fit.standard_errors)
    return null_weights / (fano_factors + np.maximum(dispersions, _MIN_DISPERSION) * means)


class SizeFactors(NamedTuple):
    """Each sample's weighted total, and the weights of all features in it."""

    values: np.ndarray
    weights: np.ndarray

    def exclude_features(self, totals: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return the size factors without each of `features` in turn, with the shape of their `totals`.

        A feature is thus compared with the other ones only. Their sampling error becomes part of its dispersion, which
        keeps the test calibrated for as few as two cell types.
        """
        weights = self.weights[features]
        mean_other_weights = (self.weights.sum() - weights) / (np.count_nonzero(self.weights) - (weights > 0))
        return np.maximum(self.values[:, None] - totals * weights, 0) + _PSEUDOCOUNT * mean_other_weights
