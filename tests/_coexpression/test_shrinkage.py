"""Accuracy of the latent correlations and of their standard errors."""

import numpy as np
import pytest
from anndata import AnnData
from synthetic_coexpression import (
    compute_pair_table,
    make_module_adata,
    simulate_independent_counts,
    simulate_module_counts,
)

import truecounts as tc
from truecounts._coexpression.loadings import compute_effective_cell_count


def compute_lognormal_correlation(log_correlation, log_std):
    return np.expm1(log_std**2 * log_correlation) / np.expm1(log_std**2)


# With low counts and 6,000 cells, isolated pairs are shrunk by about as much as the tolerance.
@pytest.mark.parametrize(("mean_count", "n_cells"), [(0.5, 50_000), (5, 6000)])
@pytest.mark.parametrize("correlation", [-0.5, 0.3, 0.7])
def test_latent_correlation_is_recovered_at_any_depth(mean_count, n_cells, correlation):
    rng = np.random.default_rng(0)
    log_std = 0.6
    scores = rng.normal(size=(n_cells, 120))
    scores[:, 1:20:2] = correlation * scores[:, 0:20:2] + np.sqrt(1 - correlation**2) * scores[:, 1:20:2]
    adata = AnnData(rng.poisson(mean_count * rng.lognormal(0, 0.5, (n_cells, 1)) * np.exp(log_std * scores)))
    tc.tl.coexpression(adata)
    estimates = adata.varp["coexpression"].diagonal(1)[0:20:2]
    assert estimates.mean() == pytest.approx(compute_lognormal_correlation(correlation, log_std), abs=0.04)


def test_poisson_genes_have_small_correlations():
    table = compute_pair_table(simulate_independent_counts(1000, 100, dispersion=1e-4))
    assert (table["correlation"].abs() > 0.2).mean() < 0.06


@pytest.mark.parametrize("seed", range(3))
def test_uneven_depth_gives_independent_genes_no_correlations_and_no_modules(seed):
    adata = AnnData(simulate_independent_counts(400, 1500, log_mean=-1.5, depth_std=0.7, seed=seed))
    tc.tl.coexpression(adata)
    assert (tc.get.coexpression(adata)["correlation"].abs() > 0.3).sum() < 30  # Of 1.1 million pairs.
    tc.tl.gene_modules(adata)
    assert adata.var["gene_module"].isna().all()


def test_effective_cell_count_of_equal_cells_is_their_number():
    assert compute_effective_cell_count(np.full(700, 3.0), 2000) == pytest.approx(700, rel=1e-3)


@pytest.mark.parametrize(("n_cells", "n_genes"), [(500, 1500), (3000, 500)])
def test_effective_cell_count_predicts_the_largest_eigenvalue_of_noise(n_cells, n_genes):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.1, 1.5, n_cells) ** 3
    residuals = rng.normal(size=(n_cells, n_genes)) * np.sqrt(variances)[:, None]
    zscores = residuals.T @ residuals / np.linalg.norm(variances)
    np.fill_diagonal(zscores, 0)
    expected = 2 * np.sqrt(n_genes) + n_genes / np.sqrt(compute_effective_cell_count(variances, n_genes))
    assert np.linalg.eigvalsh(zscores)[-1] == pytest.approx(expected, rel=0.05)


def test_module_prior_reduces_the_error():
    pairs = np.triu_indices(12, 1)
    expected = compute_lognormal_correlation(0.4, 0.6)
    relative_errors = []
    null_magnitudes = []
    for seed in range(50):  # The pairs of one module have correlated errors, so one dataset is not enough.
        adata = make_module_adata([simulate_module_counts(1500, 0.4, seed, depth=0.4)])
        tc.tl.coexpression(adata)
        estimates = adata.varp["coexpression"].toarray()
        standard_errors = adata.varp["coexpression_errors"].toarray()
        rmse = np.sqrt(np.mean((estimates[pairs] - expected) ** 2))
        relative_errors.append(rmse / standard_errors[pairs].mean())
        null_magnitudes.append(np.abs(estimates[24:, :24]).mean())
    assert np.mean(relative_errors) < 0.8
    assert np.mean(null_magnitudes) < 0.02


def test_standard_errors_match_the_variation_of_unshrunk_estimates():
    adata = make_module_adata([simulate_module_counts(1500, 0.4, 0, depth=0.4)])
    tc.tl.coexpression(adata)
    standard_error = tc.get.coexpression(adata)["error"].median()
    # The differential test reports estimates without shrinkage, and nearly all pairs are independent.
    samples = [simulate_module_counts(1500, 0, seed, depth=0.4) for seed in (0, 1)]
    table = tc.tl.differential_coexpression(make_module_adata(samples, condition=[0, 1]), "condition")
    assert table["correlation_0"].std() == pytest.approx(standard_error, rel=0.2)


@pytest.mark.parametrize("noise", [None, tc.sim.Dropout(mid=0)])
def test_estimates_match_the_latent_truth_of_a_simulation(noise):
    ratios = []
    for seed in range(3):
        adata = tc.sim.single(6000, 400, coexpression=[tc.sim.Module(30, 0.3)], noise=noise, rng=seed)
        tc.tl.coexpression(adata)
        gene_means = np.ravel(adata.X.mean(axis=0))
        genes = np.flatnonzero(adata.var["module"].notna().to_numpy() & (gene_means > 0.5))
        pairs = np.triu_indices(len(genes), 1)
        expected = tc.get.true_coexpression(adata, adata.var_names[genes], scale="latent").to_numpy()
        estimates = adata.varp["coexpression"].toarray()[np.ix_(genes, genes)]
        ratios.append(estimates[pairs].mean() / expected[pairs].mean())
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)
