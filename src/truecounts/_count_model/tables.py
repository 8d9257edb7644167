"""Lookup tables for the probability of a zero count and for the posterior of its rate.

Each table has shape `(n_dropout_groups, N_DISPERSIONS, N_BINS)`, where the last axis is a grid of log means.

`dropout_parameters` has a row for each dropout group, which is a set of cells with the same dropout probability
function. Its columns are the intercept and slope of the logit, and the mechanism.
"""

from functools import cache

import numpy as np
from scipy import special

BIN_WIDTH = 0.1
MIN_LOG_MEAN = -12.0
N_BINS = 281
LOG_MEANS = MIN_LOG_MEAN + BIN_WIDTH * np.arange(N_BINS)
DISPERSIONS = np.geomspace(0.01, 40, 20)
N_DISPERSIONS = len(DISPERSIONS)
# Wider than `LOG_MEANS`, because the log of a gamma variable has a long left tail.
LOG_RATES = BIN_WIDTH * np.arange(-220, 201)
_RATES = np.exp(LOG_RATES)
_ONES = np.ones(len(LOG_RATES))

# The logit of dropout is linear in the log of the entry's rate (as in Splatter) or of its mean (as in ESCO).
RATE_MECHANISM = 0.0
MEAN_MECHANISM = 1.0
_MIN_LOGIT = -30.0  # Keeps the logarithm of the dropout probability finite.
NO_DROPOUT = (_MIN_LOGIT, 0.0, RATE_MECHANISM)


@cache
def tabulate_rate_distribution() -> np.ndarray:
    """Return the gamma distribution's mass around each of `LOG_RATES`, with the tails added to the outer bins.

    The shape is `(N_DISPERSIONS * N_BINS, len(LOG_RATES))`.
    """
    n_edges = len(LOG_RATES) - 1
    shapes = 1 / DISPERSIONS[:, None]
    # The mass depends only on log(rate / mean), so each row is a sliding window over one CDF for each dispersion.
    log_ratios = LOG_RATES[0] + BIN_WIDTH / 2 - LOG_MEANS[-1] + BIN_WIDTH * np.arange(n_edges + N_BINS - 1)
    cdf = special.gammainc(shapes, shapes * np.exp(log_ratios))
    windows = np.lib.stride_tricks.sliding_window_view(cdf, n_edges, axis=1)[:, ::-1]
    masses = np.diff(windows, prepend=0, append=1).reshape(N_DISPERSIONS * N_BINS, -1)
    return np.where(masses > 1e-25, masses, 0).astype(np.float32)  # Denormal numbers would slow every product.


@cache
def _tabulate_poisson_log1p() -> np.ndarray:
    """Return E[log(1 + Y)] for a Poisson variable Y at each of `LOG_RATES`.

    By Frullani's integral, log(1 + y) is the integral over log t of exp(-t) (1 - exp(-t y)).
    """
    log_t, step = np.linspace(-42, 3.5, 183, retstep=True)
    t = np.exp(log_t)
    return -np.expm1(np.outer(_RATES, np.expm1(-t))) @ np.exp(-t) * step


def compute_dropout_probability(dropout_parameters: np.ndarray, log_values: np.ndarray) -> np.ndarray:
    """Return the dropout probability of each dropout group (rows) at each log rate or log mean (columns)."""
    logits = dropout_parameters[:, :1] + dropout_parameters[:, 1:2] * log_values
    return special.expit(np.maximum(logits, _MIN_LOGIT))


def _integrate_over_rates(values: np.ndarray) -> np.ndarray:
    """Return the expectation under the gamma distribution of `values`, which are given at `LOG_RATES`."""
    return (values.astype(np.float32) @ tabulate_rate_distribution().T).reshape(-1, N_DISPERSIONS, N_BINS)


def _integrate_mixture(dropout_parameters: np.ndarray, if_dropped: np.ndarray, if_retained: np.ndarray) -> np.ndarray:
    """Return the expectation of a function of the rate that is `if_dropped` under dropout and else `if_retained`."""
    if dropout_parameters[0, 2] == MEAN_MECHANISM:
        dropout = compute_dropout_probability(dropout_parameters, LOG_MEANS)[:, None].astype(np.float32)
        return dropout * _integrate_over_rates(if_dropped) + (1 - dropout) * _integrate_over_rates(if_retained)
    dropout = compute_dropout_probability(dropout_parameters, LOG_RATES)
    return _integrate_over_rates(dropout * if_dropped + (1 - dropout) * if_retained)


def _integrate_at_zero(dropout_parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return E[values(rate) * (count == 0)]."""
    return _integrate_mixture(dropout_parameters, values, values * np.exp(-_RATES))


def tabulate_log_zero_probability(dropout_parameters: np.ndarray) -> np.ndarray:
    """Return the log probability of a zero count."""
    zero_probability = _integrate_at_zero(dropout_parameters, _ONES)
    # Where the probability is near 1, its complement retains the digits that float32 would lose.
    nonzero_probability = _integrate_mixture(dropout_parameters, 0 * _ONES, -np.expm1(-_RATES))
    return np.where(zero_probability < 0.5, np.log(zero_probability), np.log1p(-np.minimum(nonzero_probability, 0.9)))


def tabulate_expected_rate(dropout_parameters: np.ndarray) -> np.ndarray:
    """Return the posterior mean of the rate, given a zero count."""
    return _integrate_at_zero(dropout_parameters, _RATES) / _integrate_at_zero(dropout_parameters, _ONES)


def tabulate_expected_count(dropout_parameters: np.ndarray) -> np.ndarray:
    """Return expm1(E[log1p(Y)]) for a replicate count Y without dropout, given a zero count."""
    zero_probability = _integrate_at_zero(dropout_parameters, _ONES)
    return np.expm1(_integrate_at_zero(dropout_parameters, _tabulate_poisson_log1p()) / zero_probability)


def tabulate_rate_quantile(dropout_parameters: np.ndarray, probability: float) -> np.ndarray:
    """Return the `probability` quantile of the rate's posterior, given a zero count."""

    def tabulate_group(parameters: np.ndarray) -> np.ndarray:
        if parameters[2] == MEAN_MECHANISM:
            dropout = compute_dropout_probability(parameters[None], np.tile(LOG_MEANS, N_DISPERSIONS)).T
        else:
            dropout = compute_dropout_probability(parameters[None], LOG_RATES)
        masses = tabulate_rate_distribution() * (dropout + (1 - dropout) * np.exp(-_RATES))
        excess = masses.cumsum(axis=1) - probability * masses.sum(axis=1, keepdims=True)
        rows = np.arange(len(masses))
        bins = (excess >= 0).argmax(axis=1)
        # Interpolate linearly within the bin that contains the quantile.
        return np.exp(LOG_RATES[bins] + BIN_WIDTH * (0.5 - excess[rows, bins] / masses[rows, bins]))

    unique_parameters, inverse = np.unique(dropout_parameters, axis=0, return_inverse=True)
    quantiles = np.array([tabulate_group(parameters) for parameters in unique_parameters], np.float32)
    return quantiles[inverse].reshape(-1, N_DISPERSIONS, N_BINS)
