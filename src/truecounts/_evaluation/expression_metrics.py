"""The errors and correlations between a result and its ground truth.

The block functions are defined at module level, so that a dask cluster can pickle them.
"""

from functools import partial

import numpy as np
from scipy import sparse

from truecounts._stats import correlate_columns, log_normalize, make_csr, replace_data, sum_rows, take_columns
from truecounts._utils import get_block_row_count, make_slices, require_memory, thread_map

from .measures import MATRIX_NORMS, compute_paired_spearman, compute_paired_sums, correlate_from_sums
from .paired_matrices import BlockTransform, PairedMatrices

_BYTES_PER_NONZERO = 24  # A float32 value and its index, and the copies made for ranking.
_RANKING_BLOCK_ENTRIES = 1 << 20
_BYTES_PER_GENE_PAIR = 32  # Four float64 genes x genes matrices.


def compute_squared_error(matrices: PairedMatrices) -> float:
    """Return the sum of squared differences of log10(x + 1)."""
    return matrices.sum(partial(_sum_block_errors, matrices.genes))


def compute_cell_correlations(matrices: PairedMatrices, method: str) -> np.ndarray:
    """Return each cell's `"pearson"` or `"spearman"` correlation with its true counts, on log10(x + 1)."""
    return np.concatenate(matrices.map(partial(_correlate_block_cells, matrices.genes, method)))


def compute_gene_correlations(matrices: PairedMatrices, method: str) -> np.ndarray:
    """Return each gene's `"pearson"` or `"spearman"` correlation with its true counts, on log10(x + 1)."""
    if method == "pearson":
        return correlate_from_sums(matrices.sum(partial(_sum_block_moments, matrices.genes)))
    result, truth = _load_matrices(matrices, partial(_to_float32, matrices.genes))  # A logarithm changes no rank.
    result = result.tocsc()
    truth = truth.tocsc()
    n_cells, n_genes = result.shape
    gene_blocks = make_slices(n_genes, get_block_row_count(n_cells, _RANKING_BLOCK_ENTRIES, 1))
    correlations = thread_map(lambda genes: compute_paired_spearman(result[:, genes], truth[:, genes]), gene_blocks)
    return np.concatenate(correlations)


def compute_coexpression_error(matrices: PairedMatrices, method: str, norm: str) -> float:
    """Return one of the `MATRIX_NORMS` of the difference between the gene correlation matrices, on log(CPM + 1)."""
    result, truth = _load_matrices(
        matrices, partial(_to_log_cpm, matrices.genes), extra_bytes=_BYTES_PER_GENE_PAIR * len(matrices.genes) ** 2
    )
    difference = correlate_columns(result, method) - correlate_columns(truth, method)
    return float(MATRIX_NORMS[norm](difference))


def _to_float32(genes: np.ndarray, counts: sparse.csr_array) -> sparse.csr_array:
    return take_columns(replace_data(counts, counts.data), genes)


def _to_log10(genes: np.ndarray, counts: sparse.csr_array) -> sparse.csr_array:
    counts = take_columns(counts, genes)
    # `log1p` is slower, and its relative accuracy near zero does not affect these sums.
    return make_csr(np.log(counts.data + 1) / np.log(10), counts.indices, counts.indptr, counts.shape)


def _to_log_cpm(genes: np.ndarray, counts: sparse.csr_array) -> sparse.csr_array:
    return log_normalize(_to_float32(genes, counts), sum_rows(counts) / 1e6)


def _sum_block_errors(genes: np.ndarray, counts: sparse.csr_array, true_counts: sparse.csr_array) -> float:
    return float(np.square((_to_log10(genes, counts) - _to_log10(genes, true_counts)).data).sum())


def _correlate_block_cells(
    genes: np.ndarray, method: str, counts: sparse.csr_array, true_counts: sparse.csr_array
) -> np.ndarray:
    if method == "spearman":
        return compute_paired_spearman(take_columns(counts, genes).T, take_columns(true_counts, genes).T)
    return correlate_from_sums(compute_paired_sums(_to_log10(genes, counts).T, _to_log10(genes, true_counts).T))


def _sum_block_moments(genes: np.ndarray, counts: sparse.csr_array, true_counts: sparse.csr_array) -> np.ndarray:
    return compute_paired_sums(_to_log10(genes, counts), _to_log10(genes, true_counts))


def _load_matrices(
    matrices: PairedMatrices, transform: BlockTransform, extra_bytes: int = 0
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Load both transformed matrices into memory, if they fit together with `extra_bytes`."""
    require_memory(
        _BYTES_PER_NONZERO * matrices.count_nonzero() + extra_bytes,
        f"Comparing {len(matrices.genes):,} genes in all cells",
        "Select fewer genes with `mask_var`.",
    )
    return matrices.stack(transform)
