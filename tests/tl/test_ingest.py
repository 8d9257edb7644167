from functools import cache

import anndata as ad
import dask.array as da
import numpy as np
import pytest
from synthetic import compute_log_error, log_normalize_copy, simulate_populations, to_dense

import truecounts as tc

NOVEL_TYPE = "type3"


@cache
def _simulate_reference_and_query(dropout, seed):
    adata = simulate_populations((600, 600, 400, 120), 500, depth=1500, dropout=dropout, seed=seed)
    reference = adata[::2]
    reference = reference[reference.obs["label"] != NOVEL_TYPE].copy()
    tc.pp.denoise(reference, groupby="label")
    query = adata[1::2].copy()
    query.obs["truth"] = query.obs.pop("label").astype(str)
    return reference, query


def make_reference_and_query(dropout=False, seed=0):
    """Return a denoised reference that lacks `NOVEL_TYPE`, and a query with its labels in `obs["truth"]`."""
    reference, query = _simulate_reference_and_query(dropout, seed)
    return reference.copy(), query.copy()


def ingest_copy(query, reference, key="denoised"):
    return tc.tl.ingest(query, reference, key=key, copy=True)


def select_known_types(adata):
    return adata[adata.obs["truth"] != NOVEL_TYPE]


@pytest.mark.parametrize("dropout", [False, True])
def test_known_types_are_labeled_and_novel_type_is_flagged(dropout):
    reference, query = make_reference_and_query(dropout)
    result = ingest_copy(query, reference)
    known = select_known_types(result)
    assert (known.obs["label"].astype(str) == known.obs["truth"]).all()
    assert known.obs["label_novel"].mean() < 0.07
    assert result.obs["label_novel"][result.obs["truth"] == NOVEL_TYPE].mean() > 0.9


@pytest.mark.parametrize("dropout", [False, True])
def test_known_types_are_denoised_as_accurately_as_by_refitting(dropout):
    def compute_error(adata):
        known = select_known_types(adata)
        return compute_log_error(known.layers["denoised"], known.layers["rates"])

    ingest_error = 0
    refit_error = 0
    # Under dropout, the ratio of the errors has a standard deviation of 0.025 between datasets, so three are pooled.
    for seed in range(3 if dropout else 1):
        reference, query = make_reference_and_query(dropout, seed)
        ingest_error += compute_error(ingest_copy(query, reference))
        refit_error += compute_error(tc.pp.denoise(query, groupby="truth", copy=True))
    assert ingest_error < 1.05 * refit_error


def test_missing_genes_are_not_zeros_and_unknown_genes_are_copied():
    reference, query = make_reference_and_query()
    genes = np.argsort(to_dense(query.X).sum(axis=0))[:400]
    subset = query[:, genes].copy()
    subset.var_names = ["unknown", *subset.var_names[1:]]
    result = ingest_copy(subset, reference)
    np.testing.assert_array_equal(to_dense(result.layers["denoised"])[:, 0], to_dense(subset.X)[:, 0])
    known = select_known_types(result)
    expected = select_known_types(ingest_copy(query, reference)).layers["denoised"][:, genes[1:]].sum()
    assert known.layers["denoised"][:, 1:].sum() == pytest.approx(expected, rel=0.03)
    assert known.obs["label_novel"].mean() < 0.03


def test_shallow_cells_have_lower_confidence():
    reference, query = make_reference_and_query()
    query.X.data = np.random.default_rng(0).binomial(query.X.data.astype(int), 0.01).astype(np.float32)
    obs = select_known_types(ingest_copy(query, reference)).obs
    accuracy = (obs["label"].astype(str) == obs["truth"]).mean()
    assert 0.6 < obs["label_confidence"].mean() < accuracy + 0.05
    assert accuracy < 1


def test_scales_containers_and_saved_empty_reference_agree(tmp_path):
    reference, query = make_reference_and_query()
    tc.pp.impute_pblr(reference, groupby="label")
    expected = ingest_copy(query, reference, key="pblr")
    reference[:0].copy().write_h5ad(tmp_path / "reference.h5ad")
    query.write_h5ad(tmp_path / "query.h5ad")
    lazy_query = query.copy()
    lazy_query.X = da.from_array(to_dense(query.X), chunks=(100, -1))
    for variant in (lazy_query, ad.read_h5ad(tmp_path / "query.h5ad", backed="r")):
        result = ingest_copy(variant, ad.read_h5ad(tmp_path / "reference.h5ad"), key="pblr")
        assert result.obs["label"].equals(expected.obs["label"])
        np.testing.assert_allclose(to_dense(result.layers["pblr"]), to_dense(expected.layers["pblr"]), rtol=1e-3)

    normalized = ingest_copy(log_normalize_copy(query), reference, key="pblr")
    totals = to_dense(query.X).sum(axis=1, keepdims=True)
    expected_log_values = np.log1p(to_dense(expected.layers["pblr"]) * 1e4 / totals)
    np.testing.assert_allclose(to_dense(normalized.layers["pblr"]), expected_log_values, rtol=2e-3)
    del normalized.layers["pblr"]
    recomputed = tc.get.imputed(normalized, "gene3", interval=0.9).X[:, 0]
    np.testing.assert_allclose(recomputed, expected_log_values[:, 3], rtol=2e-3)


def test_renamed_genes_and_labels_of_reference_are_used():
    reference, query = make_reference_and_query()
    expected = ingest_copy(query, reference).obs["label"].str.upper()
    query.var_names = query.var_names[::-1]
    reference.var_names = query.var_names
    reference.obs["label"] = reference.obs["label"].cat.rename_categories(str.upper)
    assert list(ingest_copy(query, reference).obs["label"]) == list(expected)


def test_reference_with_covariates_transfers_groupby_labels():
    reference, query = make_reference_and_query()
    reference.obs = reference.obs.assign(sample=np.arange(reference.n_obs) % 2, age=np.linspace(0, 1, reference.n_obs))
    tc.pp.denoise(reference, groupby="label", covariates=["sample", "age"])
    obs = select_known_types(ingest_copy(query, reference)).obs
    assert (obs["label"].astype(str) == obs["truth"]).all()
    assert obs["label_confidence"].min() > 0.9


def test_invalid_input_raises_without_modifying_query():
    reference, query = make_reference_and_query()
    tc.pp.impute_pblr(reference, groupby="label")
    with pytest.raises(ValueError, match=r"shares only 20 genes.*at least 50"):
        tc.tl.ingest(query[:, :20].copy(), reference)
    with pytest.raises(ValueError, match="is the reference"):
        tc.tl.ingest(reference, reference)
    with pytest.raises(KeyError, match="no imputed result"):
        tc.tl.ingest(query, reference, key="other")
    tc.pp.impute_pblr(reference, groupby="label", method="admm")
    with pytest.raises(ValueError, match="no count model"):
        tc.tl.ingest(query, reference)
    assert list(query.obs) == ["truth"]
    assert not query.uns
