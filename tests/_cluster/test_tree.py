import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

from truecounts._cluster.tree import Tree

POINTS = np.random.default_rng(0).normal(size=(40, 6))


def test_weighted_linkage_matches_scipy_on_repeated_points():
    sizes = np.random.default_rng(0).integers(1, 5, 40)
    tree = Tree.from_distances(squareform(pdist(POINTS)), sizes)
    expected = hierarchy.linkage(np.repeat(POINTS, sizes, axis=0), "average")[-39:, 2]
    np.testing.assert_allclose(tree.heights, expected)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 39), min_size=1, unique=True), st.integers(1, 40))
def test_pruning_keeps_every_level_of_retained_leaves(leaves, n_clusters):
    tree = Tree.from_distances(squareform(pdist(POINTS)), np.ones(40))
    expected = tree.cut_into(n_clusters)[leaves]
    pruned, _ = tree.prune(np.array(leaves))
    assert adjusted_rand_score(pruned.cut_into(len(set(expected))), expected) == 1
