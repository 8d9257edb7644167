from itertools import combinations

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import truecounts as tc


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    expression = rng.gamma(2, 1, (500, 30))
    expression[:, 5] = expression[:, 2]
    adata = ad.AnnData(rng.poisson(expression))
    adata.var_names = [f"gène/{gene}" for gene in range(30)]
    tc.tl.coexpression(adata, mask_var=np.arange(30) > 0)
    return adata


def test_each_tested_pair_is_listed_once_with_its_values(adata):
    table = tc.get.coexpression(adata)
    first, second = (adata.var_names.get_indexer(table[column].astype(str)) for column in ("gene1", "gene2"))
    assert set(zip(first, second, strict=True)) == set(combinations(range(1, 30), 2))
    assert len(table) == 29 * 28 // 2
    assert (first[0], second[0]) == (2, 5)
    np.testing.assert_array_equal(table["correlation"], adata.varp["coexpression"].toarray()[first, second])
    pvalues = stats.chi2.sf(adata.varp["coexpression_zscores"].toarray()[first, second].astype(float) ** 2, 1)
    np.testing.assert_allclose(table["pvalue"], pvalues)
    adjusted_pvalues = pvalues * len(table) / np.arange(1, len(table) + 1)
    np.testing.assert_allclose(table["fdr"], np.minimum.accumulate(adjusted_pvalues[::-1])[::-1])


def test_filters_do_not_change_the_fdr(adata):
    table = tc.get.coexpression(adata)
    partners = tc.get.coexpression(adata, genes="gène/5")
    assert partners["gene1"].tolist() == ["gène/5"] * 28
    assert partners.loc[0, "gene2"] == "gène/2"
    assert partners.loc[0, "fdr"] == table.loc[0, "fdr"]
    pd.testing.assert_frame_equal(tc.get.coexpression(adata, max_fdr=0.5), table[table["fdr"] <= 0.5])


def test_table_is_preserved_by_saving_and_subsetting(adata, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    table = tc.get.coexpression(adata)
    pd.testing.assert_frame_equal(tc.get.coexpression(ad.read_h5ad(tmp_path / "cells.h5ad")), table)
    subset = tc.get.coexpression(adata[:10, [5, 0, 2]])
    assert subset.iloc[:, :4].to_numpy().tolist() == [["gène/5", "gène/2", *table.iloc[0, 2:4]]]
    assert tc.get.coexpression(adata[:, :2]).empty


def test_cosine_table_has_no_pvalues(adata):
    tc.tl.coexpression(adata, method="cosine")
    table = tc.get.coexpression(adata)
    assert list(table) == ["gene1", "gene2", "correlation"]
    assert table["correlation"].is_monotonic_decreasing
    with pytest.raises(ValueError, match="no p-values"):
        tc.get.coexpression(adata, max_fdr=0.05)


def test_invalid_arguments_raise(adata):
    with pytest.raises(KeyError, match="no co-expression"):
        tc.get.coexpression(adata, key="other")
    with pytest.raises(KeyError, match="not tested"):
        tc.get.coexpression(adata, genes=["gène/0"])
    with pytest.raises(ValueError, match="max_fdr"):
        tc.get.coexpression(adata, max_fdr=5)
    adata.uns["coexpression"]["format_version"] = 3
    with pytest.raises(ValueError, match="format 3"):
        tc.get.coexpression(adata)
