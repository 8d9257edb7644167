"""Estimation of batch effects from pseudobulks, within groups and conditions.

A gene's mean in a batch is multiplied by a factor that all groups share, and by one of each group. Every group has its
own baseline in each condition, so batches that differ only in composition have no effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from truecounts._io.archive import register_kind
from truecounts._stats import compute_grid_posterior, make_indicator_matrix

_PRIOR_VARIANCE_GRID = np.geomspace(1e-4, 10, 11)
_INITIAL_PRIOR_COUNT = 0.5  # Jeffreys' prior, for the nearly unshrunken factors from which the prior is estimated.
_N_ITERATIONS = 6


@register_kind("Batches", keys=["names", "effects", "cell_counts", "template_batches", "splits_samples"])
@dataclass(frozen=True)
class BatchModel:
    """The batches of the reference data."""

    names: list[str]
    effects: np.ndarray  # Batches x groups x genes of log fold changes.
    cell_counts: np.ndarray  # Batches x groups.
    template_batches: list[np.ndarray]  # For each group, the batch of each reference cell.
    splits_samples: bool  # Whether a sample has cells in several batches.


class BatchPseudobulks(NamedTuple):
    """One group's pseudobulks, by sample and batch. Arrays are pseudobulks x genes unless noted."""

    observed: np.ndarray
    exposures: np.ndarray  # The total depth, times the effects of the covariates.
    cell_dispersions: np.ndarray  # The dispersion of the sum that is due to the dispersion between cells.
    sample_variances: np.ndarray  # For each gene, the variance of the log mean between samples.
    condition_codes: np.ndarray  # For each pseudobulk.
    batch_codes: np.ndarray  # For each pseudobulk.


def estimate_batch_effects(groups: Sequence[BatchPseudobulks], n_batches: int) -> np.ndarray:
    """Return batches x groups x genes of shrunken log fold changes."""
    shared_factors = _estimate_factors(groups, n_batches)
    factors = []
    for group in groups:
        adjusted_group = group._replace(exposures=group.exposures * shared_factors[group.batch_codes])
        factors.append(shared_factors * _estimate_factors([adjusted_group], n_batches))
    return np.log(np.stack(factors, axis=1), dtype=np.float32)


def _estimate_factors(groups: Sequence[BatchPseudobulks], n_batches: int) -> np.ndarray:
    """Return batches x genes of factors that `groups` share, under a gamma prior that is fitted for each gene."""
    n_genes = groups[0].observed.shape[1]
    factors, information = _update_factors(groups, np.ones((n_batches, n_genes)), _INITIAL_PRIOR_COUNT)
    log_factors = np.log(factors)
    is_present = information > 0

    def compute_restricted_log_likelihood(prior_variance: float) -> np.ndarray:
        weights = 1 / (prior_variance + 1 / (information + _INITIAL_PRIOR_COUNT))
        normal_terms = np.sum(np.log(weights) - weights * log_factors**2, axis=0, where=is_present)
        weight_sums = np.sum(weights, axis=0, where=is_present) + 1e-30
        weighted_sums = np.sum(weights * log_factors, axis=0, where=is_present)
        return (normal_terms + weighted_sums**2 / weight_sums - np.log(weight_sums)) / 2

    log_likelihoods = np.column_stack([compute_restricted_log_likelihood(value) for value in _PRIOR_VARIANCE_GRID])
    gene_totals = np.sum([group.observed.sum(axis=0) for group in groups], axis=0)
    posterior, _ = compute_grid_posterior(log_likelihoods, gene_totals)
    prior_counts = np.exp(-posterior @ np.log(_PRIOR_VARIANCE_GRID))
    return _update_factors(groups, factors, prior_counts)[0]


def _update_factors(
    groups: Sequence[BatchPseudobulks], factors: np.ndarray, prior_counts: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Alternate between the baselines and the batch factors, and return the factors with their Fisher information.

    Each step solves the negative binomial score equations at fixed weights. `prior_counts` is the shape and the rate of
    the factors' gamma prior.
    """
    n_batches = len(factors)
    weights = [np.ones(group.observed.shape) for group in groups]
    for _ in range(_N_ITERATIONS):
        observed_sums = np.zeros(factors.shape)
        expected_sums = np.zeros(factors.shape)
        for group, group_weights in zip(groups, weights, strict=True):
            by_condition = make_indicator_matrix(group.condition_codes).T
            by_batch = make_indicator_matrix(group.batch_codes, np.array([n_batches])).T
            exposures = group.exposures * factors[group.batch_codes]
            weighted_exposures = by_condition @ (group_weights * exposures) + 1e-30
            rates = by_condition @ (group_weights * group.observed) / weighted_exposures
            expected = exposures * rates[group.condition_codes]
            # A sample's effects are correlated between groups, so further groups do not average them out.
            group_weights[:] = 1 / (1 + (group.cell_dispersions + len(groups) * group.sample_variances) * expected)
            observed_sums += by_batch @ (group_weights * group.observed)
            expected_sums += by_batch @ (group_weights * expected)
        factors = (observed_sums + prior_counts) / (expected_sums / factors + prior_counts)
        factors /= factors.mean(axis=0)  # The baselines absorb any common scale, and the prior's mean is 1.
    return factors, expected_sums
