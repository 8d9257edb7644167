"""Corrections to the log-linear mean, which are estimated from its residuals once the loadings are fitted.

Offsets: a label's total count of a gene is Poisson around the prediction of the loadings, times a ratio. The prior on a
gene's ratios is a mixture whose weights are estimated from all genes. Its components are: all ratios equal to 1;
independent gamma distributions, from narrow to on-or-off; and, for a gene too rare to have loadings, the patterns of
highly expressed genes over the labels.

Thresholds: a log-linear mean approaches zero too slowly for a gene that is not expressed in some cells, so a hinge
function makes its log mean decrease faster below a threshold.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from truecounts._stats import (
    broadcast_to_data,
    compute_grid_posterior,
    make_csr,
    replace_data,
    select_evenly_spaced,
)
from truecounts._utils import thread_map

from .dispersion import estimate_dispersions
from .likelihood import Likelihood, Offsets, Parameters, compute_derivatives, make_row_blocks
from .posterior import compute_outlier_probabilities
from .tables import DISPERSIONS

_GAMMA_SHAPES = np.geomspace(0.1, 300, 8, dtype=np.float32)
# Shrinkage reduces true fold changes, by 10% in shallow cells, so distinct populations get no larger gamma shape.
_MAX_DISTINCT_SHAPE = 5
_MAX_PATTERNS = 200
_MIN_PATTERN_COUNT = 100  # The total count that a gene needs to provide a pattern.
_PATTERN_PSEUDOCOUNT = 1.0  # Spread over all labels, so that no pattern excludes one.
# The log Bayes factor that a flat gene needs to get offsets, interpolated by its total count.
# It increases because the test of the loadings already had enough power for a gene with many counts.
_EVIDENCE_COUNTS = (10, 100)
_MIN_LOG_BAYES_FACTORS = (1, 4)
_MIN_FOLD_CHANGE = 2  # Between the labels of a flat gene, because a rank test would detect any nonzero offset.
_MIN_RATIO = 1e-4

_NO_THRESHOLD = np.float32(-1e3)
_HINGE_SLOPE = 4
# The candidate thresholds, which descend from a gene's mean log fraction in the cells that express it.
_N_THRESHOLDS = 48
_THRESHOLD_STEP = 0.25
_MIN_LOG_MEAN_STD = 0.7  # A gene whose log means have a smaller standard deviation is expressed in all cells.


class Corrections(NamedTuple):
    """The corrections of all genes, and their dispersions given the offsets."""

    offsets: np.ndarray  # Shape (n_labels, n_genes), with the labels of all variables stacked.
    thresholds: np.ndarray  # On the scale of log(mean / depth).
    dispersion_indices: np.ndarray
    added_variances: np.ndarray  # See `DispersionEstimate`.


def fit_corrections(
    counts: sparse.csc_array,
    cells: Parameters,
    genes: Parameters,
    is_flat: np.ndarray,
    likelihood: Likelihood,
    labels: np.ndarray,
    distinctness: float,
) -> Corrections:
    """Estimate the offsets, then the dispersions given the offsets, and then the thresholds.

    Parameters
    ----------
    counts
        Shape `(n_cells, n_genes)`. Undetected genes get no correction.
    cells, genes, likelihood
        The fitted parameters.
    is_flat
        Whether each gene has no loadings.
    labels
        Shape `(n_cells, n_variables)`: the populations, followed by the categorical covariates. The offsets of each
        variable are fitted to the residuals of the previous ones.
    distinctness
        The number of population axes plus 1, as a fraction of the number of populations.
    """
    n_genes = counts.shape[1]
    detected = np.flatnonzero(np.diff(counts.indptr))
    detected_counts = counts if len(detected) == n_genes else counts[:, detected]
    detected_genes = genes.take(detected)
    is_flat = is_flat[detected]

    robust_counts = _shrink_flat_gene_outliers(detected_counts, cells, detected_genes, is_flat)
    offsets = Offsets(np.zeros((0, len(detected)), np.float32), labels[:, :0])
    for variable, codes in enumerate(labels.T):
        totals = _sum_by_bin(
            detected_counts.data,
            codes.astype(np.int32).take(detected_counts.indices),
            detected_counts.indptr,
            codes.max() + 1,
        ).T
        observed, expected = _compute_weighted_totals(
            robust_counts, cells, detected_genes, is_flat, likelihood, offsets, codes
        )
        table = _estimate_offsets(observed, expected, is_flat, totals, distinctness if variable == 0 else 0.0)
        rows = codes + len(offsets.table)
        offsets = Offsets(np.vstack([offsets.table, table]), np.column_stack([offsets.rows, rows]))

    dispersions = estimate_dispersions(detected_counts, cells, detected_genes, likelihood, offsets)
    detected_genes = detected_genes._replace(lookup_indices=dispersions.indices)
    thresholds = _estimate_thresholds(detected_counts, cells, detected_genes, likelihood, offsets)

    corrections = Corrections(
        offsets=np.zeros((len(offsets.table), n_genes), np.float32),
        thresholds=np.full(n_genes, _NO_THRESHOLD),
        dispersion_indices=genes.lookup_indices.copy(),
        added_variances=np.zeros(n_genes),
    )
    corrections.offsets[:, detected] = offsets.table
    corrections.thresholds[detected] = thresholds
    corrections.dispersion_indices[detected] = dispersions.indices
    corrections.added_variances[detected] = dispersions.added_variances
    return corrections


def _sum_by_bin(values: np.ndarray, bins: np.ndarray, indptr: np.ndarray, n_bins: int) -> np.ndarray:
    """Return each gene's sum of `values` in each bin. `indptr` delimits the genes' elements."""
    return make_csr(values, bins, indptr, (len(indptr) - 1, n_bins)).toarray()


def _shrink_flat_gene_outliers(
    counts: sparse.csc_array, cells: Parameters, genes: Parameters, is_flat: np.ndarray
) -> sparse.csc_array:
    """Shrink the flat genes' counts that no dispersion explains toward 1, so that they do not raise others' means."""
    data = counts.data.copy()
    entries = np.flatnonzero((data > 2) & broadcast_to_data(counts.T, is_flat))
    gene_indices = np.searchsorted(counts.indptr, entries, side="right") - 1
    means = np.exp(cells.log_depth[counts.indices[entries]] + genes.intercepts[gene_indices])
    probabilities = compute_outlier_probabilities(data[entries], means, DISPERSIONS[-1])
    data[entries] -= (data[entries] > 2 + 2 * means) * probabilities * (data[entries] - 1)
    return replace_data(counts.T, data).T


def _compute_weighted_totals(
    counts: sparse.csc_array,
    cells: Parameters,
    genes: Parameters,
    is_flat: np.ndarray,
    likelihood: Likelihood,
    offsets: Offsets,
    labels: np.ndarray,
) -> np.ndarray:
    """Return observed and expected totals of shape `(2, n_labels, n_genes)`, weighting counts by their information.

    The totals are treated as Poisson, which requires that the variance of a score equals its weight. Under dropout it
    is up to twice as large for a rare gene, because a detection is evidence both of a molecule and of less dropout.
    As in a quasi-Poisson test, a flat gene's totals are then divided by its Pearson dispersion, or its Bayes factor
    would be too high and sampling error would give it offsets.
    """
    # Sorting the cells by label makes each total a sum over a slice.
    order = np.argsort(labels, kind="stable")
    label_starts = np.searchsorted(labels[order], np.arange(labels.max() + 1))
    new_rows = np.argsort(order).astype(np.int32).take(counts.indices)
    counts = sparse.csc_array((counts.data, new_rows, counts.indptr), counts.shape)
    cells = cells.take(order)
    offsets = offsets.take_cells(order)

    def process_block(block: slice) -> np.ndarray:
        scores, weights = compute_derivatives(counts, block, genes, cells, likelihood, offsets, damped=False)
        score_totals = np.add.reduceat(scores, label_starts, axis=1).T
        weight_totals = np.add.reduceat(weights, label_starts, axis=1).T
        totals = np.array([score_totals + weight_totals, weight_totals]).clip(min=0)
        if likelihood.has_dropout:
            pearson_dispersions = np.vecdot(scores, scores) / (weights.sum(axis=1) + np.float32(1e-30))
            totals /= np.where(is_flat[block], np.maximum(pearson_dispersions, 1), 1)
        return totals

    n_cells, n_genes = counts.shape
    return np.concatenate(thread_map(process_block, make_row_blocks(n_genes, n_cells)), axis=2)


def _select_patterns(totals: np.ndarray, is_flat: np.ndarray) -> np.ndarray:
    """Return the ratios of highly expressed genes to a flat gene, with shape `(n_patterns, n_labels)`.

    The genes are evenly spaced in their Kullback-Leibler divergence from a flat gene.
    """
    pattern_totals = totals[:, ~is_flat & (totals.sum(axis=0) >= _MIN_PATTERN_COUNT)].T
    label_fractions = np.maximum(totals.sum(axis=1) / totals.sum(), 1e-12)
    gene_totals = pattern_totals.sum(axis=1, keepdims=True)
    ratios = (pattern_totals / label_fractions + _PATTERN_PSEUDOCOUNT) / (gene_totals + _PATTERN_PSEUDOCOUNT)
    divergences = (ratios * np.log(ratios)) @ label_fractions
    return ratios[select_evenly_spaced(np.argsort(divergences), _MAX_PATTERNS)]


def _compute_gamma_evidence(observed: np.ndarray, expected: np.ndarray, gene_totals: np.ndarray) -> np.ndarray:
    """Return each gene's log Bayes factor against ratios of 1: first for that null, then for each gamma shape."""
    is_nonzero = observed > 1e-3
    gene_indices = np.nonzero(is_nonzero)[1]
    counts = observed[is_nonzero]
    means = expected[is_nonzero]

    def evaluate_shape(shape: np.float32) -> np.ndarray:
        log_rising_factorials = special.gammaln(counts + float(shape)) - special.gammaln(float(shape))
        summands = log_rising_factorials - counts * np.log(shape + means)
        nonzero_sums = np.bincount(gene_indices, summands, len(gene_totals))
        return nonzero_sums - shape * np.log1p(expected / shape).sum(axis=0) + gene_totals

    return np.column_stack([np.zeros(len(gene_totals)), *thread_map(evaluate_shape, _GAMMA_SHAPES)])


def _compute_flat_gene_posterior(evidence: np.ndarray, gene_totals: np.ndarray) -> np.ndarray:
    """Return the posterior over the mixture components, set to the null for genes with a low Bayes factor."""
    posterior, prior = compute_grid_posterior(evidence, gene_totals)
    alternative_prior = prior[:, 1:] / prior[:, 1:].sum(axis=1, keepdims=True)
    # Both sides of the comparison are divided by exp(max_evidence) to avoid overflow.
    max_evidence = evidence.max(axis=1)
    bayes_factors = np.vecdot(np.exp(np.maximum(evidence[:, 1:] - max_evidence[:, None], -50)), alternative_prior)
    min_bayes_factors = np.exp(np.interp(gene_totals, _EVIDENCE_COUNTS, _MIN_LOG_BAYES_FACTORS) - max_evidence)
    posterior[bayes_factors < min_bayes_factors] = np.arange(evidence.shape[1]) == 0
    return posterior


def _average_ratios(
    posterior: np.ndarray, observed: np.ndarray, expected: np.ndarray, pattern_ratios: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the posterior mean ratios, given the contribution `pattern_ratios` of the patterns to them."""
    ratios = np.broadcast_to(posterior[:, 0], observed.shape) + pattern_ratios
    for component, shape in enumerate(_GAMMA_SHAPES, start=1):
        ratios += posterior[:, component] * (observed + shape) / (expected + shape)
    return ratios


def _estimate_variable_gene_ratios(
    observed: np.ndarray, expected: np.ndarray, gene_totals: np.ndarray, evidence: np.ndarray, distinctness: float
) -> np.ndarray:
    """Return the posterior mean ratios of genes with loadings. `evidence` is overwritten."""
    shapes = np.append(1e9, _GAMMA_SHAPES)  # The null is the limit of a large shape.
    evidence[:, shapes * distinctness**2 > _MAX_DISTINCT_SHAPE] = -np.inf
    posterior, _ = compute_grid_posterior(evidence, gene_totals)
    return _average_ratios(posterior.astype(np.float32), observed, expected)


def _estimate_flat_gene_ratios(
    observed: np.ndarray, expected: np.ndarray, gene_totals: np.ndarray, evidence: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Return the posterior mean ratios of flat genes, whose prior also includes `patterns`."""
    patterns = patterns.astype(np.float32)
    # Dividing a pattern by its normalizer preserves the gene's total.
    normalizers = (expected.T @ patterns.T + 1e-30) / gene_totals[:, None] + 1e-30
    pattern_evidence = observed.T @ np.log(patterns.T) - gene_totals[:, None] * np.log(normalizers)
    posterior = _compute_flat_gene_posterior(np.hstack([evidence, pattern_evidence], dtype=np.float32), gene_totals)
    pattern_ratios = patterns.T @ (posterior[:, evidence.shape[1] :] / normalizers).T
    return _average_ratios(posterior, observed, expected, pattern_ratios)


def _estimate_offsets(
    observed: np.ndarray, expected: np.ndarray, is_flat: np.ndarray, totals: np.ndarray, distinctness: float
) -> np.ndarray:
    """Return the log of each posterior mean ratio, rescaled to preserve each gene's total.

    All matrices have shape `(n_labels, n_genes)`. `observed` and `expected` are weighted, and `totals` is unweighted.
    """
    gene_totals = observed.sum(axis=0) + np.float32(1e-10)
    rescaled = expected * (gene_totals / (expected.sum(axis=0) + np.float32(1e-30)))
    evidence = _compute_gamma_evidence(observed, rescaled, gene_totals)

    ratios = np.ones_like(observed)
    varies = ~is_flat
    if varies.any():
        ratios[:, varies] = _estimate_variable_gene_ratios(
            observed[:, varies], rescaled[:, varies], gene_totals[varies], evidence[varies], distinctness
        )
    if is_flat.any():
        patterns = _select_patterns(totals, is_flat)
        ratios[:, is_flat] = _estimate_flat_gene_ratios(
            observed[:, is_flat], rescaled[:, is_flat], gene_totals[is_flat], evidence[is_flat], patterns
        )
    ratios = np.maximum(ratios, _MIN_RATIO)
    ratios[:, is_flat & (ratios.max(axis=0) < _MIN_FOLD_CHANGE * ratios.min(axis=0))] = 1
    return np.log(ratios * (gene_totals / ((ratios * expected).sum(axis=0) + np.float32(1e-10))))


def _estimate_thresholds(
    counts: sparse.csc_array, cells: Parameters, genes: Parameters, likelihood: Likelihood, offsets: Offsets
) -> np.ndarray:
    """Return each gene's maximum likelihood threshold, or `_NO_THRESHOLD` if the likelihood increases too little."""
    thresholds = np.full(counts.shape[1], _NO_THRESHOLD)
    # Overfitting by the loadings alone can increase the log-likelihood by half their number.
    min_increase = 5 + cells.coordinates.shape[1] / 2
    is_variable = genes.loadings**2 @ cells.regressors.var(axis=0) > _MIN_LOG_MEAN_STD**2
    # The increase is at most the expected count below the threshold, which is a small part of the gene's total.
    candidate_genes = np.flatnonzero(is_variable & (np.diff(counts.indptr) > 4 * min_increase))
    counts = counts[:, candidate_genes]
    genes = genes.take(candidate_genes)
    offsets = Offsets(offsets.table[:, candidate_genes], offsets.rows)
    distances = _THRESHOLD_STEP * np.arange(_N_THRESHOLDS)
    # The change of the log mean in each bin of cells (rows) under each candidate threshold (columns).
    changes = -_HINGE_SLOPE * np.maximum(distances[:, None] + _THRESHOLD_STEP / 2 - distances, 0)

    def process_block(block: slice) -> None:
        scores, weights = compute_derivatives(counts, block, genes, cells, likelihood, offsets, damped=False)
        log_fractions = genes.coordinates[block, 1:] @ cells.coordinates[:, 1:].T
        offsets.add_to(log_fractions, block, genes_as_rows=True)
        expressed_levels = np.vecdot(log_fractions, weights) / (weights.sum(axis=1) + 1e-30)
        positions = (expressed_levels[:, None] + _THRESHOLD_STEP - log_fractions) / _THRESHOLD_STEP
        bins = np.clip(positions, 0, _N_THRESHOLDS - 1).astype(np.int32)
        indptr = np.arange(len(bins) + 1) * bins.shape[1]
        expected = _sum_by_bin(weights.ravel(), bins.ravel(), indptr, _N_THRESHOLDS)
        observed = _sum_by_bin(scores.ravel(), bins.ravel(), indptr, _N_THRESHOLDS) + expected
        increases = (observed @ changes - expected @ np.expm1(changes))[:, 1:]
        best_thresholds = expressed_levels - distances[increases.argmax(axis=1)]
        is_significant = increases.max(axis=1) > min_increase
        thresholds[candidate_genes[block]] = np.where(is_significant, best_thresholds, _NO_THRESHOLD)

    n_cells, n_genes = counts.shape
    thread_map(process_block, make_row_blocks(n_genes, n_cells))
    return thresholds


def apply_thresholds(log_means: np.ndarray, log_depth: np.ndarray, thresholds: np.ndarray) -> None:
    """Apply each gene's hinge function in place to `log_means`, which has shape `(n_cells, n_genes)`."""
    genes = np.flatnonzero(thresholds > _NO_THRESHOLD)
    log_means[:, genes] -= _HINGE_SLOPE * np.maximum(thresholds[genes] + log_depth[:, None] - log_means[:, genes], 0)
