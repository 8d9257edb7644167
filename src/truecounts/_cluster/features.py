"""Gene selection, and the transforms from counts to the features that are embedded.

Every feature matrix is a sparse matrix minus a dense one of low rank, so none is ever made dense.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from truecounts._stats import (
    broadcast_to_data,
    compute_column_sums,
    compute_fano_scores,
    count_detections,
    log_normalize,
    replace_data,
    sum_rows,
    take_columns,
)
from truecounts._stats.depth import ExpectedLogExpression
from truecounts._stats.pca import LowRank

from .cells import Cells


def rank_by_excess_variance(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the indices of the variable genes, in decreasing order of variance above the mean-variance trend."""
    genes = np.flatnonzero(variances)
    means = means[genes]
    variances = variances[genes]
    bins = np.array_split(np.argsort(means), np.clip(len(genes) // 25, 1, 40))
    knots = np.array(
        [(0, 0), *((means[indices[len(indices) // 2]], np.median(variances[indices])) for indices in bins)]
    )
    return genes[np.argsort(np.interp(means, *knots.T) - variances, kind="stable")]


def rank_by_fano_factor(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the indices of the variable genes, in decreasing order of the z-score of their log Fano factor."""
    genes = np.flatnonzero(variances)
    # A gene that is alone in its bin of expression has no z-score, and is often a marker.
    scores = np.nan_to_num(compute_fano_scores(means[genes], variances[genes]), nan=1)
    return genes[np.argsort(-scores, kind="stable")]


class FeatureMatrix(NamedTuple):
    """The matrix `values - offset`, of shape `(n_cells, n_features)`. Each row of `offset.left` sums to 1."""

    values: sparse.csr_array
    offset: LowRank

    @classmethod
    def from_values(cls, values: sparse.csr_array) -> Self:
        """Return `values` with an offset of zero."""
        n_cells, n_features = values.shape
        return cls(values, LowRank(np.ones((n_cells, 1), np.float32), np.zeros((1, n_features), np.float32)))

    def select_columns(self, columns: np.ndarray, scales: np.ndarray) -> "FeatureMatrix":
        """Return the features at the increasing `columns`, each multiplied by its entry of `scales`."""
        values = take_columns(self.values, columns)
        offset = LowRank(self.offset.left, self.offset.right[:, columns] * scales)
        return FeatureMatrix(replace_data(values, values.data * scales[values.indices]), offset)


class FeatureTransform(Protocol):
    """A fitted transform, which applies to any cells."""

    def transform(self, cells: Cells) -> FeatureMatrix:
        """Return the features of `cells`."""


class IdentityTransform:
    """The transform of a user's embedding, whose coordinates are the features."""

    def transform(self, cells: Cells) -> FeatureMatrix:
        """Return the values of `cells`."""
        return FeatureMatrix.from_values(cells.values)


class LogTransform(NamedTuple):
    """Log-normalized counts, minus their expected value at the cell's depth."""

    genes: np.ndarray
    median_size_factor: float
    expected: ExpectedLogExpression

    @classmethod
    def fit(cls, cells: Cells, genes: np.ndarray) -> Self:
        """Fit the transform of `genes`, which are increasing indices."""
        median = float(np.median(cells.size_factors))
        expected = ExpectedLogExpression.fit(cells.values, cells.size_factors / median, genes)
        return cls(genes, median, expected)

    def transform(self, cells: Cells) -> FeatureMatrix:
        """Return the residuals of `cells`."""
        size_factors = cells.size_factors / self.median_size_factor
        values = log_normalize(take_columns(cells.values, self.genes), size_factors)
        return FeatureMatrix(values, self.expected.predict(size_factors))


class NonzeroTransform(NamedTuple):
    """The residuals of an additive model of the nonzero log counts. Zeros are missing, so dropout has no effect."""

    genes: np.ndarray
    gene_effects: np.ndarray

    @classmethod
    def fit(cls, cells: Cells, genes: np.ndarray) -> Self:
        """Fit the effects of `genes`, which are increasing indices, by backfitting."""
        n_detections = np.maximum(count_detections(cells.values)[genes], 1)
        fitted = cls(genes, np.zeros(len(genes), np.float32))
        for _ in range(3):
            fitted.gene_effects[:] += compute_column_sums(fitted.transform(cells).values)[0, 0] / n_detections
        return fitted

    def transform(self, cells: Cells) -> FeatureMatrix:
        """Return the residuals of `cells`."""
        counts = take_columns(cells.values, self.genes)
        residuals = np.log1p(counts.data) - self.gene_effects[counts.indices]
        cell_effects = sum_rows(replace_data(counts, residuals)) / np.maximum(np.diff(counts.indptr), 1)
        return FeatureMatrix.from_values(replace_data(counts, residuals - broadcast_to_data(counts, cell_effects)))
