"""Batch alignment in clustering, in the test of clusters, in label transfer and in denoising."""

import anndata as ad
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from synthetic import add_batch_effects, log_normalize_copy, simulate_populations, to_dense

import truecounts as tc


def simulate_study(**options):
    adata = simulate_populations((300, 300, 300, 300), 500, depth=1500, **options)
    return adata, adata.obs["label"].cat.codes.to_numpy()


def compute_log_ratios(values, first_mask, second_mask):
    """Return the centered log ratios of two sets of cells."""
    first, second = (to_dense(values)[mask].sum(axis=0) for mask in (first_mask, second_mask))
    ratios = np.log((first + 1) / (second + 1))
    return ratios - np.median(ratios)


def test_sorted_samples_keep_their_types_and_are_named_in_log(caplog):
    adata, _ = simulate_study()
    tc.tl.consensus_cluster(adata, batch_key="label")
    assert adjusted_rand_score(adata.obs["label"], adata.obs["consensus"]) == 1
    assert "not aligned: ['type0', 'type1', 'type2', 'type3']" in caplog.text
    tc.tl.test_clusters(adata, "label", batch_key="label")
    assert adata.obs["label_tested"].nunique() == 4


def test_types_of_different_batches_stay_apart_at_every_level():
    adata, types = simulate_study()
    add_batch_effects(adata, np.where(types < 2, np.arange(1200) % 2, types - 2))
    tc.tl.consensus_cluster(adata, batch_key="batch")
    tc.tl.cut_clusters(adata, distinct=True)
    for level in ("consensus", "consensus_distinct"):
        assert adjusted_rand_score(types, adata.obs[level]) > 0.98
    assert tc.tl.test_clusters(adata, ["label", "batch"], key_added="k", copy=True).obs["k"].nunique() == 6
    tc.tl.test_clusters(adata, ["label", "batch"], batch_key="batch", key_added="tested")
    assert adjusted_rand_score(types, adata.obs["tested"]) == 1


def test_restricted_type_is_aligned_by_evidence_from_other_types():
    adata, types = simulate_study()
    add_batch_effects(adata, np.arange(1200) % 2)
    tc.tl.consensus_cluster(adata, batch_key="batch", restrict_to=("label", ["type0"]))
    assert adjusted_rand_score(types, adata.obs["consensus_R"]) == 1


@pytest.mark.parametrize("groupby", ["label", None])
def test_denoising_removes_batch_effects_and_keeps_types_under_unequal_composition(groupby):
    adata, types = simulate_study()
    batches = (np.random.default_rng(0).random(1200) < np.where(types == 0, 0.8, 0.2)).astype(int)
    add_batch_effects(adata, batches)
    tc.pp.denoise(adata, groupby=groupby, batch_key="batch")
    is_expressed = adata.layers["rates"].mean(axis=0) > 1
    for masks in ([(types == 0) & (batches == batch) for batch in (0, 1)], [types == 0, types == 1]):
        expected, observed, corrected = (
            compute_log_ratios(values, *masks)[is_expressed]
            for values in (adata.layers["rates"], adata.X, adata.layers["denoised"])
        )
        assert np.std(corrected - expected) < 0.25 * np.std(observed - expected)


def test_denoising_keeps_covariate_that_is_unbalanced_over_batches():
    adata, _ = simulate_study()
    batches = np.arange(1200) % 2
    is_treated = np.random.default_rng(0).random(1200) < np.where(batches, 0.8, 0.2)
    genes = np.argsort(-adata.layers["rates"].mean(axis=0))[50:80]
    adata.layers["rates"][np.ix_(is_treated, genes)] *= np.e
    adata.obs["is_treated"] = is_treated
    add_batch_effects(adata, batches)
    tc.pp.denoise(adata, groupby="label", covariates="is_treated", batch_key="batch")
    assert compute_log_ratios(adata.layers["denoised"], is_treated, ~is_treated)[genes].mean() == pytest.approx(1, 0.1)


def test_confounded_covariate_raises_without_modifying_adata():
    adata = add_batch_effects(simulate_populations(), np.arange(150) % 4)
    adata.obs["condition"] = np.arange(150) % 2
    with pytest.raises(ValueError, match=r"obs\['condition'\] is confounded with `batch_key='batch'`"):
        tc.pp.denoise(adata, covariates="condition", batch_key="batch")
    assert not adata.uns


def test_corrected_layer_agrees_between_scales_lazy_and_stored_model(tmp_path):
    adata = add_batch_effects(simulate_populations(), np.arange(150) % 2)
    normalized = log_normalize_copy(adata)
    tc.pp.denoise(adata, groupby="label", batch_key="batch")
    tc.pp.denoise(normalized, groupby="label", batch_key="batch", lazy=True)
    expected = np.log1p(adata.layers["denoised"] * 1e4 / to_dense(adata.X).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(to_dense(normalized.layers["denoised"])[:, :9], expected[:, :9], rtol=2e-3)

    expected = adata.layers.pop("denoised")[:, :9]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    stored = tc.get.imputed(ad.read_h5ad(tmp_path / "cells.h5ad"), adata.var_names[:9], key="denoised", interval=0.9)
    np.testing.assert_allclose(stored.X, expected, rtol=1e-4)
    assert np.mean((stored.layers["low"] <= expected) & (expected <= stored.layers["high"])) > 0.98


@pytest.fixture(scope="module")
def reference_and_query():
    """Return a reference without type3, and a query of two other batches."""
    adata, types = simulate_study()
    batches = np.arange(1200) % 3
    add_batch_effects(adata, batches, std=0.3)
    reference = adata[(batches == 0) & (types < 3)].copy()
    tc.pp.denoise(reference, groupby="label")
    query = adata[batches > 0].copy()
    query.obs["truth"] = query.obs.pop("label").astype(str)
    return reference, query


@pytest.mark.parametrize("types", [["type0", "type1", "type2", "type3"], ["type0"], ["type3"]])
def test_novelty_does_not_depend_on_other_types_in_query(reference_and_query, types):
    reference, query = reference_and_query
    query = query[query.obs["truth"].isin(types)]
    obs = tc.tl.ingest(query, reference, key="denoised", batch_key="batch", copy=True).obs
    is_known = obs["truth"] != "type3"
    assert (obs["label_novel"] != is_known).mean() > 0.95
    assert (obs["label"].astype(str) == obs["truth"])[is_known].all()


def test_ingested_layer_keeps_batch_effects_of_query(reference_and_query):
    reference, query = reference_and_query
    query = query[query.obs["truth"] != "type3"]
    result = tc.tl.ingest(query, reference, key="denoised", batch_key="batch", copy=True)
    masks = [(query.obs["batch"] == batch).to_numpy() for batch in ("batch1", "batch2")]
    is_expressed = query.layers["rates"].mean(axis=0) > 1
    expected, actual = (
        compute_log_ratios(values, *masks)[is_expressed] for values in (query.X, result.layers["denoised"])
    )
    assert np.std(actual - expected) < 0.2 * np.std(expected)


def test_genes_padded_with_zeros_are_treated_as_absent(reference_and_query):
    reference, query = reference_and_query
    is_measured = np.arange(500) % 3 > 0
    expected = tc.tl.ingest(query[:, is_measured], reference, key="denoised", copy=True)
    padded = query.copy()
    padded.X = to_dense(query.X) * is_measured
    tc.tl.ingest(padded, reference, key="denoised")
    assert (padded.obs[["label", "label_novel"]] == expected.obs[["label", "label_novel"]]).all(axis=1).mean() > 0.99
    assert not padded.layers["denoised"][:, ~is_measured].any()
    assert padded.layers["denoised"].sum() == pytest.approx(expected.layers["denoised"].sum(), rel=0.01)


def test_read_counts_are_not_novel_against_molecule_counts(reference_and_query):
    reference, query = reference_and_query
    query = query.copy()
    rng = np.random.default_rng(0)
    molecules = rng.binomial(to_dense(query.X).astype(int), 0.2)
    query.X = (molecules + rng.poisson(rng.gamma(molecules, 50))).astype(np.float32)
    obs = tc.tl.ingest(query, reference, key="denoised", batch_key="batch", copy=True).obs
    is_known = obs["truth"] != "type3"
    assert obs["label_novel"][is_known].mean() < 0.05
    assert obs["label_novel"][~is_known].mean() > 0.8
