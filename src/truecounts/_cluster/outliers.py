"""The axes of rare cell types, which gene selection and PCA miss.

A type of 0.1% adds almost nothing to the variance of its markers. Its cells are outliers, however, and make up several
percent of the most extreme ones. Among those, the residuals of one type are correlated, so PCA finds its axis.
"""

from typing import NamedTuple

import numpy as np

from truecounts._stats import (
    broadcast_to_data,
    compute_gene_moments,
    multiply_sparse_dense,
    normalize_rows,
    replace_data,
    sample_indices,
    select_top_k,
    split_indices_by_label,
    sum_rows,
)
from truecounts._stats.graph import find_nearest_neighbors, run_kmeans
from truecounts._utils import thread_map

from .cells import Cells
from .discriminant import shrink_covariance
from .features import FeatureMatrix, LogTransform

_MAX_REFERENCE_CELLS = 5000  # For the k-means centroids and the regression.
_N_OUTLIERS = 100  # By each of the two scores. More would dilute the rare type.
_MIN_MODE_DISTANCE = 6  # In standard deviations. Without a rare type, the fifth most extreme cell is at about 4.
_MIN_MODE_CELLS = 5  # A smaller group of outliers is not evidence of a type.
_MODE_FRACTION = 0.7  # A cell belongs to a mode if its coordinate exceeds this fraction of the mode's.
_N_CENTROIDS = 20  # About the number of common types in a tissue.
_N_CANDIDATE_AXES = 8


def _compute_count_excess(cells: Cells) -> np.ndarray:
    """Return how far each cell's counts exceed those of the average of `cells`, as a multiple of the median."""
    counts = cells.values
    means, variances = compute_gene_moments(counts, cells.size_factors)
    fano_factors = np.maximum(variances / (means * cells.size_factors.mean() + 1e-20), 1)
    # The square root of a Poisson count has a standard deviation of 1/2.
    expected_roots = np.sqrt(means, dtype=np.float32)[counts.indices]
    expected_roots *= broadcast_to_data(counts, np.sqrt(cells.size_factors, dtype=np.float32))
    z_scores = (np.sqrt(counts.data) - expected_roots) * (2 / np.sqrt(fano_factors, dtype=np.float32))[counts.indices]
    excess = sum_rows(replace_data(counts, np.square(np.maximum(z_scores - 2.5, 0))))
    return excess / (np.median(excess) + 1)


def _select_outliers(
    cells: Cells, components: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the cells that are farthest from their k-means cluster, in `components` or in their counts."""
    sample = components[reference]
    centroids = run_kmeans(sample, sample[sample_indices(len(sample), _N_CENTROIDS, rng)], n_iter=4)
    labels = find_nearest_neighbors(centroids, components, 1)[:, 0]
    residuals = components - centroids[labels]
    precision = np.linalg.inv(shrink_covariance(residuals.T @ residuals, len(residuals)))
    distances = np.vecdot(residuals @ precision.astype(np.float32), residuals)
    clusters = [indices for indices in split_indices_by_label(labels) if len(indices)]
    excess = np.empty(cells.n_cells)
    excess[np.concatenate(clusters)] = np.concatenate(
        thread_map(lambda indices: _compute_count_excess(cells.take(indices)), clusters)
    )
    return np.union1d(select_top_k(distances, _N_OUTLIERS), select_top_k(excess, _N_OUTLIERS))


def _shrink_loadings(loadings: np.ndarray, noise_variances: np.ndarray) -> np.ndarray:
    """Shrink the loadings that are within about three standard deviations of zero."""
    return loadings * loadings**2 / (loadings**2 + 9 * noise_variances + 1e-30)


def find_outer_mode(values: np.ndarray) -> float:
    """Return the median of the outermost group of the centered `values`, or a small value if they only have a tail.

    The search starts with the `_MIN_MODE_CELLS` most extreme values, and moves to the median of those beyond
    `_MODE_FRACTION` of the current mode. In a tail lighter than a power law of exponent 2, it moves toward zero.
    """
    ordered = np.sort(values)
    sign = 1 if ordered[-_MIN_MODE_CELLS] > -ordered[_MIN_MODE_CELLS - 1] else -1
    ordered = sign * ordered[::sign]
    mode = ordered[-_MIN_MODE_CELLS]
    while mode > 0 and (median := np.median(ordered[np.searchsorted(ordered, _MODE_FRACTION * mode) :])) < mode:
        mode = median
    return float(sign * mode)


def _depends_on_many_genes(gene_terms: np.ndarray) -> bool:
    """Return whether enough cells (rows) keep half of their sum of `gene_terms` without their top two genes."""
    is_robust = np.sort(gene_terms, axis=1)[:, :-2].sum(axis=1) > gene_terms.sum(axis=1) / 2
    return bool(is_robust.sum() >= _MIN_MODE_CELLS)


def compute_memberships(coordinates: np.ndarray) -> np.ndarray:
    """Return coordinates on `OutlierAxes` as 1 for the rare type and 0 for other cells, whose noise is removed."""
    return np.clip((coordinates - 0.55) / 0.2, 0, 1)


class OutlierAxes(NamedTuple):
    """A linear map to the coordinates that a node's components lack. On each axis, a rare type lies at 1."""

    features: LogTransform
    loadings: np.ndarray  # Shape `(n_genes, n_axes)`.
    # Of the regression on the other scores and on the knots of depth, which is subtracted.
    coefficients: np.ndarray
    training_indices: np.ndarray  # The outliers among the cells that the axes were fitted to.

    def transform(self, cells: Cells, scores: np.ndarray) -> np.ndarray:
        """Return the coordinates of any cells, given their `scores` in the representations."""
        values, offset = self.features.transform(cells)
        return multiply_sparse_dense(values, self.loadings) - np.hstack([scores, offset.left]) @ self.coefficients


def _regress_genes(features: FeatureMatrix, components: np.ndarray) -> np.ndarray:
    """Return the coefficients of each column of `features.values` on `components` and on the knots of depth."""
    values, (knots, expected) = features
    design = np.hstack([components, knots])
    # The outer knots have few cells, so their coefficients are shrunk toward the expected values.
    penalties = np.repeat([1e-3, 100], [components.shape[1], len(expected)])
    pseudoinverse = np.linalg.solve(design.T @ design + np.diag(penalties), design.T).astype(np.float32)
    coefficients = multiply_sparse_dense(values.T.tocsr(), pseudoinverse.T).T - pseudoinverse @ knots @ expected
    coefficients[-len(expected) :] += expected
    return coefficients


def fit_outlier_axes(
    cells: Cells, scores: np.ndarray, principal_axes: np.ndarray, rng: np.random.Generator
) -> tuple[OutlierAxes | None, np.ndarray]:
    """Return the axes on which a few cells form a mode far from all others, if any, and the coordinates of `cells`.

    Parameters
    ----------
    cells
        The cells, with their counts.
    scores, principal_axes
        Their product is the components that have been found already.
    rng
        Draws the reference cells and the initial centroids.
    """
    components = scores @ principal_axes
    reference = sample_indices(cells.n_cells, _MAX_REFERENCE_CELLS, rng)
    outliers = _select_outliers(cells, components, reference, rng)

    # Standardize the outliers' residuals. The floor on the variance keeps rarely detected genes from dominating.
    reference_cells = cells.take(reference)
    transform = LogTransform.fit(reference_cells, np.arange(cells.values.shape[1]))
    features = transform.transform(reference_cells)
    regression = _regress_genes(features, components[reference])
    variances = compute_gene_moments(features.values)[1]
    scales = ((variances + 0.1 * np.quantile(variances, 0.9) + 1e-20) ** -0.5).astype(np.float32)
    values, offset = transform.transform(cells.take(outliers))
    residuals = (values.toarray() - np.hstack([components[outliers], offset.left]) @ regression) * scales

    # The candidates are the leading principal axes of the residuals' directions.
    directions = normalize_rows(residuals)
    cell_weights = np.linalg.eigh(directions @ directions.T)[1][:, -_N_CANDIDATE_AXES:]
    raw_loadings = directions.T @ cell_weights
    noise_variances = np.square(directions).mean(axis=0)[:, None]
    loadings = _shrink_loadings(raw_loadings, noise_variances) * scales[:, None]
    on_components, on_knots = np.split(regression @ loadings, [components.shape[1]])
    candidates = OutlierAxes(transform, loadings, np.vstack([principal_axes @ on_components, on_knots]), outliers)
    coordinates = np.vstack(cells.map_blocks(lambda block, rows: candidates.transform(block, scores[rows])))

    def compute_gene_terms(axis: int) -> np.ndarray:
        """Return the summands of each outlier's coordinate, without its own part of the loadings, which doubles it."""
        left_out = raw_loadings[:, axis] - directions * cell_weights[:, [axis]]
        return residuals * _shrink_loadings(left_out, noise_variances.T)

    for axis in range(coordinates.shape[1]):
        coordinates[outliers, axis] = compute_gene_terms(axis).sum(axis=1)

    # Retain the axes with a distant mode. Among low counts, the cells that detect one rare gene form such a mode too.
    modes = np.array([find_outer_mode(values) for values in coordinates.T], np.float32)
    # The 68.3% quantile of a normal variable's absolute value is its standard deviation.
    stds = np.maximum(np.quantile(np.abs(coordinates), 0.683, axis=0), np.sqrt(variances @ loadings**2) / 2)
    retained = []
    for axis in np.flatnonzero(np.abs(modes) > _MIN_MODE_DISTANCE * stds).tolist():
        is_member = coordinates[outliers, axis] / modes[axis] > _MODE_FRACTION
        if _depends_on_many_genes(compute_gene_terms(axis)[is_member] / modes[axis]):
            retained.append(axis)
    coordinates, loadings, coefficients = (
        array[:, retained] / modes[retained] for array in (coordinates, loadings, candidates.coefficients)
    )
    return OutlierAxes(transform, loadings, coefficients, outliers) if retained else None, coordinates
