"""Resolve `layer` and `use_raw` to a matrix of an AnnData and to its genes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData, Raw

from truecounts._utils.types import MatrixContainer

from .annotations import check_adata, get_optional_column
from .block_matrix import BlockMatrix
from .records import find_record_keys

# The lowercase values of `var["feature_types"]` that denote genes, in Cell Ranger and in other pipelines.
_GENE_FEATURE_TYPES = {"gene expression", "gex", "rna"}


def _get_layer_names(adata: AnnData) -> list[str]:
    """Return the names of the layers, without `X`, which anndata 0.13 and later list as `None`."""
    return [name for name in adata.layers if name is not None]


def describe_alternatives(adata: AnnData, *, exclude: "MatrixSource | None" = None) -> str:
    """Return a sentence for an error message that lists the matrices, other than `exclude`, that may contain counts."""
    excluded_layers = set(find_record_keys(adata, "imputation"))
    if exclude is not None and exclude.layer is not None:
        excluded_layers.add(exclude.layer)
    layers = [name for name in _get_layer_names(adata) if name not in excluded_layers]
    options = []
    if layers:
        options.append(f"`layer=` one of {layers}")
    if adata.raw is not None and (exclude is None or not exclude.use_raw):
        options.append("`use_raw=True`")
    if exclude is not None and exclude.name != "X" and adata.X is not None:
        options.append("`X`, the default")
    if not options:
        return "Start again from the raw counts."
    return f"Select the raw counts with {' or '.join(options)}."


def match_names(names: pd.Index, reference: pd.Index) -> np.ndarray:
    """Return the index of each name in `reference`, or -1 if it is missing or duplicated there.

    Identical indexes are matched by position, even if they contain duplicates.
    """
    if names.equals(reference):
        return np.arange(len(names))
    unique_indices = np.flatnonzero(~reference.duplicated(keep=False))
    # `get_indexer` returns -1 for a missing name, which selects the appended -1.
    return np.append(unique_indices, -1)[reference[unique_indices].get_indexer(names)]


@dataclass(frozen=True)
class MatrixSource:
    """A validated reference to `X`, a layer or `.raw.X` of an AnnData."""

    adata: AnnData
    layer: str | None = None
    use_raw: bool | None = False

    def __post_init__(self) -> None:
        adata = check_adata(self.adata)
        if 0 in adata.shape:
            raise ValueError(
                f"`adata` is empty: {adata.n_obs} cells x {adata.n_vars} genes. Check the preceding filters."
            )
        if self.use_raw and self.layer is not None:
            raise ValueError(f"`layer={self.layer!r}` and `use_raw=True` select different matrices. Pass only one.")
        if self.use_raw and adata.raw is None:
            raise ValueError(f"`use_raw=True`, but `adata.raw` is not set. {describe_alternatives(adata)}")
        if self.layer is not None and self.layer not in _get_layer_names(adata):
            raise KeyError(f"There is no layer {self.layer!r} in `adata.layers`. {describe_alternatives(adata)}")
        if self.container is None:
            raise ValueError(f"`adata.X` is None. {describe_alternatives(adata)}")

    @classmethod
    def list_all(cls, adata: AnnData) -> list["MatrixSource"]:
        """Return a source for each matrix of `adata`: `X`, then `.raw.X`, then the layers."""
        sources = []
        if adata.X is not None:
            sources.append(cls(adata))
        if adata.raw is not None:
            sources.append(cls(adata, use_raw=True))
        return sources + [cls(adata, layer) for layer in _get_layer_names(adata)]

    @property
    def name(self) -> str:
        """The name of the matrix in messages."""
        if self.use_raw:
            return "raw.X"
        return "X" if self.layer is None else f"layers[{self.layer!r}]"

    @property
    def owner(self) -> AnnData | Raw:
        """The object whose `var`, `var_names` and `varm` describe the columns of the matrix."""
        return self.adata.raw if self.use_raw else self.adata

    @cached_property
    def container(self) -> MatrixContainer:
        """The matrix as the AnnData stores it."""
        return self.owner.X if self.layer is None else self.adata.layers[self.layer]

    @cached_property
    def is_gene(self) -> np.ndarray:
        """A mask over the columns that is false for antibodies, hashtags, guides and other features.

        It is true throughout if `var["feature_types"]` marks no feature as a gene.
        """
        var = self.owner.var
        feature_types = get_optional_column(var, "feature_types")
        if feature_types is None:
            return np.ones(len(var.index), bool)
        has_gene_type = feature_types.astype(str).str.lower().isin(_GENE_FEATURE_TYPES).to_numpy(bool)
        if not has_gene_type.any():
            return np.ones(len(var.index), bool)
        return has_gene_type | feature_types.isna().to_numpy()

    @cached_property
    def columns(self) -> np.ndarray:
        """The column of the matrix for each gene of `adata`. `.raw` may have more genes than `adata`."""
        columns = match_names(self.adata.var_names, self.owner.var_names)
        if (columns < 0).any():
            raise ValueError(
                f"`adata.var_names` such as {self.adata.var_names[columns < 0][0]!r} are missing from `adata.raw`, or "
                "duplicated there. Pass `adata.raw.to_adata()` instead."
            )
        return columns

    def open_matrix(self, *, genes_only: bool = False, dtype: type | None = None) -> BlockMatrix:
        """Return a block reader for the matrix. With `genes_only`, the other features are read as zeros."""
        return BlockMatrix(self.container, self.name, dtype, self.is_gene if genes_only else None)
