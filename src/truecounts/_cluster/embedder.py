"""The map from any cells to the coordinates in which a node clusters them."""

from typing import NamedTuple, Self

import numpy as np

from truecounts._integration import Alignment

from .cells import Cells
from .outliers import compute_memberships
from .representations import Representations

_N_JOINT_COMPONENTS = 30


def compute_principal_axes(coordinates: np.ndarray, n_axes: int = _N_JOINT_COMPONENTS) -> np.ndarray:
    """Return the leading principal axes of `coordinates` as columns."""
    centered = coordinates - coordinates.mean(axis=0)
    return np.linalg.eigh((centered.T @ centered).astype(float))[1][:, ::-1][:, :n_axes].astype(np.float32)


class Embedder(NamedTuple):
    """A node's representations, with their batch alignment and their joint principal axes."""

    representations: Representations
    alignment: Alignment
    squared_radii: np.ndarray  # The median squared norm of the cells in each representation.
    axes: np.ndarray

    @classmethod
    def fit(cls, representations: Representations, alignment: Alignment, scores: np.ndarray) -> Self:
        """Fit the normalization and the joint axes to the aligned `scores` of a sample of cells."""
        parts, _ = representations.split_scores(scores)
        squared_radii = np.array([np.median(np.vecdot(part, part)) + 1e-12 for part in parts], np.float32)
        embedder = cls(representations, alignment, squared_radii, np.empty(0))
        return embedder._replace(axes=compute_principal_axes(np.hstack(embedder._normalize(parts))))

    def transform(self, cells: Cells) -> np.ndarray:
        """Return the joint embedding of any cells."""
        scores = self.representations.transform(cells)
        return self.embed(self.alignment.transform(scores, cells.batches))

    def _normalize(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Return each representation's scores with the outer cells scaled toward the unit sphere.

        Shallow cells of a type lie nearer to the origin than deep ones, so direction matters more than length. Exact
        unit rows would scatter a type that lies at the origin.
        """
        return [
            part / np.sqrt(np.vecdot(part, part) + squared_radius)[:, None]
            for part, squared_radius in zip(parts, self.squared_radii, strict=True)
        ]

    def embed(self, scores: np.ndarray) -> np.ndarray:
        """Return the joint embedding: the principal components of the normalized representations, and outlier axes."""
        parts, outlier_coordinates = self.representations.split_scores(scores)
        return np.hstack([np.hstack(self._normalize(parts)) @ self.axes, outlier_coordinates])

    def compute_components(self, scores: np.ndarray) -> np.ndarray:
        """Return the result of `embed` without normalization, which would turn a long continuum into two modes."""
        parts, outlier_coordinates = self.representations.split_scores(scores)
        main_scores = np.hstack(parts)
        # At twice its scale, an outlier axis is among the leading components of a pair that differs on it.
        return np.hstack([main_scores @ compute_principal_axes(main_scores), 2 * outlier_coordinates])

    def make_graph_spaces(self, scores: np.ndarray) -> list[np.ndarray]:
        """Return the coordinates from which the neighbor graphs are built. A single representation gives two."""
        parts, outlier_coordinates = self.representations.split_scores(scores)
        spaces = self._normalize(parts) + (parts if len(parts) == 1 else [])
        return [np.hstack([space, compute_memberships(outlier_coordinates)]) for space in spaces]
