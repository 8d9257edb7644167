"""Consensus clustering."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._cluster.node import ROOT_SIZE
from truecounts._cluster.pipeline import Clustering, cluster_counts, cluster_embedding
from truecounts._cluster.stored_tree import Restriction, make_consensus_record, make_level_columns
from truecounts._cluster.unimodality_test import SIGNIFICANCE_LEVEL
from truecounts._io import (
    ColumnKeys,
    CountMatrix,
    Record,
    check_writable,
    describe_columns,
    read_batches,
    read_counts,
    read_embedding,
    read_mask,
    write_record,
)
from truecounts._pblr.clustering import MAX_CELLS, check_cell_count, cluster_by_snn, run_pblr_clustering
from truecounts._pblr.input import describe_genes
from truecounts._utils import (
    Seed,
    check_choice,
    check_integer,
    describe_rng,
    fill_docstring,
    logger,
    make_rng,
    reject_unused_options,
)


@fill_docstring()
def consensus_cluster(
    adata: AnnData,
    *,
    n_clusters: int | None = None,
    method: Literal["ensemble", "nmf", "snn"] = "ensemble",
    batch_key: ColumnKeys | None = None,
    restrict_to: tuple[str, Sequence[str]] | None = None,
    use_rep: str | None = None,
    variable_genes: np.ndarray | str = "fano",
    normalize_depth: bool = False,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
    key_added: str = "consensus",
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Cluster cells by the consensus of many partitions.

    The default method combines Leiden partitions of several representations of the counts, tests each split for a dip
    in density, and repeats that within each cluster on the cluster's own variable genes. It writes the level of the
    main cell types, which is one cluster if there is no structure. :func:`cut_clusters` gives the subtypes and all
    other levels. `method="nmf"` and `"snn"` are the algorithms of PBLR (Zhang and Zhang, 2021).

    Parameters
    ----------
    {counts}
    n_clusters
        The level with this many clusters; beyond the leaves, those are split further. By default it is found;
        for `"nmf"`, by the default method.
    method
        `"ensemble"`; the paper's `"nmf"`, a consensus of symmetric and incomplete factorizations; or its
        fast variant `"snn"`, a consensus of communities among shared neighbors.
    batch_key
        Columns of `obs` with donors, treatments or protocols that are not to split a type.
    restrict_to
        A column of `obs` and some of its labels, as in `sc.tl.leiden`. Only those cells are clustered, on their own
        variable genes, and the others keep their labels. The default `key_added` is then `"consensus_R"`.
    use_rep
        Cluster this entry of `obsm`, such as a batch-integrated embedding, instead of the counts. Not for `"nmf"`.
    variable_genes
        For `"nmf"` and `"snn"`, the genes to cluster on: `"fano"`, `"gini"` (for rare types), booleans,
        or the name of such a column of `var`.
    normalize_depth
        For `"nmf"` and `"snn"`, scale the cells to the median depth before selecting genes and taking logarithms.
    {source}
    mask_var
        Choose informative genes among these only: booleans, or the name of such a column of `var`.
    {key_added}
    {rng}
    {copy}

    Returns
    -------
    `None`, or the copy, with these fields:

    `obs[key_added]`
        The cluster, `"0"` being the largest.
    `obs[key_added + "_confidence"]`
        The probability that the cell belongs to that cluster and not to another. For `"nmf"` and `"snn"`, how often
        the runs put it with its own cluster, minus how often with the closest other.
    `obsm["X_" + key_added]`
        The embedding that was clustered, without batches, for `sc.pp.neighbors(use_rep=...)`.
    `obsm[key_added + "_runs"]`
        Each cell's label in each of the partitions.
    `var[key_added + "_selected"]`
        For `"nmf"` and `"snn"`, the genes that were used.
    `uns[key_added]`
        `params`, `n_leaves`, the `tree` that :func:`truecounts.get.cluster_tree` reads, and the evidence for the
        default level: `structure_ratio`, `merge_heights` and `cut_height`.
        For `"nmf"` instead `cophenetic`, the coefficients of `symnmf` and `inmf`, and the `winner`: one of those,
        or `"mean"`. For `"snn"`, the consensus matrix's leading `singular_values`.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, coexpression=False, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> list(adata.obs["consensus"].cat.categories)
    ['0', '1', '2']
    """
    check_choice(method, ["ensemble", *MAX_CELLS], "method")
    if restrict_to is not None and key_added == "consensus":
        key_added = "consensus_R"
    check_writable(adata, key_added, "clustering", copy=copy)
    if n_clusters is not None:
        n_clusters = check_integer(n_clusters, "n_clusters")
    pblr_options = {"variable_genes": describe_genes(variable_genes) != "fano", "normalize_depth": normalize_depth}
    if method == "ensemble":
        reject_unused_options(method, **pblr_options)
    else:
        reject_unused_options(
            method,
            use_rep=method == "nmf" and use_rep is not None,
            batch_key=batch_key is not None,
            restrict_to=restrict_to is not None,
        )
        check_cell_count(method, adata.n_obs, n_clusters)
    generator = make_rng(rng)
    params: dict[str, Any] = {
        "n_clusters": n_clusters,
        "method": method,
        "rng": describe_rng(rng),
        "batch_key": describe_columns(batch_key),
    }

    source: CountMatrix | np.ndarray
    genes = None
    if use_rep is None:
        source = read_counts(adata, layer, use_raw, input_scale, allow_imputed=True)
        if (gene_mask := read_mask(adata, mask_var)) is not None:
            genes = np.sort(source.source.columns[gene_mask])
        params |= source.params
    elif layer is not None or use_raw or mask_var is not None or any(pblr_options.values()):
        raise ValueError(
            f"`use_rep={use_rep!r}` replaces the counts, so `layer`, `use_raw`, `mask_var`, `variable_genes` and "
            "`normalize_depth` cannot be used with it."
        )
    else:
        source = read_embedding(adata, use_rep)
        params["use_rep"] = use_rep

    embedding = None
    is_selected = None
    subtypes_note = ""
    if method == "ensemble":
        restriction = Restriction.from_argument(adata, restrict_to)
        params["restrict_to"] = restrict_to and restrict_to[0]
        clustering = _run_default_method(adata, source, genes, restriction, params, generator)
        counts = source if isinstance(source, CountMatrix) else None
        record = make_consensus_record(key_added, params, clustering, counts, restriction)
        leaf_clusters = clustering.tree.cut_into(n_clusters or clustering.n_default_clusters)
        runs = clustering.runs
        embedding = clustering.embedding
        if counts is None or not counts.is_imputed:
            n_distinct = len(np.unique(clustering.tree.cut(clustering.pvalues < SIGNIFICANCE_LEVEL)))
            subtypes_note = f"; with `tc.tl.cut_clusters(distinct=True)`: {n_distinct}"
    else:
        if isinstance(source, CountMatrix):
            (labels, runs, evidence), selected_genes = run_pblr_clustering(
                source,
                method,
                generator,
                n_clusters=n_clusters,
                candidate_genes=genes,
                variable_genes=variable_genes,
                normalize_depth=normalize_depth,
            )
            is_selected = np.isin(source.source.columns, selected_genes)
            params |= {"variable_genes": describe_genes(variable_genes), "normalize_depth": bool(normalize_depth)}
        else:
            labels, runs, evidence = cluster_by_snn(source, n_clusters, generator)
        record = Record("clustering", key_added, params, evidence, {"leaf": labels})
        leaf_clusters = np.arange(labels.max() + 1)

    obs = make_level_columns(key_added, leaf_clusters, record, runs)
    input_name = f"obsm[{use_rep!r}]" if use_rep else source
    n_labels = len(pd.unique(obs[key_added]))
    logger.info(f"consensus_cluster: {input_name}; clusters: {n_labels}, in obs[{key_added!r}]{subtypes_note}")
    obsm = {f"{key_added}_runs": runs, f"X_{key_added}": embedding}
    return write_record(adata, record, copy=copy, obs=obs, obsm=obsm, var={f"{key_added}_selected": is_selected})


def _run_default_method(
    adata: AnnData,
    source: CountMatrix | np.ndarray,
    genes: np.ndarray | None,
    restriction: Restriction,
    params: Mapping[str, Any],
    rng: np.random.Generator,
) -> Clustering:
    batches = read_batches(adata, params["batch_key"])
    min_leaves = params["n_clusters"] or 1
    max_clusters = min(restriction.cell_mask.sum(), ROOT_SIZE.max_fit_cells)
    if min_leaves > max_clusters:
        raise ValueError(
            f"`n_clusters={min_leaves}` is more than the {max_clusters:,} cells that are clustered. Ask for fewer."
        )
    mask = restriction.cell_mask
    if isinstance(source, CountMatrix):
        return cluster_counts(source, rng, genes=genes, batches=batches, cell_mask=mask, min_leaves=min_leaves)
    return cluster_embedding(source, rng, batches=batches, cell_mask=mask, min_leaves=min_leaves)
