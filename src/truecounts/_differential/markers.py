"""Marker genes: rank the genes of each group against all other cells, in the layout of scanpy."""

from functools import partial

import numpy as np
from scipy import sparse, special, stats

from truecounts._io import CountMatrix, Labels
from truecounts._io.size_factors import estimate_size_factors
from truecounts._stats import compute_column_sums, replace_data, take_columns
from truecounts._stats.marker_scores import compute_marker_scores


def _sum_block(
    genes: np.ndarray,
    n_groups: int,
    n_batches: int,
    block: sparse.csr_array,
    labels: np.ndarray,
    batches: np.ndarray,
    size_factors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each group's totals and numbers of detections, and the column sums of the batches."""
    block = take_columns(block, genes)
    return (
        compute_column_sums(block, labels, n_groups=n_groups)[0],
        compute_column_sums(replace_data(block, np.ones(block.nnz)), labels, n_groups=n_groups)[0],
        compute_column_sums(block, batches, size_factors, n_groups=n_batches),
    )


def rank_markers(counts: CountMatrix, groups: Labels, batches: Labels, genes: np.ndarray) -> dict[str, np.ndarray]:
    """Test the columns `genes`, and return one record array for each statistic, with a field for each group.

    Labels and gene names occur only as field names and as values, which files store whatever characters they contain.
    """
    size_factors = estimate_size_factors(counts).values
    sum_block = partial(_sum_block, genes, len(groups.names), len(batches.names))
    totals, n_detections, batch_sums = counts.sum(sum_block, groups.codes, batches.codes, size_factors)
    zscores, log2_fold_changes = compute_marker_scores(totals, batch_sums, groups.codes, batches.codes, size_factors)

    pvalues = 2 * special.ndtr(-np.abs(zscores))
    group_sizes = np.bincount(groups.codes)[:, None]
    tables = {
        "names": np.broadcast_to(counts.var_names[genes].to_numpy(object), zscores.shape),
        "scores": zscores.astype(np.float32),
        "pvals": pvalues,
        "pvals_adj": stats.false_discovery_control(pvalues, axis=1).reshape(pvalues.shape),
        "logfoldchanges": log2_fold_changes.astype(np.float32),
        "pct_nz_group": n_detections / group_sizes,
        "pct_nz_reference": (n_detections.sum(axis=0) - n_detections) / (group_sizes.sum() - group_sizes),
    }
    order = np.argsort(-zscores, axis=1, kind="stable")
    return {
        statistic: np.rec.fromarrays(
            list(np.take_along_axis(table, order, axis=1)), dtype=[(name, table.dtype) for name in groups.names]
        )
        for statistic, table in tables.items()
    }
