"""The posterior of each feature's dispersion between samples, and averages over it.

The p-value is the posterior mean of the p-values at known dispersions (partially Bayes: Ignatiadis and Sen, 2025).
With few samples that plays the role of a moderated t distribution.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy import interpolate, special

from truecounts._stats.fast_math import ZERO, float32, normal_cdf
from truecounts._stats.glm import Regression
from truecounts._utils import kernel

# From technical replicates to a feature that is absent from most samples. The likelihood is smooth between the knots.
_LOG_KNOTS = np.arange(-9.0, 4.0)
# The candidate priors of the log dispersion are t distributions, whose tails allow for a few highly variable features.
_PRIOR_CENTERS = np.arange(-7, 1.6, 0.25)
_PRIOR_SCALES = np.array([0.5, 0.7, 1.0, 1.4, 2.0])
_PRIOR_DF = 8
_MAX_LOG_ODDS = 20  # A candidate that is less probable than the best one by this much is ignored.
_MAX_EXPRESSION_BINS = 12
_MIN_FEATURES_PER_STRATUM = 100
_MAX_SCORE_BINS = 5
_MIN_FEATURES_PER_SCORE_BIN = 400
_N_QUANTILE_ITERATIONS = 6
_MIN_PROBABILITY = 1e-12  # Avoids subnormal float32 numbers.


class DispersionProfile(NamedTuple):
    """The fits at each dispersion of a grid. The arrays have shape `(n_features, n_dispersions)`."""

    log_likelihoods: np.ndarray
    deviances: np.ndarray
    roots: np.ndarray  # The signed roots of the likelihood ratio statistic, which are standard normal under the null.
    standard_errors: np.ndarray

    @classmethod
    def fit(cls, regression: Regression, log_means: np.ndarray) -> Self:
        """Fit the full and the null model at each knot, starting from `log_means`, which must satisfy the null."""
        profile = cls(*np.empty((4, log_means.shape[1], len(_LOG_KNOTS)), np.float32))
        null_regression = regression.drop_tested_column()
        null_log_means = log_means
        effects = np.zeros(log_means.shape[1])
        for knot, dispersion in enumerate(np.exp(_LOG_KNOTS)):
            fit = regression.fit(log_means, dispersion)
            null_fit = null_regression.fit(null_log_means, dispersion)
            log_means = fit.log_means
            null_log_means = null_fit.log_means
            effects += fit.effects
            profile.log_likelihoods[:, knot] = regression.compute_adjusted_likelihoods(fit, dispersion)
            profile.deviances[:, knot] = fit.deviances
            profile.roots[:, knot] = np.sign(effects) * np.sqrt(np.maximum(null_fit.deviances - fit.deviances, 0))
            profile.standard_errors[:, knot] = fit.standard_errors
        return profile

    def interpolate(self, log_dispersions: np.ndarray) -> "DispersionProfile":
        """Return the profile on the grid from `make_grid`."""
        basis = _get_spline_basis(len(log_dispersions))
        return DispersionProfile(*(values @ basis for values in self))


def make_grid(degrees_of_freedom: int) -> np.ndarray:
    """Return log dispersions whose spacing is at most 1.5 times a posterior's standard deviation, sqrt(2 / df)."""
    n_subdivisions = max(2, math.ceil(math.sqrt(degrees_of_freedom / 2) / 1.5))
    return np.linspace(_LOG_KNOTS[0], _LOG_KNOTS[-1], n_subdivisions * (len(_LOG_KNOTS) - 1) + 1)


@cache
def _get_spline_basis(n_points: int) -> np.ndarray:
    spline = interpolate.CubicSpline(_LOG_KNOTS, np.eye(len(_LOG_KNOTS)), axis=1)
    return spline(np.linspace(_LOG_KNOTS[0], _LOG_KNOTS[-1], n_points)).astype(np.float32)


def _exponentiate(log_weights: np.ndarray) -> np.ndarray:
    """Return the softmax of each row, without the subnormal numbers that make arithmetic slow."""
    min_log_weight = np.log(np.finfo(log_weights.dtype).tiny) / 2
    weights = np.exp(np.maximum(log_weights - log_weights.max(axis=1, keepdims=True), min_log_weight))
    return weights / weights.sum(axis=1, keepdims=True)


def apply_priors(log_likelihoods: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return the posterior probabilities on the grid."""
    return _exponentiate(log_likelihoods + np.log(priors))


def estimate_priors(
    log_likelihoods: np.ndarray, grid: np.ndarray, expression: np.ndarray, scores: np.ndarray | None = None
) -> np.ndarray:
    """Return each feature's prior probabilities on the grid, learned from the other features.

    It is the average of the candidate priors, weighted by their posterior probabilities. That stays wide if there are
    only a few features, such as cell types.

    Parameters
    ----------
    log_likelihoods
        Array of shape `(n_features, n_dispersions)`.
    grid
        The log dispersions.
    expression, scores
        Arrays of shape `(n_features,)`. Features share a prior if they are similar in both.
    """
    z_scores = (grid - _PRIOR_CENTERS[:, None, None]) / _PRIOR_SCALES[:, None]
    log_densities = -(_PRIOR_DF + 1) / 2 * np.log1p(z_scores**2 / _PRIOR_DF)
    candidates = special.softmax(log_densities, axis=-1).reshape(-1, len(grid)).astype(np.float32)
    priors = np.empty(log_likelihoods.shape, np.float32)
    for features in _make_strata(expression, scores):
        log_marginals = np.log(_exponentiate(log_likelihoods[features]) @ candidates.T)
        log_odds = log_marginals.sum(axis=0, dtype=float)
        log_odds = (log_odds - log_odds.max()).astype(np.float32)
        retained = np.flatnonzero(log_odds > -_MAX_LOG_ODDS)
        # Each feature's own likelihood is left out of its prior.
        priors[features] = _exponentiate(log_odds[retained] - log_marginals[:, retained]) @ candidates[retained]
    return priors


def _split_by_quantile(features: np.ndarray, values: np.ndarray, bin_size: int, max_bins: int) -> list[np.ndarray]:
    """Split `features` into bins of their `values`. Ties stay together, so that the order of features has no effect."""
    n_bins = np.clip(len(features) // bin_size, 1, max_bins)
    edges = np.sort(values[features])[np.arange(1, n_bins) * len(features) // n_bins]
    bins = np.searchsorted(edges, values[features], side="right")
    return [features[bins == code] for code in np.unique(bins)]


def _make_strata(expression: np.ndarray, scores: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yield the features in each bin of `expression` within each bin of `scores`."""
    bins = [np.arange(len(expression))]
    if scores is not None:
        bins = _split_by_quantile(bins[0], scores, _MIN_FEATURES_PER_SCORE_BIN, _MAX_SCORE_BINS)
    for features in bins:
        yield from _split_by_quantile(features, expression, _MIN_FEATURES_PER_STRATUM, _MAX_EXPRESSION_BINS)


def average_pvalues(roots: np.ndarray, posteriors: np.ndarray) -> np.ndarray:
    """Return the posterior mean of the two-sided normal p-value."""
    return np.minimum(np.vecdot(posteriors, 2 * special.ndtr(-np.abs(roots), dtype=float)), 1)


def to_zscores(pvalues: np.ndarray | float) -> np.ndarray:
    """Return the absolute z-scores with these two-sided p-values."""
    return -special.ndtri(np.maximum(pvalues, np.finfo(float).tiny) / 2)


@kernel
def _average_moderate_pvalues(roots: np.ndarray, scales: np.ndarray, posteriors: np.ndarray) -> np.ndarray:
    """Return `average_pvalues(roots[:, None] * scales, posteriors)` with an absolute error of 1e-6, from float32."""
    pvalues = np.empty(len(roots))
    for feature in range(len(roots)):
        root = float32(roots[feature])
        feature_scales = scales[feature]
        feature_posteriors = posteriors[feature]
        total = ZERO
        for point in range(len(feature_scales)):
            total += feature_posteriors[point] * normal_cdf(-root * feature_scales[point])
        pvalues[feature] = 2 * total
    return pvalues


def find_critical_roots(scales: np.ndarray, posteriors: np.ndarray, level: float) -> np.ndarray:
    """Return the value `c` for each feature at which the roots `c * scales` have an average p-value of `level`."""
    target = to_zscores(level)
    roots = np.full(len(scales), target)
    scales = np.ascontiguousarray(scales, float32)
    posteriors = np.ascontiguousarray(posteriors + _MIN_PROBABILITY, float32)
    for _ in range(_N_QUANTILE_ITERATIONS):
        roots *= target / to_zscores(_average_moderate_pvalues(roots, scales, posteriors))
    return roots
