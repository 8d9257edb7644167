"""Other levels of a tree of clusters, and the test of clusters from any method."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._cluster.given_clusters import merge_given_clusters
from truecounts._cluster.stored_tree import StoredTree, make_level_columns, make_tested_record
from truecounts._io import (
    ColumnKeys,
    check_writable,
    describe_columns,
    read_batches,
    read_counts,
    read_labels,
    read_mask,
    to_name_list,
    write_record,
)
from truecounts._io.annotations import check_label_count
from truecounts._io.records import write_derived_columns
from truecounts._stats import to_dense
from truecounts._utils import Seed, check_integer, describe_rng, fill_docstring, logger, make_rng


@fill_docstring()
def cut_clusters(
    adata: AnnData,
    *,
    n_clusters: int | None = None,
    distinct: bool = False,
    key: str = "consensus",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Write another level of a stored tree of clusters, at once and without the counts.

    Parameters
    ----------
    {clustered}
    n_clusters
        The level with this many clusters, at most `uns[key]["n_leaves"]`. Levels are nested.
    distinct
        Instead, every significant subtype: the coarsest clusters that contain no significant split.
    key_added
        The column of `obs`. By default `key`, then `"_"` and `n_clusters` or `"distinct"`. Pass `key` itself to make
        this the level that the plots and :func:`truecounts.get.cluster_tree` mark.
    {copy}

    Returns
    -------
    `None`, or the copy, with `obs[key_added]` and, for a consensus, `obs[key_added + "_confidence"]`.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> tc.tl.cut_clusters(adata, n_clusters=2)
    >>> list(adata.obs["consensus_2"].cat.categories)
    ['0', '1']
    """
    stored = StoredTree(adata, key)
    if (n_clusters is None) != bool(distinct):
        raise ValueError(f"Pass either `n_clusters` or `distinct=True`, not `{n_clusters=}` and `{distinct=}`.")
    if n_clusters is None:
        if np.isnan(stored.pvalues).any():
            raise ValueError(
                f"`key={key!r}` was computed from imputed values, so its splits have no p-values. Cluster the counts."
            )
        leaf_clusters = stored.tree.cut(stored.is_significant)
    elif check_integer(n_clusters, "n_clusters") > stored.tree.n_leaves:
        raise ValueError(
            f"`n_clusters={n_clusters}` is more than the tree's {stored.tree.n_leaves} leaves. Run "
            f"`tc.tl.consensus_cluster(adata, n_clusters={n_clusters})`, which splits them further."
        )
    else:
        leaf_clusters = stored.tree.cut_into(n_clusters)
    name = key_added or f"{key}_{n_clusters or 'distinct'}"
    check_writable(adata, name, "clustering", copy=copy)
    runs = to_dense(adata.obsm[f"{key}_runs"]) if f"{key}_runs" in adata.obsm else None
    obs = make_level_columns(name, leaf_clusters, stored.record, runs)
    return write_derived_columns(adata, key, obs, copy=copy)


@fill_docstring()
def test_clusters(
    adata: AnnData,
    groupby: ColumnKeys,
    *,
    batch_key: ColumnKeys | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Merge clusters, such as Leiden's, until a dip in density separates each from its neighbors.

    The test allows for the clusters having been found in the same data. A cut through a continuum is merged, although
    its ends may well differ.

    Parameters
    ----------
    {counts}
    groupby
        The column of `obs` with the clusters.
    batch_key
        Columns of `obs` with the batches, which are aligned before the test.
    {source}
    mask_var
        Use these genes only: booleans, or the name of such a column of `var`.
    key_added
        The name of the results: by default `groupby + "_tested"`.
    {rng}
    {copy}

    Returns
    -------
    `None`, or the copy. `obs[key_added]` has the merged clusters, named by their parts joined with `"+"`.
    `uns[key_added]` has their tree, for :func:`truecounts.get.cluster_tree` and :func:`truecounts.pl.cluster_tree`.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, coexpression=False, rng=0)
    >>> adata.obs["given"] = adata.obs["group"].astype(str) + ["a", "b"] * 150
    >>> tc.tl.test_clusters(adata, "given")
    >>> list(adata.obs["given_tested"].cat.categories)
    ['group1a+group1b', 'group2a+group2b', 'group3a+group3b']
    """
    groupby = describe_columns(groupby)
    batch_key = describe_columns(batch_key)
    key = key_added or "_".join([*to_name_list(groupby), "tested"])
    check_writable(adata, key, "clustering", copy=copy)
    labels, names = read_labels(adata, groupby)
    check_label_count(len(names), "groupby")
    batches = read_batches(adata, batch_key)
    counts = read_counts(adata, layer, use_raw, input_scale)
    gene_mask = read_mask(adata, mask_var)
    genes = None if gene_mask is None else np.sort(counts.source.columns[gene_mask])

    merged, markers = merge_given_clusters(counts, labels, make_rng(rng), genes=genes, batches=batches)

    params = {"method": "tested", "groupby": groupby, "batch_key": batch_key, **counts.params, "rng": describe_rng(rng)}
    record = make_tested_record(key, params, merged, markers, counts, labels=labels, names=names)
    merged_names = pd.Series(names).groupby(merged.tree.cut_into(merged.n_distinct)).transform("+".join)
    logger.info(f"test_clusters: {counts}; {merged.n_distinct} of {len(names)} clusters are distinct, in obs[{key!r}]")
    column = pd.Categorical(merged_names, merged_names.unique())[labels]
    return write_record(adata, record, copy=copy, obs={key: column})


test_clusters.__test__ = False  # type: ignore[attr-defined]  # Otherwise pytest collects it wherever it is imported.
