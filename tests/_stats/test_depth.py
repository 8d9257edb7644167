import numpy as np
import pytest
from scipy import sparse, stats

from truecounts._stats.depth import ExpectedLogExpression, compute_fano_factors, compute_gene_weights, sum_depth_moments


def compute_weights(counts):
    moments = sum_depth_moments(sparse.csr_array(counts, dtype=np.float32), counts.sum(axis=1).astype(float))
    return compute_gene_weights(compute_fano_factors(moments, len(counts)))


def test_fano_factor_is_pearson_statistic_per_cell():
    counts = np.random.default_rng(0).poisson(np.outer(np.linspace(1, 5, 80), np.linspace(0.5, 9, 30)))
    expected_counts = stats.contingency.expected_freq(counts)
    moments = sum_depth_moments(sparse.csr_array(counts, dtype=np.float32), counts.sum(axis=1).astype(float))
    expected = ((counts - expected_counts) ** 2 / expected_counts).mean(axis=0)
    np.testing.assert_allclose(compute_fano_factors(moments, 80), expected, rtol=1e-3)


def test_dominant_gene_does_not_change_size_factors():
    rng = np.random.default_rng(0)
    counts = rng.poisson(2, (2000, 500))
    counts[:1000, 0] = rng.poisson(1500, 1000)
    size_factors = counts @ compute_weights(counts)
    assert size_factors[:1000].mean() / size_factors[1000:].mean() == pytest.approx(1, abs=0.03)


def test_expected_log_expression_matches_negative_binomial_sum():
    size_factors = np.geomspace(0.1, 3, 12)
    rates = np.array([0.01, 0.3, 4, 60])
    counts = sparse.csr_array(np.outer(size_factors, rates), dtype=np.float32)
    left, right = ExpectedLogExpression.fit(counts, size_factors, np.arange(4)).predict(size_factors)
    values = np.arange(2000)[:, None, None]
    probabilities = stats.nbinom.pmf(values, 10, 10 / (10 + counts.toarray()))
    expected = (probabilities * np.log1p(values / size_factors[:, None])).sum(axis=0)
    np.testing.assert_allclose(left @ right, expected, rtol=0.01)
