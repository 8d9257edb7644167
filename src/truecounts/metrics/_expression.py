"""Metrics that compare an expression matrix with the true counts."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._evaluation.expression_metrics import (
    compute_cell_correlations,
    compute_coexpression_error,
    compute_gene_correlations,
    compute_squared_error,
)
from truecounts._evaluation.measures import MATRIX_NORMS
from truecounts._evaluation.paired_matrices import PairedMatrices
from truecounts._utils import check_choice

_CORRELATION_METHODS = ("pearson", "spearman")


def squared_error(
    adata: AnnData,
    *,
    layer: str | None = None,
    truth: str | None = "true_counts",
    mask_var: str | np.ndarray | None = None,
    input_scale: str = "auto",
) -> float:
    """Compute the sum of squared differences between log10(x + 1) of a matrix and of the true counts.

    Parameters
    ----------
    adata
        The annotated data matrix.
    layer
        The layer to score, or None for `X`.
    truth
        The layer of true counts, or None for `X`. Its values are not rescaled.
    mask_var
        The genes to compare, as a boolean mask or the name of a boolean column of `var`.
    input_scale
        The scale of `layer`, which is converted back to counts. The default is the scale of the matrix that the layer
        was computed from: the one recorded in `uns[layer]`, or else that of `X`. Integer values are read as counts.

    Returns
    -------
    The error. Lower is better.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> adata = ad.AnnData(np.array([[0, 9], [9, 0]]), layers={"true_counts": np.array([[99, 9], [9, 9]])})
    >>> round(tc.metrics.squared_error(adata), 6)
    5.0
    """
    matrices = PairedMatrices(adata, layer, truth, mask_var, input_scale)
    return compute_squared_error(matrices)


def cell_correlation(
    adata: AnnData,
    *,
    layer: str | None = None,
    truth: str | None = "true_counts",
    method: str = "pearson",
    mask_var: str | np.ndarray | None = None,
    input_scale: str = "auto",
) -> pd.Series:
    """Compute each cell's correlation with its true counts, on log10(x + 1).

    Parameters
    ----------
    adata, layer, truth, mask_var, input_scale
        As in :func:`squared_error`.
    method
        `"pearson"` or `"spearman"`.

    Returns
    -------
    A value for each cell, and NaN where the cell is constant in either matrix.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> adata = ad.AnnData(np.array([[0, 9, 99]]), layers={"true_counts": np.array([[9, 0, 99]])})
    >>> tc.metrics.cell_correlation(adata).round(6).tolist()
    [0.5]
    """
    check_choice(method, _CORRELATION_METHODS, "method")
    matrices = PairedMatrices(adata, layer, truth, mask_var, input_scale)
    return pd.Series(compute_cell_correlations(matrices, method), adata.obs_names, name=method)


def gene_correlation(
    adata: AnnData,
    *,
    layer: str | None = None,
    truth: str | None = "true_counts",
    method: str = "pearson",
    mask_var: str | np.ndarray | None = None,
    input_scale: str = "auto",
) -> pd.Series:
    """Compute each gene's correlation with its true counts, on log10(x + 1).

    The PBLR paper reports `method="spearman"` for the differentially expressed genes: `mask_var="is_de"`.

    Parameters
    ----------
    adata, layer, truth, mask_var, input_scale
        As in :func:`squared_error`.
    method
        `"pearson"`, or `"spearman"`, which loads the selected genes into memory.

    Returns
    -------
    A value for each selected gene, and NaN where the gene is constant in either matrix.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> adata = ad.AnnData(np.array([[0], [9], [99]]), layers={"true_counts": np.array([[1], [2], [3]])})
    >>> tc.metrics.gene_correlation(adata, method="spearman").tolist()
    [1.0]
    """
    check_choice(method, _CORRELATION_METHODS, "method")
    matrices = PairedMatrices(adata, layer, truth, mask_var, input_scale)
    return pd.Series(compute_gene_correlations(matrices, method), adata.var_names[matrices.genes], name=method)


def coexpression_error(
    adata: AnnData,
    *,
    layer: str | None = None,
    truth: str | None = "true_counts",
    method: str = "pearson",
    norm: str = "frobenius",
    mask_var: str | np.ndarray | None = None,
    input_scale: str = "auto",
) -> float:
    """Compute the distance between the gene correlations of a matrix and those of the true counts, on log2(CPM + 1).

    This is the ESCO paper's metric. A constant gene has a correlation of zero with every other gene.

    Parameters
    ----------
    adata, layer, truth, mask_var, input_scale
        As in :func:`squared_error`. CPM uses each cell's total over all genes, regardless of `mask_var`.
    method
        `"pearson"` or `"spearman"`.
    norm
        The norm of the difference: `"frobenius"` is its mean squared entry, `"spectral"` its largest singular value,
        and `"row_sum"` its largest absolute row sum.

    Returns
    -------
    The error. Lower is better.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> adata = ad.AnnData(np.array([[1, 0], [2, 0]]), layers={"true_counts": np.array([[1, 3], [3, 1]])})
    >>> round(tc.metrics.coexpression_error(adata), 6)
    0.5
    """
    check_choice(method, _CORRELATION_METHODS, "method")
    check_choice(norm, MATRIX_NORMS, "norm")
    matrices = PairedMatrices(adata, layer, truth, mask_var, input_scale)
    return compute_coexpression_error(matrices, method, norm)
