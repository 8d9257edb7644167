"""The size factors of a matrix, measured on all of the cell's genes even if the matrix has only some of them."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import sum_rows, take_columns
from truecounts._stats.depth import compute_fano_factors, compute_gene_weights, sum_depth_moments

from .count_matrix import CountMatrix, read_counts
from .source import match_names


class SizeFactors(NamedTuple):
    """Each cell's weighted total count, and the weight that each column of the matrix has in it."""

    values: np.ndarray
    gene_weights: np.ndarray


def read_unsubsetted_counts(counts: CountMatrix) -> tuple[CountMatrix, np.ndarray]:
    """Return `.raw` if `counts` is a subset of its genes, and otherwise `counts`, with the columns of `counts` in it.

    A total over variable genes depends on the cell type, since those genes were selected for that.
    """
    adata = counts.source.adata
    unchanged = counts, np.arange(counts.shape[1])
    if adata.raw is None or adata.raw.n_vars <= counts.shape[1]:
        return unchanged
    columns = match_names(counts.var_names, adata.raw.var_names)
    if columns.min() < 0:
        return unchanged
    try:
        raw_counts = read_counts(adata, use_raw=True)
    except ValueError:  # It contains no counts.
        return unchanged
    # The same measurements have zeros at the same entries, on any scale.
    n_mismatches = ((take_columns(raw_counts.probe_rows, columns) > 0) != (counts.probe_rows > 0)).nnz
    return unchanged if n_mismatches else (raw_counts, columns)


def _sum_weighted_counts(gene_weights: np.ndarray, block: sparse.csr_array) -> np.ndarray:
    return sum_rows(block, gene_weights)


def _sum_weighted_moments(
    gene_weights: np.ndarray, block: sparse.csr_array, cell_mask: np.ndarray
) -> tuple[np.ndarray, float, int]:
    """Return the depth moments around the weighted totals of the masked cells, their sum, and how many are positive."""
    totals = sum_rows(block, gene_weights) * cell_mask
    return sum_depth_moments(block, totals), totals.sum(), int(np.count_nonzero(totals))


def _estimate_gene_weights(counts: CountMatrix, initial_weights: np.ndarray, cell_mask: np.ndarray) -> np.ndarray:
    """Return the weights from the Fano factors around the totals that `initial_weights` give, in one pass."""
    moments, total_depth, n_cells = counts.sum(partial(_sum_weighted_moments, initial_weights), cell_mask)
    return compute_gene_weights(compute_fano_factors(moments, max(n_cells, 1), total_depth))


def estimate_size_factors(counts: CountMatrix, cell_mask: np.ndarray | None = None) -> SizeFactors:
    """Return the size factors of all cells, with the gene weights that suit the cells in `cell_mask`.

    The weights are reestimated once. Around the plain totals, a dominant gene inflates the Fano factors of all genes,
    but least of those that rise with it, which would then have too much weight.
    """
    counts, columns = read_unsubsetted_counts(counts)
    if cell_mask is None:
        cell_mask = np.ones(counts.shape[0], bool)
    if cell_mask.all():
        initial_weights = counts.gene_weights
    else:
        initial_weights = _estimate_gene_weights(counts, np.ones(counts.shape[1]), cell_mask)
    gene_weights = _estimate_gene_weights(counts, initial_weights, cell_mask)
    return SizeFactors(counts.stack(partial(_sum_weighted_counts, gene_weights)), gene_weights[columns])
