import numpy as np
import pytest
from scipy import sparse

from truecounts._pblr.genes import GENE_SELECTORS, compute_gini_indices, select_fano_genes, select_gini_genes


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(rng.lognormal(0, 2, 600) * rng.gamma(5, 0.2, (200, 600))).astype(np.float32)


def test_fano_selection_matches_its_definition(counts):
    counts = counts[:, counts.any(axis=0)].astype(float)
    log_means = np.log1p(counts.mean(axis=0))
    log_fano_factors = np.log(counts.var(axis=0, ddof=1) / counts.mean(axis=0))
    bins = np.minimum((20 * (log_means - log_means.min()) / np.ptp(log_means)).astype(int), 19)
    expected = []
    for log_mean, log_fano_factor, bin_index in zip(log_means, log_fano_factors, bins, strict=True):
        bin_values = log_fano_factors[bins == bin_index]
        is_outlier = len(bin_values) > 1 and log_fano_factor > bin_values.mean() + bin_values.std(ddof=1) / 2
        expected.append(0.01 < log_mean < 3.5 and is_outlier)
    assert 50 < sum(expected) < 300
    assert select_fano_genes(sparse.csr_array(counts)).tolist() == expected


def test_gini_indices_match_known_values():
    values = sparse.csr_array([[2, 0, 4], [2, 0, 1], [2, 8, 3], [2, 0, 2]])
    np.testing.assert_allclose(compute_gini_indices(values), [0, 0.75, 0.25])


def test_gini_selection_finds_the_markers_of_a_rare_type(counts):
    counts[:, :5] = 0
    counts[:3, :5] = 30
    selected_mask = select_gini_genes(sparse.csr_array(counts))
    assert selected_mask[:5].all()
    assert selected_mask[5:].mean() < 0.08


@pytest.mark.parametrize("name", GENE_SELECTORS)
@pytest.mark.parametrize("values", [np.ones((3, 4)), np.array([[1.0, 0.0]]), np.array([[1.0], [2.0]])])
def test_degenerate_matrices_select_no_genes(name, values):
    assert not GENE_SELECTORS[name](sparse.csr_array(values)).any()
