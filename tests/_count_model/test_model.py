"""Statistical tests of the count model, mostly through the public functions."""

import numpy as np
import pytest
from anndata import AnnData
from scipy import stats
from synthetic import compute_log_error, simulate_populations, to_dense

import truecounts as tc
from truecounts._count_model import model as count_model
from truecounts._count_model.model import CountModel
from truecounts._count_model.tables import MEAN_MECHANISM
from truecounts._io import read_counts, read_covariates, read_labels


def compute_denoising_error(adata):
    return compute_log_error(adata.layers["denoised"], adata.layers["rates"])


@pytest.mark.parametrize("parameter", ["groupby", "covariates"])
@pytest.mark.parametrize("n_labels", [21, 300])
def test_random_labels_barely_increase_error(parameter, n_labels):
    adata = simulate_populations((300, 300, 300), 400)
    adata.obs["random"] = np.random.default_rng(0).integers(n_labels, size=900).astype(str)
    baseline = tc.pp.denoise(adata, groupby="label", copy=True)
    if parameter == "groupby":
        result = tc.pp.denoise(adata, groupby=["label", "random"], copy=True)
    else:
        result = tc.pp.denoise(adata, groupby="label", covariates="random", copy=True)
    assert compute_denoising_error(result) < 1.04 * compute_denoising_error(baseline)
    assert not result.uns["denoised"]["dropout"]
    assert result.uns["denoised"]["converged"]
    np.testing.assert_allclose(result.layers["denoised"].sum(axis=0), to_dense(adata.X).sum(axis=0), rtol=0.1, atol=1.5)


def test_markers_are_retained_with_more_populations_than_axes():
    labels = np.arange(3600) // 40
    means = np.where(np.arange(450) // 5 == labels[:, None], 8.0, 0.5)
    adata = AnnData(np.random.default_rng(0).poisson(means).astype(np.float32))
    adata.obs["label"] = labels
    tc.pp.denoise(adata, groupby="label")
    assert np.abs(np.log(adata.layers["denoised"] / means))[means > 1].mean() < 0.2


def test_structure_within_population_is_modeled_by_factors():
    adata = simulate_populations((150, 150, 150), 400)
    adata.obs["constant"] = "all"
    unlabeled = tc.pp.denoise(adata, groupby="constant", copy=True)
    labeled = tc.pp.denoise(adata, groupby="label", copy=True)
    assert unlabeled.uns["denoised"]["rank"] == 2
    assert labeled.uns["denoised"]["rank"] == 0
    assert compute_denoising_error(unlabeled) < 1.05 * compute_denoising_error(labeled)


def test_rare_markers_remain_specific_and_noise_genes_are_flat():
    labels = np.arange(800) % 4
    is_marker = np.arange(400) % 4 == labels[:, None]
    marker_means = is_marker * np.geomspace(0.025, 3, 400)
    noise_means = np.broadcast_to(np.geomspace(0.01, 3, 400), is_marker.shape)
    adata = AnnData(np.random.default_rng(0).poisson(np.hstack([marker_means, noise_means])).astype(np.float32))
    adata.obs["label"] = labels
    tc.pp.denoise(adata, groupby="label")
    rarest_markers = adata.layers["denoised"][:, :40]
    assert rarest_markers[is_marker[:, :40]].sum() > 0.8 * rarest_markers.sum()
    assert adata.var["denoised_flat"].iloc[:400].mean() < 0.1
    assert adata.var["denoised_flat"].iloc[400:].mean() > 0.95


def test_gene_of_unlabeled_state_is_not_imputed_in_other_cells():
    adata = simulate_populations((400, 400), 400, effect=1.0)
    is_treated = (adata.obs["label"] == "type0").to_numpy()
    counts = to_dense(adata.X)
    counts[:, 0] = np.random.default_rng(0).poisson(3, 800) * is_treated
    adata.X = counts
    adata.obs["constant"] = "all"
    tc.pp.impute_pblr(adata, groupby="constant")
    is_nonzero = adata.layers["pblr"][:, 0] > 0
    assert is_nonzero[~is_treated].mean() < 0.05
    assert is_nonzero[is_treated].mean() > 0.9


def test_population_specific_response_to_condition_is_retained():
    adata = simulate_populations((200, 200), 300)
    is_treated = np.arange(400) % 2 == 0
    is_responsive = (adata.obs["label"] == "type0").to_numpy()
    responders = is_responsive & is_treated
    controls = is_responsive & ~is_treated
    counts = to_dense(adata.X)
    counts[responders, :5] = np.random.default_rng(0).poisson(3 * adata.layers["rates"][responders, :5])
    adata.X = counts
    adata.obs["treated"] = is_treated
    tc.pp.denoise(adata, groupby="label", covariates="treated")

    def compute_fold_change(values):
        return values[responders, :5].sum() / values[controls, :5].sum()

    assert compute_fold_change(adata.layers["denoised"]) == pytest.approx(compute_fold_change(counts), rel=0.05)


def test_mean_mechanism_is_detected():
    adata = tc.sim.groups(n_cells=600, n_genes=1000, coexpression=False, rng=0)
    tc.pp.impute_pblr(adata, groupby="group")
    np.testing.assert_allclose(adata.uns["pblr"]["model"]["curves"], [[1, -1, MEAN_MECHANISM]] * 3, atol=0.25)


@pytest.mark.parametrize("dropout", [False, True])
def test_cells_outside_sample_are_estimated_accurately(monkeypatch, dropout):
    # Under dropout, the ratio of the errors has a standard deviation of 0.025 between datasets, so four are pooled.
    seeds = range(4 if dropout else 1)
    datasets = [simulate_populations((400, 400, 400), 400, depth=2000, dropout=dropout, seed=seed) for seed in seeds]
    for adata in datasets:
        adata.obs["constant"] = "all"

    def compute_total_error():
        return sum(compute_denoising_error(tc.pp.denoise(adata, groupby="constant", copy=True)) for adata in datasets)

    full_fit_error = compute_total_error()
    monkeypatch.setattr(count_model, "SAMPLE_CELLS", 400)
    assert compute_total_error() < 1.06 * full_fit_error


def test_gene_detected_only_outside_sample_is_expressed(monkeypatch):
    monkeypatch.setattr(count_model, "SAMPLE_CELLS", 30)
    adata = simulate_populations()
    adata.X = np.hstack([to_dense(adata.X)[:, :150], np.eye(150, 50, dtype=np.float32)])
    tc.pp.denoise(adata, groupby="label")
    assert np.quantile(adata.layers["denoised"][:, 150:].sum(axis=0), [0, 0.5]) == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
def test_depth_does_not_turn_noise_genes_into_markers(function):
    """Most of these sparse genes would pass a rank test if their values were not proportional to depth."""
    rng = np.random.default_rng(0)
    is_deep = np.arange(800) < 400
    means = np.outer(np.where(is_deep, 1.3, 1) * rng.lognormal(0, 0.2, 800), np.geomspace(0.02, 0.3, 1000))
    adata = AnnData(rng.poisson(means).astype(np.float32))
    adata.obs["deep"] = is_deep
    function(adata, groupby="deep", key_added="result")

    def count_markers(values):
        fractions = values / adata.X.sum(axis=1, keepdims=True)
        # Rounding errors also depend on depth.
        fractions = np.round(fractions / np.median(fractions, axis=0).clip(1e-6), 4)
        return (stats.mannwhitneyu(fractions[is_deep], fractions[~is_deep]).pvalue < 0.001).sum()

    assert count_markers(adata.layers["result"]) <= count_markers(adata.X) + 10


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
def test_dropout_does_not_turn_unchanged_genes_into_markers(function, seed):
    """With separate dropout parameters and depths for each population, a quarter of these genes would be markers."""
    # Both groups have 40 markers at the same ranks in expression. Random markers would take different fractions of the
    # two libraries, which changes the true fraction of every other gene by up to 7%.
    marker_ranks = [np.linspace(0.05, 0.95, 40)] * 2
    params = tc.sim.Params(de_prob=0.08, marker_ranks=marker_ranks, marker_factors=[[4] * 40] * 2, outlier_prob=0)
    adata = tc.sim.groups(600, 1000, proportions=2, params=params, coexpression=False, rng=seed + 2)
    is_first = (adata.obs["group"] == "group1").to_numpy()
    function(adata, groupby="group", key_added="result")
    totals = to_dense(adata.X).sum(axis=1, keepdims=True)
    fractions = (to_dense(adata.layers["result"]) / totals)[:, ~adata.var["is_de"]]
    pvalues = np.nan_to_num(stats.mannwhitneyu(fractions[is_first], fractions[~is_first]).pvalue, nan=1)
    assert (stats.false_discovery_control(pvalues) < 0.05).mean() < 0.02


def test_populations_have_equal_ratio_of_fitted_depth_to_total():
    """A difference of 1% would shift all imputed values of the flat genes in one population."""
    params = tc.sim.Params(n_markers=40, fold_change=4, outlier_prob=0)
    adata = tc.sim.groups(300, 1000, proportions=2, params=params, coexpression=False, rng=0)
    counts = read_counts(adata)
    groups = read_labels(adata, "group").codes
    model, cells = CountModel.fit(counts, groups, read_covariates(adata, None), np.random.default_rng(0))
    assert model.has_dropout
    log_ratios = cells.coordinates[:, 0] - np.log(counts.depth)
    assert np.median(log_ratios[groups == 0]) == pytest.approx(np.median(log_ratios[groups == 1]), abs=1e-5)


def test_rare_unchanged_genes_get_no_offsets_under_dropout():
    """About 3% of these genes would get offsets if their weighted totals were treated as Poisson."""
    adata = tc.sim.groups(n_cells=900, n_genes=2000, coexpression=False, rng=0)
    tc.pp.impute_pblr(adata, groupby="group")
    has_offsets = adata.uns["pblr"]["model"]["flat"] & ~adata.var["pblr_flat"]
    assert has_offsets[~adata.var["is_de"]].mean() < 0.015


@pytest.mark.parametrize("dropout", [False, True])
def test_model_round_trips_through_dict(dropout):
    adata = simulate_populations(depth=3000, dropout=dropout)
    groups = read_labels(adata, "label").codes
    model, _ = CountModel.fit(read_counts(adata), groups, read_covariates(adata, None), np.random.default_rng(0))
    entries = model.to_dict()
    assert list(entries) == ["rank", "dropout", "n_iter", "converged", "reference", "model"]
    np.testing.assert_equal(CountModel.from_dict(entries).to_dict(), entries)
    assert list(CountModel.from_dict(entries, predict_only=True).to_dict()) == ["rank", "dropout", "model"]
