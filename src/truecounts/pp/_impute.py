"""Impute dropouts."""

from typing import Any, Literal

import numpy as np
from anndata import AnnData

from truecounts._imputation.admm_imputer import ADMMOptions, check_admm_size
from truecounts._imputation.count_model_imputer import CountModelOptions
from truecounts._imputation.layer_writer import LayerSpec
from truecounts._imputation.pipeline import run_imputation
from truecounts._imputation.stored_result import check_output_key
from truecounts._io import ColumnKeys, describe_columns, read_counts, read_covariates, read_labels, read_mask
from truecounts._pblr.admm import MAX_ITERATIONS, TOLERANCE
from truecounts._pblr.boundaries import BOUNDARIES
from truecounts._pblr.input import PBLRInput, describe_genes
from truecounts._utils import (
    Seed,
    check_choice,
    check_integer,
    describe_rng,
    fill_docstring,
    make_rng,
    reject_unused_options,
)
from truecounts._utils.validation import NON_NEGATIVE

_DEFAULT_MIN_VALUE = 0.05


@fill_docstring()
def impute_pblr(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    covariates: ColumnKeys | None = None,
    method: Literal["count_model", "admm"] = "count_model",
    min_value: float = _DEFAULT_MIN_VALUE,
    lazy: bool | None = None,
    boundary: Literal["sophisticated", "simple", "exponential", "auto"] | None = "sophisticated",
    variable_genes: np.ndarray | str = "fano",
    normalize_depth: bool = False,
    delta: float = 0.0,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITERATIONS,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    key_added: str = "pblr",
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Replace each zero by the expected value of a replicate measurement, and leave all other values unchanged.

    The default method fits a count model with populations, latent factors and, if it is detected, dropout.
    `method="admm"` is PBLR as published (Zhang and Zhang, 2021).
    A filled value is an expectation, not a detection. Use it for display and prediction, test genes
    on the counts, and correlate them with :func:`truecounts.tl.coexpression`.

    Parameters
    ----------
    {counts}
    groupby
        The column of `obs` with the populations. By default the cells are clustered first.
    covariates
        Columns of `obs` (sample, batch, condition) whose effects are modeled and retained, not corrected.
    method
        `"count_model"`, or the paper's `"admm"`, which works in memory. `covariates`, `min_value` and `lazy`
        apply only to the first, and the options from `boundary` to `max_iter` only to the second.
    min_value
        A zero whose estimate is below this many counts remains zero. For genes that do not vary, the
        threshold is applied at the median depth.
    lazy
        Make the layer a dask array that is computed when it is read or written. By default, if the input is one.
        Save it with `anndata.io.write_elem`, or to a new path: `write_zarr` to the store that the input is read from
        erases that input.
    boundary
        The rule for each gene's upper bound. `"auto"` selects the one that best recovers held-out entries.
        `None` gives the paper's PLR.
    variable_genes
        The genes that are completed within each population: `"fano"`, `"gini"`, booleans, or the name
        of such a column of `var`. The others are completed over all cells.
    normalize_depth
        Scale the cells to the median depth before taking log10(x + 1), and back afterwards.
    delta
        The maximum Frobenius distance between each block's fit and its observed values, which are still returned.
    tol, max_iter
        A block has converged when the low-rank and the constrained matrix differ by the fraction `tol` of its norm.
        If that takes more than `max_iter` iterations, a `ConvergenceWarning` is issued.
    {source}
    mask_var
        Fill only these genes: booleans, or the name of such a column of `var`. The fit still uses all genes.
    {key_added}
    {rng}
    {copy}

    Returns
    -------
    `None`, or the copy, with these fields:

    `layers[key_added]`
        The input with its zeros filled, on the input's scale, and sparse if the input is.
    `obs[key_added + "_population"]`
        The clusters, if `groupby` is None.
    `obsm[key_added + "_model"]`, `varm[key_added + "_model"]`
        The count model, which :func:`truecounts.get.imputed` reads.
    `var[key_added + "_flat"]`
        For the count model, the genes whose expected counts depend only on depth.
    `var[key_added + "_selected"]`
        For `"admm"`, the variable genes.
    `uns[key_added]`
        `params`, `share_filled` (unless lazy), and `expression_cutoff`, which is half a count on the layer's scale.
        For the count model, `rank`, `dropout`, `n_iter`, `converged` and `model`. For `"admm"`, the `boundary` used,
        `boundary_errors` if it was selected, and `n_iter` and `converged`: for each population's block, then for that
        of the other genes.

    Warns
    -----
    sklearn.exceptions.ConvergenceWarning
        If the fit does not converge. The result is still stored.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> adata.layers["pblr"].nnz > adata.X.nnz, adata.uns["pblr"]["dropout"]
    (True, True)
    """
    check_choice(method, ["count_model", "admm"], "method")
    check_choice(boundary, [*BOUNDARIES, "auto", None], "boundary")
    min_value = NON_NEGATIVE.check(min_value, "min_value")
    delta = NON_NEGATIVE.check(delta, "delta")
    tol = NON_NEGATIVE.check(tol, "tol")
    max_iter = check_integer(max_iter, "max_iter")
    if method == "admm":
        reject_unused_options(
            method, covariates=covariates is not None, min_value=min_value != _DEFAULT_MIN_VALUE, lazy=bool(lazy)
        )
        lazy = False
    else:
        reject_unused_options(
            method,
            boundary=boundary != "sophisticated",
            variable_genes=describe_genes(variable_genes) != "fano",
            normalize_depth=normalize_depth,
            delta=delta != 0,
            tol=tol != TOLERANCE,
            max_iter=max_iter != MAX_ITERATIONS,
        )
    generator = make_rng(rng)
    groupby = describe_columns(groupby)
    check_output_key(adata, key_added, layer, copy=copy)

    counts = read_counts(adata, layer, use_raw, input_scale)
    spec = LayerSpec.from_counts(counts, read_mask(adata, mask_var), keep_observed=True, lazy=lazy)
    params: dict[str, Any] = {"method": method, "groupby": groupby, "rng": describe_rng(rng)}
    options: CountModelOptions | ADMMOptions
    if method == "admm":
        check_admm_size(spec, counts.shape)
        is_variable = PBLRInput.from_counts(counts, normalize_depth=normalize_depth).select_genes(adata, variable_genes)
        options = ADMMOptions(is_variable, boundary, normalize_depth, delta, tol, max_iter)
        params |= {
            "boundary": boundary or "none",
            "variable_genes": describe_genes(variable_genes),
            "normalize_depth": bool(normalize_depth),
            "delta": delta,
            "tol": tol,
            "max_iter": max_iter,
        }
    else:
        covariates = describe_columns(covariates)
        options = CountModelOptions(read_covariates(adata, covariates), min_value)
        params |= {"covariates": covariates, "min_value": min_value}
    groups = None if groupby is None else read_labels(adata, groupby)

    result = run_imputation(counts, spec, options, groups=groups, key=key_added, params=params, rng=generator)
    return result.write(adata, copy=copy)
