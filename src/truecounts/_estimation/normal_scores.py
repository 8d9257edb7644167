"""Normal scores of negative binomial counts: the conditional mean of the copula's normal variable."""

import math

import numpy as np
from scipy import special

from truecounts._stats.fast_math import exp, float32, log1p_ratio
from truecounts._utils import inline, kernel

_MAX_SUMMED_COUNT = 500  # Below this mean, the probability of zero does not underflow.
# The normal density at evenly spaced probabilities. The mean score between two probabilities is minus its slope.
_DENSITY_TABLE = np.exp(-(special.ndtri(np.linspace(0, 1, 2**14 + 1)) ** 2) / 2) / math.sqrt(2 * math.pi)


def compute_normal_scores(counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Return the mean of the normal variable given each count. Unlike a randomized quantile, it adds no noise.

    Parameters
    ----------
    counts, means
        Arrays of shape `(n_cells, n_genes)`.
    dispersions
        Array of shape `(n_genes,)` or `(n_cells, n_genes)`.
    """
    scores = np.empty(counts.shape, float32)
    arrays = [
        np.require(values, float32, ("C", "W")).ravel()
        for values in (counts, means, np.broadcast_to(dispersions, counts.shape))
    ]
    counts, means, dispersions = arrays
    flat_scores = scores.ravel()
    _fill_summed_scores(counts, means, dispersions, _DENSITY_TABLE, flat_scores)

    # For large counts, the CDF is the regularized incomplete beta function.
    unresolved = np.flatnonzero(np.isnan(flat_scores))
    large_counts, large_means, large_dispersions = (values[unresolved].astype(float) for values in arrays)
    excess = np.maximum(large_means * large_dispersions, 1e-20)
    lower, upper = special.betainc(large_means / excess, [large_counts, large_counts + 1], 1 / (1 + excess))
    flat_scores[unresolved] = _compute_interval_means(np.nan_to_num(lower), upper, _DENSITY_TABLE)
    return scores


@inline
def _compute_interval_mean(lower: float, upper: float, densities: np.ndarray) -> float:
    """Return the mean of a standard normal variable between its quantiles at `lower` and `upper`."""
    n_steps = len(densities) - 1
    start = min(lower * n_steps, n_steps - 2e-3)
    stop = min(max(upper * n_steps, start + 1e-3), n_steps - 1e-3)
    first = np.int32(start)
    last = np.int32(stop)
    start_density = densities[first] + (start - first) * (densities[first + 1] - densities[first])
    stop_density = densities[last] + (stop - last) * (densities[last + 1] - densities[last])
    return (start_density - stop_density) * n_steps / (stop - start)


@kernel
def _fill_summed_scores(
    counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray, densities: np.ndarray, scores: np.ndarray
) -> None:
    """Fill `scores` by summing the probability mass, or with NaN where the count or the mean is too large for that."""
    for entry in range(len(counts)):  # This loop vectorizes. It stores the probability of a zero, or its logarithm.
        log_mass = -means[entry] * log1p_ratio(means[entry] * dispersions[entry])
        scores[entry] = log_mass if counts[entry] else exp(log_mass)
    for entry in range(len(counts)):
        if max(counts[entry], means[entry]) >= _MAX_SUMMED_COUNT:
            scores[entry] = np.nan
        elif not counts[entry]:
            scores[entry] = _compute_interval_mean(0.0, np.float64(scores[entry]), densities)
        else:
            excess = np.float64(means[entry]) * dispersions[entry]
            ratio_intercept = means[entry] / (1 + excess)
            ratio_slope = excess / (1 + excess)
            total = 0.0
            mass = math.exp(np.float64(scores[entry]))
            for count in range(int(counts[entry])):
                total += mass
                mass *= (ratio_intercept + count * ratio_slope) / (count + 1)
            scores[entry] = _compute_interval_mean(total, total + mass, densities)


@kernel
def _compute_interval_means(lower: np.ndarray, upper: np.ndarray, densities: np.ndarray) -> np.ndarray:
    scores = np.empty(len(lower), float32)
    for entry in range(len(scores)):
        scores[entry] = _compute_interval_mean(lower[entry], upper[entry], densities)
    return scores
