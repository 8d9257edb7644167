"""Loading of the reference cells to which a simulator is fitted."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._io import CountMatrix, Labels
from truecounts._stats import sample_capped, sum_rows, take_columns
from truecounts._utils import logger

# A few thousand cells determine a group's marginals and leading factors. With many groups, the total is the limit.
_MAX_CELLS_PER_GROUP = 2000
_MAX_TOTAL_CELLS = 16_000
_MIN_GROUP_CAP = 100

# One extreme count would raise its gene's mean, and so affect all simulated cells.
_OUTLIER_RATIO = 20  # The ratio of a gene's largest count to its second largest.
_MIN_OUTLIER_BASELINE = 5  # The second largest count is taken to be at least this.
_MIN_CELLS_FOR_OUTLIERS = 21


class ReferenceGroups(NamedTuple):
    """The reference cells of each group, subsampled if the group is large. Cells without counts are excluded."""

    names: list[str]
    sizes: np.ndarray  # The number of cells in each group, before subsampling.
    counts: list[sparse.csr_array]
    depths: list[np.ndarray]
    cell_indices: list[np.ndarray]  # The rows of the input that `counts` contains.
    group_codes: np.ndarray  # The group of every row of the input, or -1 for an excluded cell.
    var_names: pd.Index

    def split_by_group(self, cell_values: np.ndarray) -> list[np.ndarray]:
        """Return the rows of `cell_values`, which has one per input cell, that match each group's `counts`."""
        return [cell_values[indices] for indices in self.cell_indices]

    def apply_gene_weights(self, gene_weights: np.ndarray) -> Self:
        """Replace the depths by weighted totals, scaled to each group's mean depth.

        With the weights of the size factors, a gene that takes most of some cells' molecules does not set their depth.
        """
        depths = []
        for block, totals in zip(self.counts, self.depths, strict=True):
            size_factors = sum_rows(block, gene_weights)
            depths.append(np.maximum(size_factors * (totals.sum() / size_factors.sum()), 1e-9))
        return self._replace(depths=depths)


def load_reference_groups(
    counts: CountMatrix, groups: Labels | None, rng: np.random.Generator, *, has_samples: bool = False
) -> ReferenceGroups:
    """Load a subsample of each group into memory, as integer counts with outliers clipped.

    Parameters
    ----------
    counts
        The reference counts.
    groups
        Each cell's group, or None for a single group.
    rng
        The generator for subsampling, and for rounding fractional counts.
    has_samples
        Whether the groups will be subdivided into samples, which doubles the limit on cells per group.
    """
    codes, names = Labels(np.zeros(counts.shape[0], int), ["all"]) if groups is None else groups
    codes = np.where(counts.depth > 0, codes, -1)
    n_empty_cells = (codes < 0).sum()
    if n_empty_cells:
        logger.info(f"Excluding {n_empty_cells} cells without counts.")
    present_codes, sizes = np.unique(codes[codes >= 0], return_counts=True)

    max_cells = _choose_group_cap(sizes, 2 * _MAX_CELLS_PER_GROUP if has_samples else _MAX_CELLS_PER_GROUP)
    if sizes.max() > max_cells:
        logger.info(f"Fitting at most {max_cells:,} cells of each group.")
        cell_indices = sample_capped(codes, max_cells, rng)
    else:
        cell_indices = np.flatnonzero(codes >= 0)
    gene_indices = np.flatnonzero(counts.source.is_gene)
    matrix = take_columns(counts.take_integer_counts(cell_indices, rng), gene_indices)
    depths = counts.depth[cell_indices] - _clip_outlier_counts(matrix)

    group_names = [names[code] for code in present_codes]
    group_masks = [codes[cell_indices] == code for code in present_codes]
    group_counts = [matrix[mask] for mask in group_masks]
    for name, block in zip(group_names, group_counts, strict=True):
        if not block.nnz:
            raise ValueError(
                f"{counts.source.name} rounds to all zeros in the group {name!r}, so it does not contain counts. "
                "Pass raw counts with `layer` or `use_raw`."
            )
    return ReferenceGroups(
        names=group_names,
        sizes=sizes,
        counts=group_counts,
        depths=[np.maximum(depths[mask], 1e-9) for mask in group_masks],
        cell_indices=[cell_indices[mask] for mask in group_masks],
        group_codes=pd.Index(present_codes).get_indexer(codes),
        var_names=counts.var_names[gene_indices],
    )


def _choose_group_cap(group_sizes: np.ndarray, max_cap: int) -> int:
    """Return the largest limit on cells per group, in steps of 10, that keeps the total within `_MAX_TOTAL_CELLS`."""
    for cap in range(max_cap, _MIN_GROUP_CAP, -10):
        if np.minimum(group_sizes, cap).sum() <= _MAX_TOTAL_CELLS:
            return cap
    return _MIN_GROUP_CAP


def _clip_outlier_counts(counts: sparse.csr_array) -> np.ndarray:
    """Clip each gene's largest count to its second largest, in place, if it is an outlier.

    Returns the total that was removed from each cell.
    """
    n_cells, n_genes = counts.shape
    is_large = counts.data > _OUTLIER_RATIO * _MIN_OUTLIER_BASELINE
    is_candidate_gene = np.bincount(counts.indices[is_large], minlength=n_genes) > 0
    entries = np.flatnonzero(is_candidate_gene[counts.indices] & (counts.data > _MIN_OUTLIER_BASELINE))
    entries = entries[np.lexsort((-counts.data[entries], counts.indices[entries]))]  # By gene, then decreasing count.
    genes = counts.indices[entries]
    values = counts.data[entries]

    is_gene_maximum = genes != np.append(-1, genes[:-1])
    has_next_value = genes == np.append(genes[1:], -1)
    next_values = np.where(has_next_value, np.roll(values, -1), _MIN_OUTLIER_BASELINE)
    is_outlier = is_gene_maximum & (values > _OUTLIER_RATIO * next_values) & (n_cells >= _MIN_CELLS_FOR_OUTLIERS)
    counts.data[entries[is_outlier]] = next_values[is_outlier]
    cells = np.searchsorted(counts.indptr, entries[is_outlier], "right") - 1
    return np.bincount(cells, (values - next_values)[is_outlier], n_cells)


def compute_pooled_median(group_values: list[np.ndarray], group_weights: np.ndarray) -> np.floating:
    """Return the median of per-cell values over all groups, weighting each group regardless of its subsample size."""
    n_cells = [len(values) for values in group_values]
    cell_weights = np.repeat(group_weights / n_cells, n_cells)
    return np.quantile(np.concatenate(group_values), 0.5, weights=cell_weights, method="inverted_cdf")


class SampleTable(NamedTuple):
    """The samples of the reference data. A sample is one donor under one condition."""

    cell_samples: list[np.ndarray]  # For each group, the sample of each loaded cell.
    condition_codes: np.ndarray  # For each sample.
    donor_codes: np.ndarray  # For each sample.
    cell_counts: np.ndarray  # Samples x groups, before subsampling.
    condition_names: list[str]  # Empty if no conditions were given.
    cell_batches: list[np.ndarray]  # For each group, the batch of each loaded cell.
    batch_sizes: np.ndarray  # Samples x batches of cell counts, before subsampling.
    batch_cell_counts: np.ndarray  # Batches x groups, before subsampling.
    batch_names: list[str]  # Empty if no batches were given.
    sample_codes: np.ndarray  # The sample of every row of the input, or -1 for an excluded cell.

    @property
    def n_samples(self) -> int:
        """The number of samples, over all conditions."""
        return len(self.donor_codes)

    @property
    def is_paired(self) -> bool:
        """Whether any donor has more than one sample."""
        return len(set(self.donor_codes)) < self.n_samples


def build_sample_table(
    reference: ReferenceGroups, donors: Labels | None, conditions: Labels | None, batches: Labels | None
) -> SampleTable:
    """Return the samples that occur among the reference cells.

    Without `donors`, the cells of one condition in one batch are a sample.
    """
    n_cells = len(reference.group_codes)
    is_included = reference.group_codes >= 0
    label_columns = (conditions, batches if donors is None else donors, batches)
    cell_labels = np.column_stack(
        [np.zeros(n_cells, int) if labels is None else labels.codes for labels in label_columns]
    )
    sample_labels, sample_codes = np.unique(cell_labels[is_included, :2], axis=0, return_inverse=True)
    present_batches, batch_codes = np.unique(cell_labels[is_included, 2], return_inverse=True)
    group_codes = reference.group_codes[is_included]
    present_conditions, condition_codes = np.unique(sample_labels[:, 0], return_inverse=True)
    cell_samples = np.full(n_cells, -1)
    cell_samples[is_included] = sample_codes.ravel()
    cell_batches = np.full(n_cells, -1)
    cell_batches[is_included] = batch_codes
    return SampleTable(
        cell_samples=reference.split_by_group(cell_samples),
        condition_codes=condition_codes,
        donor_codes=np.arange(len(sample_labels)) if donors is None else sample_labels[:, 1],
        cell_counts=_count_pairs(sample_codes.ravel(), group_codes),
        condition_names=[] if conditions is None else [conditions.names[code] for code in present_conditions],
        cell_batches=reference.split_by_group(cell_batches),
        batch_sizes=_count_pairs(sample_codes.ravel(), batch_codes),
        batch_cell_counts=_count_pairs(batch_codes, group_codes),
        batch_names=[] if batches is None else [batches.names[code] for code in present_batches],
        sample_codes=cell_samples,
    )


def _count_pairs(row_codes: np.ndarray, column_codes: np.ndarray) -> np.ndarray:
    """Return the contingency table of two labelings."""
    return sparse.csr_array((np.ones(len(row_codes)), (row_codes, column_codes))).toarray()
