import anndata as ad
import numpy as np
import pytest
from scipy import optimize, stats

import truecounts as tc
from truecounts._evaluation import lisi


def test_manifold_preservation_matches_a_known_value():
    # The distances are (1, 3, 2) and (2, 3, 1).
    adata = ad.AnnData(obsm={"X_pca": np.array([[0.0], [1], [3]]), "X_true": np.array([[0.0], [2], [3]])})
    assert tc.metrics.manifold_preservation(adata, truth="X_true") == pytest.approx(0.5)


def test_manifold_preservation_of_a_sample_approximates_the_exact_value():
    truth, noise = np.random.default_rng(0).normal(size=(2, 600, 3))
    adata = ad.AnnData(obsm={"X_pca": truth + noise / 2, "X_true": truth})
    sampled = tc.metrics.manifold_preservation(adata, truth="X_true", max_cells=300)
    exact = tc.metrics.manifold_preservation(adata, truth="X_true", max_cells=600)
    assert sampled != exact
    assert sampled == pytest.approx(exact, abs=0.05)


def test_lisi_matches_a_known_value():
    # Identical cells have equal weights. The neighbors of an "a" are one "a" and two "b", and 1 / (1/9 + 4/9) = 1.8.
    adata = ad.AnnData(obs={"batch": list("aabb")}, obsm={"X_pca": np.zeros((4, 2))})
    np.testing.assert_allclose(tc.metrics.lisi(adata), 1.8)


def test_lisi_matches_a_root_finder():
    def compute_excess_entropy(precision, distances):
        return stats.entropy(np.exp(-precision * distances)) - np.log(5)

    rng = np.random.default_rng(0)
    embedding = 100 * rng.normal(size=(50, 2))
    batches = rng.integers(3, size=50)
    result = tc.metrics.lisi(ad.AnnData(obs={"batch": batches}, obsm={"X_pca": embedding}), perplexity=5)
    for cell in range(0, 50, 7):
        distances = np.linalg.norm(embedding - embedding[cell], axis=1)
        neighbors = np.argsort(distances)[1:16]
        precision = optimize.brentq(compute_excess_entropy, 0, 2, args=(distances[neighbors],))
        weights = np.bincount(batches[neighbors], np.exp(-precision * distances[neighbors]))
        assert result.iloc[cell] == pytest.approx(weights.sum() ** 2 / (weights @ weights), rel=1e-4)


def test_lisi_with_approximate_neighbors_is_nearly_exact(monkeypatch):
    rng = np.random.default_rng(0)
    batches = rng.integers(3, size=3000).astype(str)
    adata = ad.AnnData(obs={"batch": batches}, obsm={"X_pca": rng.normal(size=(3000, 4))})
    exact = tc.metrics.lisi(adata)
    monkeypatch.setattr(lisi, "_MIN_CANDIDATES", 1200)
    assert 0 < np.abs(tc.metrics.lisi(adata) - exact).mean() < 0.04
