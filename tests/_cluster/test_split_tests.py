import numpy as np
import pytest

from truecounts._cluster.split_tests import SplitTest, compute_split_pvalues
from truecounts._cluster.tree import Tree


def compute_pvalue(points, is_second, weights=1):
    test = SplitTest(points.astype(np.float32), weights * np.ones(len(points)), 0)
    return test.compute_pvalue(np.flatnonzero(~is_second), np.flatnonzero(is_second))


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential", "lognormal"])
@pytest.mark.parametrize("quantile", [0.5, 0.97])
def test_cut_through_unimodal_population_is_not_significant(distribution, quantile):
    pvalues = []
    for seed in range(100):
        points = getattr(np.random.default_rng(seed), distribution)(size=(400, 4))
        pvalues.append(compute_pvalue(points, points[:, 0] > np.quantile(points[:, 0], quantile)))
    assert np.mean(np.array(pvalues) < 0.05) <= 0.12


@pytest.mark.parametrize(("sizes", "distance"), [((150, 150), 6), ((7000, 5), 14), ((20, 20), 10)])
def test_dip_is_found_at_any_cluster_sizes(sizes, distance):
    is_second = np.repeat([False, True], sizes)
    points = np.random.default_rng(0).normal(size=(len(is_second), 6)) + distance * np.outer(is_second, np.eye(6)[0])
    assert compute_pvalue(points, is_second) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_outliers_of_one_cluster_are_not_distinct_when_linked_to_another(seed):
    leaves = np.repeat([0, 1], 500)
    points = np.random.default_rng(seed).normal(size=(1000, 4)) + 30 * np.outer(leaves, np.eye(4)[0])
    leaves[np.argsort(points[:500, 1])[-12:]] = 2
    tree = Tree(np.array([[1, 2], [0, 1]]), np.array([0.8, 1]))
    pvalues = compute_split_pvalues(tree, leaves, SplitTest(points.astype(np.float32), np.ones(1000), 0))
    assert pvalues[0] > 0.01


def test_subsampling_one_cluster_creates_no_dip():
    points = np.random.default_rng(0).normal(size=(30_000, 3))
    points = points[(points[:, 0] > 2) | (np.arange(30_000) % 30 == 0)]
    assert compute_pvalue(points, points[:, 0] > 2, weights=np.where(points[:, 0] > 2, 1, 30)) > 0.05
