"""Large quantiles of the negative binomial distribution in constant time, from quantiles of the gamma distribution.

The distribution function at k is the incomplete beta function I_p(size, k + 1), which is continuous in k. The quantile
is the ceiling of its inverse, for which each of two asymptotic expansions covers one range of `excess`.
"""

import math
from functools import cache

import numpy as np
from scipy import special

from truecounts._utils import inline, kernel

_MIN_COUNT = 24  # Below this, the expansions lose accuracy and a sum of the probability mass is as fast.
_MIN_BETA_EXPANSION_EXCESS = 1.5  # Here the two expansions have equal errors.
_ROUNDING_TOLERANCE = 0.001  # Times 1 + score², this exceeds their error for counts up to several thousand.

# The table's axes are the gamma distribution's coefficient of variation (CV) and the normal score.
_MAX_CV = 8.1
_MAX_SCORE = 5.5
_NODES_PER_UNIT = 24


def find_large_quantiles(means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> None:
    """Write to `counts` the quantile at probability Φ(score) of each resolved entry of three float64 vectors.

    An entry is unresolved if it is small, outside the table, or so near an integer that its ceiling is uncertain.
    """
    _find_large_quantiles(means, dispersions, scores, _build_gamma_table(), counts)


@cache
def _build_gamma_table() -> np.ndarray:
    """Return log(quantile / shape) / CV, which tends to the score as the CV tends to 0, with a margin on each axis.

    Row `i` has a CV of `(i - 1) / _NODES_PER_UNIT`. The function is smooth across a CV of 0, where the tails swap.
    """
    cvs = np.arange(-1, _MAX_CV * _NODES_PER_UNIT + 3)[:, None] / _NODES_PER_UNIT
    scores = np.arange(-1, 2 * _MAX_SCORE * _NODES_PER_UNIT + 3) / _NODES_PER_UNIT - _MAX_SCORE
    nonzero_cvs = np.where(cvs == 0, 1, cvs)
    shapes = nonzero_cvs**-2
    signed_scores = scores * np.sign(nonzero_cvs)
    # The leading term of the series is exact for quantiles that are too small for a floating-point number.
    log_quantiles = (special.log_ndtr(signed_scores) + special.gammaln(shapes + 1)) / shapes
    is_representable = log_quantiles > -40
    shapes = np.broadcast_to(shapes, log_quantiles.shape)
    quantiles = special.gammaincinv(shapes[is_representable], special.ndtr(signed_scores[is_representable]))
    log_quantiles[is_representable] = np.log(quantiles)
    return np.where(cvs == 0, scores, (log_quantiles - np.log(shapes)) / nonzero_cvs)


@inline
def _compute_cubic_weights(offset: float) -> tuple[float, float, float, float]:
    """Return the Lagrange weights of the nodes -1, 0, 1 and 2 at `offset`."""
    inner = offset * (offset - 1) * (1 / 6)
    outer = (offset + 1) * (offset - 2) * 0.5
    return -inner * (offset - 2), outer * (offset - 1), -outer * offset, inner * (offset + 1)


@inline
def _interpolate_log_ratio(table: np.ndarray, cv: float, score: float) -> float:
    """Return the logarithm of a gamma distribution's quantile over its mean, by bicubic interpolation."""
    row_position = cv * _NODES_PER_UNIT
    column_position = (score + _MAX_SCORE) * _NODES_PER_UNIT
    row = np.uint64(row_position)
    column = np.uint64(column_position)
    row_weights = _compute_cubic_weights(row_position - row)
    column_weights = _compute_cubic_weights(column_position - column)
    total = 0.0
    for row_offset in range(4):
        row_total = 0.0
        for column_offset in range(4):
            value = table[row + np.uint64(row_offset), column + np.uint64(column_offset)]
            row_total += column_weights[column_offset] * value
        total += row_weights[row_offset] * row_total
    return cv * total


@inline
def _invert_by_beta_expansion(table: np.ndarray, excess: float, dispersion: float, score: float) -> float:
    """Invert I_p(size, k + 1) by its expansion in a gamma distribution of shape `size`, to the order 1 / k³."""
    size = 1 / dispersion
    gamma = size * math.exp(_interpolate_log_ratio(table, math.sqrt(dispersion), score))
    leading = gamma / math.log1p(1 / excess)
    if leading < _MIN_COUNT:
        return -1.0
    inverse = 1 / leading
    first_order = (size + 1 + gamma) * (1 / 24)
    third_order = 3 * (size + 1) * (size**2 - 9) - gamma * (7 * size**2 + 17 + 2 * gamma * (size + 3 + gamma))
    return leading - (size + 1) * 0.5 + (size - 1) * inverse * (first_order + third_order * inverse**2 * (1 / 5760))


@inline
def _invert_by_cumulants(table: np.ndarray, excess: float, mean: float, score: float) -> float:
    """Return the quantile of a shifted gamma distribution, with Cornish-Fisher terms for cumulants four and five."""
    if mean < _MIN_COUNT:
        return -1.0
    variance = mean * (1 + excess)
    continuous_variance = variance - 1 / 12  # Sheppard's correction.
    scale = (excess + 0.5) * variance / continuous_variance
    cv = scale / math.sqrt(continuous_variance)
    deviation = scale / cv**2 * math.expm1(_interpolate_log_ratio(table, cv, score))
    fourth_cumulant_term = (3 - score**2) * score / (48 * math.sqrt(variance))
    fifth_cumulant_term = scale * (score**4 - score**2 - 2) / (120 * variance)
    return mean - 0.5 + deviation + fourth_cumulant_term + fifth_cumulant_term


@kernel
def _find_large_quantiles(
    means: np.ndarray, dispersions: np.ndarray, scores: np.ndarray, table: np.ndarray, counts: np.ndarray
) -> None:
    for entry in range(len(counts)):
        score = scores[entry]
        excess = means[entry] * dispersions[entry]
        if not (abs(score) < _MAX_SCORE and dispersions[entry] < _MAX_CV**2):
            continue
        if excess >= _MIN_BETA_EXPANSION_EXCESS:
            quantile = _invert_by_beta_expansion(table, excess, dispersions[entry], score)
        else:
            quantile = _invert_by_cumulants(table, excess, means[entry], score)
        if quantile >= _MIN_COUNT and abs(quantile - np.rint(quantile)) > _ROUNDING_TOLERANCE * (1 + score**2):
            counts[entry] = np.ceil(quantile)
