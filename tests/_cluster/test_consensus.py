import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.metrics import adjusted_rand_score

from truecounts._cluster.consensus import (
    build_consensus_tree,
    compute_coassociation_margin,
    compute_support,
    group_by_pattern,
)


def test_tree_and_margin_match_full_coassociation_matrix():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [40, 30, 20])
    runs = np.where(rng.random((90, 12)) < 0.15, rng.integers(3, size=(90, 12)), labels[:, None])
    coassociation = (runs[:, None] == runs).mean(axis=2)
    expected_labels = hierarchy.fcluster(hierarchy.linkage(squareform(1 - coassociation), "average"), 3, "maxclust")
    patterns = group_by_pattern(runs)
    tree = build_consensus_tree(runs, np.zeros((90, 1)), patterns)
    assert adjusted_rand_score(tree.cut_into(3)[patterns], expected_labels) == 1
    np.testing.assert_allclose(compute_support(tree, runs, patterns), tree.heights, atol=1e-6)

    means = np.column_stack([coassociation[:, labels == label].mean(axis=1) for label in range(3)])
    is_assigned = np.eye(3)[labels]
    expected = (means * is_assigned).sum(axis=1) - (means * (1 - is_assigned)).max(axis=1)
    np.testing.assert_allclose(compute_coassociation_margin(runs, labels), expected.clip(min=0), atol=1e-6)


def test_rare_cluster_that_no_run_finds_barely_lowers_margin_of_large_one():
    runs = np.zeros((510, 4), int)
    rare, halved = (compute_coassociation_margin(runs, (np.arange(510) >= edge).astype(int)) for edge in (500, 255))
    np.testing.assert_allclose(rare, np.repeat([1 - 10 / 100, 0], [500, 10]), atol=1e-5)
    np.testing.assert_allclose(halved, 0, atol=1e-5)
