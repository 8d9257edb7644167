import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import squareform
from synthetic_coexpression import compute_pair_table, simulate_independent_counts

from truecounts._coexpression.significance import find_significant_pairs


@pytest.mark.parametrize("method", ["latent", "pearson", "spearman", "kendall"])
@pytest.mark.parametrize("design", [{"log_mean": -4}, {"dispersion": 20}], ids=str)
def test_chance_codetection_of_rare_genes_is_not_significant(method, design):
    # The rank tests reject about 0.08% of the overdispersed pairs, so the second bound needs many pairs.
    table = compute_pair_table(simulate_independent_counts(1000, 1000, depth_std=0, **design), method=method)
    assert table["fdr"].min() > 0.05
    assert (table["pvalue"] < 0.001).mean() < 0.001


@pytest.mark.parametrize("n_genes", [2, 3, 80])
@pytest.mark.parametrize("std", [0.1, 1, 1.5, 3, 100])
def test_significant_pairs_match_benjamini_hochberg_on_all_pairs(n_genes, std):
    zscores = np.random.default_rng(0).normal(0, std, n_genes * (n_genes - 1) // 2).round(2)  # With ties.
    expected = stats.false_discovery_control(2 * stats.norm.sf(np.abs(zscores))) <= 0.05
    np.testing.assert_array_equal(find_significant_pairs(squareform(zscores)), squareform(np.atleast_1d(expected)))
