import numpy as np
import pytest
from scipy import sparse
from synthetic import simulate_populations, to_dense

from truecounts._cluster.cells import Cells
from truecounts._cluster.parallel_analysis import permute_within_strata
from truecounts._cluster.representations import compute_component_weights, fit_count_representations


def make_cells(counts):
    counts = sparse.csr_array(counts, dtype=np.float32)
    return Cells.from_block(counts, np.zeros(counts.shape[0], int), np.ones(counts.shape[1]), None)


@pytest.mark.parametrize("depth", [200, 5000])
def test_scores_are_centered_and_do_not_depend_on_other_cells(depth):
    cells = make_cells(simulate_populations(depth=depth).X)
    representations = fit_count_representations(cells, 20, np.random.default_rng(0), True)
    scores = representations.transform(cells)
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(representations.transform(cells.take(np.arange(9))), scores[:9], atol=1e-4)


def test_strong_component_is_capped():
    eigenvalues = np.array([1e6, 1e4, *np.linspace(2, 1, 48)])
    variances = compute_component_weights(eigenvalues, 1000) ** 2 * eigenvalues / 1000
    assert variances.sum() == pytest.approx(1, rel=1e-4)
    assert variances[0] == pytest.approx(variances[1], rel=0.01)


def test_permutation_keeps_each_genes_values_within_depth_strata():
    cells = make_cells(simulate_populations((80, 80)).X)
    permuted = permute_within_strata(cells.values, cells.size_factors, np.random.default_rng(0))
    strata = np.argsort(cells.size_factors, kind="stable").reshape(-1, 16)
    original, permuted = (to_dense(values)[strata] for values in (cells.values, permuted))
    np.testing.assert_array_equal(np.sort(permuted, axis=1), np.sort(original, axis=1))
    assert (permuted != original).mean() > 0.3
