"""Spearman's and Kendall's correlations within groups of cells.

Each estimator reads `matrix[:, columns]`. `groups` contains each cell's group, which is negative for an excluded cell.
A rank depends on all cells of a group, so the selected genes are loaded into memory as a sparse matrix.
"""

from functools import partial

import numpy as np
from scipy import sparse

from truecounts._io import BlockMatrix
from truecounts._stats import compute_midranks, stack_rows
from truecounts._utils import kernel, require_memory, thread_imap, track_progress

from .blocks import BlockReader, subset_block
from .observed import compute_pearson, compute_standardized_products
from .pairwise import Correlations, build_symmetric_matrices

_BYTES_PER_NONZERO = 48  # The values and their ranks, each in CSR and in CSC format.
_MAX_KENDALL_OPERATIONS = 5e10  # One operation processes one nonzero value for one pair of genes.


def _count_block_nonzeros(columns: np.ndarray, block: sparse.csr_array, cell_mask: np.ndarray) -> int:
    return int(subset_block(columns, block, cell_mask).nnz)


def _count_nonzeros(matrix: BlockReader, columns: np.ndarray, groups: np.ndarray) -> int:
    return matrix.sum(partial(_count_block_nonzeros, columns), groups >= 0)


def _rank_within_groups(
    matrix: BlockReader, columns: np.ndarray, groups: np.ndarray, n_nonzeros: int
) -> list[sparse.csc_array]:
    """Return the midranks of each group's cells, as one cells x genes matrix for each group."""
    require_memory(
        n_nonzeros * _BYTES_PER_NONZERO,
        f"Ranking {len(columns):,} genes",
        "Pass fewer genes in `mask_var`, or use method='latent' or 'pearson', which read one block at a time.",
    )
    values = matrix.stack(partial(subset_block, columns), groups >= 0)
    row_groups = groups[groups >= 0]
    return [compute_midranks(values[row_groups == group]) for group in range(row_groups.max() + 1)]


def _stack_ranks(group_ranks: list[sparse.csc_array], scales: np.ndarray) -> tuple[BlockMatrix, np.ndarray]:
    """Return the ranks of all groups in one matrix, each multiplied by its group's scale, and each row's group."""
    stacked = stack_rows([ranks.tocsr() * scale for ranks, scale in zip(group_ranks, scales, strict=True)])
    row_groups = np.repeat(np.arange(len(group_ranks)), [ranks.shape[0] for ranks in group_ranks])
    return BlockMatrix(stacked), row_groups


def compute_spearman(matrix: BlockReader, columns: np.ndarray, groups: np.ndarray) -> Correlations:
    """Return Pearson's correlation of each cell's quantile within its group."""
    group_ranks = _rank_within_groups(matrix, columns, groups, _count_nonzeros(matrix, columns, groups))
    group_sizes = np.array([ranks.shape[0] for ranks in group_ranks])
    quantiles, row_groups = _stack_ranks(group_ranks, 1 / (group_sizes + 1))
    return compute_pearson(quantiles, np.arange(len(columns)), row_groups)


@kernel
def _count_concordances(
    dense_ranks: np.ndarray, sign_sums: np.ndarray, cells: np.ndarray, ranks: np.ndarray, indptr: np.ndarray
) -> np.ndarray:
    """Return the number of concordant minus discordant pairs of cells, between one gene and each of several others.

    The pairs in which the other gene is zero in one cell add up to the `sign_sums` of its nonzero cells. The
    remaining pairs are counted with a Fenwick tree, after Knight (1966).

    Parameters
    ----------
    dense_ranks
        For the one gene, each cell's index among the distinct values.
    sign_sums
        For the one gene and each cell, the number of cells with a lower value minus the number with a higher value.
    cells, ranks, indptr
        The other genes in CSC format, with the nonzero entries of each gene sorted by rank.
    """
    n_distinct = dense_ranks.max() + 1
    concordances = np.zeros(len(indptr) - 1)
    fenwick_tree = np.zeros(n_distinct + 1, np.int64)
    tie_counts = np.zeros(n_distinct, np.int64)
    for other_gene in range(len(concordances)):
        fenwick_tree[:] = 0
        tie_counts[:] = 0
        total = 0
        next_entry = indptr[other_gene]
        for entry in range(indptr[other_gene], indptr[other_gene + 1]):
            # Insert the cells in which the other gene has a lower rank.
            while ranks[next_entry] < ranks[entry]:
                node = dense_ranks[cells[next_entry]]
                tie_counts[node] += 1
                # The lowest value is by far the most frequent, so it is counted only in `tie_counts`.
                while 0 < node < n_distinct:
                    fenwick_tree[node] += 1
                    node += node & -node
                next_entry += 1
            dense_rank = dense_ranks[cells[entry]]
            n_lower = tie_counts[0] if dense_rank else 0
            node = dense_rank - 1
            while node > 0:
                n_lower += fenwick_tree[node]
                node -= node & -node
            n_inserted = next_entry - indptr[other_gene]
            total += sign_sums[cells[entry]] + 2 * n_lower + tie_counts[dense_rank] - n_inserted
        concordances[other_gene] = total
    return concordances


def _accumulate_concordances(ranks: sparse.csc_array, weight: float, concordances: np.ndarray) -> None:
    """Add `weight` times one group's concordances to the upper triangle of `concordances`, diagonal included."""
    n_cells, n_genes = ranks.shape
    order = np.lexsort((ranks.data, np.repeat(np.arange(n_genes), np.diff(ranks.indptr))))
    cells = ranks.indices[order]
    sorted_ranks = ranks.data[order]
    indptr = ranks.indptr.astype(np.int64)

    def compute_row(gene: int) -> np.ndarray:
        entries = slice(indptr[gene], indptr[gene + 1])
        gene_ranks = np.zeros(n_cells)
        gene_ranks[cells[entries]] = sorted_ranks[entries]
        sign_sums = np.rint(2 * (gene_ranks - gene_ranks.mean())).astype(np.int64)
        _, dense_ranks = np.unique(gene_ranks, return_inverse=True)
        return _count_concordances(dense_ranks, sign_sums, cells, sorted_ranks, indptr[gene:])

    for gene, row in enumerate(track_progress(thread_imap(compute_row, range(n_genes)), "Kendall's tau", n_genes)):
        concordances[gene, gene:] += weight * row


def _sum_concordances(group_ranks: list[sparse.csc_array], group_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concordances, summed over the groups with weights `1 / group_sizes`, and their variance factors.

    The variance of a concordance under permutation, ties included, is the inner product of the two genes' columns in
    the factors, which have shape `(2 * n_groups, n_genes)` (Daniels 1944).
    """
    n_genes = group_ranks[0].shape[1]
    concordances = np.zeros((n_genes, n_genes))
    pair_factors, triple_factors = np.zeros((2, len(group_ranks), n_genes))
    for group, (ranks, n_cells) in enumerate(zip(group_ranks, group_sizes, strict=True)):
        previous_diagonal = concordances.diagonal().copy()
        _accumulate_concordances(ranks, 1 / n_cells, concordances)
        n_untied_pairs = (concordances.diagonal() - previous_diagonal) * n_cells
        squared_sign_sums = 4 * (ranks.power(2).sum(axis=0) - ranks.sum(axis=0) ** 2 / n_cells)
        n_ordered_pairs = max(n_cells * (n_cells - 1), 1)
        n_ordered_triples = max(n_cells * (n_cells - 1) * (n_cells - 2), 1)
        pair_factors[group] = n_untied_pairs * np.sqrt(2 / n_ordered_pairs) / n_cells
        triple_factors[group] = (squared_sign_sums - 2 * n_untied_pairs) / np.sqrt(n_ordered_triples) / n_cells
    concordances += np.triu(concordances, 1).T
    return concordances, np.vstack([pair_factors, triple_factors])


def compute_kendall(matrix: BlockReader, columns: np.ndarray, groups: np.ndarray) -> Correlations:
    """Return Kendall's tau-b over the pairs of cells within each group, with the groups weighted by their sizes."""
    n_genes = len(columns)
    n_nonzeros = _count_nonzeros(matrix, columns, groups)
    relative_cost = n_nonzeros * n_genes / 2 / _MAX_KENDALL_OPERATIONS
    if relative_cost > 1:
        raise ValueError(
            f"method='kendall' would take too long for {n_genes:,} genes with {n_nonzeros:,} nonzero values. "
            f"Pass at most {int(n_genes / relative_cost**0.5):,} genes in `mask_var`, or use method='spearman'."
        )
    group_ranks = _rank_within_groups(matrix, columns, groups, n_nonzeros)
    group_sizes = np.array([ranks.shape[0] for ranks in group_ranks], float)
    concordances, variance_factors = _sum_concordances(group_ranks, group_sizes)
    norms = np.sqrt(concordances.diagonal()) + 1e-30
    # To first order a concordance is a sum of products of ranks, so it has the skewness and kurtosis of that sum.
    scaled_ranks, row_groups = _stack_ranks(group_ranks, 1 / group_sizes)
    rank_products, is_variable = compute_standardized_products(scaled_ranks, np.arange(n_genes), row_groups)

    def compute_tile(tile_rows: slice, tile_columns: slice) -> tuple[np.ndarray, np.ndarray]:
        sums = concordances[tile_rows, tile_columns]
        variances = variance_factors[:, tile_rows].T @ variance_factors[:, tile_columns]
        variance_ratios = rank_products.compute_variances(tile_rows, tile_columns) / variances.clip(1e-30)
        zscores = rank_products.compute_zscores(sums * np.sqrt(variance_ratios), tile_rows, tile_columns)
        return sums / np.outer(norms[tile_rows], norms[tile_columns]), zscores

    estimates, zscores = build_symmetric_matrices(compute_tile, n_genes, n_matrices=2)
    return Correlations(estimates, zscores, is_variable)
