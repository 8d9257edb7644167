"""Denoise counts."""

import numpy as np
from anndata import AnnData

from truecounts._imputation.count_model_imputer import CountModelOptions
from truecounts._imputation.layer_writer import LayerSpec
from truecounts._imputation.pipeline import run_imputation
from truecounts._imputation.stored_result import check_output_key
from truecounts._io import (
    ColumnKeys,
    describe_columns,
    read_batches,
    read_counts,
    read_covariates,
    read_labels,
    read_mask,
    to_name_list,
)
from truecounts._io.annotations import read_column
from truecounts._utils import Seed, describe_rng, fill_docstring, make_rng


@fill_docstring()
def denoise(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    covariates: ColumnKeys | None = None,
    batch_key: ColumnKeys | None = None,
    lazy: bool | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    key_added: str = "denoised",
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Replace every entry by its expected expression, under the count model of :func:`impute_pblr`.

    As with imputed values, test genes on the counts and not on this layer.

    Parameters
    ----------
    {counts}
    groupby, covariates, lazy, layer, use_raw, input_scale, key_added, rng, copy
        As in :func:`impute_pblr`.
    batch_key
        Columns of `obs` with batches whose effects are removed. They are estimated within each `groupby` label and
        `covariates`, whose effects are kept. Each cell keeps its depth.
    mask_var
        Denoise only these genes, and copy the others.

    Returns
    -------
    `None`, or the copy, with the fields of :func:`impute_pblr`. `layers[key_added]` contains the posterior
    mean of each entry's rate, on the input's scale. It is dense, unless `mask_var` is given for sparse input.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=500, rng=0)
    >>> tc.pp.denoise(adata, groupby="group")
    >>> adata.layers["denoised"].shape
    (300, 500)
    """
    groupby = describe_columns(groupby)
    covariates = describe_columns(covariates)
    batch_key = describe_columns(batch_key)
    params = {"groupby": groupby, "covariates": covariates, "batch_key": batch_key, "rng": describe_rng(rng)}
    check_output_key(adata, key_added, layer, copy=copy)

    counts = read_counts(adata, layer, use_raw, input_scale)
    spec = LayerSpec.from_counts(counts, read_mask(adata, mask_var), keep_observed=False, lazy=lazy)
    options = CountModelOptions(read_covariates(adata, covariates), min_value=None)
    batches = read_batches(adata, batch_key)
    if len(batches.names) > 1:
        _check_covariates_vary_within_batches(adata, covariates, batch_key, batches.codes)
        options = options._replace(batches=batches)
    groups = None if groupby is None else read_labels(adata, groupby)

    result = run_imputation(counts, spec, options, groups=groups, key=key_added, params=params, rng=make_rng(rng))
    return result.write(adata, copy=copy)


def _check_covariates_vary_within_batches(
    adata: AnnData, covariates: ColumnKeys | None, batch_key: ColumnKeys | None, batches: np.ndarray
) -> None:
    for name in to_name_list(covariates):
        column = read_column(adata, "obs", name, "covariates")
        if column.nunique() > 1 and column.groupby(batches).nunique().max() == 1:
            raise ValueError(
                f"`covariates`: obs[{name!r}] is confounded with `batch_key={batch_key!r}`. It is constant within each "
                "batch, so its effect cannot be kept while theirs is removed. Omit one of the two."
            )
