"""Test the splits of a tree, and merge given clusters, by the unimodality test between neighboring clusters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from truecounts._stats import split_indices_by_label

from .embedder import compute_principal_axes
from .tree import Tree
from .unimodality_test import SIGNIFICANCE_LEVEL, compute_dip_pvalue, project_cross_fitted

N_TEST_COMPONENTS = 10
_MAX_TEST_CELLS = 700  # Of each cluster.
_N_TESTED_PAIRS = 3  # The closest pairs of clusters across a split.
_MIN_LARGE_CLUSTER_CELLS = 30  # A smaller cluster may consist of outliers.

Pair = tuple[int, int]
# Takes the indices of the cells of two clusters, and returns their leading components.
PairEmbedder = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class SplitTest(NamedTuple):
    """The unimodality test on a sample of cells."""

    embedding: np.ndarray  # Determines which clusters are neighbors.
    weights: np.ndarray  # The number of cells that each sampled cell represents.
    seed: int
    embed_pair: PairEmbedder | None = None  # By default, the principal components of the pair in `embedding`.

    def compute_pvalue(self, *clusters: np.ndarray) -> float:
        """Return the p-value for two clusters, which are given as cell indices."""
        rng = np.random.default_rng(self.seed)
        clusters = tuple(sorted(clusters, key=lambda cells: -self.weights[cells].sum()))
        # Beside a small cluster, the dip is measured by the few cells of the large one that lie in it.
        max_size = int(np.clip(_MAX_TEST_CELLS**2 / len(clusters[1]) / 4, _MAX_TEST_CELLS, 8 * _MAX_TEST_CELLS))
        samples = []
        for cells in clusters:
            # Thinning gives all sampled cells of a cluster the same weight.
            weights = self.weights[cells]
            samples.append(rng.permutation(cells[rng.random(len(cells)) * weights.max() < weights])[:max_size])
        sizes = [len(sample) for sample in samples]
        if min(sizes) < 3:
            return 1.0
        cells = np.concatenate(samples)
        is_second = np.repeat([False, True], sizes)
        if self.embed_pair is None:
            balanced_cells = np.concatenate([sample[:_MAX_TEST_CELLS] for sample in samples])
            components = self.embedding[cells] @ compute_principal_axes(self.embedding[balanced_cells])
        else:
            components = self.embed_pair(cells, rng)
        positions = project_cross_fitted(components[:, : min(N_TEST_COMPONENTS, len(cells) // 3)], is_second)
        return compute_dip_pvalue(positions, is_second, np.array([self.weights[c].sum() for c in clusters]) / sizes)


class _Clusters:
    """Clusters that can be merged, each identified by one of its leaves, with their pairwise separations."""

    def __init__(self, test: SplitTest, leaves: np.ndarray, *, adds_intermediate: bool) -> None:
        self._test = test
        self._adds_intermediate = adds_intermediate
        self._labels = leaves.copy()
        self._pvalues: dict[frozenset[Pair], float] = {}
        self.cells = dict(enumerate(split_indices_by_label(leaves)))
        n_clusters = len(self.cells)
        n_dimensions = test.embedding.shape[1]
        self._means = np.empty((n_clusters, n_dimensions), np.float32)
        self._covariances = np.empty((n_clusters, n_dimensions, n_dimensions), np.float32)
        self._squared_radii = np.empty(len(leaves), np.float32)  # Each cell's squared distance from its cluster's mean.
        self._squared_norms = np.vecdot(test.embedding, test.embedding)
        for cluster in self.cells:
            self._update_moments(cluster)
        self.separations = np.array([self._compute_separations(cluster) for cluster in self.cells])

    def _update_moments(self, cluster: int) -> None:
        coordinates = self._test.embedding[self.cells[cluster]]
        self._means[cluster] = coordinates.mean(axis=0)
        residuals = coordinates - self._means[cluster]
        self._covariances[cluster] = residuals.T @ residuals / len(residuals)
        self._squared_radii[self.cells[cluster]] = np.vecdot(residuals, residuals)

    def _compute_separations(self, cluster: int) -> np.ndarray:
        """Return the distance to each cluster's mean, over the standard deviation of both along that direction."""
        differences = self._means - self._means[cluster]
        products = differences @ self._covariances[cluster] + (differences[:, None] @ self._covariances)[:, 0]
        return np.vecdot(differences, differences) / np.sqrt(np.abs(np.vecdot(products, differences)) + 1e-20)

    def _add_intermediate_cells(self, pair: Pair) -> list[np.ndarray]:
        """Return the cells of both clusters, plus other cells that are nearer to their midpoint than to their own mean.

        Leaving out a third cluster that lies between the two would create a dip.
        """
        first_mean, second_mean = self._means[list(pair)]
        midpoint = (first_mean + second_mean) / 2
        squared_distances = self._squared_norms - self._test.embedding @ (2 * midpoint) + midpoint @ midpoint
        cells = np.flatnonzero(squared_distances < self._squared_radii)
        cells = cells[~np.isin(self._labels[cells], pair)]
        is_second = (self._test.embedding[cells] - midpoint) @ (second_mean - first_mean) > 0
        return [np.append(self.cells[pair[0]], cells[~is_second]), np.append(self.cells[pair[1]], cells[is_second])]

    def compute_pvalue(self, pair: Pair) -> float:
        """Return the p-value for a pair of clusters, which is cached until one of them grows."""
        key = frozenset((cluster, len(self.cells[cluster])) for cluster in pair)
        if key not in self._pvalues:
            cells = self._add_intermediate_cells(pair) if self._adds_intermediate else [self.cells[c] for c in pair]
            self._pvalues[key] = self._test.compute_pvalue(*cells)
        return self._pvalues[key]

    def _select_testable(self, leaves: list[int]) -> list[int]:
        """Return the large clusters among `leaves`, or else the largest. A few outliers cannot show a dip."""
        sizes = {leaf: len(self.cells[leaf]) for leaf in leaves if leaf in self.cells}
        return [leaf for leaf, size in sizes.items() if size >= min(_MIN_LARGE_CLUSTER_CELLS, max(sizes.values()))]

    def find_least_significant_pair(self, left: list[int], right: list[int]) -> tuple[Pair, float]:
        """Test the closest pairs across a split until one has no dip, and return the pair with the largest p-value."""
        left = self._select_testable(left)
        right = self._select_testable(right)
        pvalues = {}
        for index in np.argsort(self.separations[np.ix_(left, right)], axis=None)[:_N_TESTED_PAIRS]:
            pair = (left[index // len(right)], right[index % len(right)])
            pvalues[pair] = self.compute_pvalue(pair)
            if pvalues[pair] >= SIGNIFICANCE_LEVEL:
                break
        return max(pvalues.items(), key=lambda item: item[1])

    def compute_neighbor_pvalue(self, cluster: int) -> float:
        """Return the p-value for `cluster` and the closest large cluster, wherever that is in the tree."""
        others = self._select_testable([other for other in self.cells if other != cluster])
        return self.compute_pvalue((cluster, others[self.separations[cluster, others].argmin()]))

    def find_unimodal_neighbors(self) -> Pair | None:
        """Return the closest pair of a cluster and one of its two nearest neighbors that has no dip."""
        clusters = np.array(list(self.cells))
        separations = self.separations[np.ix_(clusters, clusters)] + np.diag(np.full(len(clusters), np.inf))
        neighbors = clusters[np.argsort(separations, axis=1)[:, : min(2, len(clusters) - 1)]]
        pairs = {
            (min(cluster, neighbor), max(cluster, neighbor))
            for cluster, row in zip(clusters.tolist(), neighbors.tolist(), strict=True)
            for neighbor in row
        }
        closest_first = sorted(pairs, key=lambda pair: (self.separations[pair], pair))
        return next((pair for pair in closest_first if self.compute_pvalue(pair) >= SIGNIFICANCE_LEVEL), None)

    def merge(self, target: int, source: int) -> None:
        """Merge the cluster `source` into `target`."""
        self._labels[self.cells[source]] = target
        self.cells[target] = np.append(self.cells[target], self.cells.pop(source))
        self._update_moments(target)
        self.separations[target] = self.separations[:, target] = self._compute_separations(target)


def compute_split_pvalues(tree: Tree, leaves: np.ndarray, test: SplitTest) -> np.ndarray:
    """Return each merge's p-value, adjusted for the false discovery rate within the tree.

    The merges are tested from the bottom up, and the closest clusters across one are merged if they have no dip.
    """
    clusters = _Clusters(test, leaves, adds_intermediate=True)
    pvalues = []
    for left, right in tree.iter_subtrees():
        pair, pvalue = clusters.find_least_significant_pair(left, right)
        smaller = min(pair, key=lambda cluster: len(clusters.cells[cluster]))
        if pvalue < SIGNIFICANCE_LEVEL and len(clusters.cells[smaller]) < _MIN_LARGE_CLUSTER_CELLS:
            # The runs can link a few outliers of one type to another type, from which they are separated.
            pvalue = max(pvalue, clusters.compute_neighbor_pvalue(smaller))
        pvalues.append(pvalue)
        if pvalue >= SIGNIFICANCE_LEVEL:
            clusters.merge(*pair)
    return np.atleast_1d(stats.false_discovery_control(pvalues))


class MergedClusters(NamedTuple):
    """A tree over given clusters."""

    tree: Tree
    pvalues: np.ndarray
    n_distinct: int  # The level at which every cluster is separated from its neighbors by a dip.


def merge_until_distinct(labels: np.ndarray, test: SplitTest) -> MergedClusters:
    """Merge neighboring clusters without a dip, closest first, and join the remaining ones by average linkage."""
    # A cluster that lies between two others is tested first, so its cells need not be added to theirs.
    clusters = _Clusters(test, labels, adds_intermediate=False)
    merges = []
    pvalues = []
    while (pair := clusters.find_unimodal_neighbors()) is not None:
        merges.append(pair)
        pvalues.append(clusters.compute_pvalue(pair))
        clusters.merge(*pair)
    distinct = np.array(list(clusters.cells))
    sizes = np.array([len(cells) for cells in clusters.cells.values()])
    top = Tree.from_distances(clusters.separations[np.ix_(distinct, distinct)], sizes)
    for left, right in top.iter_subtrees():
        pvalues.append(clusters.find_least_significant_pair(list(distinct[left]), list(distinct[right]))[1])
    tree = Tree(np.vstack([*merges, distinct[top.merges]]), np.full(len(pvalues), np.nan))
    return MergedClusters(tree, np.array(pvalues), len(distinct))
