"""The benchmark's scores.

A score is an array over cells, genes or jackknife folds. Its mean is the reported value, and its standard error gives
the confidence interval.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from truecounts._stats import (
    compute_auroc,
    compute_rank_sums,
    correlate_columns,
    log_normalize,
    select_evenly_spaced,
    to_dense,
)
from truecounts._utils import make_slices, thread_map

Scores = dict[str, np.ndarray]  # By metric name.

_BLOCK_CELLS = 64  # A block of all genes fits in the CPU cache.
_MIN_CORRELATION = 0.2  # The smallest correlation that an analysis would report.
_MIN_CORRELATION_Z_SCORE = 4  # For few cells, this raises the threshold above the sampling noise.
# The conventional thresholds for a marker.
_MARKER_FDR = 0.05
_MARKER_FOLD_CHANGE = 2**0.25
_MIN_GROUP_CELLS = 10
_STRATUM_CELLS = 30
_MARKERS_PER_GROUP = 20
_TARGET_SUM = 1e4
_CONSTANT_TOLERANCE = 1e-5  # A gene whose relative range is smaller is constant up to float32 rounding.
_N_JACKKNIFE_FOLDS = 20
_MAX_AUROC_CELLS = 400
_N_CALIBRATION_BINS = 50


class LogErrors(NamedTuple):
    """Per-cell scores whose means are mean squared errors of log1p values."""

    at_zeros: np.ndarray
    overall: np.ndarray


def compute_log_errors(
    imputed: np.ndarray,
    training: sparse.csr_array,
    target: sparse.csr_array | np.ndarray,
    *,
    only_detected: bool = False,
) -> LogErrors:
    """Return the squared errors of log1p values at the zeros of `training`, and at all entries.

    Parameters
    ----------
    imputed, training, target
        The imputer's result, its input and the values to predict, each of shape `(n_cells, n_genes)`.
    only_detected
        Restrict `at_zeros` to the entries at which `target` is nonzero.
    """

    def process_block(rows: slice) -> np.ndarray:
        expected = to_dense(target[rows])
        errors = np.square(np.log1p(imputed[rows]) - np.log1p(expected))
        is_scored = training[rows].toarray() == 0
        if only_detected:
            is_scored &= expected > 0
        return np.array([(errors * is_scored).sum(axis=1), is_scored.sum(axis=1), errors.mean(axis=1)], float)

    blocks = thread_map(process_block, make_slices(len(imputed), _BLOCK_CELLS))
    sums_at_zeros, n_zeros, overall = np.hstack(blocks)
    return LogErrors(sums_at_zeros / max(n_zeros.mean(), 1e-30), overall)


def calibrate_predictions(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the function of `predictions`, linear between quantile bins, that has the least squared log error.

    That error favors values below the mean, so shrinking any prediction can lower it without adding information.
    """
    if not len(predictions):
        return predictions
    edges = np.quantile(predictions, np.arange(1, _N_CALIBRATION_BINS) / _N_CALIBRATION_BINS)
    bins = np.searchsorted(edges, predictions)
    bin_sizes = np.bincount(bins)
    is_used = bin_sizes > 0
    knots, log_values = (
        np.bincount(bins, values)[is_used] / bin_sizes[is_used] for values in (predictions, np.log1p(targets))
    )
    return np.interp(predictions, knots, np.expm1(log_values))


def compute_masked_aurocs(imputed: np.ndarray, training: sparse.csr_array, target: sparse.csr_array) -> np.ndarray:
    """Return, for evenly spaced cells, the probability that a masked entry is imputed higher than a true zero.

    The arguments are those of `compute_log_errors`. A constant fill scores 0.5.
    """
    aurocs = []
    for cell in select_evenly_spaced(np.arange(len(imputed)), _MAX_AUROC_CELLS):
        is_zero = training[[cell]].toarray()[0] == 0
        is_masked = target[[cell]].toarray()[0, is_zero] > 0
        if is_masked.any() and not is_masked.all():
            aurocs.append(compute_auroc(imputed[cell, is_zero, None], is_masked[None].astype(float))[0, 0])
    return np.array(aurocs)


def compute_log_expression(counts: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
    """Log-normalize `counts`, and make constant each gene that varies only by rounding error."""
    log_expression = log_normalize(counts, size_factors.astype(np.float64))
    maxima = log_expression.max(axis=0)
    is_variable = np.ptp(log_expression, axis=0) > _CONSTANT_TOLERANCE * maxima
    return np.where(is_variable, log_expression, maxima)


def score_false_pairs(log_expression: np.ndarray) -> np.ndarray:
    """Return a score per noise gene whose mean is the fraction of gene pairs that are correlated."""
    n_cells, n_genes = log_expression.shape
    threshold = max(_MIN_CORRELATION, _MIN_CORRELATION_Z_SCORE / np.sqrt(n_cells))
    is_correlated = np.abs(correlate_columns(log_expression)) > threshold
    np.fill_diagonal(is_correlated, False)
    fractions = is_correlated.sum(axis=1) / (n_genes - 1)
    # Every pair involves two genes, so a gene's influence on the mean is twice its deviation from the mean.
    return 2 * fractions - fractions.mean()


def _build_group_indicators(groups: np.ndarray) -> np.ndarray:
    """Return the groups x cells indicator matrix of the groups that are large enough to compare with the rest."""
    indicators = groups == np.unique(groups)[:, None]
    group_sizes = indicators.sum(axis=1)
    is_comparable = np.minimum(group_sizes, len(groups) - group_sizes) >= _MIN_GROUP_CELLS
    return indicators[is_comparable].astype(np.float32)


def _compute_unlogged_means(log_expression: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    """Return expm1 of each group's mean log expression, from which scanpy computes fold changes."""
    return np.expm1(indicators @ log_expression / indicators.sum(axis=1, keepdims=True))


def score_false_markers(
    log_expression: np.ndarray, groups: np.ndarray, size_factors: np.ndarray | None = None
) -> np.ndarray:
    """Return 1 for each noise gene that a Wilcoxon test of any group against the rest calls a marker, and else 0.

    Parameters
    ----------
    log_expression
        Array of shape `(n_cells, n_noise_genes)`.
    groups
        Integer array of shape `(n_cells,)`.
    size_factors
        Array of shape `(n_cells,)`. If given, cells are ranked within strata of similar depth (van Elteren's test).
    """
    indicators = _build_group_indicators(groups)
    if size_factors is None:
        strata = [np.arange(len(groups))]
    else:
        n_strata = max(len(groups) // _STRATUM_CELLS, 1)
        strata = np.array_split(np.argsort(size_factors, kind="stable"), n_strata)
    stratum_statistics = [compute_rank_sums(log_expression[cells], indicators[:, cells]) for cells in strata]
    rank_sums, variances = np.sum(stratum_statistics, axis=0)
    pvalues = 2 * stats.norm.sf(np.abs(rank_sums) / np.sqrt(variances + 1e-30))
    is_significant = stats.false_discovery_control(pvalues, axis=1) < _MARKER_FDR

    group_means = _compute_unlogged_means(log_expression, indicators)
    rest_means = _compute_unlogged_means(log_expression, 1 - indicators)
    is_upregulated = (rank_sums > 0) & (group_means > _MARKER_FOLD_CHANGE * rest_means)
    return (is_upregulated & is_significant).any(axis=0).astype(float)


def compute_log_fold_changes(counts: np.ndarray | sparse.csr_array, groups: np.ndarray) -> np.ndarray:
    """Return the groups x genes log fold changes of each group's pseudobulk over that of the other cells."""
    indicators = _build_group_indicators(groups)
    pseudobulks = np.asarray(np.vstack([indicators, 1 - indicators]) @ counts, float)
    totals = pseudobulks.sum(axis=1, keepdims=True).clip(1e-30)
    group_profiles, rest_profiles = np.split(np.log1p(_TARGET_SUM * pseudobulks / totals), 2)
    return group_profiles - rest_profiles


def compute_fold_change_errors(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the relative error of each group's largest `expected` log fold changes.

    Both arrays are groups x genes. The mean error is 1 if all `predicted` values are zero.
    """
    n_markers = min(_MARKERS_PER_GROUP, expected.shape[1] // 10)
    markers = np.argsort(-expected, axis=1)[:, :n_markers]
    predicted = np.take_along_axis(predicted, markers, axis=1).ravel()
    expected = np.take_along_axis(expected, markers, axis=1).ravel()
    mean_magnitude = np.abs(expected).sum() / max(len(expected), 1)
    return np.abs(predicted - expected) / max(mean_magnitude, 1e-30)


def compute_jackknife_pseudovalues(statistic: Callable[..., float], *per_cell: np.ndarray) -> np.ndarray:
    """Return delete-a-group jackknife pseudovalues of `statistic(*per_cell)`, centered on its value for all cells."""
    folds = np.random.default_rng(0).permutation(len(per_cell[0])) % _N_JACKKNIFE_FOLDS
    replicates = np.array([statistic(*(values[folds != fold] for values in per_cell)) for fold in np.unique(folds)])
    return statistic(*per_cell) + (len(replicates) - 1) * (replicates.mean() - replicates)
