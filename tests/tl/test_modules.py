import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from synthetic_coexpression import make_module_adata, simulate_independent_counts, simulate_module_counts

import truecounts as tc


def count_module_genes(adata):
    return adata.var["gene_module"].notna().sum()


def test_modules_are_recovered_scored_and_saved(tmp_path):
    adata = make_module_adata([simulate_module_counts(1000, 0.4, 0)])
    tc.tl.coexpression(adata)
    tc.tl.gene_modules(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    var = ad.read_h5ad(tmp_path / "cells.h5ad").var
    assert adjusted_rand_score(var["gene_module"].cat.codes, var["module"].cat.codes) > 0.95
    mean_strengths = var["gene_module_strength"].iloc[:24].to_numpy().reshape(2, 12).mean(axis=1)
    assert mean_strengths == pytest.approx([0.36, 0.56], abs=0.1)

    depths = adata.X.sum(axis=1, keepdims=True)
    log_expression = np.log1p(adata.X / depths * np.median(depths))
    is_member = (var["gene_module"] == "0").to_numpy()
    expected_scores = stats.zscore(log_expression[:, is_member]).mean(axis=1)
    assert np.corrcoef(adata.obs["gene_module_0"], expected_scores)[0, 1] > 0.95  # The size factors differ.
    assert adata.obs["gene_module_0"].std() == pytest.approx(expected_scores.std(), rel=0.15)

    tc.tl.gene_modules(adata, min_genes=50)
    assert list(adata.obs) == []
    assert count_module_genes(adata) == 0


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_uneven_depth_gives_no_modules_after_any_method(method):
    adata = ad.AnnData(simulate_independent_counts(400, 600, log_mean=-1.5, depth_std=0.7).astype(np.float32))
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    tc.tl.coexpression(adata, method=method)
    tc.tl.gene_modules(adata)
    assert count_module_genes(adata) == 0


def test_batch_key_removes_modules_that_batches_cause():
    samples = [simulate_module_counts(500, 0, 0), simulate_module_counts(500, 0, 1, mean_shift=0.6)]
    adata = make_module_adata(samples, batch=["a", "b"])
    tc.tl.coexpression(adata)
    assert count_module_genes(tc.tl.gene_modules(adata, copy=True)) > 100
    retested = tc.tl.gene_modules(adata, batch_key="batch", copy=True)
    tc.tl.coexpression(adata, batch_key="batch")
    tc.tl.gene_modules(adata)
    assert retested.var["gene_module"].equals(adata.var["gene_module"])
    assert count_module_genes(adata) == pytest.approx(12, abs=1)


def test_module_scores_do_not_depend_on_depth():
    samples = [simulate_module_counts(1000, 0.5, 0), simulate_module_counts(1000, 0.5, 1, depth=0.15)]
    adata = make_module_adata(samples, depth=["deep", "shallow"])
    tc.tl.coexpression(adata)
    tc.tl.gene_modules(adata)
    mean_scores = adata.obs.groupby("depth", observed=True)["gene_module_0"].mean()
    assert abs(mean_scores["deep"] - mean_scores["shallow"]) < 0.1
