"""The record of a tree of clusters, the `obs` columns of one of its levels, and its reader."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from scipy import sparse

from truecounts._io import CountMatrix, Record, get_optional_column, read_labels, read_record, to_name_list
from truecounts._io.records import read_gene_arrays
from truecounts._stats import relabel_by_size

from .consensus import compute_coassociation_margin
from .pipeline import Clustering
from .split_tests import MergedClusters
from .tree import Tree
from .unimodality_test import SIGNIFICANCE_LEVEL


class Restriction(NamedTuple):
    """The cells that `restrict_to` selects, and the entries of the record that label the other cells."""

    cell_mask: np.ndarray
    values: dict[str, Any]
    cell_arrays: dict[str, np.ndarray]

    @classmethod
    def from_argument(cls, adata: AnnData, restrict_to: tuple[str, object] | None) -> Self:
        """Validate and read `restrict_to`."""
        if restrict_to is None:
            return cls(np.ones(adata.n_obs, bool), {}, {})
        if isinstance(restrict_to, str) or len(restrict_to) != 2:
            raise ValueError(
                "`restrict_to` must be a column of `obs` and some of its labels, such as ('leiden', ['0', '3']), not "
                f"{restrict_to!r}."
            )
        column, selection = restrict_to
        codes, names = read_labels(adata, column, "restrict_to")
        requested = [str(name) for name in to_name_list(selection)]
        if not requested or not set(requested) <= set(names):
            raise ValueError(f"`restrict_to` names {requested}, but obs[{column!r}] has the labels {names}.")
        values = {"prefix": "-".join(requested) + ",", "outside": np.array(names, object)}
        return cls(np.isin(names, requested)[codes], values, {"outside": codes})


def _encode_markers(markers: np.ndarray, counts: CountMatrix) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the markers' entries of the stored tree, and the gene array that follows them through renaming."""
    columns, codes = np.unique(np.append(-1, markers), return_inverse=True)
    names = np.append("", counts.var_names[columns[1:]]).astype(object)
    gene_codes = pd.Index(columns).get_indexer(counts.source.columns).clip(min=0)
    return {"markers": codes[1:].reshape(markers.shape), "marker_names": names}, {"marker": gene_codes}


def make_consensus_record(
    key: str, params: Mapping[str, Any], clustering: Clustering, counts: CountMatrix | None, restriction: Restriction
) -> Record:
    """Return the record of the default method. `counts` is None if an embedding was clustered."""
    tree = clustering.tree
    entry = tree.to_dict() | {"pvalues": clustering.pvalues, "support": clustering.support}
    gene_arrays: dict[str, np.ndarray] = {}
    if counts is not None and clustering.markers is not None:
        marker_entries, gene_arrays = _encode_markers(clustering.markers, counts)
        entry |= marker_entries
        if counts.is_imputed:  # Imputed cells are not independent.
            entry["pvalues"] = np.full(len(tree.merges), np.nan)
    values = restriction.values | {
        "structure_ratio": clustering.structure_ratio,
        "noise_ratio": clustering.noise_ratio,
        "cut_height": tree.heights[: tree.n_leaves - clustering.n_default_clusters].max(initial=0),
        "merge_heights": tree.heights[::-1].copy(),
        "n_leaves": tree.n_leaves,
        "tree": entry,
    }
    cell_arrays = restriction.cell_arrays | {
        "leaf": np.where(restriction.cell_mask, clustering.assignment.leaves, -1),
        "alternative_leaves": clustering.assignment.alternatives,
        "alternative_probabilities": clustering.assignment.probabilities,
    }
    return Record("clustering", key, params, values, cell_arrays, gene_arrays)


def make_tested_record(
    key: str,
    params: Mapping[str, Any],
    merged: MergedClusters,
    markers: np.ndarray,
    counts: CountMatrix,
    *,
    labels: np.ndarray,
    names: list[str],
) -> Record:
    """Return the record of `tl.test_clusters`, whose leaves are the given `labels` with their `names`."""
    marker_entries, gene_arrays = _encode_markers(markers, counts)
    entry = merged.tree.to_dict() | {"pvalues": merged.pvalues} | marker_entries
    values = {"leaf_names": np.array(names, object), "n_leaves": merged.tree.n_leaves, "tree": entry}
    return Record("clustering", key, params, values, {"leaf": labels}, gene_arrays)


def _name_clusters(labels: np.ndarray, record: Record) -> pd.Categorical:
    """Name the clusters as scanpy does. Cells outside `restrict_to` keep their labels, and the others get a prefix."""
    is_inside = record.cell_arrays["leaf"] >= 0
    outside_names = list(record.values.get("outside", []))
    codes = np.zeros(len(labels), int) if is_inside.all() else record.cell_arrays["outside"].copy()
    codes[is_inside] = len(outside_names) + relabel_by_size(labels[is_inside])
    prefix = record.values.get("prefix", "")
    names = outside_names + [f"{prefix}{label}" for label in range(codes.max() + 1 - len(outside_names))]
    return pd.Categorical.from_codes(codes, names).reorder_categories(natsorted(names)).remove_unused_categories()


def make_level_columns(
    name: str, leaf_clusters: np.ndarray, record: Record, runs: np.ndarray | None
) -> dict[str, pd.Categorical | np.ndarray]:
    """Return the labels and their confidence for `obs`, given the cluster of each leaf.

    The confidence is the probability that the cell belongs to no other cluster. A record without probabilities has the
    margin of co-association among `runs` instead, or no confidence if there are none.
    """
    arrays = record.cell_arrays
    labels = leaf_clusters[arrays["leaf"]]
    is_inside = arrays["leaf"] >= 0
    columns: dict[str, pd.Categorical | np.ndarray] = {name: _name_clusters(labels, record)}
    confidence = np.full(len(labels), np.nan, np.float32)
    if "alternative_leaves" in arrays:
        is_other_cluster = leaf_clusters[arrays["alternative_leaves"]] != labels[:, None]
        confidence[is_inside] = 1 - np.vecdot(arrays["alternative_probabilities"], is_other_cluster)[is_inside].clip(
            0, 1
        )
    elif runs is None:
        return columns
    elif is_inside.any():
        confidence[is_inside] = compute_coassociation_margin(runs[is_inside], relabel_by_size(labels[is_inside]))
    return columns | {f"{name}_confidence": confidence}


class StoredTree:
    """The tree under a key, for the cells that the object still has."""

    def __init__(self, adata: AnnData, key: str) -> None:
        self.adata = adata
        self.key = key
        self.record = read_record(adata, key, "clustering", check_genes=False)
        self.record.require_current("the tree of clusters")
        if "tree" not in self.record.values:
            raise ValueError(
                f"`key={key!r}` is a result of method={self.record.params['method']!r}, which has no tree. "
                "Cluster with the default method."
            )
        self._entry = self.record.values["tree"]
        self.tree = Tree.from_dict(self._entry)
        self.leaves = self.record.cell_arrays["leaf"]
        self.leaf_sizes = np.bincount(self.leaves[self.leaves >= 0], minlength=self.tree.n_leaves)
        self.pvalues = np.asarray(self._entry["pvalues"])
        self.is_significant = self.pvalues < SIGNIFICANCE_LEVEL

    def get_leaf_clusters(self) -> list[str]:
        """Return each leaf's most frequent label in the current `obs[key]`, or "" if it has no cells."""
        codes, names = read_labels(self.adata, self.key, "key")
        is_inside = self.leaves >= 0
        entries = np.ones(is_inside.sum()), (self.leaves[is_inside], codes[is_inside])
        modes = sparse.csr_array(entries, (self.tree.n_leaves, len(names))).toarray().argmax(axis=1)
        return [names[code] if size else "" for code, size in zip(modes, self.leaf_sizes, strict=True)]

    def name_subtree(self, leaves: list[int], leaf_clusters: list[str]) -> str:
        """Return the clusters that `leaves` cover in whole or in part, or the given labels of a tested tree."""
        if "leaf_names" in self.record.values:
            return ", ".join(natsorted(self.record.values["leaf_names"][leaves]))
        n_leaves = Counter(leaf_clusters[leaf] for leaf in leaves if leaf_clusters[leaf])
        return ", ".join(
            name if n_leaves[name] == leaf_clusters.count(name) else f"part of {name}" for name in natsorted(n_leaves)
        )

    def get_support(self) -> np.ndarray:
        """Return the fraction of runs that separate the two subtrees of each merge."""
        return np.asarray(self._entry.get("support", np.full(len(self.pvalues), np.nan)))

    def get_markers(self, gene_symbols: str | None = None) -> list[list[list[str]]]:
        """Return the markers of both subtrees of each merge, by their current names or by `var[gene_symbols]`."""
        current_names = read_gene_symbols(self.adata, gene_symbols)
        if "markers" not in self._entry:
            return [[[], []] for _ in self.pvalues]
        names = np.array(self._entry["marker_names"], object)
        if (arrays := read_gene_arrays(self.adata, self.adata, self.key)) is not None:
            names[arrays["marker"]] = current_names
        return [[list(names[codes[codes > 0]]) for codes in pair] for pair in np.asarray(self._entry["markers"])]


def read_gene_symbols(adata: AnnData, gene_symbols: str | None) -> np.ndarray:
    """Return `var[gene_symbols]` as strings, with `var_names` where it is missing or if no column is given."""
    if gene_symbols is None:
        return adata.var_names.to_numpy(object)
    column = get_optional_column(adata.var, gene_symbols)
    if column is None:
        raise KeyError(
            f"`gene_symbols`: there is no column {gene_symbols!r} in `adata.var`. "
            f"Pass one of {list(adata.var.columns)}."
        )
    return np.where(column.isna(), adata.var_names, column.astype(str))
