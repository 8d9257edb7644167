"""Gene modules: communities in the graph of significant pairs, refined by testing every gene against each module."""

from functools import partial

import numpy as np
from scipy import special

from truecounts._io import CountMatrix
from truecounts._io.size_factors import estimate_size_factors
from truecounts._stats import (
    compute_gene_moments,
    compute_group_means,
    compute_size_factors,
    log_normalize,
    make_indicator_matrix,
    multiply_sparse_dense,
    relabel_by_size,
    take_columns,
)
from truecounts._stats.depth import ExpectedLogExpression
from truecounts._stats.graph import run_leiden

from .loadings import estimate_module_loadings
from .significance import find_significant_pairs

_MEMBERSHIP_ALPHA = 0.05  # Before the Bonferroni correction for the number of genes.
# A member's score must also reach this fraction of its module's median score, because with many cells every gene is
# significantly correlated with some module.
_MIN_RELATIVE_SCORE = 0.25
_MIN_LOADING_ZSCORE = 2.5
_MIN_INTERMEDIATE_GENES = 3  # `min_genes` applies only after the refinement, during which a module can grow.
_REFINEMENT_ITERATIONS = 4


def _find_initial_modules(zscores: np.ndarray, n_cells: float, rng: np.random.Generator) -> np.ndarray:
    """Return the Leiden communities of the graph of pairs that are significant or load on the same module.

    The loadings reveal modules that are too weak for any single pair to be significant.
    """
    n_genes = len(zscores)
    loadings, error_variances = estimate_module_loadings(zscores, n_cells)
    loadings *= np.abs(loadings) > _MIN_LOADING_ZSCORE * np.sqrt(error_variances)
    weights = np.maximum(zscores * find_significant_pairs(zscores), np.minimum(loadings @ loadings.T, zscores))
    weights = np.triu(weights, 1)
    edges = np.argwhere(weights > 0)
    if not len(edges):
        return np.arange(n_genes)
    return run_leiden(edges, weights[weights > 0], n_genes, [1.0], rng)[:, 0].astype(int)


def _drop_small_modules(labels: np.ndarray, min_genes: int) -> np.ndarray:
    """Relabel the modules by decreasing size, with -1 for the genes of modules smaller than `min_genes`."""
    module_sizes = np.bincount(labels + 1)[labels + 1]
    retained_mask = (labels >= 0) & (module_sizes >= min_genes)
    new_labels = np.full(len(labels), -1)
    new_labels[retained_mask] = relabel_by_size(labels[retained_mask])
    return new_labels


def _reassign_genes(labels: np.ndarray, zscores: np.ndarray, n_cells: float) -> np.ndarray:
    """Return each gene's highest-scoring module, or -1 if the score is too low.

    The score is the standardized sum of the gene's z-scores with the module's other members.
    """
    n_modules = labels.max() + 1
    indicators = (labels[:, None] == np.arange(n_modules)).astype(np.float32)
    zscore_sums = zscores @ indicators
    n_other_members = indicators.sum(axis=0) - indicators
    # The residuals of two members correlate by about z / √n_cells, and so do another gene's z-scores with them.
    covariance_sums = np.maximum(np.vecdot(indicators.T, zscore_sums.T), 0) / np.sqrt(n_cells)
    scores = zscore_sums / np.sqrt(n_other_members + covariance_sums + 1e-9)
    median_scores = np.array([np.median(scores[labels == module, module]) for module in range(n_modules)])
    best_modules = scores.argmax(axis=1)
    critical_score = -special.ndtri(_MEMBERSHIP_ALPHA / len(labels)) - 0.3
    min_scores = np.maximum(critical_score, _MIN_RELATIVE_SCORE * median_scores[best_modules])
    return np.where(scores.max(axis=1) > min_scores, best_modules, -1)


def assign_modules(zscores: np.ndarray, n_cells: float, min_genes: int, rng: np.random.Generator) -> np.ndarray:
    """Return each gene's module, numbered by decreasing size, or -1 for a gene that belongs to none.

    Parameters
    ----------
    zscores
        Array of shape `(n_genes, n_genes)` with a zero diagonal.
    n_cells
        The effective number of cells that the z-scores were computed from.
    min_genes
        The minimum size of a module.
    rng
        Seeds the Leiden algorithm.
    """
    min_intermediate_genes = min(min_genes, _MIN_INTERMEDIATE_GENES)
    labels = _drop_small_modules(_find_initial_modules(zscores, n_cells, rng), min_intermediate_genes)
    for _ in range(_REFINEMENT_ITERATIONS):
        if labels.max() < 0:
            break
        labels = _drop_small_modules(_reassign_genes(labels, zscores, n_cells), min_intermediate_genes)
    return _drop_small_modules(labels, min_genes)


def compute_member_strengths(correlations: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each gene with `labels >= 0`, its mean correlation with the other members of its module."""
    is_member = labels >= 0
    is_same_module = (labels[:, None] == labels) & is_member
    np.fill_diagonal(is_same_module, False)
    return (correlations * is_same_module).sum(axis=1)[is_member] / is_same_module.sum(axis=1)[is_member]


def compute_module_scores(
    counts: CountMatrix, columns: np.ndarray, labels: np.ndarray, batches: np.ndarray
) -> np.ndarray:
    """Return the mean standardized log expression of each module's genes, cells x modules, centered in each batch.

    The log expression that is expected at the cell's depth is subtracted, so that shallow cells do not score lower.

    Parameters
    ----------
    counts
        The counts, cells x genes.
    columns
        The columns of `counts` that belong to a module, of shape `(n_members,)`.
    labels
        Their modules, of shape `(n_members,)`.
    batches
        Each cell's batch, of shape `(n_cells,)`.
    """
    member_counts = counts.stack(partial(take_columns, columns=columns))
    size_factors = compute_size_factors(estimate_size_factors(counts).values)
    log_expression = log_normalize(member_counts, size_factors)
    _, variances = compute_gene_moments(log_expression)
    gene_weights = np.maximum(variances, 1e-12) ** -0.5 / np.bincount(labels)[labels]
    loadings = make_indicator_matrix(labels).toarray() * gene_weights[:, None]
    expected = ExpectedLogExpression.fit(member_counts, size_factors, np.arange(len(columns))).predict(size_factors)
    scores = multiply_sparse_dense(log_expression, loadings) - expected.left @ (expected.right @ loadings)
    return (scores - compute_group_means(scores, batches)[batches]).astype(np.float32)
