"""The default clustering from end to end: read a sample, fit the nodes on it, and assign all cells in one pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._integration import Alignment, find_corrected_batches, log_unaligned_batches
from truecounts._io import BlockMatrix, CountMatrix
from truecounts._io.annotations import Labels
from truecounts._stats import relabel_by_size, sample_capped, sample_stratified, split_indices_by_label
from truecounts._utils import limit_blas_threads, logger

from .cells import Cells
from .consensus import compute_support
from .embedder import compute_principal_axes
from .markers import find_split_markers
from .node import ROOT_SIZE, Assignment, Node, NodeFit, RepresentationFitter, assign_cells, fit_node
from .representations import fit_count_representations, fit_embedding_representation
from .tree import Tree

# The cells that shape the tree are held in memory, at 8 bytes for each stored value.
MAX_SAMPLE_CELLS = 60_000
_MAX_SAMPLE_VALUES = 36_000_000
_MAX_DEPTH = 6


class Clustering(NamedTuple):
    """The tree, and the position of every cell in it."""

    tree: Tree
    support: np.ndarray  # Of each merge, among the runs of the node that made it.
    pvalues: np.ndarray
    n_default_clusters: int
    assignment: Assignment
    runs: np.ndarray  # Of the root. A cell outside its graph has the labels of a near neighbor.
    embedding: np.ndarray  # Of the root.
    structure_ratio: float
    noise_ratio: float
    markers: np.ndarray | None = None  # The result of `find_split_markers`.

    def get_labels(self, n_clusters: int | None = None) -> np.ndarray:
        """Return each cell's cluster at the default level or among `n_clusters`, numbered by decreasing size."""
        return relabel_by_size(self.tree.cut_into(n_clusters or self.n_default_clusters)[self.assignment.leaves])


def _exclude_low_count_cells(counts: CountMatrix, mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the cells that have too few counts to be told apart, and log them.

    The threshold is 3% of the depth of the median molecule's cell, within 10 to 200 counts, but at most half of it.
    """
    depth = counts.depth[mask]
    if not depth.any():
        raise ValueError("The cells that `restrict_to` selects have no counts. Select other cells.")
    typical_depth = np.quantile(depth, 0.5, weights=depth, method="inverted_cdf")
    min_counts = min(np.clip(0.03 * typical_depth, 10, 200), typical_depth / 2)
    excluded = counts.source.adata.obs_names[mask & (counts.depth < min_counts)]
    if len(excluded):
        logger.info(
            f"{len(excluded):,} cells, such as {list(excluded[:3])}, have fewer than "
            f"{np.ceil(min_counts):.0f} counts. They get labels, but do not shape the clusters."
        )
    return mask & (counts.depth >= min_counts)


def _sample_distinct_cells(row_hashes: np.ndarray, mask: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `size` increasing indices within `mask`. Duplicated cells count once."""
    indices = np.flatnonzero(mask)
    strata = np.full(len(mask), -1)
    strata[indices[np.unique(row_hashes[indices], return_index=True)[1]]] = 0
    return sample_stratified(strata, size, rng)


def _fit_root(
    read_cells: Callable[[np.ndarray], Cells],
    indices: np.ndarray,
    fit_representations: RepresentationFitter,
    batches: Labels,
    cell_mask: np.ndarray,
    max_depth: int,
    rng: np.random.Generator,
) -> tuple[NodeFit, Cells]:
    """Return the root that is fitted to the cells at `indices`, and those cells."""
    corrected_batches = None
    if np.ptp(batches.codes[indices]) and not cell_mask.all():
        # The selected cells may be of one type, so the evidence for batch effects comes from the other cells too.
        sample = sample_capped(cell_mask.astype(int), ROOT_SIZE.max_graph_cells // 2, rng)
        cells = read_cells(sample)
        scores = fit_representations(cells.mask_batches(None), ROOT_SIZE.rank, rng, True).transform(cells)
        aligned_scores = Alignment.fit(scores, cells.batches, rng).transform(scores, cells.batches)
        is_selected = cell_mask[sample]
        found = find_corrected_batches(scores[is_selected], aligned_scores[is_selected], cells.batches[is_selected])
        corrected_batches = found if len(found) > 1 else None
    cells = read_cells(indices)
    root = fit_node(
        cells, fit_representations, rng, is_root=True, max_depth=max_depth, corrected_batches=corrected_batches
    )
    assert root is not None
    log_unaligned_batches(root.node.embedder.alignment.shifts.is_aligned, batches.codes[cell_mask], batches.names)
    return root, cells


def _assign_block(
    root: NodeFit,
    gene_weights: np.ndarray | None,
    genes: np.ndarray | None,
    block: sparse.csr_array,
    batches: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the embedding and the runs of a block of cells, and then the fields of their `Assignment`."""
    cells = Cells.from_block(block, batches, gene_weights, genes)
    embedding = root.node.embedder.transform(cells)
    return embedding, root.predict_runs(embedding), *assign_cells(root.node, cells, embedding)


def _list_merges(node: Node, first_leaf: int) -> np.ndarray:
    """Return the merges of `node` and all nodes below it, children first: target, source, height, support, p-value."""
    first_leaves = first_leaf + node.first_leaves
    below = [_list_merges(child, leaf) for child, leaf in zip(node.children, first_leaves, strict=False) if child]
    # The merges of a pruned tree need not keep its first cluster as the target, so the lower leaf is made the target.
    subtree_leaves = first_leaves[:-1].copy()
    pairs = np.empty((len(node.tree.merges), 2))
    for merge, (target, source) in enumerate(node.tree.merges):
        pairs[merge] = sorted(subtree_leaves[[target, source]])
        subtree_leaves[target] = pairs[merge, 0]
    return np.vstack([*below, np.column_stack([pairs, node.tree.heights, node.support, node.pvalues])])


def _assemble_clustering(root: NodeFit, blocks: list[tuple[np.ndarray, ...]], mask: np.ndarray) -> Clustering:
    """Join the results of `_assign_block`, and the trees of all nodes into one whose top merges are the root's.

    The runs of different nodes are not comparable, so a lower merge's height also depends on the support that it has
    among the root's runs.
    """
    embedding, runs, *fields = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    assignment = Assignment(*fields)
    table = _list_merges(root.node, 0)
    tree = Tree(table[:, :2].astype(int), table[:, 2])
    is_lower = np.arange(len(table)) < len(table) - len(root.node.tree.merges)
    lower_heights = np.sqrt(
        compute_support(tree, runs[mask], assignment.leaves[mask]).clip(0, 1) * tree.heights.clip(0, 1)
    )
    heights = tree.propagate_max(
        np.where(is_lower, lower_heights * root.node.tree.heights.min(initial=1), tree.heights)
    )
    order = np.argsort(heights, kind="stable")
    return Clustering(
        Tree(tree.merges[order], heights[order]),
        table[order, 3],
        table[order, 4],
        len(root.node.children) if root.has_structure else 1,
        assignment,
        runs,
        embedding,
        root.node.embedder.representations.structure_ratio,
        root.node.embedder.representations.noise_ratio,
    )


@limit_blas_threads()
def cluster_counts(
    counts: CountMatrix,
    rng: np.random.Generator,
    *,
    genes: np.ndarray | None = None,
    batches: Labels | None = None,
    cell_mask: np.ndarray | None = None,
    min_leaves: int = 1,
    default_level_only: bool = False,
) -> Clustering:
    """Cluster cells by their counts, in two passes over the matrix.

    Parameters
    ----------
    counts
        The counts of all cells.
    rng
        Draws the samples, and seeds each node.
    genes
        The increasing indices of the columns to use. By default, all.
    batches
        The batches to align. By default, one batch.
    cell_mask
        The cells to cluster. By default, all. The others are assigned too, but do not shape the tree.
    min_leaves
        If the tree has fewer leaves, they are bisected until there are this many.
    default_level_only
        Whether to omit the finer levels and the markers. The default level is the same either way.
    """
    n_cells = counts.shape[0]
    batches = Labels(np.zeros(n_cells, np.intp), ["all"]) if batches is None else batches
    cell_mask = np.ones(n_cells, bool) if cell_mask is None else cell_mask
    is_informative = _exclude_low_count_cells(counts, cell_mask)
    max_cells_by_memory = _MAX_SAMPLE_VALUES / counts.n_detected[is_informative].mean()
    sample_size = int(np.clip(max_cells_by_memory, ROOT_SIZE.max_fit_cells, MAX_SAMPLE_CELLS))
    indices = _sample_distinct_cells(counts.row_hashes, is_informative, sample_size, rng)

    def read_cells(indices: np.ndarray) -> Cells:
        return Cells.from_block(counts.take(indices), batches.codes[indices], counts.gene_weights, genes)

    max_depth = 0 if default_level_only else _MAX_DEPTH
    root, cells = _fit_root(read_cells, indices, fit_count_representations, batches, cell_mask, max_depth, rng)
    blocks = counts.enlarge_blocks().map(
        partial(_assign_block, root, counts.gene_weights, genes), batches.codes, description="Assigning"
    )
    clustering = _assemble_clustering(root, blocks, cell_mask)
    if default_level_only:
        return clustering
    clustering = _split_leaves(clustering, cell_mask, min_leaves)
    markers = find_split_markers(clustering.tree, cells, clustering.assignment.leaves[indices], genes)
    return clustering._replace(markers=markers)


@limit_blas_threads()
def cluster_embedding(
    embedding: np.ndarray, rng: np.random.Generator, *, batches: Labels, cell_mask: np.ndarray, min_leaves: int
) -> Clustering:
    """Cluster cells by a user's embedding, with the parameters of `cluster_counts`."""
    row_hashes = pd.util.hash_pandas_object(pd.DataFrame(embedding), index=False).to_numpy()
    indices = _sample_distinct_cells(row_hashes, cell_mask, MAX_SAMPLE_CELLS, rng)
    matrix = BlockMatrix(embedding - embedding[indices].mean(axis=0))

    def read_cells(indices: np.ndarray) -> Cells:
        return Cells.from_block(matrix.take(indices), batches.codes[indices], None, None)

    root, _ = _fit_root(read_cells, indices, fit_embedding_representation, batches, cell_mask, _MAX_DEPTH, rng)
    blocks = matrix.map(partial(_assign_block, root, None, None), batches.codes, description="Assigning")
    clustering = _assemble_clustering(root, blocks, cell_mask)
    return _split_leaves(clustering, cell_mask, min_leaves)


def _bisect(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the largest reduction of scatter by a threshold on the principal axis, and the indices beyond it."""
    n_cells = len(coordinates)
    if n_cells < 2:
        return -1, np.empty(0, int)
    positions = (coordinates - coordinates.mean(axis=0)) @ compute_principal_axes(coordinates, 1)[:, 0]
    order = np.argsort(positions, kind="stable")
    sizes = np.arange(1, n_cells)
    gains = np.cumsum(positions[order[:-1]], dtype=float) ** 2 * n_cells / sizes / (n_cells - sizes)
    return gains.max(), order[gains.argmax() + 1 :]


def _split_leaves(clustering: Clustering, cell_mask: np.ndarray, n_leaves: int) -> Clustering:
    """Bisect the leaf whose scatter that reduces most, until there are `n_leaves`.

    The new merges have a height and support of 0 and a p-value of 1. Only the cells in `cell_mask` are moved.
    """
    if n_leaves <= clustering.tree.n_leaves:
        return clustering
    leaves = clustering.assignment.leaves[cell_mask]
    embedding = clustering.embedding[cell_mask]
    bisections = {leaf: _bisect(embedding[cells]) for leaf, cells in enumerate(split_indices_by_label(leaves))}
    merges = []
    for new_leaf in range(clustering.tree.n_leaves, n_leaves):
        leaf = max(bisections, key=lambda leaf: bisections[leaf][0])
        leaves[np.flatnonzero(leaves == leaf)[bisections[leaf][1]]] = new_leaf
        bisections |= {part: _bisect(embedding[leaves == part]) for part in (leaf, new_leaf)}
        merges.append((leaf, new_leaf))
    all_leaves = clustering.assignment.leaves.copy()
    all_leaves[cell_mask] = leaves
    padding = (len(merges), 0)
    return clustering._replace(
        tree=Tree(
            np.vstack([np.array(merges[::-1], int).reshape(-1, 2), clustering.tree.merges]),
            np.pad(clustering.tree.heights, padding),
        ),
        support=np.pad(clustering.support, padding),
        pvalues=np.pad(clustering.pvalues, padding, constant_values=1),
        assignment=clustering.assignment._replace(leaves=all_leaves),
    )
