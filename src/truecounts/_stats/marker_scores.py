"""The marker test: a quasi-binomial comparison of a group's molecules of a gene with its fraction of the depth.

Given a gene's total, the group's part would be binomial if molecules were independent. Depth is in the expectation, so
it cannot appear as a difference. Molecules arrive in cells, so the deviance is divided by the gene's overdispersion
under the null hypothesis, as in a score test. That approximates permuting the cells even for a group of a few cells
with read counts. Batches are strata, as in the test of Mantel and Haenszel.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from .moments import compute_moments_from_sums

_PRIOR_COUNT = 0.5  # Keeps the fold change finite if a group has no molecules of a gene.


class MarkerScores(NamedTuple):
    """Each group against all other cells, with shape `(n_groups, n_genes)`."""

    zscores: np.ndarray
    log2_fold_changes: np.ndarray


def _estimate_overdispersion(
    batch_sums: np.ndarray, labels: np.ndarray, batches: np.ndarray, size_factors: np.ndarray
) -> np.ndarray:
    """Return the variance of each group's total of each gene, over the binomial variance."""
    batch_sizes = np.bincount(batches, size_factors)
    residual_fractions = np.maximum(1 - np.bincount(batches, size_factors**2) / batch_sizes**2, 1e-9)
    sums_of_squares = compute_moments_from_sums(batch_sums, batches, size_factors).sums_of_squares
    excess = np.maximum((1 / residual_fractions) @ sums_of_squares / (batch_sums[0].sum(axis=0) + 1e-30) - 1, 0)

    # Biological variance grows with the depth of a cell, but amplification noise does not. So the excess is raised
    # where the side of the comparison that contributes most of the variance is deep, and is never lowered.
    sums = np.bincount(labels, size_factors)
    squares = np.bincount(labels, size_factors**2)
    fractions = sums / sums.sum()
    mean_depths = (1 - fractions) * squares / sums + fractions * (squares.sum() - squares) / (sums.sum() - sums)
    return 1 + np.outer(np.maximum(mean_depths * sums.sum() / squares.sum(), 1), excess)


def compute_marker_scores(
    group_totals: np.ndarray, batch_sums: np.ndarray, labels: np.ndarray, batches: np.ndarray, size_factors: np.ndarray
) -> MarkerScores:
    """Test each gene in each of at least two groups.

    Parameters
    ----------
    group_totals
        Each group's total count of each gene.
    batch_sums
        The result of `compute_column_sums` for the batches, with `size_factors` as the sizes.
    labels, batches, size_factors
        For each cell.
    """
    size_factors = np.maximum(size_factors, 1e-9 * size_factors.mean())
    fractions = sparse.csr_array((size_factors, (labels, batches))).toarray()
    fractions /= fractions.sum(axis=0)
    batch_totals = batch_sums[0]
    variances = (fractions * (1 - fractions)) @ batch_totals
    # A batch that contains only the group is no evidence. The others are one binomial with the same two moments.
    uninformative = (fractions > 1 - 1e-9) @ batch_totals
    observed = np.maximum(group_totals - uninformative, 0)
    expected = np.maximum(fractions @ batch_totals - uninformative, 1e-12)
    n_trials = expected / np.maximum(1 - variances / expected, 1e-12)
    rest_observed = np.maximum(n_trials - observed, 0)
    rest_expected = np.maximum(n_trials - expected, 1e-12)

    deviances = 2 * np.maximum(special.kl_div(observed, expected) + special.kl_div(rest_observed, rest_expected), 0)
    overdispersion = _estimate_overdispersion(batch_sums, labels, batches, size_factors)
    zscores = np.sign(observed - expected) * np.sqrt(deviances / overdispersion)
    prior = _PRIOR_COUNT / np.minimum(expected, rest_expected)
    log2_fold_changes = np.log2((observed / expected + prior) / (rest_observed / rest_expected + prior))
    is_testable = variances > 1e-9
    return MarkerScores(np.where(is_testable, zscores, 0), np.where(is_testable, log2_fold_changes, 0))
