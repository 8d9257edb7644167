"""The test of whether a latent correlation differs between two conditions.

Each replicate gives an estimate at its own depths and means. The difference between the conditions' averages is tested
against the variance between replicates, with the sampling variance of their cells as a lower bound. A hypothesis is
about one pair of genes, or about the mean correlation of a module.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy import special

from .latent import LatentSums
from .replicate_estimates import ConditionEstimates, Hypotheses, ReplicateEstimate
from .significance import convert_to_zscores


class Comparison(NamedTuple):
    """The two correlations and the p-value of each hypothesis. They are NaN if it could not be tested."""

    first_correlations: np.ndarray
    second_correlations: np.ndarray
    pvalues: np.ndarray


class _MeanEstimate(NamedTuple):
    """The weighted mean over replicates for each hypothesis."""

    values: np.ndarray
    variances: np.ndarray
    n_replicates: np.ndarray


class _MeanAccumulator:
    """The running sums of a weighted mean, so that only one replicate's estimates are in memory at a time."""

    def __init__(self, n_hypotheses: int) -> None:
        self._sums = np.zeros((7, n_hypotheses), np.float32)

    def add(self, estimate: ReplicateEstimate) -> None:
        values, weights, variances = estimate
        summands = [
            weights > 0,
            weights,
            weights * values,
            weights**2,
            weights**2 * values,
            (weights * values) ** 2,
            weights**2 * variances,
        ]
        self._sums += np.array(summands, np.float32)

    def compute_mean(self) -> _MeanEstimate:
        """Return the mean, with the larger of its variances between and within replicates."""
        n_replicates, weights, weighted_values, squared_weights, cross_products, squares, within_variances = self._sums
        means = weighted_values / weights
        squared_deviations = squares - 2 * means * cross_products + means**2 * squared_weights
        between_variances = squared_deviations * n_replicates / np.maximum(n_replicates - 1, 1)
        between_variances = np.where(n_replicates > 1, between_variances, 0)
        return _MeanEstimate(means, np.maximum(between_variances, within_variances) / weights**2, n_replicates)


def _average_replicates(
    first: ConditionEstimates, second: ConditionEstimates, *, is_paired: bool
) -> tuple[_MeanEstimate, _MeanEstimate, _MeanEstimate]:
    """Return the mean correlations of the first and of the second condition, and the second minus the first."""
    first_sums, second_sums, difference_sums = (_MeanAccumulator(len(first.relative_variances)) for _ in range(3))
    for first_estimate, second_estimate in zip_longest(first.replicates, second.replicates):
        if first_estimate is not None:
            first_sums.add(first_estimate)
        if second_estimate is not None:
            second_sums.add(second_estimate)
        if is_paired:
            paired_difference = ReplicateEstimate(
                values=second_estimate.values - first_estimate.values,
                weights=np.minimum(first_estimate.weights, second_estimate.weights),
                variances=first_estimate.variances + second_estimate.variances,
            )
            difference_sums.add(paired_difference)
    first_mean = first_sums.compute_mean()
    second_mean = second_sums.compute_mean()
    if is_paired:
        return first_mean, second_mean, difference_sums.compute_mean()
    difference = _MeanEstimate(
        values=second_mean.values - first_mean.values,
        variances=first_mean.variances + second_mean.variances,
        n_replicates=np.minimum(first_mean.n_replicates, second_mean.n_replicates),
    )
    return first_mean, second_mean, difference


def _compute_welch_degrees_of_freedom(first: _MeanEstimate, second: _MeanEstimate) -> np.ndarray:
    """Return the degrees of freedom of the difference, by the Welch-Satterthwaite equation."""
    denominators = first.variances**2 / (first.n_replicates - 1) + second.variances**2 / (second.n_replicates - 1)
    return (first.variances + second.variances) ** 2 / denominators


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compare_conditions(
    first_replicates: Sequence[LatentSums],
    second_replicates: Sequence[LatentSums],
    hypotheses: Hypotheses,
    *,
    is_paired: bool,
) -> Comparison:
    """Test each hypothesis for a difference in latent correlation.

    Parameters
    ----------
    first_replicates, second_replicates
        The sums of each condition's replicates. With one replicate each, which needs the sandwich sums, the test is a
        z-test over cells. With several each, it is a t-test over replicates.
    hypotheses
        The pairs or modules to test.
    is_paired
        Whether the replicates at the same index come from the same donor.
    """
    first, second = hypotheses.estimate_conditions([first_replicates, second_replicates])
    first_mean, second_mean, difference = _average_replicates(first, second, is_paired=is_paired)

    # The errors of the dispersions are relative to the correlation under the null hypothesis, which is estimated by the
    # inverse-variance weighted mean of the two conditions.
    weighted_sums = first_mean.values * second_mean.variances + second_mean.values * first_mean.variances
    pooled_correlations = np.clip(weighted_sums / (first_mean.variances + second_mean.variances), -1, 1)
    variances = difference.variances + pooled_correlations**2 * (first.relative_variances + second.relative_variances)
    statistics = (difference.values / np.sqrt(variances)).astype(float)

    if first.cumulants is not None and second.cumulants is not None:
        skewness = (second.cumulants[0] - first.cumulants[0]) / variances**1.5
        kurtosis = (first.cumulants[1] + second.cumulants[1]) / variances.astype(float) ** 2
        pvalues = 2 * special.ndtr(-np.abs(convert_to_zscores(statistics, skewness, kurtosis)))
    else:
        if is_paired:
            degrees_of_freedom = difference.n_replicates - 1
        else:
            degrees_of_freedom = _compute_welch_degrees_of_freedom(first_mean, second_mean)
        pvalues = 2 * special.stdtr(degrees_of_freedom, -np.abs(statistics))
        pvalues = np.where(difference.n_replicates > 1, pvalues, np.nan)
    return Comparison(first_mean.values.clip(-1, 1), second_mean.values.clip(-1, 1), pvalues)
