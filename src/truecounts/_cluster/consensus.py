"""The consensus of many partitions. `runs` has shape `(n_cells, n_runs)`, and each column is one partition.

The co-association of two cells is the fraction of runs that assign them to the same community. It is only ever
averaged over groups of cells, so no matrix of all pairs of cells is formed.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from truecounts._stats import (
    compute_group_means,
    make_indicator_matrix,
    multiply_sparse_dense,
    normalize_rows,
    relabel_by_size,
)
from truecounts._stats.graph import build_snn_graph, run_leiden
from truecounts._utils import make_slices, thread_map

from .discriminant import refine_labels
from .tree import Tree

_MIN_CLUSTER_SIZE = 3  # In a study of one plate, that is several percent of the cells.
_RESOLUTIONS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_N_NEIGHBORS = 10
_MAX_PATTERNS = 1000  # Average linkage takes quadratic time in them.
_LEAF_HEIGHT = 0.3
_ANGLE_WEIGHT = 0.2  # Of the angle between two clusters in their distance. It orders clusters that no run merges.


def run_partitions(embeddings: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return the Leiden communities of each embedding's neighbor graph at each resolution."""
    n_cells = len(embeddings[0])
    n_neighbors = min(_N_NEIGHBORS, max(n_cells // 4, 2))  # Among few cells, more would connect all clusters.

    def partition_embedding(job: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
        embedding, job_rng = job
        return run_leiden(
            *build_snn_graph(embedding, n_neighbors), n_cells, _RESOLUTIONS, job_rng, alternate_merging=True
        )

    return np.hstack(thread_map(partition_embedding, zip(embeddings, rng.spawn(len(embeddings)), strict=True)))


def _compute_community_fractions(runs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the fraction of each cluster's cells in each community, with the communities of all runs side by side."""
    sizes = np.bincount(labels)
    tables = []
    for run in runs.T:
        n_communities = int(run.max()) + 1
        pair_codes = labels.astype(np.intp) * n_communities + run
        tables.append(np.bincount(pair_codes, minlength=len(sizes) * n_communities).reshape(-1, n_communities))
    return np.hstack(tables) / np.maximum(sizes, 1)[:, None]


def compute_run_distances(runs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one minus the mean co-association between the cells of each pair of clusters."""
    fractions = _compute_community_fractions(runs, labels)
    return 1 - fractions @ fractions.T / runs.shape[1]


def compute_support(tree: Tree, runs: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """Return one minus the mean co-association between the two subtrees of each merge."""
    distances = compute_run_distances(runs, leaves)
    sizes = np.bincount(leaves)
    return np.array(
        [
            np.average(distances[np.ix_(left, right)], weights=np.outer(sizes[left], sizes[right]))
            for left, right in tree.iter_subtrees()
        ]
    )


def compute_coassociation_margin(runs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each cell's mean co-association with its cluster, minus the highest with another, clipped to [0, 1].

    Another cluster counts in proportion to its size, up to a fifth of the size of the cell's cluster. A rare type that
    most runs miss therefore does not lower the margin of the large cluster beside it.
    """
    weights = _compute_community_fractions(runs, labels).T / runs.shape[1]
    n_communities = runs.max(axis=0) + 1
    sizes = np.bincount(labels)

    def process_block(rows: slice) -> np.ndarray:
        coassociation = multiply_sparse_dense(make_indicator_matrix(runs[rows], n_communities), weights)
        assigned = (np.arange(len(coassociation)), labels[rows])
        within = coassociation[assigned]
        coassociation[assigned] = 0
        coassociation *= np.minimum(5 * sizes / sizes[labels[rows], None], 1)
        return (within - coassociation.max(axis=1)).clip(0, 1)

    return np.concatenate(thread_map(process_block, make_slices(len(labels), 1 << 14)))


def group_by_pattern(runs: np.ndarray) -> np.ndarray:
    """Group the cells that no run separates. Beyond `_MAX_PATTERNS` groups, merge them by farthest-point clustering."""
    rows = np.ascontiguousarray(runs)
    row_keys = rows.view(np.dtype((np.void, rows.strides[0]))).ravel()
    _, first_cells, groups, sizes = np.unique(row_keys, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) <= _MAX_PATTERNS:
        return groups
    patterns = np.ascontiguousarray(rows[first_cells].T)
    distances = np.full(len(sizes), len(patterns) + 1)
    nearest_centers = np.zeros(len(sizes), int)
    for center in range(_MAX_PATTERNS):
        center_distances = (patterns != patterns[:, [(sizes * distances**2).argmax()]]).sum(axis=0)
        nearest_centers[center_distances < distances] = center
        distances = np.minimum(distances, center_distances)
    return nearest_centers[groups]


def build_consensus_tree(
    runs: np.ndarray, embedding: np.ndarray, groups: np.ndarray, angle_weight: float = _ANGLE_WEIGHT
) -> Tree:
    """Return the average linkage tree of `groups` of cells, by co-association and by angle in `embedding`."""
    directions = normalize_rows(compute_group_means(embedding, groups))
    chords = cdist(directions, directions)
    distances = compute_run_distances(runs, groups) + angle_weight * chords / max(chords.max(), 1e-30)
    return Tree.from_distances(distances, np.bincount(groups))


def _dissolve_small_clusters(embedding: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Relabel by size, and assign the cells of clusters below `_MIN_CLUSTER_SIZE` to the nearest other centroid."""
    labels = relabel_by_size(labels)
    n_retained = max(int((np.bincount(labels) >= _MIN_CLUSTER_SIZE).sum()), 1)
    is_dissolved = labels >= n_retained
    centroids = compute_group_means(embedding, labels)[:n_retained]
    labels[is_dissolved] = cdist(embedding[is_dissolved], centroids).argmin(axis=1)
    return labels


def find_consensus_leaves(runs: np.ndarray, embedding: np.ndarray, max_leaves: int) -> np.ndarray:
    """Return the finest stable clusters: the consensus cut at `_LEAF_HEIGHT` or into `max_leaves`, refined by LDA."""
    patterns = group_by_pattern(runs)
    tree = build_consensus_tree(runs, embedding, patterns)
    n_leaves = min(1 + int(np.sum(tree.heights > _LEAF_HEIGHT)), max_leaves)
    leaves = _dissolve_small_clusters(embedding, tree.cut_into(n_leaves)[patterns])
    return _dissolve_small_clusters(embedding, refine_labels(embedding, leaves, max_iter=10))
