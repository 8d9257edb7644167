"""Calibration of the latent test on independent genes."""

import numpy as np
import pytest
from synthetic_coexpression import compute_pair_table, simulate_independent_counts


def assert_calibrated(table):
    assert 0.04 < (table["pvalue"] < 0.05).mean() < 0.06
    assert (table["pvalue"] < 0.001).mean() < 0.0017
    assert table["pvalue"].min() > 0.001 / len(table)


@pytest.mark.parametrize(
    "design",
    [{}, {"log_mean": 1, "dropout": 1}, {"log_mean": 1, "dropout": 2}, {"log_mean": 4}, {"depth_std": 1.2}],
    ids=str,
)
def test_independent_genes_have_uniform_pvalues(design):
    assert_calibrated(compute_pair_table(simulate_independent_counts(2000, 200, **design)))


def test_dominant_gene_and_outlier_cell_preserve_calibration():
    counts = simulate_independent_counts(2000, 200)
    counts[:, 0] = counts.sum(axis=1) * np.random.default_rng(1).gamma(2, 0.5, 2000)
    counts[0] *= 1000
    assert_calibrated(compute_pair_table(counts))


@pytest.mark.parametrize(("n_cells", "n_genes", "log_mean"), [(100, 60, 0), (12, 11, 9), (4, 30, 9)])
def test_depth_outlier_among_few_cells_gives_no_false_positives(n_cells, n_genes, log_mean):
    for seed in range(20):
        counts = simulate_independent_counts(n_cells, n_genes, log_mean=log_mean, dispersion=1, depth_std=0, seed=seed)
        counts[0] *= 1000
        assert compute_pair_table(counts)["pvalue"].min() > 1e-6


def test_composition_bias_of_small_panel_is_corrected():
    table = compute_pair_table(simulate_independent_counts(20_000, 30, log_mean=1))
    # Without the correction, the mean would be about -√20,000 / 30.
    assert abs(table["zscore"].mean()) < 0.2


def test_groupby_removes_differences_between_groups():
    log_means = [0, 0, 1, 0.5]
    counts = np.vstack(
        [simulate_independent_counts(400, 200, log_mean=log_mean, seed=seed) for seed, log_mean in enumerate(log_means)]
    )
    obs = {"type": np.repeat(list("abcd"), 400)}
    assert (compute_pair_table(counts)["fdr"] < 0.05).mean() > 0.5
    assert_calibrated(compute_pair_table(counts, obs, groupby="type"))
    assert_calibrated(compute_pair_table(counts, obs, groupby="type", group="c"))


def test_zscores_have_unit_variance_when_strata_are_widened_for_many_groups():
    counts = simulate_independent_counts(12_000, 60)
    table = compute_pair_table(counts, {"type": np.arange(12_000) % 300}, groupby="type")
    assert abs(table["zscore"].std() - 1) < 0.06
