"""Exact nearest neighbors, the graph of shared nearest neighbors, and its Leiden communities."""

import random
import threading
from collections.abc import Sequence

import igraph
import numpy as np
from scipy import sparse

from truecounts._utils import get_block_row_count, kernel, make_slices, thread_map

from .labels import compute_group_means

_BLOCK_ENTRIES = 1 << 19  # Keeps a block of distances in the cache.
_SEGMENT_SIZE = 64
_igraph_lock = threading.Lock()  # igraph has one random generator for the whole process.


@kernel
def _select_top_columns(scores: np.ndarray, top_columns: np.ndarray, all_top_scores: np.ndarray) -> None:
    """Fill the columns of each row's largest scores, in decreasing order, and those scores, which start at -inf."""
    k = top_columns.shape[1]
    for row in range(len(scores)):
        top_scores = all_top_scores[row]
        for start in range(0, scores.shape[1], _SEGMENT_SIZE):
            segment = scores[row, start : start + _SEGMENT_SIZE]
            threshold = top_scores[-1]
            n_candidates = 0
            for offset in range(len(segment)):  # This loop vectorizes, and most segments contain no candidate.
                n_candidates += segment[offset] > threshold
            for offset in range(len(segment) if n_candidates else 0):
                if segment[offset] > top_scores[-1]:
                    rank = k - 1
                    while rank and top_scores[rank - 1] < segment[offset]:
                        top_scores[rank] = top_scores[rank - 1]
                        top_columns[row, rank] = top_columns[row, rank - 1]
                        rank -= 1
                    top_scores[rank] = segment[offset]
                    top_columns[row, rank] = start + offset


def find_nearest_neighbors(reference: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each query's `k` nearest rows of `reference`, nearest first, by exhaustive search."""
    center = reference.mean(axis=0)
    reference = reference - center
    # The nearest row r maximizes query . r - |r|^2 / 2, which is one matrix product after appending a coordinate.
    augmented_queries = np.column_stack([queries - center, np.ones(len(queries), np.float32)]).astype(np.float32)
    augmented_reference = np.vstack([reference.T, -0.5 * (reference**2).sum(axis=1)]).astype(np.float32)

    def search_block(rows: slice) -> np.ndarray:
        scores = augmented_queries[rows] @ augmented_reference
        neighbors = np.zeros((len(scores), k), np.int32)
        _select_top_columns(scores, neighbors, np.full(neighbors.shape, -np.inf, np.float32))
        return neighbors

    block_size = get_block_row_count(len(reference), _BLOCK_ENTRIES, 128)
    return np.concatenate(thread_map(search_block, make_slices(len(queries), block_size)))


def run_kmeans(points: np.ndarray, centroids: np.ndarray, n_iter: int) -> np.ndarray:
    """Return the centroids after `n_iter` of Lloyd's iterations, without any that lose all their points."""
    for _ in range(n_iter):
        _, labels = np.unique(find_nearest_neighbors(centroids, points, 1)[:, 0], return_inverse=True)
        centroids = compute_group_means(points, labels).astype(points.dtype)
    return centroids


@kernel
def _count_shared_neighbors(neighbors: np.ndarray, last_source: np.ndarray, n_shared: np.ndarray) -> None:
    """Count the neighbors that each cell shares with each of its neighbors, or set -1 for a repeated edge.

    `last_source` starts at -1, and tracks the last cell that had each cell as a neighbor.
    """
    n_cells, k = neighbors.shape
    for cell in range(n_cells):
        for rank in range(k):
            last_source[neighbors[cell, rank]] = cell
        for rank in range(k):
            neighbor = neighbors[cell, rank]
            count = 0
            is_mutual = False
            for second_rank in range(k):
                count += last_source[neighbors[neighbor, second_rank]] == cell
                is_mutual |= neighbors[neighbor, second_rank] == cell
            n_shared[cell, rank] = count if neighbor > cell or not is_mutual else -1


def build_snn_graph(embedding: np.ndarray, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges from each cell to its neighbors, and their weights: the Jaccard index of the neighborhoods."""
    k = min(n_neighbors + 1, len(embedding))
    neighbors = find_nearest_neighbors(embedding, embedding, k)
    n_shared = np.empty_like(neighbors)
    _count_shared_neighbors(neighbors, np.full(len(neighbors), -1), n_shared)
    is_edge = n_shared >= 0
    edges = np.column_stack([np.nonzero(is_edge)[0], neighbors[is_edge]])
    return edges, n_shared[is_edge] / (2 * k - n_shared[is_edge])


def _make_graph(edges: np.ndarray, n_nodes: int) -> igraph.Graph:
    # From an array, igraph would create a list for each edge, which triggers the garbage collector.
    return igraph.Graph(n_nodes, zip(*edges.T.tolist(), strict=True))


def _merge_communities(edges: np.ndarray, weights: np.ndarray, membership: np.ndarray, resolution: float) -> np.ndarray:
    """Return the Leiden communities of the graph whose nodes are the communities in `membership`."""
    ends = np.sort(membership[edges], axis=1)
    contracted = sparse.csr_array((weights, tuple(ends.T)), (membership.max() + 1,) * 2).tocoo()
    strengths = contracted.sum(axis=0) + contracted.sum(axis=1)
    # Modularity is the constant Potts model with the strengths as node weights, which ignores the self-loops.
    merged = _make_graph(np.column_stack(contracted.coords), len(strengths)).community_leiden(
        "CPM", contracted.data.tolist(), resolution / strengths.sum(), node_weights=strengths.tolist()
    )
    return np.array(merged.membership)[membership]


def run_leiden(
    edges: np.ndarray,
    weights: np.ndarray,
    n_nodes: int,
    resolutions: Sequence[float],
    rng: np.random.Generator,
    *,
    alternate_merging: bool = False,
) -> np.ndarray:
    """Return the Leiden communities of a weighted graph, with shape `(n_nodes, len(resolutions))`.

    Each run starts from the next finer one, which is as accurate as a fresh start and takes half the time. With
    `alternate_merging`, every second run only merges communities, which takes almost no time.
    """
    graph = _make_graph(edges, n_nodes)
    weight_list = weights.tolist()
    memberships = {}
    membership = np.arange(n_nodes)
    with _igraph_lock:
        igraph.set_random_number_generator(random.Random(int(rng.integers(2**63))))
        try:
            for index, resolution in enumerate(sorted(resolutions, reverse=True)):
                if alternate_merging and index % 2 and len(edges):
                    membership = _merge_communities(edges, weights, membership, resolution)
                else:
                    communities = graph.community_leiden(
                        "modularity", weight_list, resolution, initial_membership=membership.tolist(), n_iterations=1
                    )
                    membership = np.array(communities.membership)
                memberships[resolution] = membership
        finally:
            igraph.set_random_number_generator(random)
    return np.array([memberships[resolution] for resolution in resolutions], np.int16).T
