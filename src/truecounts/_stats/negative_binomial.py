"""The negative binomial distribution, parameterized so that variance = mean + dispersion x mean².

Throughout, `excess` is mean x dispersion, the relative excess of the variance over the Poisson variance. The
probability mass follows the recurrence P(k + 1) = P(k) (mean + k x excess) / ((1 + excess) (k + 1)).
"""

import math

import numpy as np
from scipy import special

from truecounts._utils import kernel

from .fast_math import ONE, ZERO, exp, float32, log1p_ratio, normal_cdf
from .large_quantiles import find_large_quantiles

_N_VECTORIZED_STEPS = 12  # Nearly all counts are smaller, and each additional step is paid for by every entry.
_MAX_FLOAT32_SCORE = float32(3.5)  # Beyond this, float32 cannot resolve the tail probability.
_MIN_FLOAT32_MASS = float32(1e-25)  # Avoids denormal numbers, which are slow.
_MAX_SUMMATION_STEPS = 512  # Larger counts rarely get this far, and then take SciPy's quantile search.
_MAX_FLOAT64_SCORE = 6.0  # A float64 sum resolves a tail probability of 1e-9 well, but not a much smaller one.
_MIN_LOG_MASS = -650.0  # Close to float64 underflow.
_GAMMA_LIMIT_MEAN = 1e9  # From this mean, a gamma distribution of equal variance has the same quantiles to 8 digits.
_MIN_EXCESS = 1e-7  # Represents the Poisson distribution.


@kernel
def _find_small_quantiles(
    means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray, probabilities: np.ndarray, counts: np.ndarray
) -> None:
    """Write the small quantiles to `counts` with a vectorized float32 sum, and -1 for unresolved entries.

    `probabilities` is scratch space. Separate loops have shorter dependency chains, which the CPU overlaps better.
    """
    for entry in range(len(counts)):
        counts[entry] = -means[entry] * log1p_ratio(means[entry] * dispersions[entry])
    for entry in range(len(counts)):
        counts[entry] = exp(counts[entry])
    for entry in range(len(counts)):
        probabilities[entry] = normal_cdf(scores[entry])
    for entry in range(len(counts)):
        mean = means[entry]
        score = scores[entry]
        excess = mean * dispersions[entry]
        mass = counts[entry]
        remaining = probabilities[entry]
        ratio_intercept = mean / (ONE + excess)
        ratio_slope = excess / (ONE + excess)
        count = ZERO
        is_accurate = (mass > _MIN_FLOAT32_MASS) & (abs(score) < _MAX_FLOAT32_SCORE)
        for step in range(_N_VECTORIZED_STEPS):
            remaining -= mass
            count += float32(remaining > ZERO)
            mass = mass * (ratio_intercept + float32(step) * ratio_slope) * float32(1 / (step + 1)) + _MIN_FLOAT32_MASS
        counts[entry] = count if is_accurate & (remaining <= ZERO) else -ONE


@kernel
def _sum_to_quantiles(means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> None:
    """Write quantiles to `counts` from a float64 sum of the probability mass, unless that is slow or inaccurate."""
    for entry in range(len(counts)):
        mean = means[entry]
        excess = means[entry] * dispersions[entry]
        log_mass = -math.log1p(excess) / dispersions[entry]
        if log_mass < _MIN_LOG_MASS or scores[entry] > _MAX_FLOAT64_SCORE:
            continue
        mass = math.exp(log_mass)
        remaining = 0.5 * math.erfc(-scores[entry] / math.sqrt(2))
        ratio_intercept = mean / (1 + excess)
        ratio_slope = excess / (1 + excess)
        for count in range(_MAX_SUMMATION_STEPS):
            remaining -= mass
            if remaining <= 0:
                counts[entry] = count
                break
            mass *= (ratio_intercept + count * ratio_slope) / (count + 1)


def _search_quantiles(means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> None:
    """Write SciPy's quantiles to `counts`, each computed from the nearer tail.

    Very large means use the gamma limit, because SciPy's search would stall on them.
    """
    from scipy import stats

    tail_probabilities = special.ndtr(-np.abs(scores))
    excess = means * dispersions
    for in_tail, method in ((scores <= 0, "ppf"), (scores > 0, "isf")):
        mask = in_tail & (means < _GAMMA_LIMIT_MEAN)
        quantile_function = getattr(stats.nbinom, method)
        counts[mask] = quantile_function(tail_probabilities[mask], 1 / dispersions[mask], 1 / (1 + excess[mask]))

        mask = in_tail & (means >= _GAMMA_LIMIT_MEAN)
        quantile_function = getattr(stats.gamma, method)
        scale = 1 + excess[mask]
        counts[mask] = np.rint(quantile_function(tail_probabilities[mask], means[mask] / scale, scale=scale))


def compute_quantiles(means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the quantile at probability Φ(score) for each entry of three float32 arrays of the same shape.

    Four methods are tried in turn, each on the entries that the previous ones left unresolved.
    """
    flat_means = means.ravel()
    flat_dispersions = dispersions.ravel()
    flat_scores = scores.ravel()
    counts = np.empty(means.size, float32)
    _find_small_quantiles(flat_means, flat_dispersions, flat_scores, np.empty_like(counts), counts)
    unresolved = np.flatnonzero(counts < 0)
    for method in (find_large_quantiles, _sum_to_quantiles, _search_quantiles):
        if len(unresolved):
            subset_means = flat_means[unresolved].astype(float)
            subset_dispersions = np.maximum(flat_dispersions[unresolved].astype(float), _MIN_EXCESS / subset_means)
            quantiles = np.full(len(unresolved), -1.0)
            method(subset_means, subset_dispersions, flat_scores[unresolved].astype(float), quantiles)
            counts[unresolved] = quantiles
            unresolved = unresolved[quantiles < 0]
    return counts.reshape(means.shape)


def compute_detection_probability(means: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Return the probability of a nonzero count."""
    excess = np.maximum(means * dispersions, _MIN_EXCESS)
    return -np.expm1(-means * np.log1p(excess) / excess)


def estimate_moment_dispersions(
    excess_squares: np.ndarray, expected: np.ndarray, degrees_of_freedom: np.ndarray | float, *, n_iter: int = 8
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each gene's dispersion by the method of moments, pooling over strata of cells.

    Strata are weighted using the previous iteration's dispersion. The estimate is unbiased even if that is inexact.

    Parameters
    ----------
    excess_squares
        Array of shape `(n_strata, n_genes)`: the residual sum of squares minus its Poisson expectation.
    expected
        Array of shape `(n_strata, n_genes)`: the expected count of one cell.
    degrees_of_freedom
        The factor of dispersion x `expected`² in the expectation of `excess_squares`, broadcastable to its shape.
    n_iter
        The number of reweighting iterations. With 1, all weights are equal.

    Returns
    -------
    The dispersions, which may be negative, and their standard errors, both of shape `(n_genes,)`.
    """
    dispersions = np.zeros(expected.shape[1])
    for _ in range(n_iter):
        weights = (1 + np.maximum(dispersions, 0) * expected) ** -2
        information = (degrees_of_freedom * weights * expected**2).sum(axis=0) + 1e-30
        dispersions = (weights * excess_squares).sum(axis=0) / information
    return dispersions, np.sqrt(2 / information)


def compute_log_binomial_coefficients(counts: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Return the log binomial coefficient of the probability mass function, with shape `(n_counts, n_dispersions)`."""
    nb_sizes = 1 / dispersions
    counts = counts[:, None]
    return special.gammaln(counts + nb_sizes) - special.gammaln(nb_sizes) - special.gammaln(counts + 1)
