"""Wrappers that run comparable tools with their default settings. The `peers` extra installs them."""

from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from _tools import Matrix, to_dense
from scipy import sparse


def run_magic(counts: Matrix) -> np.ndarray:
    """Run MAGIC on the square root of normalized counts, as its tutorial recommends, and return counts."""
    from magic import MAGIC

    counts = to_dense(counts)
    depth = counts.sum(axis=1)
    size_factors = (depth / np.median(depth))[:, None]
    imputed = MAGIC(verbose=0, random_state=0).fit_transform(np.sqrt(counts / size_factors), genes="all_genes")
    return size_factors * np.square(imputed.clip(min=0))


def run_alra(counts: Matrix) -> np.ndarray:
    """Run the halra package's ALRA on log counts per 10,000, and return counts."""
    from halra import halra

    counts = sparse.csr_matrix(counts)
    n_cells, n_genes = counts.shape
    size_factors = np.ravel(counts.sum(axis=1)) / 1e4
    log_expression = (sparse.diags(1 / size_factors) @ counts).log1p()
    imputed, cells, genes = halra(log_expression, cells=np.arange(n_cells), genes=np.arange(n_genes), verbose=False)
    result = np.zeros(counts.shape, np.float32)
    result[np.ix_(np.asarray(cells, int), np.asarray(genes, int))] = np.expm1(to_dense(imputed))
    return result * size_factors[:, None]


def embed_with_scanpy(counts: Matrix, batches: pd.Series | None = None) -> ad.AnnData:
    """Return the PCA of scanpy's clustering tutorial, after Harmony if `batches` is given."""
    import scanpy as sc

    adata = ad.AnnData(sparse.csr_matrix(counts).astype(np.float32))
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
    sc.pp.pca(adata)
    if batches is not None:
        from harmonypy import run_harmony

        harmony = run_harmony(adata.obsm["X_pca"], batches.to_frame("batch"), "batch", verbose=False)
        corrected = np.asarray(harmony.Z_corr)
        adata.obsm["X_pca"] = corrected if len(corrected) == adata.n_obs else corrected.T
    return adata


def run_leiden(
    counts: Matrix, resolutions: Sequence[float] = (1,), batches: pd.Series | None = None
) -> list[np.ndarray]:
    """Return the Leiden clusters of `embed_with_scanpy` at each resolution."""
    import scanpy as sc

    adata = embed_with_scanpy(counts, batches)
    sc.pp.neighbors(adata, use_rep="X_pca")
    labels = []
    for resolution in resolutions:
        sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
        labels.append(adata.obs["leiden"].to_numpy())
    return labels


IMPUTERS = {"MAGIC": run_magic, "ALRA": run_alra}
