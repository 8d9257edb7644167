"""Negative binomial regression with a log link and known dispersions, for many features on one design.

Counts have shape `(n_samples, n_features)`. The state of a fit is its matrix of log means: a fit moves it only within
the span of the design, so whatever else the initial log means contain acts as an offset.
"""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from truecounts._utils import inline, kernel

from .fast_math import HALF, ONE, ZERO, exp, float32, log

_MAX_ITERATIONS = 200  # A profile likelihood can start over 100 from the optimum, in steps of `_MAX_STEP`.
_MAX_STEP = float32(2)  # In a log mean. Newton's method on a logistic likelihood oscillates from steps above 2.18.
# The last step is applied and its gain is predicted, so the remaining errors are of higher order than these.
_STEP_TOLERANCE = 0.1
_DEVIANCE_TOLERANCE = 0.05
_RIDGE = 1e-7  # Keeps the information positive for a coefficient whose samples all have a mean of zero.
_MAX_DENSE_BLOCKS = 12  # Up to this many, a dense product with the indicator matrix is faster than a sparse one.
_MIN_RATIO = float32(1e-30)
_MAX_LOG_MEAN = float32(50)  # Products with larger means overflow float32.
_MAX_PROFILE_DISTANCE = 25  # A bound this far from the estimate stands for no bound.
_MAX_PROFILE_ITERATIONS = 8
_PROFILE_TOLERANCE = 0.02  # In the log of a bound's distance from the estimate.


class DesignMatrix:
    """An intercept for each block of samples, and further columns of which the last is the tested one.

    The intercepts are eliminated analytically, so that hundreds of paired donors cost no more than a few columns.

    Parameters
    ----------
    blocks
        Array of shape `(n_samples,)`: consecutive block codes from zero.
    columns
        Array of shape `(n_samples, n_columns)`, of full rank together with the intercepts.
    """

    def __init__(self, blocks: np.ndarray, columns: np.ndarray) -> None:
        self.blocks = blocks
        self.columns = np.ascontiguousarray(columns, float)
        n_samples, n_columns = columns.shape
        self.n_blocks = int(blocks.max()) + 1
        self.degrees_of_freedom = n_samples - self.n_blocks - n_columns
        if self.n_blocks <= _MAX_DENSE_BLOCKS:
            self._indicator = np.eye(self.n_blocks)[:, blocks]
            self._block_products = np.vstack([self._indicator * column for column in [1, *columns.T]])
        else:
            self._indicator = sparse.csr_array((np.ones(n_samples), (blocks, np.arange(n_samples))))
            self._block_products = sparse.vstack([self._indicator * column for column in [1, *columns.T]], "csr")
        self._column_products = (columns.T[:, None] * columns.T).reshape(-1, n_samples)

    @cached_property
    def reduced(self) -> "DesignMatrix":
        """The design without the tested column."""
        return DesignMatrix(self.blocks, self.columns[:, :-1])

    @cached_property
    def contrast(self) -> np.ndarray:
        """The part of the tested column that the rest of the design does not explain, with shape `(n_samples, 1)`."""
        return self.reduced.compute_residuals(self.columns[:, -1:]).astype(float32)

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of the columns of `values` from an unweighted regression on the design."""
        solution = self.solve(np.ones(values.shape), values)
        return values - solution.intercepts[self.blocks] - self.columns @ solution.coefficients

    def solve(self, weights: np.ndarray, scores: np.ndarray) -> "_Solution":
        """Solve the normal equations `X' diag(weights) X b = X' scores` for each feature, by Gaussian elimination."""
        n_columns = self.columns.shape[1]
        n_features = weights.shape[1]
        block_sums = (self._block_products @ weights).reshape(n_columns + 1, self.n_blocks, n_features)
        block_weights = block_sums[0] + _RIDGE
        block_means = block_sums[1:] / block_weights
        block_scores = self._indicator @ scores
        # The Schur complement of the intercepts, which are orthogonal to each other.
        information = (self._column_products @ weights).reshape(n_columns, n_columns, n_features)
        information -= np.einsum("ibf,jbf->ijf", block_means, block_sums[1:])
        coefficients = self.columns.T @ scores - np.einsum("ibf,bf->if", block_means, block_scores)

        pivots = np.empty((n_columns, n_features))
        for index in range(n_columns):
            rest = slice(index + 1, None)
            pivots[index] = np.maximum(information[index, index], 0) + _RIDGE
            multipliers = information[rest, index] / pivots[index]
            information[rest, rest] -= multipliers[:, None] * information[index, rest]
            coefficients[rest] -= multipliers * coefficients[index]
        decrements = (block_scores**2 / block_weights).sum(axis=0) + (coefficients**2 / pivots).sum(axis=0)
        for index in reversed(range(n_columns)):
            rest = slice(index + 1, None)
            coefficients[index] -= (information[index, rest] * coefficients[rest]).sum(axis=0)
            coefficients[index] /= pivots[index]

        intercepts = block_scores / block_weights - np.einsum("ibf,if->bf", block_means, coefficients)
        return _Solution(intercepts, coefficients, decrements, block_weights, pivots)


class _Solution(NamedTuple):
    """A weighted least squares solution. The last axis of each array is the features."""

    intercepts: np.ndarray
    coefficients: np.ndarray
    decrements: np.ndarray  # The decrease in the weighted sum of squares.
    block_weights: np.ndarray
    pivots: np.ndarray  # The information about each coefficient, given the intercepts and the earlier columns.


class GLMFit(NamedTuple):
    """The maximum likelihood fit of each feature. The last axis of each array is the features."""

    log_means: np.ndarray
    deviances: np.ndarray
    log_determinants: np.ndarray  # Of the observed information.
    effects: np.ndarray  # The change in the tested coefficient from the initial log means.
    standard_errors: np.ndarray  # Of the tested coefficient.


@inline
def _log_ratio(numerator: float32, denominator: float32, difference: float32) -> float32:
    """Return log(numerator / denominator). Their `difference` corrects the rounding error of a ratio near 1."""
    inverse = ONE / denominator
    ratio = max(numerator * inverse, _MIN_RATIO)
    rounding_error = difference * inverse - (ratio - ONE)
    return log(ratio) + (rounding_error if abs(ratio - ONE) < HALF else ZERO)


@kernel
def _evaluate_likelihood(
    counts: np.ndarray,
    log_means: np.ndarray,
    nb_sizes: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    deviances: np.ndarray,
) -> None:
    """Write each entry's observed information and score for its log mean, and add each feature's deviance."""
    for sample in range(len(counts)):
        sample_counts = counts[sample]
        sample_log_means = log_means[sample]
        sample_weights = weights[sample]
        sample_scores = scores[sample]
        for feature in range(len(nb_sizes)):
            count = sample_counts[feature]
            mean = exp(min(sample_log_means[feature], _MAX_LOG_MEAN))
            size = nb_sizes[feature]
            shrinkage = size / (mean + size)
            size_ratio = (count + size) / (mean + size)
            score = (count - mean) * shrinkage
            sample_scores[feature] = score
            sample_weights[feature] = mean * shrinkage * size_ratio
            # The deviance is arranged so that its terms do not cancel for large counts.
            count_term = count * _log_ratio(count, mean * size_ratio, score)
            size_term = size * _log_ratio(count + size, mean + size, count - mean)
            deviances[feature] += 2 * (count_term - size_term)


@kernel
def _apply_steps(
    log_means: np.ndarray, blocks: np.ndarray, columns: np.ndarray, intercepts: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Add the linear predictor to `log_means`, scaled down to `_MAX_STEP`, and return its unscaled maximum norm."""
    n_samples, n_features = log_means.shape
    steps = np.empty((n_samples, n_features), float32)
    step_sizes = np.zeros(n_features, float32)
    for sample in range(n_samples):
        sample_steps = steps[sample]
        block_intercepts = intercepts[blocks[sample]]
        for feature in range(n_features):
            sample_steps[feature] = block_intercepts[feature]
        for column in range(len(coefficients)):
            value = float32(columns[sample, column])
            column_coefficients = coefficients[column]
            for feature in range(n_features):
                sample_steps[feature] += value * float32(column_coefficients[feature])
        for feature in range(n_features):
            step_sizes[feature] = max(step_sizes[feature], abs(sample_steps[feature]))
    for sample in range(n_samples):
        sample_steps = steps[sample]
        sample_log_means = log_means[sample]
        for feature in range(n_features):
            sample_log_means[feature] += sample_steps[feature] * (_MAX_STEP / max(step_sizes[feature], _MAX_STEP))
    return step_sizes


@inline
def _log_gamma_remainder(x: float32) -> float32:
    """Return log(Γ(x) / (x / e)^x) up to a constant, by Ramanujan's approximation. The error is under 0.006."""
    inverse = ONE / x
    polynomial = float32(8) + inverse * (float32(4) + inverse * (ONE + inverse * float32(1 / 30)))
    return log(polynomial) * float32(1 / 6) - HALF * log(x)


@kernel
def _sum_saturated_likelihoods(counts: np.ndarray, size: float32) -> np.ndarray:
    size_remainder = _log_gamma_remainder(size)
    sums = np.zeros(counts.shape[1])
    for sample in range(len(counts)):
        sample_counts = counts[sample]
        for feature in range(len(sums)):
            sums[feature] += _log_gamma_remainder(sample_counts[feature] + size) - size_remainder
    return sums


class Regression(NamedTuple):
    """The counts and the design of a regression."""

    counts: np.ndarray  # C-contiguous float32. They need not be integers.
    design: DesignMatrix

    def select_features(self, features: np.ndarray) -> "Regression":
        """Return the regression of the features with these indices."""
        return self._replace(counts=self.counts.take(features, axis=1))

    def drop_tested_column(self) -> "Regression":
        """Return the regression in which the tested coefficient keeps its initial value."""
        return self._replace(design=self.design.reduced)

    def fit(self, log_means: np.ndarray, dispersions: np.ndarray | float) -> GLMFit:
        """Maximize the likelihood by Newton's method from `log_means`, at one dispersion or one for each feature."""
        n_features = self.counts.shape[1]
        fit = GLMFit(np.array(log_means, float32, order="C"), *np.zeros((4, n_features)))
        active = np.arange(n_features)
        counts, design = self
        log_means = fit.log_means
        nb_sizes = np.full(n_features, 1 / dispersions, float32)
        for _ in range(_MAX_ITERATIONS):
            weights, scores = np.empty((2, *counts.shape))
            deviances = np.zeros(len(active))
            _evaluate_likelihood(counts, log_means, nb_sizes, weights, scores, deviances)
            solution = design.solve(weights, scores)
            step_sizes = _apply_steps(log_means, design.blocks, design.columns, *solution[:2])
            damping = _MAX_STEP / np.maximum(step_sizes, _MAX_STEP)
            decrements = solution.decrements * damping

            if log_means is not fit.log_means:
                fit.log_means[:, active] = log_means
            fit.deviances[active] = deviances - decrements
            fit.log_determinants[active] = sum(
                np.log(values, dtype=float32).sum(axis=0) for values in (solution.block_weights, solution.pivots)
            )
            if len(solution.pivots):
                fit.effects[active] += damping * solution.coefficients[-1]
                fit.standard_errors[active] = solution.pivots[-1] ** -0.5

            unconverged = np.flatnonzero((step_sizes > _STEP_TOLERANCE) | (decrements > _DEVIANCE_TOLERANCE))
            if not len(unconverged):
                break
            if len(unconverged) < len(active):
                active = active[unconverged]
                nb_sizes = nb_sizes[unconverged]
                counts = counts.take(unconverged, axis=1)
                log_means = log_means.take(unconverged, axis=1)
        else:
            message = (
                f"The negative binomial regression of {len(active)} features did not converge in {_MAX_ITERATIONS} "
                "iterations, so their results may be inaccurate. Check for samples with extreme counts."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return fit

    def compute_adjusted_likelihoods(self, fit: GLMFit, dispersion: float) -> np.ndarray:
        """Return the log-likelihoods of `dispersion` with the adjustment of Cox and Reid (1987), up to constants."""
        saturated = _sum_saturated_likelihoods(self.counts, float32(1 / dispersion))
        return saturated - (fit.deviances + fit.log_determinants) / 2

    def find_profile_bounds(self, fit: GLMFit, dispersions: np.ndarray, critical_roots: np.ndarray) -> np.ndarray:
        """Return the tested coefficients at which the root of the likelihood ratio statistic is `critical_roots`.

        The sign of `critical_roots` selects the side. Unlike Wald's, these bounds are valid if one arm has no counts.
        """
        distances = (critical_roots * fit.standard_errors).clip(-_MAX_PROFILE_DISTANCE, _MAX_PROFILE_DISTANCE)
        active = np.arange(len(distances))
        reduced = self.drop_tested_column()
        # The secant method on log(root) against log(distance), whose slope is 1 for a quadratic log-likelihood.
        slopes = np.ones(len(distances))
        previous_errors = None
        steps = np.zeros(len(distances))
        for _ in range(_MAX_PROFILE_ITERATIONS):
            log_means = fit.log_means.take(active, axis=1) + self.design.contrast * distances[active].astype(float32)
            deviances = reduced.select_features(active).fit(log_means, dispersions[active]).deviances
            errors = np.log(np.maximum(deviances - fit.deviances[active], 1e-6) / critical_roots[active] ** 2) / 2
            if previous_errors is not None:
                slopes = ((errors - previous_errors) / steps).clip(0.4, 4)
            steps = np.minimum(
                (-errors / slopes).clip(-1, 1), np.log(_MAX_PROFILE_DISTANCE / np.abs(distances[active]))
            )
            distances[active] *= np.exp(steps)
            is_unconverged = np.abs(steps) > _PROFILE_TOLERANCE
            if not is_unconverged.any():
                break
            active = active[is_unconverged]
            previous_errors = errors[is_unconverged]
            steps = steps[is_unconverged]
        return fit.effects + distances
