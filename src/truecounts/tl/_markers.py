"""Marker genes, tested on the counts."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._differential.markers import rank_markers
from truecounts._io import (
    ColumnKeys,
    Record,
    check_writable,
    describe_columns,
    read_batches,
    read_column,
    read_counts,
    read_labels,
    read_mask,
    to_name_list,
    write_record,
)
from truecounts._io.annotations import check_label_count
from truecounts._utils import fill_docstring, logger


@fill_docstring()
def markers(
    adata: AnnData,
    groupby: ColumnKeys,
    *,
    batch_key: ColumnKeys | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    key_added: str = "markers",
    copy: bool = False,
) -> AnnData | None:
    """Rank each group's marker genes against all other cells, by a test on counts that depth does not bias.

    A rank test on normalized values finds genes in whichever group is deeper. This test compares a group's molecules of
    a gene with its fraction of the size factors, allowing for the variation between cells. Cells are the replicates, so
    use :func:`compare_expression` to compare conditions across donors. Clusters that were found in the same data always
    have some markers: :func:`test_clusters` tells whether they are distinct.

    Parameters
    ----------
    {counts}
    groupby
        The column of `obs` with the groups, or several.
    batch_key
        Columns of `obs`. Groups are then compared within each batch, and one that shares no batch has no markers.
    {source}
    mask_var
        Rank these genes only: booleans, or the name of such a column of `var`. The size factors still use all.
    {key_added}
    {copy}

    Returns
    -------
    `None`, or the copy. :func:`truecounts.get.markers` returns the result as a table. `uns[key_added]` has the layout
    of `sc.tl.rank_genes_groups`, so `sc.get` and `sc.pl` read it with `key="markers"`: `names`, `scores` (z), `pvals`,
    `pvals_adj` and `logfoldchanges`, and also `pct_nz_group` and `pct_nz_reference`. scanpy needs the labels as one
    column of strings, so several columns are also written as one, joined by `"_"`, and labels that are not strings as
    `obs[key_added + "_group"]`.

    Examples
    --------
    >>> import scanpy as sc
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, rng=0)
    >>> tc.tl.markers(adata, "group")
    >>> table = sc.get.rank_genes_groups_df(adata, "group1", key="markers")
    """
    check_writable(adata, key_added, "markers", copy=copy)
    columns = to_name_list(groupby)
    batch_key = describe_columns(batch_key)
    groups = read_labels(adata, columns)
    check_label_count(len(groups.names), "groupby")
    if len(groups.names) < 2:
        raise ValueError(f"`groupby={groupby!r}` has one label, so there is nothing to compare it with.")
    if "" in groups.names:
        raise ValueError(f"`groupby={groupby!r}` has an empty label, which scanpy's layout cannot store. Rename it.")
    batches = read_batches(adata, batch_key)
    counts = read_counts(adata, layer, use_raw, input_scale)
    gene_mask = read_mask(adata, mask_var)
    genes = np.arange(counts.shape[1]) if gene_mask is None else counts.source.columns[gene_mask]

    rankings = rank_markers(counts, groups, batches, genes[counts.source.is_gene[genes]])

    label_column = "_".join(columns)
    if len(columns) == 1 and not all(
        isinstance(label, str) for label in read_column(adata, "obs", label_column, "groupby").unique()
    ):
        label_column = f"{key_added}_group"
    obs = {} if [label_column] == columns else {label_column: pd.Categorical.from_codes(*groups)}
    params = counts.params | {
        "groupby": label_column,
        "batch_key": batch_key,
        "reference": "rest",
        "method": "truecounts",
        "corr_method": "benjamini-hochberg",
    }
    logger.info(f"markers: {counts}; groups: {len(groups.names)}, in uns[{key_added!r}]")
    return write_record(adata, Record("markers", key_added, params, rankings), copy=copy, obs=obs)
