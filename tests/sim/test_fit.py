import anndata as ad
import numpy as np
import pandas as pd
import pytest
from synthetic import to_dense

import truecounts as tc


def log_normalize(adata):
    counts = to_dense(adata.X)
    return np.log1p(counts / counts.sum(axis=1, keepdims=True) * 2000)


def compute_pair_correlations(adata, genes):
    """Return the correlation of log-normalized expression for each pair of `genes`."""
    log_expression = log_normalize(adata)[:, adata.var_names.get_indexer(genes)]
    return np.corrcoef(log_expression.T)[np.triu_indices(len(genes), 1)]


def compute_median_nearest_distance(training_cells, query_cells):
    return np.median([np.linalg.norm(training_cells - cell, axis=1).min() for cell in query_cells])


def compute_median_sample_std(adata):
    """Return the median over genes of the standard deviation between samples of the log-normalized pseudobulks."""
    pseudobulks = pd.DataFrame(to_dense(adata.X)).groupby(np.asarray(adata.obs["sample"])).sum()
    return np.median(np.log(pseudobulks.div(pseudobulks.sum(axis=1), axis=0) + 1e-9).std())


def test_twin_recovers_means_markers_and_correlations(reference, twin):
    simulated = twin.sample(6000, rng=0)
    assert simulated.var_names.equals(reference.var_names)
    assert (simulated.layers["true_counts"] != simulated.X).nnz == 0

    true_means = tc.get.true_means(reference, groupby="group")
    fitted_means = tc.get.true_means(simulated, groupby="group")
    expressed = true_means.columns[true_means.min() > 1]
    assert np.abs(np.log(fitted_means / true_means)[expressed].to_numpy()).mean() < 0.04
    cell_means = tc.get.true_means(simulated)
    sample_means = to_dense(simulated[:, expressed].X).mean(axis=0)
    assert sample_means == pytest.approx(cell_means[expressed].mean().to_numpy(), rel=0.06)
    assert cell_means.sum(axis=1).to_numpy() == pytest.approx(simulated.obs["library_size"].to_numpy(), rel=1e-3)
    assert simulated.var.loc[expressed, "marker_of"].equals(reference.var.loc[expressed, "marker_of"])

    for group in ("T/NK", "B"):
        expected = compute_pair_correlations(reference[reference.obs["group"] == group], expressed)
        actual = compute_pair_correlations(simulated[simulated.obs["group"] == group], expressed)
        is_strong = np.abs(expected) > 0.25
        assert is_strong.sum() > 100
        assert np.abs(actual - expected)[is_strong].mean() < 0.08
        copula = tc.get.true_coexpression(simulated, expressed, group=group).to_numpy()
        assert np.corrcoef(copula[np.triu_indices(len(expressed), 1)], actual)[0, 1] > 0.9


def test_twin_resembles_held_out_cells_without_copying_training_cells(simulate_reference):
    aucs = []
    aucs_without_coexpression = []
    for seed in range(3):
        reference = simulate_reference(rng=seed)
        training = reference[::2]
        held_out = reference[1::2]
        twin = tc.sim.fit(training, groupby="group")
        simulated = twin.sample(rng=seed)
        aucs.append(tc.metrics.realism(held_out, simulated)["auc"])
        independent = twin.without_coexpression().sample(rng=seed)
        aucs_without_coexpression.append(tc.metrics.realism(held_out, independent)["auc"])
        simulated_distance = compute_median_nearest_distance(log_normalize(training), log_normalize(simulated))
        held_out_distance = compute_median_nearest_distance(log_normalize(training), log_normalize(held_out))
        assert simulated_distance / held_out_distance > 0.95
    assert np.mean(aucs) < 0.62
    assert np.mean(aucs_without_coexpression) > 0.7


def test_few_cells_with_many_strong_factors_are_not_copied():
    params = tc.sim.Params(library_loc=11, library_scale=0, mean_shape=5, outlier_prob=0, bcv_common=0.5)
    adata = tc.sim.single(80, 600, params=params, coexpression=[tc.sim.Module(60, 0.9)] * 10, noise=None, rng=0)
    training, held_out = np.split(np.log1p(to_dense(adata.X)), 2)
    simulated = np.log1p(to_dense(tc.sim.like(adata[:40], n_cells=200, rng=0).X))
    simulated_distance = compute_median_nearest_distance(training, simulated)
    assert simulated_distance / compute_median_nearest_distance(training, held_out) > 0.8


def test_isolated_gene_pairs_are_fitted_and_scored_by_realism():
    rng = np.random.default_rng(0)
    log_rates = rng.normal(size=(600, 900))
    factors = 1.2 * rng.normal(size=(600, 5))
    loadings = (rng.random((5, 900)) < 0.2) * (np.arange(900) >= 40)
    log_rates += factors @ loadings
    log_rates[:, 1:40:2] = log_rates[:, :40:2]  # The first 40 genes form 20 pairs.
    adata = ad.AnnData(rng.poisson(5 * np.exp(0.7 * log_rates)).astype(np.float32))
    twin = tc.sim.fit(adata)
    assert tc.metrics.realism(adata, twin.sample(rng=0))["strongest_pairs"] < 0.2
    without_pairs = twin.without_coexpression(adata.var_names[:40])
    assert tc.metrics.realism(adata, without_pairs.sample(rng=0))["strongest_pairs"] > 0.8


def simulate_sparse_counts(complexity_std, seed):
    """Return 600 cells of 100 common and 3,000 rare genes. The rare genes share a log-normal factor."""
    rng = np.random.default_rng(seed)
    rates = np.r_[np.full(100, 5), rng.uniform(0.002, 0.015, 2500), rng.uniform(0.03, 0.2, 500)]
    factors = np.where(rates < 0.02, rng.lognormal(0, complexity_std, (600, 1)), 1)
    return ad.AnnData(rng.poisson(rates * factors * rng.lognormal(0, 0.4, (600, 1))).astype(np.float32))


@pytest.mark.parametrize("complexity_std", [0, 0.5])
def test_detected_genes_depend_on_depth_as_in_the_reference(complexity_std):
    def regress_detections(adata, genes):
        counts = to_dense(adata.X)
        log_depths = np.log(counts.sum(axis=1))
        log_detections = np.log1p(np.count_nonzero(counts[:, genes], axis=1))
        slope = np.polyfit(log_depths, log_detections, 1)[0]
        return slope, np.std(log_detections - slope * log_depths)

    reference = simulate_sparse_counts(complexity_std, seed=0)
    simulated = tc.sim.like(reference, n_cells=1200, rng=0)
    for genes in (slice(100, 2600), slice(2600, None)):
        assert regress_detections(simulated, genes) == pytest.approx(regress_detections(reference, genes), rel=0.15)


def test_chance_coincidences_of_rare_genes_are_not_fitted_as_modules():
    simulated = tc.sim.like(simulate_sparse_counts(0, seed=1)[:200], rng=0)
    correlations = tc.get.true_coexpression(simulated, simulated.var_names[2600:]).to_numpy()
    assert np.count_nonzero(np.triu(correlations, 1) > 0.3) <= 2


def test_outlier_count_does_not_inflate_gene_mean(get_pilot):
    adata = get_pilot()[:400].copy()
    adata.X[0, 0] = 1e6
    simulated = tc.sim.like(adata, rng=0)
    assert to_dense(simulated.X)[:, 0].mean() == pytest.approx(adata.X[1:, 0].mean(), rel=0.2)


@pytest.mark.parametrize("paired", [False, True])
def test_donor_and_condition_effects_are_separated(get_pilot_twin, paired, tmp_path):
    get_pilot_twin(paired, n_samples=30).save(tmp_path / "twin")
    twin = tc.sim.Twin.load(tmp_path / "twin")
    simulated = twin.sample(rng=0)
    assert simulated.obs["sample"].nunique() == 30
    assert simulated.obs["donor"].nunique() == (15 if paired else 30)
    controls = twin.sample(4000, n_samples=20, conditions=["control"], rng=0)
    assert compute_median_sample_std(controls) == pytest.approx(0.3, rel=0.15)
    assert twin.model.donor_model.donor_correlation == pytest.approx(0.81 if paired else 0.5, abs=0.1)

    changes = tc.get.true_markers(simulated, of="condition").query("fold_change > 1.5")
    assert set(changes["gene"].astype(int)) == set(range(20))
    # The treatment also increases the library size by 13%.
    assert changes["fold_change"].median() == pytest.approx(2.65, rel=0.15)

    simulated.write_h5ad(tmp_path / "simulated.h5ad")
    assert (tc.sim.redraw(ad.read_h5ad(tmp_path / "simulated.h5ad")).X != simulated.X).nnz == 0
    assert to_dense(simulated.X).sum() == pytest.approx(tc.get.true_means(simulated).to_numpy().sum(), rel=0.01)


def test_pilot_without_replicates_requires_variation(get_pilot):
    pilot = get_pilot()
    unreplicated = pilot[pilot.obs["donor"].isin([0, 6])]
    with pytest.raises(ValueError, match="no condition has two samples"):
        tc.sim.fit(unreplicated, sample_key="donor", condition_key="arm")

    twin = tc.sim.fit(unreplicated[:200])
    with pytest.raises(ValueError, match="no estimate of the variation between samples"):
        twin.sample(n_samples=3)
    with pytest.raises(ValueError, match="no estimate of the variation between samples"):
        tc.sim.power(twin)

    twin = tc.sim.fit(unreplicated, sample_key="donor", condition_key="arm", variation=tc.sim.Variation(genes=0.5))
    controls = twin.sample(3000, n_samples=15, conditions="control", rng=0)
    assert compute_median_sample_std(controls) == pytest.approx(0.5, rel=0.15)


def test_cell_type_in_one_donor_gets_variation_of_other_types(get_pilot):
    pilot = get_pilot()
    adata = pilot[(pilot.obs["cell_type"] == 0) | (pilot.obs["donor"] == 0)]
    keys = {"groupby": "cell_type", "sample_key": "donor", "condition_key": "arm"}
    assert np.isfinite(tc.get.true_means(tc.sim.like(adata, **keys, rng=0)).to_numpy()).all()
    gene_stds = tc.sim.fit(adata, **keys).model.donor_model.gene_stds
    np.testing.assert_allclose(gene_stds[1], gene_stds[0])


def test_trends_are_fitted_removed_and_injected():
    def compute_time_effect(time):
        return np.sin(6 * time)

    def compute_spatial_effect(positions):
        return np.cos(12 * np.linalg.norm(positions - 0.5, axis=1))

    rng = np.random.default_rng(0)
    time = np.linspace(0, 1, 900)
    positions = rng.random((900, 2))
    log_rates = np.zeros((900, 80))
    log_rates[:, :5] = compute_time_effect(time)[:, None]
    log_rates[:, 5:10] = compute_spatial_effect(positions)[:, None]
    adata = ad.AnnData(rng.poisson(3 * np.exp(log_rates)).astype(np.float32), obsm={"spatial": positions})
    adata.obs["time"] = time

    twin = tc.sim.fit(adata, covariates="time", spatial_key="spatial")
    simulated = twin.sample(rng=0)
    counts = to_dense(simulated.X)
    log_ratios = np.log(counts + 0.5) - np.log(counts[:, 10:].mean(axis=1, keepdims=True))
    assert np.corrcoef(log_ratios[:, :5].mean(axis=1), compute_time_effect(simulated.obs["time"]))[0, 1] > 0.85
    assert np.corrcoef(log_ratios[:, 5:10].mean(axis=1), compute_spatial_effect(simulated.obsm["spatial"]))[0, 1] > 0.85
    strong_trends = tc.get.true_markers(simulated, of="trend").query("fold_change > 3")
    assert strong_trends.groupby("trend", observed=True)["gene"].agg(set).tolist() == [set("01234"), set("56789")]

    injected = twin.without_differences().with_fold_change(["20", "21"], [4, 0.5], along="time").sample(rng=0)
    fold_changes = tc.get.true_markers(injected, of="trend")["fold_change"].tolist()
    assert fold_changes == pytest.approx([4**0.9, 2**0.9], rel=0.06)

    adata.obs["time"] = np.where(time < 0.9, time, np.nan)
    with pytest.raises(ValueError, match="missing values"):
        tc.sim.fit(adata, covariates="time")
