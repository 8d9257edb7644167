import numpy as np
import pytest
from scipy import sparse, stats
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

from truecounts._pblr.clustering import combine_nmf_runs, compute_linkage, compute_scaled_components, count_clusters

GROUPS = np.repeat([0, 1, 2], [15, 10, 5])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_coassociation(runs):
    return (runs[:, None] == runs).mean(axis=2)


def simulate_runs(rng, n_runs, noise_rate):
    """Return cells x runs labels that equal `GROUPS`, except for a random fraction `noise_rate`."""
    return np.where(rng.random((30, n_runs)) < noise_rate, rng.integers(3, size=(30, n_runs)), GROUPS[:, None])


def test_cophenetic_coefficient_matches_the_dense_computation(rng):
    runs = simulate_runs(rng, 101, 0.5)
    distances = squareform(1 - compute_coassociation(runs))
    tree, coefficient = compute_linkage(runs)
    assert coefficient == pytest.approx(np.corrcoef(distances, hierarchy.cophenet(tree))[0, 1])
    np.testing.assert_allclose(tree[:, 2], hierarchy.linkage(distances, "average")[:, 2])


@pytest.mark.parametrize(
    ("symmetric_noise", "incomplete_noise", "winner"), [(0.1, 1, "symnmf"), (1, 0.1, "inmf"), (0.1, 0.1, "mean")]
)
def test_cophenetic_coefficient_selects_the_consensus(rng, symmetric_noise, incomplete_noise, winner):
    symmetric_runs = simulate_runs(rng, 60, symmetric_noise)
    incomplete_runs = simulate_runs(rng, 20, incomplete_noise)
    expected = {"symnmf": compute_coassociation(symmetric_runs), "inmf": compute_coassociation(incomplete_runs)}
    expected["mean"] = (expected["symnmf"] + expected["inmf"]) / 2
    labels, runs, evidence = combine_nmf_runs(symmetric_runs, incomplete_runs, 3)
    assert evidence["winner"] == winner
    np.testing.assert_allclose(compute_coassociation(runs), expected[winner])
    assert labels.tolist() == GROUPS.tolist()


@pytest.mark.parametrize("n_clusters", [1, 2, 7, 30])
def test_tied_heights_give_the_requested_number_of_clusters(n_clusters):
    labels = combine_nmf_runs(GROUPS[:, None], GROUPS[:, None], n_clusters)[0]
    assert len(set(labels)) == n_clusters
    if n_clusters == 2:
        assert adjusted_rand_score(GROUPS, labels) > 0.3


def test_singular_values_match_the_dense_computation(rng):
    runs = simulate_runs(rng, 5, 0.1)
    expected = np.linalg.svd(compute_coassociation(runs), compute_uv=False)
    n_clusters, singular_values = count_clusters(runs)
    np.testing.assert_allclose(singular_values, expected[: len(singular_values)], atol=1e-4)
    assert n_clusters == (expected > 0.3).sum()
    assert count_clusters(np.tile(GROUPS[:, None], 5))[0] == 3


def test_components_preserve_the_distances_between_z_scores(rng):
    counts = rng.poisson(2, (40, 12))
    depth = rng.uniform(100, 200, 40)
    embedding = compute_scaled_components(sparse.csr_array(counts), depth, rng)
    z_scores = stats.zscore(np.log1p(1e4 * counts / depth[:, None]))
    np.testing.assert_allclose(pdist(embedding), pdist(z_scores), rtol=1e-3)
