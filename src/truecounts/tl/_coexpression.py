"""Correlations between genes."""

from typing import Literal, get_args

import numpy as np
from anndata import AnnData

from truecounts._coexpression.inputs import CoexpressionInput, InputOptions, Method, format_group_name, read_input
from truecounts._coexpression.pipeline import estimate_coexpression
from truecounts._coexpression.stored_result import write_coexpression
from truecounts._io import ColumnKeys, check_writable, describe_columns
from truecounts._utils import check_choice, fill_docstring, limit_blas_threads, logger


@fill_docstring()
@limit_blas_threads()
def coexpression(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    group: object = None,
    batch_key: ColumnKeys | None = None,
    method: Literal["latent", "pearson", "spearman", "kendall", "cosine"] = "latent",
    mask_var: np.ndarray | str | None = None,
    n_top_genes: int | None = None,
    depth_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    key_added: str = "coexpression",
    copy: bool = False,
) -> AnnData | None:
    """Correlate genes, by default in the expression that underlies the counts.

    Sampling noise biases the correlation of low counts toward zero, and differences in depth bias it upward. The
    default method removes both with a weighted moment estimator derived from CS-CORE (cite Su et al., Nature
    Communications 2023). It needs no imputation, and its p-values are valid under dropout and for rare genes.

    Parameters
    ----------
    adata
        Cells x genes, in memory, backed or with a dask array.
    {cells_and_genes}
    method
        `"latent"` reads counts, or recovers them from normalized values. `"pearson"`, `"spearman"`, `"kendall"`
        (tau-b) and `"cosine"` use any layer's values as they are. They give p-values only where the values are
        counts or normalized counts, since those of imputed values would be invalid. `"cosine"` gives none.
    {source}
    {key_added}
    {copy}

    Returns
    -------
    `None`, or the copy. :func:`truecounts.get.coexpression` turns these fields into a table with p-values and FDR.

    `varp[key_added]`
        The correlations among the tested genes, as a sparse matrix.
    `varp[key_added + "_zscores"]`
        The normal deviates that correspond to the pairs' two-sided p-values, if there are p-values.
    `varp[key_added + "_errors"]`
        For `"latent"`, the standard error of each pair's estimate before shrinkage, capped at 1.
    `var[key_added + "_tested"]`
        Whether each gene was selected and varies.
    `uns[key_added]`
        `"params"` and `"format_version"`.

    Examples
    --------
    Of these 20 genes, only the first two are dependent. Their expression is equal, but their counts correlate by 0.4.

    >>> import anndata, numpy as np, truecounts as tc
    >>> rng = np.random.default_rng(0)
    >>> expression = rng.gamma(2, 0.6, (5000, 20))
    >>> expression[:, 1] = expression[:, 0]
    >>> adata = anndata.AnnData(rng.poisson(expression))
    >>> tc.tl.coexpression(adata)
    >>> bool(adata.varp["coexpression"][0, 1] > 0.9)
    True
    """
    check_choice(method, get_args(Method), "method")
    check_writable(adata, key_added, "coexpression", copy=copy)
    if depth_key is not None and method != "latent":
        raise ValueError(
            f"method={method!r} uses the values as they are, so depth_key={depth_key!r} would have no effect. "
            "Omit `depth_key`, or use method='latent'."
        )
    options = InputOptions(
        method=method,
        layer=layer,
        use_raw=bool(use_raw),
        input_scale=input_scale,
        depth_key=depth_key,
        groupby=describe_columns(groupby),
        group=format_group_name(group),
        batch_key=describe_columns(batch_key),
    )
    if method == "cosine":
        _check_cosine_options(options)

    data = read_input(adata, options, mask_var=mask_var, n_top_genes=n_top_genes)
    genes, correlations = estimate_coexpression(data)
    logger.info(
        f"Co-expression ({method}) of {correlations.is_variable.sum()} genes ({data.gene_rule}), "
        f"{_describe_cells(options)}. {_describe_values(data)}"
    )
    return write_coexpression(adata, key_added, data, genes, correlations, copy=copy)


def _check_cosine_options(options: InputOptions) -> None:
    """Reject the options that require centering within groups, which the cosine similarity does not do."""
    if options.batch_key is not None:
        raise ValueError(
            f"method='cosine' cannot remove the means of batch_key={options.batch_key!r}. "
            "Omit `batch_key`, or use method='pearson'."
        )
    if options.groupby is not None and options.group is None:
        raise ValueError(
            f"method='cosine' cannot remove the means of groupby={options.groupby!r}. "
            "Select one `group`, or use method='pearson'."
        )


def _describe_cells(options: InputOptions) -> str:
    if options.groupby is None:
        return "pooling all cells: differences between cell types count as co-expression unless you pass `groupby`"
    if options.group is None:
        return f"within the groups of {options.groupby!r}"
    return f"in the cells where {options.groupby!r} is {options.group!r}"


def _describe_values(data: CoexpressionInput) -> str:
    if data.counts is None or not data.supports_pvalues:
        return "There are no p-values: the values are not observed counts, and those of imputed values are invalid."
    if data.options.method != "latent" and not data.counts.scale.is_normalized:
        return "The counts are not normalized, so depth alone correlates genes."
    return f"The input was read as {data.counts.scale}."
