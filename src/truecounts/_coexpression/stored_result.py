"""Writing and reading of the result of `tl.coexpression`."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._io import Record, read_column, read_record, write_record
from truecounts._stats import make_csr, materialize, to_dense

from .inputs import CoexpressionInput, InputOptions
from .pairwise import Correlations


def _expand_to_all_genes(values: np.ndarray, is_variable: np.ndarray, is_tested: np.ndarray) -> sparse.csr_array:
    """Return `values[is_variable][:, is_variable]` as the rows and columns `is_tested` of a sparse square matrix."""
    if not is_variable.all():
        values = values[np.ix_(is_variable, is_variable)]
    indices = np.tile(np.flatnonzero(is_tested).astype(np.int32), len(values))
    indptr = np.append(0, np.cumsum(is_tested)) * len(values)
    return make_csr(values.ravel(), indices, indptr, (len(is_tested), len(is_tested)))


def write_coexpression(
    adata: AnnData, key: str, data: CoexpressionInput, genes: np.ndarray, correlations: Correlations, *, copy: bool
) -> AnnData | None:
    """Store the correlations among the genes that vary, in place or in a copy that is returned.

    Parameters
    ----------
    adata, key, copy
        The object, `key_added` and `copy` of `tl.coexpression`.
    data
        The input that `correlations` were estimated from.
    genes
        The index into `adata.var` of each row of `correlations`, in increasing order.
    correlations
        The estimates. The diagonals of their matrices are overwritten.
    """
    is_tested = np.zeros(adata.n_vars, bool)
    is_tested[genes[correlations.is_variable]] = True
    sparse_type = data.source.open_matrix().sparse_type
    varp = {}
    for name, values, diagonal in [
        (key, correlations.estimates, 1),
        (f"{key}_errors", correlations.standard_errors, 0),
        (f"{key}_zscores", correlations.zscores, 0),
    ]:
        if values is not None:
            np.fill_diagonal(values, diagonal)
            varp[name] = sparse_type(_expand_to_all_genes(values, correlations.is_variable, is_tested))

    cell_mask = data.groups >= 0
    inferred_scale = None if data.counts is None else data.counts.scale.name
    entries = {"n_cells": int(cell_mask.sum()), "scale_given": data.options.input_scale}
    if correlations.n_effective_cells is not None:
        entries["n_effective_cells"] = correlations.n_effective_cells
    record = Record(
        "coexpression",
        key,
        params=data.options.to_dict() | {"genes": data.gene_rule, "input_scale": inferred_scale},
        values=entries,
        cell_arrays={"used": cell_mask},
        gene_arrays={"tested": is_tested},
    )
    return write_record(adata, record, copy=copy, var={f"{key}_tested": is_tested}, varp=varp)


class StoredCoexpression:
    """The result under `key`, for the cells and genes that `adata` still has.

    Genes are given as indices into `adata.var`, and the matrices among them are returned as dense arrays.
    """

    def __init__(self, adata: AnnData, key: str) -> None:
        self.adata = adata
        self.key = key
        self.record = read_record(adata, key, "coexpression", var=f"{key}_tested", varp=key)
        self.tested_genes = np.flatnonzero(read_column(adata, "var", f"{key}_tested", "key").to_numpy(bool))
        self.n_effective_cells: float | None = self.record.values.get("n_effective_cells")  # As in `Correlations`.
        self.has_zscores = f"{key}_zscores" in adata.varp
        self.has_standard_errors = f"{key}_errors" in adata.varp

    def get_options(self) -> InputOptions:
        """Return the options of the call that stored the result. Format 1 records do not contain them all."""
        return InputOptions.from_dict({**self.record.params, "input_scale": self.record.values["scale_given"]})

    def read_correlations(self, genes: np.ndarray) -> np.ndarray:
        """Return the correlations among `genes`."""
        return self._read_matrix(self.key, genes)

    def read_zscores(self, genes: np.ndarray) -> np.ndarray:
        """Return the z-scores among `genes`, if `has_zscores`."""
        return self._read_matrix(f"{self.key}_zscores", genes)

    def read_standard_errors(self, genes: np.ndarray) -> np.ndarray:
        """Return the standard errors among `genes`, if `has_standard_errors`."""
        return self._read_matrix(f"{self.key}_errors", genes)

    def _read_matrix(self, name: str, genes: np.ndarray) -> np.ndarray:
        return to_dense(sparse.csr_array(materialize(self.adata.varp[name]))[genes][:, genes])
