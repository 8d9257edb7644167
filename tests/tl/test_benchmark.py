import logging

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

import truecounts as tc

N_CELLS = 300
N_GENES = 300


def simulate_umi_data(n_cells=N_CELLS, n_genes=N_GENES, n_types=3):
    """Return negative binomial counts in which cell i has type i % n_types."""
    rng = np.random.default_rng(0)
    types = np.arange(n_cells) % n_types
    fold_changes = np.where(rng.random((n_types, n_genes)) < 0.1, 4, 1)
    means = rng.lognormal(0, 0.3, (n_cells, 1)) * rng.lognormal(0, 0.7, n_genes) * fold_changes[types]
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means * rng.gamma(5, 0.2, means.shape)), dtype=np.float32))
    adata.obs["type"] = types
    return adata


def return_input(counts):
    return counts


def smooth_neighbors(counts):
    """Oversmooth the counts by two steps of diffusion on the kNN graph."""
    depth = counts.sum(axis=1, keepdims=True)
    embedding = PCA(5, random_state=0).fit_transform(np.sqrt(counts / depth))
    graph = kneighbors_graph(embedding, 15, include_self=True)
    pooled = graph @ (graph @ counts)
    return pooled / pooled.sum(axis=1, keepdims=True) * depth


def predict_gene_means(counts):
    return np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()


def fill_type_means(counts):
    """Fill the zeros with shrunken means of the types of `simulate_umi_data`, and skip the noise genes."""
    means = np.empty_like(counts)
    for cell_type in range(3):
        means[cell_type::3] = predict_gene_means(counts[cell_type::3])
    means[:, N_GENES:] = 0
    return np.where(counts > 0, counts, 0.6 * means)


def shrink_counts(counts):
    counts *= 0.8  # This in-place update must not affect the methods that run later.
    return counts


@pytest.fixture(scope="module")
def table():
    methods = [shrink_counts, return_input, smooth_neighbors, predict_gene_means, fill_type_means]
    return tc.tl.benchmark(simulate_umi_data(), methods=methods)


def get_verdicts(table):
    return table.groupby("method")["verdict"].first()


def get_row(table, method, metric):
    return table.set_index(["method", "metric"]).loc[method, metric]


def test_the_identity_has_no_effect(table):
    assert get_verdicts(table)["return_input"] == "no effect"
    assert (table.query("method == 'return_input'")["change"] == 0).all()


def test_shrinkage_lowers_the_overall_error_but_has_no_effect(table):
    assert get_row(table, "shrink_counts", "error")["outcome"] == "better"
    assert get_verdicts(table)["shrink_counts"] == "no effect"


def test_oversmoothing_predicts_well_but_fails_the_controls():
    table = tc.tl.benchmark(simulate_umi_data(n_cells=600, n_genes=1000), methods=smooth_neighbors)
    assert get_row(table, "smooth_neighbors", "error_at_zeros")["outcome"] == "better"
    for metric in ("false_pairs", "false_markers", "false_markers_matched"):
        assert get_row(table, "smooth_neighbors", metric)["outcome"] == "worse"
        assert get_row(table, "none", metric)["value"] < 0.05
    assert get_verdicts(table)["smooth_neighbors"] == "mixed"
    assert "invents correlations" in get_row(table, "smooth_neighbors", "error")["reason"]


def test_removing_all_structure_passes_the_controls_but_harms(table):
    assert get_row(table, "predict_gene_means", "false_pairs")["value"] == 0
    assert get_row(table, "predict_gene_means", "fold_change_error")["value"] == pytest.approx(1, abs=1e-3)
    assert get_verdicts(table)["predict_gene_means"] == "harms"


def test_filling_with_type_means_helps(table):
    row = get_row(table, "fill_type_means", "error")
    assert row["verdict"] == "helps"
    assert row["helps_for"] == "predicting and displaying values"


def test_the_table_is_tidy_and_its_intervals_contain_its_values(table):
    assert not table.duplicated(["method", "metric"]).any()
    assert set(table["evidence"]) == {"held-out molecules", "noise genes"}
    assert table.notna().all().all()
    assert table["value"].between(table["low"], table["high"]).all()
    assert table["change"].between(table["change_low"], table["change_high"]).all()


@pytest.mark.parametrize("evidence", ["molecules", "entries"])
def test_trivial_fills_do_not_help(evidence):
    methods = {
        "constant": lambda counts: np.where(counts == 0, 0.3, counts),
        "mean": lambda counts: np.where(counts == 0, predict_gene_means(counts), counts),
    }
    table = tc.tl.benchmark(simulate_umi_data(), methods=methods, evidence=evidence)
    assert table.query("method != 'none'")["outcome"].eq("better").any()
    assert not table["verdict"].isin(["helps", "mixed"]).any()


@pytest.mark.parametrize("evidence", ["molecules", "entries"])
def test_nothing_helps_on_poisson_counts_without_structure(evidence):
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.5, N_CELLS), rng.lognormal(0, 1, N_GENES))
    table = tc.tl.benchmark(ad.AnnData(rng.poisson(means)), evidence=evidence)
    assert table.query("method != 'none'")["outcome"].eq("better").any()
    assert set(table["verdict"]) == {"baseline", "no effect"}


def test_correlations_that_are_too_strong_are_penalized():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(1000, 1))
    in_module = np.arange(100) < 30
    module_rates = 5 * np.exp(0.3 * factor * in_module)
    rates = module_rates * rng.gamma(10, 0.1, module_rates.shape)
    adata = ad.AnnData(rng.poisson(rates).astype(np.float32))
    adata.layers["true_counts"] = adata.X.copy()
    methods = {
        "rates": lambda counts: np.hstack([rates, counts[:, 100:]]),
        "oversmoothed": lambda counts: np.hstack([module_rates**0.8 * rates**0.2, counts[:, 100:]]),
    }
    table = tc.tl.benchmark(adata, methods=methods)
    assert get_row(table, "rates", "coexpression_error")["outcome"] == "better"
    assert get_row(table, "oversmoothed", "coexpression_error")["outcome"] == "worse"


def test_a_stored_result_is_refitted_with_its_options():
    adata = simulate_umi_data()
    tc.pp.impute_pblr(adata, groupby="type", min_value=1e6, key_added="thresholded")
    tc.pp.denoise(adata, groupby="type")
    verdicts = get_verdicts(tc.tl.benchmark(adata))
    assert verdicts.to_dict() == {"denoise": "helps", "none": "baseline", "thresholded": "no effect"}


def test_singleton_reads_do_not_change_the_inferred_evidence():
    reads = simulate_umi_data().X * 30
    genes = np.arange(3000)
    singletons = sparse.csr_matrix((np.ones(3000), (genes % N_CELLS, genes)), dtype=np.float32)
    table = tc.tl.benchmark(ad.AnnData(sparse.hstack([reads, singletons], "csr")), methods=[])
    assert "hidden entries" in set(table["evidence"])


def test_homogeneous_cells_are_bisected_to_detect_false_markers():
    # This size gives 200 noise genes. With 30, the increase in false markers is not significant for half of the seeds.
    table = tc.tl.benchmark(simulate_umi_data(n_cells=150, n_genes=2000, n_types=1), methods=smooth_neighbors)
    assert "fold_change_error" not in set(table["metric"])
    assert get_row(table, "smooth_neighbors", "false_markers")["outcome"] == "worse"


def test_failures_are_reported_and_other_methods_are_scored(caplog):
    methods = {
        "exception": lambda counts: 1 / 0,
        "wrong shape": lambda counts: counts[1:],
        "nan": lambda counts: counts * np.nan,
        "no result": lambda counts: None,
        "dataframe": pd.DataFrame,
        "sparse": sparse.csc_array,
        "anndata": ad.AnnData,
    }
    with caplog.at_level(logging.INFO, "truecounts"):
        table = tc.tl.benchmark(simulate_umi_data(), methods=methods, groupby="type")
    assert get_verdicts(table)[list(methods)].tolist() == ["failed"] * 4 + ["no effect"] * 3
    assert table.query("verdict == 'failed'")["value"].isna().all()
    assert "exception: failed. ZeroDivisionError" in caplog.text
    assert "keep all cells" in get_row(table, "wrong shape", "error")["reason"]


def test_reads_and_continuous_values_are_scored_on_masked_entries():
    reads = simulate_umi_data()
    reads.X.data = np.random.default_rng(0).poisson(30 * reads.X.data).astype(np.float32)
    rpkm = ad.AnnData(reads.X.toarray() * np.random.default_rng(0).lognormal(0, 1, reads.n_vars), obs=reads.obs)
    for adata in (reads, rpkm):
        table = tc.tl.benchmark(adata, methods=[return_input, fill_type_means], groupby="type")
        row = get_row(table, "fill_type_means", "error_at_hidden")
        assert row["evidence"] == "hidden entries"
        assert row["outcome"] == "better"
        assert get_verdicts(table)["return_input"] == "no effect"
    with pytest.raises(ValueError, match="no molecules"):
        tc.tl.benchmark(rpkm, evidence="molecules")


def test_a_simulation_is_scored_against_its_ground_truth():
    adata = tc.sim.groups(n_cells=400, n_genes=600, rng=0)[50:, 20:]
    table = tc.tl.benchmark(adata, methods=[return_input, predict_gene_means], max_cells=300, max_genes=450)
    assert set(table["evidence"]) == {"simulated truth", "noise genes"}
    assert get_row(table, "none", "cluster_ari")["value"] > 0.8
    assert get_row(table, "none", "marker_auroc")["value"] > 0.8
    for metric in ("cluster_ari", "marker_auroc", "coexpression_error"):
        assert get_row(table, "predict_gene_means", metric)["outcome"] == "worse"
    assert get_verdicts(table)["return_input"] == "no effect"


def test_a_trajectory_is_scored_against_its_pseudotime():
    table = tc.tl.benchmark(tc.sim.trajectory(n_cells=300, n_genes=600, rng=0), methods=predict_gene_means)
    assert get_row(table, "none", "pseudotime_tau")["value"] > 0.6
    assert get_row(table, "predict_gene_means", "pseudotime_tau")["outcome"] == "worse"


def test_true_counts_from_another_simulator_are_the_target():
    adata = simulate_umi_data()
    adata.layers["true_counts"] = adata.X.copy()
    adata.X = sparse.csr_matrix(adata.X.multiply(np.random.default_rng(0).random(adata.shape) < 0.7))
    table = tc.tl.benchmark(adata, methods=[], groupby="type")
    true_counts_at_zeros = adata.layers["true_counts"].toarray()[adata.X.toarray() == 0]
    expected = np.mean(np.log1p(true_counts_at_zeros) ** 2)
    assert get_row(table, "none", "error_at_zeros")["value"] == pytest.approx(expected, rel=1e-4)


def test_large_data_is_subsampled():
    shapes = []

    def record_shape(counts):
        shapes.append(counts.shape)

    tc.tl.benchmark(simulate_umi_data(), methods=record_shape, groupby="type", max_cells=100, max_genes=50)
    assert shapes == [(100, 50 + 30)]


def test_scales_and_containers_give_equal_tables_and_are_not_modified():
    def compute_table(adata):
        return tc.tl.benchmark(adata, methods=[shrink_counts, fill_type_means], groupby="type").drop(columns="seconds")

    adata = simulate_umi_data()
    counts = adata.X.toarray()
    expected = compute_table(adata)
    log_expression = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    for matrix in (log_expression, da.from_array(counts, chunks=(70, -1))):
        pd.testing.assert_frame_equal(compute_table(ad.AnnData(matrix, obs=adata.obs)), expected)
    np.testing.assert_array_equal(adata.X.toarray(), counts)
    assert not adata.uns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["magic"]}, "functions from counts to counts"),
        ({"methods": [return_input, return_input]}, "two methods named 'return_input'"),
        ({"methods": {"none": return_input}}, "two methods named 'none'"),
        ({"evidence": "truth"}, "true_counts"),
        ({"evidence": "votes"}, "evidence"),
        ({"max_cells": 12}, "at least 30 nonempty cells"),
        ({"max_genes": 2}, "2 genes"),
        ({"layer": "imputed"}, "imputed values"),
    ],
)
def test_invalid_arguments_raise(options, message):
    adata = simulate_umi_data()
    tc.pp.impute_pblr(adata, groupby="type", key_added="imputed")
    with pytest.raises(ValueError, match=message):
        tc.tl.benchmark(adata, **options)


def test_builtin_methods_run_by_default_and_log_one_message(caplog):
    with caplog.at_level(logging.INFO, "truecounts"):
        table = tc.tl.benchmark(simulate_umi_data())
    assert len(caplog.records) == 1
    for method in ("pblr", "denoise"):
        assert get_row(table, method, "error_at_zeros")["outcome"] == "better"
        assert f"{method}: helps." in caplog.text


def test_imputed_layers_are_rejected_as_input():
    adata = simulate_umi_data()
    tc.pp.impute_pblr(adata, groupby="type")
    tc.pp.denoise(adata, groupby="type")
    for function in (tc.tl.benchmark, tc.tl.coexpression):
        for layer in ("pblr", "denoised"):
            with pytest.raises(ValueError, match="imputed values"):
                function(adata, layer=layer)
