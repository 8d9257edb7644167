"""The local inverse Simpson's index, LISI (Korsunsky et al. 2019).

A cell's LISI is 1 / Σ p², where p is the total weight of each label among its nearest neighbors. The weights are
proportional to exp(-precision x distance), and each cell's precision is set so that they have a given perplexity.
"""

import math

import numpy as np
from sklearn.neighbors import NearestNeighbors

from truecounts._stats import compute_group_means, relabel_by_size, select_evenly_spaced, split_indices_by_label
from truecounts._stats.graph import find_nearest_neighbors, run_kmeans
from truecounts._utils import make_slices, thread_map

_NEIGHBORS_PER_PERPLEXITY = 3  # As in t-SNE: more distant cells have negligible weight.
_BLOCK_CELLS = 1024
_MIN_CANDIDATES = 10_000  # Per cell. The search is exact if there are no more cells than this.
_PARTITION_CELLS = 250
_KMEANS_ITERATIONS = 3
_BISECTION_STEPS = 40
_MAX_LOG_PRECISION = 30.0  # From minus to plus this value, the weights go from uniform to all on the nearest neighbor.


def compute_lisi(embedding: np.ndarray, labels: np.ndarray, perplexity: float) -> np.ndarray:
    """Return each cell's LISI.

    Parameters
    ----------
    embedding
        Array of shape `(n_cells, n_dimensions)`, with at least two cells.
    labels
        Non-negative integer array of shape `(n_cells,)`.
    perplexity
        The effective number of neighbors.
    """
    n_cells = len(embedding)
    n_neighbors = min(math.ceil(_NEIGHBORS_PER_PERPLEXITY * perplexity), n_cells - 1)
    n_candidates = max(_MIN_CANDIDATES, 2 * n_neighbors)
    if n_cells <= n_candidates:
        distances, neighbors = NearestNeighbors(n_neighbors=n_neighbors).fit(embedding).kneighbors()
    else:
        distances, neighbors = find_approximate_neighbors(embedding, n_neighbors, n_candidates)

    def process_block(cells: slice) -> np.ndarray:
        weights = _compute_neighbor_weights(distances[cells], perplexity)
        return _compute_inverse_simpson(weights, labels[neighbors[cells]])

    return np.concatenate(thread_map(process_block, make_slices(n_cells, _BLOCK_CELLS)))


def find_approximate_neighbors(
    embedding: np.ndarray, n_neighbors: int, n_candidates: int
) -> tuple[np.ndarray, np.ndarray]:
    """Search for each cell's nearest neighbors in an inverted file index of k-means partitions.

    Parameters
    ----------
    embedding
        Array of shape `(n_cells, n_dimensions)`.
    n_neighbors
        The number of neighbors, excluding the cell itself.
    n_candidates
        A cell's partition is searched, and then the nearest other partitions until they contain this many cells.

    Returns
    -------
    The distances and the indices, each of shape `(n_cells, n_neighbors)` and not sorted by distance.
    """
    n_cells = len(embedding)
    centroids = embedding[select_evenly_spaced(np.arange(n_cells), n_cells // _PARTITION_CELLS)]
    centroids = run_kmeans(embedding, centroids, _KMEANS_ITERATIONS - 1)
    partitions = relabel_by_size(find_nearest_neighbors(centroids, embedding, 1)[:, 0])
    centroids = compute_group_means(embedding, partitions)
    cells_by_partition = split_indices_by_label(partitions)
    nearest_partitions = find_nearest_neighbors(centroids, centroids, len(centroids))
    distances = np.empty((n_cells, n_neighbors), np.float32)
    neighbors = np.empty((n_cells, n_neighbors), np.intp)

    def search_partition(partition: int) -> None:
        other_partitions = nearest_partitions[partition][nearest_partitions[partition] != partition]
        cumulative_sizes = np.cumsum([len(cells_by_partition[other]) for other in other_partitions])
        n_probes = np.searchsorted(cumulative_sizes, n_candidates) + 1
        candidates = np.concatenate([cells_by_partition[probe] for probe in (partition, *other_partitions[:n_probes])])
        for rows in make_slices(len(cells_by_partition[partition]), _BLOCK_CELLS):
            queries = cells_by_partition[partition][rows]
            matches = candidates[find_nearest_neighbors(embedding[candidates], embedding[queries], n_neighbors + 1)]
            # Drop the query itself, which is not always the first match if there are duplicate cells.
            retained_columns = np.argsort(matches == queries[:, None], axis=1, kind="stable")[:, :n_neighbors]
            matches = np.take_along_axis(matches, retained_columns, axis=1)
            neighbors[queries] = matches
            distances[queries] = np.linalg.norm(embedding[matches] - embedding[queries, None], axis=2)

    thread_map(search_partition, range(len(cells_by_partition)))
    return distances, neighbors


def _compute_neighbor_weights(distances: np.ndarray, perplexity: float) -> np.ndarray:
    """Return cells x neighbors weights whose rows sum to 1 and have `perplexity`, by bisecting the log precision."""
    scaled_distances = distances - distances.min(axis=1, keepdims=True)
    scaled_distances /= np.maximum(scaled_distances.max(axis=1, keepdims=True), np.finfo(scaled_distances.dtype).tiny)
    log_precisions = np.zeros((len(distances), 1))
    for step in range(1, _BISECTION_STEPS + 1):
        exponents = np.exp(log_precisions) * scaled_distances
        weights = np.exp(-exponents)
        totals = weights.sum(axis=1, keepdims=True)
        weights /= totals
        entropies = np.log(totals) + np.einsum("ij,ij->i", weights, exponents)[:, None]
        log_precisions += np.sign(entropies - np.log(perplexity)) * _MAX_LOG_PRECISION / 2**step
    return weights


def _compute_inverse_simpson(weights: np.ndarray, neighbor_labels: np.ndarray) -> np.ndarray:
    """Return each cell's effective number of labels, from cells x neighbors `weights` and `neighbor_labels`."""
    n_cells = len(neighbor_labels)
    n_labels = neighbor_labels.max() + 1
    flat_indices = np.arange(n_cells)[:, None] * n_labels + neighbor_labels
    proportions = np.bincount(flat_indices.ravel(), weights.ravel(), n_cells * n_labels).reshape(n_cells, n_labels)
    return 1 / np.square(proportions).sum(axis=1)
