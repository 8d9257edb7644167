"""The alignment of an embedding: each batch's shift, and its offsets within soft clusters of cells.

The soft clusters follow the idea of Harmony (Korsunsky et al., 2019). Unlike there, an offset may be only about as long
as the shift, for which shared cell types are the evidence. Without a batch effect, nothing moves.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.cluster import kmeans_plusplus

from truecounts._stats import normalize_rows, sample_stratified
from truecounts._utils import kernel

from .shifts import Shifts, estimate_shifts, estimate_shifts_within_type

_MAX_CELLS = 10_000  # For the offsets, unless that is less than one for each batch and cluster.
_CELLS_PER_CLUSTER = 30
_MAX_CLUSTERS = 60
_BANDWIDTH = 0.04  # Of a cluster, in cosine distance.
_MAX_OFFSET = 1.5  # In lengths of the shift. Longer offsets fade, and vanish at 1.5 times this.
_MIN_MEMBERSHIP = 1e-4  # Most are smaller, and are skipped.
_N_FIT_ITERATIONS = 8
_N_TRANSFORM_ITERATIONS = 4


class Alignment(NamedTuple):
    """A fitted alignment, which applies to any cells of the same batches."""

    shifts: Shifts
    centers: np.ndarray  # Unit vectors, of shape `(n_clusters, n_dimensions)`.
    log_priors: np.ndarray  # Shape `(n_batches, n_clusters)`.
    offsets: np.ndarray  # Shape `(n_batches, n_clusters, n_dimensions)`.
    scaling: np.ndarray  # A square matrix that shrinks the directions of the shifts.

    @classmethod
    def fit(
        cls,
        coordinates: np.ndarray,
        batches: np.ndarray,
        rng: np.random.Generator,
        corrected_batches: np.ndarray | None = None,
    ) -> Self:
        """Fit the alignment of some cells.

        Parameters
        ----------
        coordinates
            Shape `(n_cells, n_dimensions)`, centered.
        batches
            Each cell's batch code.
        rng
            Initializes the soft clusters.
        corrected_batches
            For the cells of one cluster, the result of `find_corrected_batches`. By default, the evidence for a batch
            effect must come from types that are shared among these cells.
        """
        if corrected_batches is None:
            shifts = estimate_shifts(coordinates, batches)
        else:
            shifts = estimate_shifts_within_type(coordinates, batches, corrected_batches)
        if not shifts.vectors.any():
            return cls(shifts, *[np.empty(0)] * 4)
        n_batches, n_dimensions = shifts.vectors.shape
        sample = sample_stratified(batches, max(_MAX_CELLS, _MAX_CLUSTERS * n_batches), rng)
        batches = batches[sample]
        corrected = shifted = coordinates[sample] - shifts.vectors[batches]
        n_clusters = int(np.clip(len(batches) // _CELLS_PER_CLUSTER, 1, _MAX_CLUSTERS))
        alignment = cls(
            shifts,
            kmeans_plusplus(normalize_rows(shifted), n_clusters, random_state=int(rng.integers(2**31)))[0],
            np.zeros((n_batches, n_clusters), np.float32),
            np.zeros((n_batches, n_clusters, n_dimensions), np.float32),
            np.empty(0),
        )
        for _ in range(_N_FIT_ITERATIONS):
            directions = normalize_rows(corrected)
            memberships = alignment._compute_memberships(directions, batches)
            sums = _sum_by_batch(shifted, memberships, batches, n_batches)
            sums[~shifts.is_aligned] = 0
            sizes = sums[:, :, -1]
            expected_sizes = np.outer(sizes.sum(axis=1), sizes.sum(axis=0)) / sizes.sum()
            # The priors favor clusters that mix batches. Their fixed point is the expected over the observed size.
            log_priors = (alignment.log_priors + np.log((expected_sizes + 1) / (sizes + 1))) / 2
            alignment = alignment._replace(
                centers=normalize_rows(memberships.T @ directions),
                log_priors=log_priors,
                offsets=_estimate_offsets(sums[:, :, :-1], sizes, shifts.vectors),
            )
            corrected = _subtract_offsets(shifted, memberships, batches, alignment.offsets)
        return alignment._replace(scaling=_fit_scaling(corrected, shifts.vectors, sizes.sum(axis=1)))

    def transform(self, coordinates: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """Return the aligned coordinates of any cells. A batch that the fit did not include is not moved."""
        if not self.shifts.vectors.any():
            return coordinates
        batches = np.minimum(batches, len(self.offsets) - 1)
        corrected = shifted = coordinates - self.shifts.vectors[batches]
        for _ in range(_N_TRANSFORM_ITERATIONS):
            memberships = self._compute_memberships(normalize_rows(corrected), batches)
            corrected = _subtract_offsets(shifted, memberships, batches, self.offsets)
        return corrected @ self.scaling

    def _compute_memberships(self, directions: np.ndarray, batches: np.ndarray) -> np.ndarray:
        return special.softmax(directions @ (self.centers.T / _BANDWIDTH) + self.log_priors[batches], axis=1)


@kernel
def _sum_by_batch(coordinates: np.ndarray, memberships: np.ndarray, batches: np.ndarray, n_batches: int) -> np.ndarray:
    """Return the weighted sums of the coordinates and then of ones, with shape `(n_batches, n_clusters, d + 1)`."""
    sums = np.zeros((n_batches, memberships.shape[1], coordinates.shape[1] + 1), np.float32)
    for cell, cell_coordinates in enumerate(coordinates):
        for cluster, weight in enumerate(memberships[cell]):
            if weight > _MIN_MEMBERSHIP:
                cluster_sums = sums[batches[cell], cluster]
                for dimension in range(len(cell_coordinates)):
                    cluster_sums[dimension] += weight * cell_coordinates[dimension]
                cluster_sums[-1] += weight
    return sums


@kernel
def _subtract_offsets(
    shifted: np.ndarray, memberships: np.ndarray, batches: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    corrected = shifted.copy()
    for cell, cell_coordinates in enumerate(corrected):
        for cluster, weight in enumerate(memberships[cell]):
            if weight > _MIN_MEMBERSHIP:
                offset = offsets[batches[cell], cluster]
                for dimension in range(len(offset)):
                    cell_coordinates[dimension] -= weight * offset[dimension]
    return corrected


def _estimate_offsets(sums: np.ndarray, sizes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return each batch's mean in each cluster minus the cluster's mean, faded where the shifts cannot explain it."""
    cluster_sizes = sizes.sum(axis=0)[:, None] + 1e-9
    offsets = sums - sizes[:, :, None] * (sums.sum(axis=0) / cluster_sizes)
    relative_shifts = shifts[:, None] - sizes.T @ shifts / cluster_sizes
    ratios = np.sqrt(np.vecdot(offsets, offsets) / (np.vecdot(relative_shifts, relative_shifts) + 1e-20)) / (sizes + 1)
    offsets *= (np.clip(3 - 2 * ratios / _MAX_OFFSET, 0, 1) / (sizes + 1))[:, :, None]
    return offsets


def _fit_scaling(corrected: np.ndarray, shifts: np.ndarray, batch_sizes: np.ndarray) -> np.ndarray:
    """Return the matrix that shrinks each direction in which the batches differ more than the aligned cells.

    A batch effect is stronger in some cells than in others, for example with depth. What the offsets leave of it lies
    along the shifts.
    """
    batch_variances, axes = np.linalg.eigh((shifts.T * (batch_sizes / batch_sizes.sum())) @ shifts)
    cell_variances = (corrected @ axes).var(axis=0) + 1e-12
    return (axes * (cell_variances / (cell_variances + batch_variances.clip(min=0)))) @ axes.T
