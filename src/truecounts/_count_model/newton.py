"""A damped Newton step for many ridge regressions that have the same design matrix."""

from typing import NamedTuple

import numpy as np

from truecounts._utils import kernel

# The prior precisions of an unpenalized coefficient and of one that must not change.
FREE_PRECISION = 1e-3
FIXED_PRECISION = 1e12
MAX_ITER = 40
TOLERANCE = 1e-3  # The log posterior increase per nonzero count below which a fit has converged.
_ABSOLUTE_TOLERANCE = 1  # For one gene or cell. A smaller increase is well within its posterior uncertainty.
_MAX_STEP = 3  # The maximum increase of a log mean. The quadratic approximation is not valid beyond it.
_N_CONJUGATE_GRADIENT_STEPS = 2
_CURVATURE_SAMPLE_SIZE = 512
_N_SAMPLED_STEPS = 4  # After them the sample doubles with every step, so a fit that needs the exact Hessian gets it.


def _sample_by_importance(importances: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a systematic sample of `size` indices, and their inverse inclusion probabilities."""
    n_observations = len(importances)
    if n_observations <= size:
        return np.arange(n_observations), np.ones(n_observations, np.float32)
    order = np.argsort(-importances)
    importances = importances[order].astype(float) + 1e-30
    # The most important observations are included with certainty, and the others divide the rest of the sample.
    rates = (size - np.arange(size)) / np.cumsum(importances[::-1])[::-1][:size]
    probabilities = np.minimum(importances * rates[np.argmax(importances[:size] * rates < 1)], 1)
    selected = np.flatnonzero(np.diff(np.rint(np.cumsum(probabilities)), prepend=0))
    selected = selected[np.argsort(order[selected])]
    return order[selected], (1 / probabilities[selected]).astype(np.float32)


class Regressors(NamedTuple):
    """A design matrix whose first column is all ones, with the sample of its rows from which Hessians are estimated.

    Only the gradient determines the optimum, so only the gradient needs all observations.
    """

    design: np.ndarray
    variances: np.ndarray  # The mean posterior variance of each column's entries.
    sample: np.ndarray
    inverse_probabilities: np.ndarray  # Of including each sampled row.
    sample_design: np.ndarray
    sample_powers: np.ndarray  # The columns of `sample_design`, followed by the squares of all but the first.

    @classmethod
    def from_design(
        cls, design: np.ndarray, variances: np.ndarray, typical_weights: np.ndarray, iteration: int
    ) -> "Regressors":
        """Sample the rows of `design` in proportion to their weighted leverage.

        Parameters
        ----------
        design
            Shape `(n_observations, n_coefficients)`.
        variances
            Those of the last columns, which are estimates. The other columns are exact.
        typical_weights
            Each observation's weight in a typical regression, up to a common factor.
        iteration
            The number of previous steps.
        """
        squares = design**2
        importances = typical_weights * (squares @ (1 / (typical_weights @ squares + np.float32(1e-20))))
        size = _CURVATURE_SAMPLE_SIZE << max(iteration + 1 - _N_SAMPLED_STEPS, 0)
        sample, inverse_probabilities = _sample_by_importance(importances, size)
        return cls(
            design=np.ascontiguousarray(design),
            variances=np.pad(variances, (design.shape[1] - len(variances), 0)),
            sample=sample,
            inverse_probabilities=inverse_probabilities,
            sample_design=design[sample],
            sample_powers=np.hstack([design[sample], squares[sample, 1:]]),
        )


class Derivatives(NamedTuple):
    """The derivatives of the log-likelihood, with a row for each regression."""

    gradient: np.ndarray  # In the coefficients.
    curvatures: np.ndarray  # The negative second derivatives in the sampled linear predictors, scaled to all.

    @classmethod
    def from_entries(cls, regressors: Regressors, scores: np.ndarray, weights: np.ndarray) -> "Derivatives":
        """Reduce the first and the negative second derivatives, of shape `(n_regressions, n_observations)`."""
        curvatures = weights.take(regressors.sample, axis=1, mode="clip")
        curvatures *= regressors.inverse_probabilities
        # Each regression's total weight is exact, which matters if a few observations have most of it.
        totals = weights @ np.ones(weights.shape[1], np.float32)
        curvatures *= (totals / (curvatures.sum(axis=1) + np.float32(1e-30)))[:, None]
        return cls(scores @ regressors.design, curvatures)


class NewtonStep(NamedTuple):
    """The result of a Newton step, with a row for each regression."""

    coefficients: np.ndarray
    information: np.ndarray  # The posterior precision minus the prior's, for all coefficients but the intercept.
    total_weight: np.ndarray
    increase: np.ndarray  # The predicted increase of the log posterior.


@kernel
def _apply_weights(values: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Multiply `values` by `weights` in place, and fill `sums` with each row's weights @ values**2 and sum(values**8).

    The second sum ignores negative values. Its eighth root is a vectorizable upper bound on the row's maximum.
    """
    for row in range(len(values)):
        sum_of_squares = np.float32(0)
        sum_of_powers = np.float32(0)
        for column in range(values.shape[1]):
            value = values[row, column]
            weighted = weights[row, column] * value
            values[row, column] = weighted
            sum_of_squares += weighted * value
            value = max(value, np.float32(0.01))
            value *= value
            value *= value
            sum_of_powers += value * value
        sums[0, row] = sum_of_squares
        sums[1, row] = sum_of_powers


def run_newton_step(
    regressors: Regressors, derivatives: Derivatives, coefficients: np.ndarray, prior_precisions: np.ndarray
) -> NewtonStep:
    """Update the coefficients of each regression under a zero-mean Gaussian prior.

    No Hessian is formed, so the cost is linear in the number of regressors. Conjugate gradients solve for the step,
    preconditioned by the Hessian's diagonal after the intercept has been swept out.

    Parameters
    ----------
    regressors
        The common design matrix, of shape `(n_observations, n_coefficients)`.
    derivatives
        Those of the log-likelihood at `coefficients`.
    coefficients
        The current values, of shape `(n_regressions, n_coefficients)`.
    prior_precisions
        An array that broadcasts to the shape of `coefficients`.
    """
    n_regressions, n_coefficients = coefficients.shape
    design = regressors.sample_design
    weights = derivatives.curvatures
    moments = weights @ regressors.sample_powers
    total_weight = moments[:, :1]
    weighted_sums = moments[:, 1:n_coefficients]
    # Uncertain regressors add a ridge penalty, which prevents cells and genes from fitting each other's noise.
    ridge = total_weight * regressors.variances
    precisions = prior_precisions + ridge
    pivot = total_weight + precisions[:, :1]
    information = np.maximum(moments[:, n_coefficients:] - weighted_sums**2 / pivot, 0) + ridge[:, 1:]

    gradient = derivatives.gradient - precisions * coefficients
    step = np.zeros_like(coefficients)
    direction = np.zeros_like(coefficients)
    increase = np.zeros(n_regressions, np.float32)
    max_change = np.zeros(n_regressions, np.float32)
    sums = np.empty((2, n_regressions), np.float32)
    previous_norm = np.inf
    for iteration in range(_N_CONJUGATE_GRADIENT_STEPS):
        slopes = (gradient[:, 1:] - weighted_sums * gradient[:, :1] / pivot) / (information + prior_precisions[..., 1:])
        intercepts = (gradient[:, 0] - np.vecdot(weighted_sums, slopes)) / pivot[:, 0]
        preconditioned = np.column_stack([intercepts, slopes])
        gradient_norm = np.vecdot(gradient, preconditioned)
        direction = preconditioned + (gradient_norm / previous_norm)[:, None] * direction
        previous_norm = gradient_norm + 1e-20

        changes = direction @ design.T
        _apply_weights(changes, weights, sums)
        curvature, sums_of_powers = sums
        step_size = gradient_norm / (curvature + np.vecdot(direction, precisions * direction) + 1e-20)
        step = step + step_size[:, None] * direction
        increase = increase + step_size * gradient_norm / 2
        max_change = max_change + step_size * sums_of_powers**0.125
        if iteration < _N_CONJUGATE_GRADIENT_STEPS - 1:
            gradient -= step_size[:, None] * (changes @ design + precisions * direction)

    damping = 1 / np.maximum(1, max_change / _MAX_STEP)
    return NewtonStep(
        coefficients=coefficients + damping[:, None] * step,
        information=information,
        total_weight=total_weight[:, 0],
        increase=increase * damping * (2 - damping),
    )


def is_unconverged(increases: np.ndarray, n_nonzero: np.ndarray) -> np.ndarray:
    """Return whether each gene or cell needs another step, given the log posterior increase of its last one."""
    return increases > _ABSOLUTE_TOLERANCE + TOLERANCE * n_nonzero
