import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse, stats

import truecounts as tc
from truecounts._cluster.cells import Cells
from truecounts._cluster.outliers import find_outer_mode, fit_outlier_axes

N_RARE = 14


def draw_cells(n_rare, seed=0):
    """Return 7,000 cells of two types, whose first `n_rare` are a subtype with 20 markers, and their one component."""
    rng = np.random.default_rng(seed)
    labels = np.arange(7000) % 2 * (np.arange(7000) >= n_rare)
    profiles = np.exp(rng.normal(-1, 0.5, 600) + 1.5 * (np.arange(600) // 50 == np.arange(2)[:, None]))
    size_factors = rng.lognormal(0, 0.3, 7000)
    means = profiles[labels] * size_factors[:, None]
    means[:n_rare, -20:] *= 10
    cells = Cells(sparse.csr_array(rng.poisson(means), dtype=np.float32), size_factors, np.zeros(7000, int))
    return cells, (labels[:, None] - 0.5).astype(np.float32)


def fit_axes(cells, scores):
    return fit_outlier_axes(cells, scores, np.eye(1, dtype=np.float32), np.random.default_rng(0))


@pytest.mark.parametrize("sign", [1, -1])
def test_outer_mode_is_the_median_of_a_separate_group(sign):
    values = np.append(np.random.default_rng(0).normal(size=20_000), np.linspace(9, 11, 21))
    assert find_outer_mode(sign * values) == pytest.approx(sign * 10)


def test_heavy_tail_has_no_outer_mode():
    values = stats.t(4).ppf((np.arange(20_000) + 0.5) / 20_000)
    assert np.sort(values)[-5] > 10
    assert abs(find_outer_mode(values)) < 2


@pytest.mark.parametrize("seed", range(3))
def test_no_axis_is_found_without_a_rare_type(seed):
    axes, coordinates = fit_axes(*draw_cells(0, seed))
    assert axes is None
    assert coordinates.shape == (7000, 0)


def test_new_cells_of_the_rare_type_lie_where_the_fitted_ones_do():
    cells, scores = draw_cells(2 * N_RARE)
    training = np.arange(N_RARE, 7000)
    axes, coordinates = fit_axes(cells.take(training), scores[training])
    assert np.median(coordinates[:N_RARE, -1]) == pytest.approx(1, abs=0.15)
    assert coordinates[N_RARE:, -1].max() < 0.55
    held_out = axes.transform(cells.take(np.arange(N_RARE)), scores[:N_RARE])
    assert np.median(held_out[:, -1]) == pytest.approx(1, abs=0.25)


def test_subtype_of_a_fifth_of_a_percent_is_a_default_cluster():
    adata = AnnData(draw_cells(N_RARE)[0].values)
    tc.tl.consensus_cluster(adata)
    assert adata.obs["consensus"].nunique() == 3
    assert np.array_equal(np.flatnonzero(adata.obs["consensus"] == "2"), np.arange(N_RARE))


@pytest.mark.parametrize(("median_depth", "n_genes"), [(5, 400), (30, 2000), (20, 10)])
def test_cells_that_detect_one_rare_gene_are_no_type(median_depth, n_genes):
    rng = np.random.default_rng(0)
    profile = rng.lognormal(0, 1.8, n_genes)
    depths = 5 + rng.poisson(rng.lognormal(np.log(median_depth), 1, 7000))
    counts = sparse.csr_array(rng.multinomial(depths, profile / profile.sum()), dtype=np.float32)
    cells = Cells(counts, depths / np.median(depths), np.zeros(7000, int))
    assert fit_axes(cells, rng.standard_normal((7000, 1), np.float32))[0] is None
