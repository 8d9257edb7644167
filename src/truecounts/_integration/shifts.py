"""The overall shift of each batch, from the arrangement of cell types that it shares with other batches.

The difference between two centroids of different batches may be a batch effect or a difference between cell types. It
is taken for a batch effect only if the same shift also matches other, distant centroids. A batch of one cell type has
no such centroids, and is not moved.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from truecounts._stats import compute_group_means, select_evenly_spaced, split_indices_by_label
from truecounts._utils import logger

_MAX_CELLS = 400  # Of a batch, for its centroids.
_MAX_CENTROIDS = 16
_MAX_REFERENCE_CENTROIDS = 64
# A centroid supports a shift if its distance from the proposing centroid is this multiple of its matching error.
_MIN_SUPPORT_RATIO = 1.6
# In multiples of the length that shared variation supports. Real batches have up to 1.25. Samples of different types,
# which share only variation such as depth and the cell cycle, mostly have 3 or more.
_MAX_SHIFT = 2.5


class Shifts(NamedTuple):
    """The shift of each batch from the mean of the aligned batches. A last row represents all higher batch codes."""

    vectors: np.ndarray  # Shape `(n_batches, n_dimensions)`.
    is_aligned: np.ndarray  # False for a batch that shares too little with the others. Its vector is zero.


class Match(NamedTuple):
    """A shift, and the centroids of the batch that it moves onto centroids of the reference."""

    shift: np.ndarray
    centroids: np.ndarray
    reference_centroids: np.ndarray


def _compute_distances(points: np.ndarray) -> np.ndarray:
    """Return the pairwise Euclidean distances by one matrix product in the precision of `points`."""
    products = points @ points.T
    squared_norms = products.diagonal().copy()
    return np.sqrt(np.maximum(squared_norms[:, None] + squared_norms - 2 * products, 0))


def _partition_batch(coordinates: np.ndarray) -> np.ndarray:
    """Return small clusters of the cells of one batch, by Ward's linkage, which keeps a rare type apart."""
    if len(coordinates) < 2:
        return np.zeros(len(coordinates), int)
    linkage = hierarchy.linkage(squareform(_compute_distances(coordinates), checks=False), "ward")
    n_clusters = min(int(np.sqrt(len(coordinates))) + 1, _MAX_CENTROIDS)
    return hierarchy.fcluster(linkage, n_clusters, "maxclust") - 1


def match_centroids(centroids: np.ndarray, sizes: np.ndarray, reference: np.ndarray) -> Match | None:
    """Return the best supported shift from `reference` to `centroids`, or None if the two share too little.

    Parameters
    ----------
    centroids, sizes
        The means of a batch's clusters, as rows, and their numbers of cells.
    reference
        The centroids to match.
    """
    # Each pair of a centroid and a reference centroid proposes its difference as the shift.
    proposals = (centroids[:, None] - reference).reshape(len(centroids) * len(reference), -1)
    all_errors = _compute_distances(proposals).reshape(len(proposals), len(centroids), len(reference))
    errors = all_errors.min(axis=2)
    distances = np.repeat(_compute_distances(centroids), len(reference), axis=0)
    support = np.maximum(distances - _MIN_SUPPORT_RATIO * errors, 0) / (distances + 1e-30)
    best = support.sum(axis=1).argmax()
    if not support[best].any():
        return None
    matched = np.flatnonzero(errors[best] <= errors[best, support[best] > 0].max())
    reference_matched = all_errors[best, matched].argmin(axis=1)

    weights = sizes[matched] / sizes[matched].sum()
    differences = centroids[matched] - reference[reference_matched]
    shift = weights @ differences
    mismatch = weights @ np.square(differences - shift).sum(axis=1)
    variance = weights @ np.square(centroids[matched] - weights @ centroids[matched]).sum(axis=1)
    # The supported length is the standard deviation that the batches share, times its ratio to that of the mismatch.
    supported_length = (variance - mismatch) * np.sqrt(sizes[matched].sum() / sizes.sum() / (mismatch + 1e-30))
    if np.linalg.norm(shift) > _MAX_SHIFT * supported_length:
        return None
    # Two partitions of the same cells differ too, so a shift well below the mismatch is no evidence of a batch effect.
    return Match(shift * (shift @ shift > mismatch / 3), matched, reference_matched)


def _center_shifts(vectors: np.ndarray, is_aligned: np.ndarray, batches: np.ndarray) -> Shifts:
    sizes = np.bincount(batches, minlength=len(vectors)) * is_aligned
    centered = (vectors - sizes @ vectors / max(sizes.sum(), 1)) * is_aligned[:, None]
    return Shifts(centered.astype(np.float32), is_aligned)


def estimate_shifts(coordinates: np.ndarray, batches: np.ndarray) -> Shifts:
    """Match each batch to a reference, which starts as the most diverse batch and gains the others' unmatched types."""
    vectors = np.zeros((batches.max() + 2, coordinates.shape[1]), np.float32)
    is_aligned = np.zeros(len(vectors), bool)
    if not np.ptp(batches):
        return Shifts(vectors, is_aligned)
    centroids = {}
    sizes = {}
    for batch, cells in enumerate(split_indices_by_label(batches)):
        if len(cells):
            sample = coordinates[select_evenly_spaced(cells, _MAX_CELLS)]
            labels = _partition_batch(sample)
            centroids[batch] = compute_group_means(sample, labels).astype(np.float32)
            sizes[batch] = np.bincount(labels)

    first, *others = sorted(centroids, key=lambda batch: -len(sizes[batch]) * centroids[batch].var(axis=0).sum())
    reference = centroids[first]
    reference_batches = np.full(len(reference), first)
    for batch in others:
        unmatched = centroids[batch]
        match = match_centroids(centroids[batch], sizes[batch], reference)
        if match is not None:
            vectors[batch] = match.shift
            is_aligned[[batch, *reference_batches[match.reference_centroids]]] = True
            unmatched = np.delete(unmatched, match.centroids, axis=0) - vectors[batch]
        reference = np.vstack([reference, unmatched])[:_MAX_REFERENCE_CENTROIDS]
        reference_batches = np.append(reference_batches, np.full(len(unmatched), batch))[:_MAX_REFERENCE_CENTROIDS]
    return _center_shifts(vectors, is_aligned, batches)


def _compute_batch_means(coordinates: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Return each batch's mean minus the overall mean, or zero for a batch without cells."""
    return compute_group_means(coordinates - coordinates.mean(axis=0), batches)


def find_corrected_batches(coordinates: np.ndarray, aligned_coordinates: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Return the codes of the batches whose difference from these cells' mean was mostly removed by an alignment."""
    if not np.ptp(batches):
        return np.empty(0, int)
    before, after = (_compute_batch_means(values, batches) for values in (coordinates, aligned_coordinates))
    return np.flatnonzero(2 * np.vecdot(after, after) < np.vecdot(before, before))


def estimate_shifts_within_type(coordinates: np.ndarray, batches: np.ndarray, corrected_batches: np.ndarray) -> Shifts:
    """Return the shifts among cells of one type, for the batches that `find_corrected_batches` found in a wider set.

    They are the batches' means, shrunk along directions in which cells vary within batches. A difference of the means
    along such a direction may be one in the proportions of subtypes.
    """
    is_corrected = np.isin(np.arange(batches.max() + 2), np.intersect1d(corrected_batches, batches))
    if is_corrected.sum() < 2:
        return Shifts(np.zeros((len(is_corrected), coordinates.shape[1]), np.float32), is_corrected)
    means = np.pad(_compute_batch_means(coordinates, batches), ((0, 1), (0, 0)))
    residuals = coordinates - coordinates.mean(axis=0) - means[batches]
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    means = _center_shifts(means, is_corrected, batches).vectors
    squared_lengths = np.vecdot(means, means)[:, None] + 1e-30
    vectors = (means @ axes * squared_lengths / (squared_lengths + 2 * variances.clip(min=0))) @ axes.T
    return _center_shifts(vectors, is_corrected, batches)


def log_unaligned_batches(is_aligned: np.ndarray, batches: np.ndarray, names: Sequence[str]) -> None:
    """Log the batches among the cells' codes `batches` that `is_aligned` does not mark, unless there is only one."""
    present = np.unique(batches)
    unaligned = [names[batch] for batch in np.setdiff1d(present, np.flatnonzero(is_aligned))]
    if len(present) > 1 and unaligned:
        logger.warning(
            f"`batch_key`: {len(unaligned)} of {len(present)} batches share too few cell types with the others to tell "
            f"a batch effect from a difference in type, and were not aligned: {unaligned}."
        )
