"""Label and impute new cells with a stored model."""

import numpy as np
from anndata import AnnData

from truecounts._imputation.ingest import match_model_genes, read_reference, run_ingest
from truecounts._imputation.layer_writer import LayerSpec
from truecounts._imputation.stored_result import check_output_key
from truecounts._io import ColumnKeys, MatrixSource, describe_columns, read_batches, read_counts, read_mask
from truecounts._utils import Seed, describe_rng, fill_docstring, make_rng


@fill_docstring()
def ingest(
    query: AnnData,
    reference: AnnData,
    *,
    key: str = "pblr",
    batch_key: ColumnKeys | None = None,
    lazy: bool | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Label new cells, and impute or denoise them, with a reference's count model and without fitting it again.

    The query's batch effect is estimated within the types that it shares with the reference, and each cell is then
    assigned to the population under which its counts are most likely. Genes are matched by name. Those that the query
    lacks, or that an outer join padded with zeros, are omitted.

    Parameters
    ----------
    query
        Counts, or values from which they can be recovered, at any depth.
    reference
        An object on which :func:`truecounts.pp.impute_pblr` or :func:`truecounts.pp.denoise` was run. It is not
        modified, and needs no cells: `reference[:0].copy()` is sufficient.
    key
        The `key_added` of that call, and the name of the results.
    batch_key
        Columns of `query.obs` with its batches, each of which is aligned separately.
    lazy, mask_var
        As in :func:`truecounts.pp.impute_pblr`.
    {source}
    {rng}
    {copy}

    Returns
    -------
    `None`, or the copy of `query`, with these fields. `name` is the reference's `groupby` (several columns are joined
    by `"_"`), or `key + "_population"` if it had none.

    `obs[name]`, `obs[name + "_confidence"]`
        The label, and its probability among the reference's labels.
    `obs[name + "_novel"]`
        Whether the cell appears to belong to none of them. Detecting a type takes about ten of its cells in the query.
    `layers[key]`
        Imputed or denoised as the reference was, on the query's scale and with its batch effects. Genes that the model
        lacks are copied.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=400, n_genes=1000, rng=0)
    >>> reference, query = adata[::2].copy(), adata[1::2].copy()
    >>> tc.pp.impute_pblr(reference, groupby="group")
    >>> tc.tl.ingest(query, reference)
    >>> query.obs["group_confidence"].median() > 0.9
    np.True_
    """
    stored_reference = read_reference(reference, key)
    record = stored_reference.record
    if query is reference and not copy:
        raise ValueError(
            f"`query` is the reference, so `copy=False` would overwrite its model under `key={key!r}`. "
            "Pass `copy=True`."
        )
    source = MatrixSource(query, layer, use_raw)
    model_genes = match_model_genes(source, reference, record)
    is_estimated = model_genes[source.columns] >= 0
    mask = read_mask(query, mask_var)
    if mask is not None:
        is_estimated &= mask
    batch_key = describe_columns(batch_key)
    batches = read_batches(query, batch_key)
    check_output_key(query, key, layer, copy=copy)

    counts = read_counts(query, layer, use_raw, input_scale)
    spec = LayerSpec.from_counts(counts, is_estimated, keep_observed=bool(record.values["fills_zeros"]), lazy=lazy)
    params = {
        "method": "ingest",
        "min_value": record.params.get("min_value"),
        "batch_key": batch_key,
        "rng": describe_rng(rng),
    }

    result = run_ingest(counts, spec, stored_reference, model_genes, batches=batches, params=params, rng=make_rng(rng))
    return result.write(query, copy=copy)
