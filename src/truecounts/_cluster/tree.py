"""A binary tree over leaves, which are small clusters of cells."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from truecounts._utils import kernel


@kernel
def _link_by_average(
    distances: np.ndarray, sizes: np.ndarray, nearest: np.ndarray, merges: np.ndarray, heights: np.ndarray
) -> None:
    """Fill `merges` and `heights`, and overwrite the other arguments. SciPy's linkage takes no cluster sizes.

    `nearest` starts at 0, and tracks each cluster's nearest other cluster.
    """
    n_leaves = len(sizes)
    target = 0
    source = 0
    for step in range(n_leaves - 1):
        closest_row = -1
        for row in range(n_leaves):
            if not sizes[row]:
                continue
            if nearest[row] == target or nearest[row] == source or row == target:
                min_distance = np.inf
                for column in range(n_leaves):
                    if sizes[column] and column != row and distances[row, column] < min_distance:
                        nearest[row] = column
                        min_distance = distances[row, column]
            if closest_row < 0 or distances[row, nearest[row]] < heights[step]:
                closest_row = row
                heights[step] = distances[row, nearest[row]]
        target = closest_row
        source = nearest[target]
        merges[step, 0] = target
        merges[step, 1] = source
        source_fraction = sizes[source] / (sizes[target] + sizes[source])
        for other in range(n_leaves):
            distances[target, other] += source_fraction * (distances[source, other] - distances[target, other])
            distances[other, target] = distances[target, other]
        sizes[target] += sizes[source]
        sizes[source] = 0


class Tree(NamedTuple):
    """The merges of a hierarchical clustering, from the bottom up. A subtree is identified by one of its leaves."""

    merges: np.ndarray  # Shape `(n_leaves - 1, 2)`: the target subtree, and the source subtree that is merged into it.
    heights: np.ndarray

    @classmethod
    def from_distances(cls, distances: np.ndarray, sizes: np.ndarray) -> Self:
        """Build the tree of clusters with these sizes by average linkage."""
        tree = cls(np.empty((len(sizes) - 1, 2), np.int64), np.empty(len(sizes) - 1))
        _link_by_average(distances.astype(float), sizes.astype(float), np.zeros(len(sizes), np.intp), *tree)
        return tree

    @classmethod
    def from_dict(cls, stored: Mapping[str, np.ndarray]) -> Self:
        """Read the tree from the entry of a record."""
        return cls(np.reshape(stored["merges"], (-1, 2)), np.asarray(stored["heights"]))

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the entry of a record."""
        return {"merges": self.merges, "heights": self.heights}

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return len(self.merges) + 1

    def iter_subtrees(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the leaves of the target and of the source of each merge."""
        leaves = [[leaf] for leaf in range(self.n_leaves)]
        for target, source in self.merges:
            yield leaves[target], leaves[source]
            leaves[target] = leaves[target] + leaves[source]

    def prune(self, retained_leaves: np.ndarray) -> tuple["Tree", np.ndarray]:
        """Return the tree that connects `retained_leaves`, numbered in that order, and the indices of its merges."""
        identifiers = np.full(self.n_leaves, -1)
        identifiers[retained_leaves] = np.arange(len(retained_leaves))
        merges = {}
        for merge, (target, source) in enumerate(self.merges):
            if identifiers[target] < 0:
                identifiers[target] = identifiers[source]
            elif identifiers[source] >= 0:
                merges[merge] = (identifiers[target], identifiers[source])
        indices = np.array(list(merges), int)
        return Tree(np.array(list(merges.values()), int).reshape(-1, 2), self.heights[indices]), indices

    def propagate_max(self, values: np.ndarray) -> np.ndarray:
        """Return, for each merge, the maximum of the nonnegative `values` over it and all merges below it."""
        maxima = np.empty_like(values)
        subtree_maxima = np.zeros(self.n_leaves, values.dtype)
        for merge, (target, source) in enumerate(self.merges):
            maxima[merge] = subtree_maxima[target] = max(values[merge], subtree_maxima[target], subtree_maxima[source])
        return maxima

    def cut(self, is_split: np.ndarray) -> np.ndarray:
        """Return each leaf's subtree after undoing the merges in the mask `is_split` and all merges above them."""
        subtrees = np.arange(self.n_leaves)
        for target, source in self.merges[~self.propagate_max(is_split)][::-1]:
            subtrees[source] = subtrees[target]
        return subtrees

    def cut_into(self, n_clusters: int) -> np.ndarray:
        """Return each leaf's subtree at the level with `n_clusters` clusters."""
        return self.cut(np.arange(len(self.merges)) >= self.n_leaves - n_clusters)
