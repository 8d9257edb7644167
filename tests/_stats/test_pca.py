import numpy as np
import pytest

from truecounts._stats import compute_pca
from truecounts._stats.pca import LowRank, compute_noise_edge


def test_leading_components_match_exact_svd():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 80))
    matrix = (signal + rng.normal(size=(200, 80))).astype(np.float32)
    pca = compute_pca(matrix, 5, rng)
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix - matrix.mean(axis=0), full_matrices=False)
    np.testing.assert_allclose(pca.eigenvalues, singular_values[:5] ** 2, rtol=1e-4)
    expected = left_vectors[:, :5] * singular_values[:5] @ right_vectors[:5]
    np.testing.assert_allclose(pca.scores @ pca.loadings.T, expected, atol=1e-2)


@pytest.mark.parametrize("max_variance", [1, 4])
def test_noise_edge_matches_top_eigenvalue_of_independent_columns(max_variance):
    variances = np.linspace(1, max_variance, 600)
    noise = np.random.default_rng(0).normal(size=(1500, 600)) * np.sqrt(variances)
    assert compute_noise_edge(variances, 1500) == pytest.approx(np.linalg.eigvalsh(noise.T @ noise)[-1], rel=0.04)


def test_low_rank_offset_equals_explicit_subtraction():
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(200, 3)) @ rng.normal(size=(3, 80)) + rng.normal(size=(200, 80))).astype(np.float32)
    offset = LowRank(rng.normal(size=(200, 2)).astype(np.float32), rng.normal(size=(2, 80)).astype(np.float32))
    pca = compute_pca(matrix + offset.left @ offset.right, 3, rng, offset=offset)
    expected = np.linalg.svd(matrix - matrix.mean(axis=0), compute_uv=False)[:3] ** 2
    np.testing.assert_allclose(pca.eigenvalues, expected, rtol=1e-3)
