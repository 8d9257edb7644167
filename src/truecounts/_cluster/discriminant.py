"""Linear discriminant analysis (LDA), which assigns cells to clusters."""

from typing import NamedTuple, Self

import numpy as np

from truecounts._stats import compute_group_means


def shrink_covariance(scatter: np.ndarray, n_cells: int) -> np.ndarray:
    """Return the covariance from a scatter matrix, or a stack of them, with one spherical pseudo-cell per dimension."""
    n_dimensions = scatter.shape[-1]
    mean_variance = np.maximum(np.trace(scatter, axis1=-2, axis2=-1) / (n_cells * n_dimensions), 1e-12)
    return (scatter + n_dimensions * np.multiply.outer(mean_variance, np.eye(n_dimensions))) / (n_cells + n_dimensions)


class Discriminant(NamedTuple):
    """A fitted LDA whose priors are the cluster sizes."""

    coefficients: np.ndarray  # Shape `(n_dimensions, n_clusters)`.
    intercepts: np.ndarray

    @classmethod
    def fit(cls, embedding: np.ndarray, labels: np.ndarray) -> Self:
        """Fit it to `labels`, in which every label from zero up occurs."""
        means = compute_group_means(embedding, labels)
        residuals = embedding - means[labels]
        coefficients = np.linalg.solve(shrink_covariance(residuals.T @ residuals, len(labels)), means.T)
        return cls(coefficients, np.log(np.bincount(labels)) - np.vecdot(coefficients.T, means) / 2)

    def compute_logits(self, embedding: np.ndarray) -> np.ndarray:
        """Return each cell's log posterior probability of each cluster, up to a constant for the cell."""
        return embedding @ self.coefficients + self.intercepts

    def predict(self, embedding: np.ndarray) -> np.ndarray:
        """Return each cell's most probable cluster."""
        return self.compute_logits(embedding).argmax(axis=1)


def refine_labels(embedding: np.ndarray, labels: np.ndarray, max_iter: int) -> np.ndarray:
    """Alternate between fitting an LDA and reassigning the cells. A cluster that would become empty keeps its cells."""
    for _ in range(max_iter):
        predicted = Discriminant.fit(embedding, labels).predict(embedding)
        while not (is_nonempty := np.bincount(predicted, minlength=labels.max() + 1) > 0).all():
            predicted = np.where(is_nonempty[labels], predicted, labels)
        if np.array_equal(predicted, labels):
            break
        labels = predicted
    return labels
