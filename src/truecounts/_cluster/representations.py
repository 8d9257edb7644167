"""The representations of a node's cells: principal components of several feature matrices.

Counts have three, which differ in genes and scaling so that their errors differ:

- z-scores of the log expression of the genes with the most excess variance;
- the log expression of the first quarter of those genes;
- the log expression of the genes with the highest Fano factor.

Deep counts have a fourth, of the nonzero counts alone, which dropout does not affect.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from truecounts._stats import (
    compute_gene_moments,
    compute_pca,
    log_normalize,
    multiply_sparse_dense,
    normalize_counts,
    replace_data,
    take_columns,
)
from truecounts._utils import thread_map

from .cells import Cells
from .features import (
    FeatureMatrix,
    FeatureTransform,
    IdentityTransform,
    LogTransform,
    NonzeroTransform,
    rank_by_excess_variance,
    rank_by_fano_factor,
)
from .outliers import OutlierAxes
from .parallel_analysis import compute_noise_ratio, compute_structure_ratio

_N_GENES = 2000
# In multiples of the noise variance. Without a cap, one strong program, such as the cell cycle, decides all distances.
_VARIANCE_CAP = 40
# Of the structure ratios of the nonzero counts and the log expression. Real data has up to 1.2, heavy dropout 2 to 3.
_HEAVY_DROPOUT_RATIO = 1.5


class Projection(NamedTuple):
    """A linear map from one feature matrix to the components of one or more representations, side by side."""

    features: FeatureTransform
    loadings: np.ndarray  # Shape `(n_features, n_components)`.
    offsets: np.ndarray  # The product of the features' `offset.right` and `loadings`, plus the mean score.
    widths: list[int]  # The number of components of each representation.

    def transform(self, cells: Cells) -> np.ndarray:
        """Return the component scores of any cells."""
        values, offset = self.features.transform(cells)
        return multiply_sparse_dense(values, self.loadings) - offset.left @ self.offsets


class Representations(NamedTuple):
    """The fitted representations of one node."""

    projections: list[Projection]
    structure_ratio: float  # NaN for a user's embedding, which has no null distribution.
    noise_ratio: float
    is_noise: bool
    outlier_axes: OutlierAxes | None = None

    @property
    def is_from_counts(self) -> bool:
        """Whether the cells have counts, and not the coordinates of a user's embedding."""
        return not np.isnan(self.structure_ratio)

    @property
    def widths(self) -> list[int]:
        """The number of components of each representation."""
        return [width for projection in self.projections for width in projection.widths]

    def split_scores(self, scores: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the columns of each representation, and those of the outlier axes."""
        *parts, outlier_coordinates = np.split(scores, np.cumsum(self.widths), axis=1)
        return parts, outlier_coordinates

    def transform(self, cells: Cells) -> np.ndarray:
        """Return the scores of any cells in all representations and on the outlier axes, side by side."""

        def transform_block(block: Cells, _: slice) -> np.ndarray:
            scores = np.hstack([projection.transform(block) for projection in self.projections])
            if self.outlier_axes is None:
                return scores
            return np.hstack([scores, self.outlier_axes.transform(block, scores)])

        return np.vstack(cells.map_blocks(transform_block))


def compute_component_weights(eigenvalues: np.ndarray, n_cells: int) -> np.ndarray:
    """Return a factor for each component that shrinks noise and caps strong components. Their total variance is 1.

    A late component estimates the noise variance. The factor is the Wiener filter `signal / eigenvalue`, which is
    lowered further so that no component's variance exceeds `_VARIANCE_CAP` times the noise.
    """
    eigenvalues = eigenvalues + 1e-9 * eigenvalues[0] + 1e-30
    noise = 0.98 * eigenvalues[min(len(eigenvalues), max(n_cells // 4, 3)) - 1]
    variances = np.maximum(eigenvalues - noise, 0) ** 2 / eigenvalues
    variances /= 1 + variances / (_VARIANCE_CAP * noise)
    return np.sqrt(n_cells * variances / variances.sum() / eigenvalues).astype(np.float32)


def _fit_projection(
    transform: FeatureTransform,
    features: FeatureMatrix,
    column_scales: Sequence[np.ndarray],
    rank: int,
    rng: np.random.Generator,
) -> Projection:
    """Fit one PCA of `features` for each entry of `column_scales`, which is zero at the columns that it leaves out."""
    n_cells, n_features = features.values.shape

    def fit_loadings(job: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
        scales, job_rng = job
        columns = np.flatnonzero(scales)
        scales = scales[columns].astype(np.float32)
        values, offset = features.select_columns(columns, scales)
        pca = compute_pca(values, rank, job_rng, n_iter=3, offset=offset)
        loadings = np.zeros((n_features, len(pca.eigenvalues)), np.float32)
        loadings[columns] = scales[:, None] * pca.loadings * compute_component_weights(pca.eigenvalues, n_cells)
        return loadings

    parts = thread_map(fit_loadings, zip(column_scales, rng.spawn(len(column_scales)), strict=True))
    loadings = np.hstack(parts)
    mean_features = compute_gene_moments(features.values)[0] - features.offset.left.mean(axis=0) @ features.offset.right
    offsets = (features.offset.right + mean_features.astype(np.float32)) @ loadings
    return Projection(transform, loadings, offsets, [part.shape[1] for part in parts])


def fit_embedding_representation(cells: Cells, rank: int, rng: np.random.Generator, fit_noise: bool) -> Representations:
    """Return the one representation of a user's embedding: its coordinates, centered and scaled to a variance of 1.

    The other parameters of `fit_count_representations` have no effect here.
    """
    means, variances = compute_gene_moments(cells.values)
    loadings = np.eye(len(means), dtype=np.float32) / np.float32(np.sqrt(variances.sum()) or 1)
    projection = Projection(IdentityTransform(), loadings, means[None].astype(np.float32) @ loadings, [len(means)])
    return Representations([projection], np.nan, np.nan, is_noise=not variances.any())


def fit_count_representations(cells: Cells, rank: int, rng: np.random.Generator, fit_noise: bool) -> Representations:
    """Select genes, test for structure, and fit the representations that show it.

    Parameters
    ----------
    cells
        A sample of the node's cells.
    rank
        The number of components of each representation.
    rng
        Draws the permutations and the initial subspaces.
    fit_noise
        Whether to fit the representations even if there is no structure. Otherwise there are no `projections` then.
    """
    size_factors = cells.size_factors / np.median(cells.size_factors)
    log_expression = log_normalize(cells.values, size_factors)
    means, variances = compute_gene_moments(log_expression)
    if not variances.any():
        constant = Projection(
            IdentityTransform(), np.zeros((len(means), 1), np.float32), np.zeros((1, 1), np.float32), [1]
        )
        return Representations([constant], 0.0, 1.0, is_noise=True)
    ranked_genes = rank_by_excess_variance(means, variances)[:_N_GENES]
    variable_genes = np.sort(ranked_genes)
    # The floor on the variance keeps a gene that a few cells express from making a component.
    inverse_stds = (variances + 0.1 * np.median(variances[variable_genes])) ** -0.5

    z_scores = take_columns(log_expression, variable_genes)
    del log_expression
    z_scores = replace_data(z_scores, z_scores.data * inverse_stds[variable_genes].astype(np.float32)[z_scores.indices])
    ratios = np.array([compute_structure_ratio(cells._replace(values=z_scores), rng), 0])
    del z_scores
    # If most nonzero counts are 1, their values carry almost no information.
    is_deep = 2 * np.count_nonzero(cells.values.data >= 2) > cells.values.nnz
    if is_deep:
        nonzero_transform = NonzeroTransform.fit(cells, variable_genes)
        nonzero_features = nonzero_transform.transform(cells)
        ratios[1] = compute_structure_ratio(cells._replace(values=nonzero_features.values), rng)
    noise_ratio = compute_noise_ratio(cells.n_cells, len(variable_genes))
    is_noise = bool(ratios.max() < noise_ratio)
    if is_noise and not fit_noise:
        return Representations([], ratios.max(), noise_ratio, is_noise)

    # The nonzero counts vote if they show half as much signal, and alone if dropout hides it in the log expression.
    log_ratio, nonzero_ratio = ratios
    signal_fractions = 1 - 1 / np.maximum(ratios, 1)
    projections = []
    if nonzero_ratio <= _HEAVY_DROPOUT_RATIO * log_ratio:
        fano_genes = rank_by_fano_factor(*compute_gene_moments(normalize_counts(cells.values, size_factors)))
        gene_sets = [ranked_genes, ranked_genes[: _N_GENES // 4], fano_genes[:_N_GENES]]
        log_transform = LogTransform.fit(cells, genes := np.unique(np.concatenate(gene_sets)))
        scales = [np.isin(genes, gene_set).astype(float) for gene_set in gene_sets if len(gene_set)]
        scales[0] *= inverse_stds[genes]
        projections.append(_fit_projection(log_transform, log_transform.transform(cells), scales, rank, rng))
    if is_deep and signal_fractions[1] >= signal_fractions[0] / 2:
        scales = [np.ones(len(variable_genes))]
        projections.append(_fit_projection(nonzero_transform, nonzero_features, scales, rank, rng))
    return Representations(projections, ratios.max(), noise_ratio, is_noise)
