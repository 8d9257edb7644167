import random

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from truecounts._stats.graph import build_snn_graph, find_nearest_neighbors, run_leiden

POINTS = np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32)


def test_neighbors_match_exhaustive_search():
    queries = POINTS[:150] + 0.1
    np.testing.assert_array_equal(find_nearest_neighbors(POINTS, queries, 7), cdist(queries, POINTS).argsort()[:, :7])


def test_each_edge_occurs_once_with_its_jaccard_index():
    edges, weights = build_snn_graph(POINTS, 5)
    neighbors = [set(row) for row in cdist(POINTS, POINTS).argsort()[:, :6]]
    pairs = {frozenset((a, b)) for a in range(300) for b in neighbors[a] if a != b}
    assert len(edges) == len(pairs)
    assert set(map(frozenset, edges)) == pairs
    expected = [len(neighbors[a] & neighbors[b]) / len(neighbors[a] | neighbors[b]) for a, b in edges]
    np.testing.assert_allclose(weights, expected)


def test_leiden_is_reproducible_and_leaves_global_generator_unchanged():
    graph = build_snn_graph(POINTS, 5)
    state = random.getstate()
    first, second = (run_leiden(*graph, 300, [0.5, 2], np.random.default_rng(1)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert random.getstate() == state


@pytest.mark.parametrize("alternate_merging", [False, True])
def test_low_resolution_finds_separated_groups(alternate_merging):
    labels = np.arange(300) % 3
    graph = build_snn_graph(POINTS + 10 * np.eye(6)[labels], 10)
    rng = np.random.default_rng(0)
    coarse, fine = run_leiden(*graph, 300, [0.1, 5], rng, alternate_merging=alternate_merging).T
    assert adjusted_rand_score(labels, coarse) == 1
    assert len(set(fine)) > 6
