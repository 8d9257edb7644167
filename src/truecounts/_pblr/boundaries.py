"""Upper bounds on the dropouts of a block (Zhang and Zhang 2021).

The larger a gene's fraction of zeros, the lower the bound on its true expression at those zeros.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from sklearn.exceptions import ConvergenceWarning

BOUNDARIES = ("sophisticated", "simple", "exponential")

_WINDOW_HALF_WIDTH = 0.05  # A piecewise bound pools the genes whose zero fractions differ by less than this.
_CONFIDENCE_LEVEL = 0.95


class GeneBounds(NamedTuple):
    """Per-gene statistics of a block, each of shape `(n_genes,)`. Means and bounds are on the log10(x + 1) scale."""

    zero_fraction: np.ndarray
    nonzero_mean: np.ndarray
    bound: np.ndarray


class DecayFit(NamedTuple):
    """The rate in zero fraction = exp(-rate x mean²), and its one-sided lower confidence limit."""

    rate: float
    lower_limit: float


def _compute_simple_bound(zero_fraction: float, window_means: np.ndarray) -> float:
    return window_means.min() if zero_fraction >= 0.8 else window_means.max()


def _compute_sophisticated_bound(zero_fraction: float, window_means: np.ndarray) -> float:
    """Return the minimum, lower quartile, upper quartile or maximum of `window_means`, as `zero_fraction` falls."""
    if not 0.4 <= zero_fraction < 0.8:
        return _compute_simple_bound(zero_fraction, window_means)
    median = np.median(window_means)
    in_half = window_means < median if zero_fraction >= 0.6 else window_means > median
    return np.median(window_means[in_half]) if in_half.any() else median


def _compute_piecewise_bounds(zero_fractions: np.ndarray, nonzero_means: np.ndarray, boundary: str) -> np.ndarray:
    compute_bound = _compute_simple_bound if boundary == "simple" else _compute_sophisticated_bound
    unique_fractions, inverse = np.unique(zero_fractions, return_inverse=True)
    bounds = []
    for zero_fraction in unique_fractions:
        in_window = np.abs(zero_fractions - zero_fraction) < _WINDOW_HALF_WIDTH
        bounds.append(compute_bound(zero_fraction, nonzero_means[in_window]))
    return np.array(bounds)[inverse]


def fit_decay(zero_fractions: np.ndarray, nonzero_means: np.ndarray) -> DecayFit:
    """Fit zero fraction = exp(-rate x mean²) by least squares. All `zero_fractions` must be between 0 and 1."""
    squared_means = nonzero_means**2

    def compute_residuals(log_rate: np.ndarray) -> np.ndarray:
        return np.exp(-np.exp(log_rate) * squared_means) - zero_fractions

    initial_log_rate = np.log(np.median(-np.log(zero_fractions) / squared_means))
    fit = optimize.least_squares(compute_residuals, initial_log_rate)
    if not fit.success:
        warnings.warn(
            f"The exponential dropout curve did not converge in {fit.nfev} evaluations. "
            "Set `boundary` to 'sophisticated' or 'simple'.",
            ConvergenceWarning,
            stacklevel=2,
        )
    rate = float(np.exp(fit.x[0]))
    jacobian_norm = np.linalg.norm(fit.jac)
    degrees_of_freedom = len(zero_fractions) - 1
    if degrees_of_freedom == 0 or jacobian_norm == 0:
        return DecayFit(rate, lower_limit=rate)
    relative_standard_error = np.linalg.norm(fit.fun) / np.sqrt(degrees_of_freedom) / jacobian_norm
    critical_value = stats.t.ppf(_CONFIDENCE_LEVEL, degrees_of_freedom)
    return DecayFit(rate, lower_limit=rate * (1 - critical_value * relative_standard_error))


def _compute_exponential_bounds(zero_fractions: np.ndarray, nonzero_means: np.ndarray) -> np.ndarray:
    min_rate = fit_decay(zero_fractions, nonzero_means).lower_limit
    if min_rate > 0:
        return np.sqrt(-np.log(zero_fractions) / min_rate)
    return np.full(len(zero_fractions), np.inf)  # A confidence limit that is not positive excludes no value.


def compute_gene_bounds(log_expression: np.ndarray, boundary: str | None) -> GeneBounds:
    """Return the per-gene bounds of a dense cells x genes block of log10(x + 1).

    `boundary` is one of `BOUNDARIES`, or None for infinite bounds.
    """
    n_cells = len(log_expression)
    n_detections = np.count_nonzero(log_expression, axis=0)
    zero_fractions = (n_cells - n_detections) / n_cells
    nonzero_means = log_expression.sum(axis=0, dtype=float) / np.maximum(n_detections, 1)
    bounds = nonzero_means.copy()
    genes = np.flatnonzero((zero_fractions > 0) & (zero_fractions < 1))
    if boundary is None:
        bounds[:] = np.inf
    elif genes.size and boundary == "exponential":
        bounds[genes] = _compute_exponential_bounds(zero_fractions[genes], nonzero_means[genes])
    elif genes.size:
        bounds[genes] = _compute_piecewise_bounds(zero_fractions[genes], nonzero_means[genes], boundary)
    return GeneBounds(zero_fractions, nonzero_means, bounds)
