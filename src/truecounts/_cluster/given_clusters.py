"""The test of clusters that another method found: merge them until a dip in density separates all neighbors."""

from typing import NamedTuple

import numpy as np

from truecounts._integration import Alignment, find_corrected_batches, log_unaligned_batches
from truecounts._io import CountMatrix
from truecounts._io.annotations import Labels
from truecounts._stats import (
    compute_gene_moments,
    compute_pca,
    log_normalize,
    sample_capped,
)
from truecounts._utils import limit_blas_threads

from .cells import Cells
from .embedder import compute_principal_axes
from .features import LogTransform, rank_by_excess_variance
from .markers import find_split_markers
from .split_tests import N_TEST_COMPONENTS, MergedClusters, SplitTest, merge_until_distinct


def _compute_components(cells: Cells, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return the principal components of the 1,000 genes that vary most among `cells`, centered for depth."""
    means, variances = compute_gene_moments(
        log_normalize(cells.values, cells.size_factors / np.median(cells.size_factors))
    )
    if not variances.any():
        return np.zeros((cells.n_cells, 1), np.float32)
    genes = np.sort(rank_by_excess_variance(means, variances)[:1000])
    values, offset = LogTransform.fit(cells, genes).transform(cells)
    return compute_pca(values, rank, rng, n_iter=2, offset=offset).scores


class _PairEmbedder(NamedTuple):
    """The sampled cells, with their components before and after the alignment of their batches."""

    cells: Cells
    unaligned_embedding: np.ndarray
    embedding: np.ndarray

    def compute_components(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the components of the cells of two clusters, on their own genes and with their batches aligned."""
        cells = self.cells.take(indices)
        corrected = find_corrected_batches(self.unaligned_embedding[indices], self.embedding[indices], cells.batches)
        if len(corrected) < 2:
            return _compute_components(cells, N_TEST_COMPONENTS, rng)
        components = _compute_components(cells, 2 * N_TEST_COMPONENTS, rng)
        components = Alignment.fit(components, cells.batches, rng, corrected).transform(components, cells.batches)
        return components @ compute_principal_axes(components, N_TEST_COMPONENTS)


@limit_blas_threads()
def merge_given_clusters(
    counts: CountMatrix, labels: np.ndarray, rng: np.random.Generator, *, genes: np.ndarray | None, batches: Labels
) -> tuple[MergedClusters, np.ndarray]:
    """Return the tree over the clusters `labels`, and the markers of its merges. `genes` are the columns to use."""
    sizes = np.bincount(labels)
    indices = sample_capped(labels, max(40_000 // len(sizes), 300), rng)
    cells = Cells.from_block(counts.take(indices), batches.codes[indices], counts.gene_weights, genes)
    labels = labels[indices]
    unaligned_embedding = _compute_components(cells, min(20 + len(sizes), 50), rng)
    alignment = Alignment.fit(unaligned_embedding, cells.batches, rng)
    log_unaligned_batches(alignment.shifts.is_aligned, batches.codes, batches.names)
    embedding = alignment.transform(unaligned_embedding, cells.batches)
    weights = (sizes / np.bincount(labels))[labels]
    pair_embedder = _PairEmbedder(cells, unaligned_embedding, embedding)
    test = SplitTest(embedding, weights, int(rng.integers(2**63)), pair_embedder.compute_components)
    merged = merge_until_distinct(labels, test)
    return merged, find_split_markers(merged.tree, cells, labels, genes)
