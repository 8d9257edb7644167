"""The expression values and variable genes that PBLR's clustering and imputation take as input."""

from functools import partial
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._io.annotations import read_mask
from truecounts._io.count_matrix import CountMatrix
from truecounts._stats import broadcast_to_data, compute_size_factors, replace_data, take_columns
from truecounts._utils import require_memory

from .genes import GENE_SELECTORS

_LOG_10 = np.float32(np.log(10))
_SELECTION_BYTES_PER_NONZERO = 16  # A value and an index, in the matrix and in one copy.


def _scale_block(genes: np.ndarray | None, block: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    if genes is not None:
        block = take_columns(block, genes)
    return replace_data(block, block.data * broadcast_to_data(block, factors))


def _log_transform_block(genes: np.ndarray | None, block: sparse.csr_array, factors: np.ndarray) -> np.ndarray:
    return _scale_block(genes, block, factors).log1p().toarray() / _LOG_10


def to_counts(log_expression: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Invert `PBLRInput.read_log_expression`, given the cells' `factors`."""
    return np.expm1(log_expression * _LOG_10) / factors[:, None]


def describe_genes(variable_genes: object) -> str:
    """Return the value of `variable_genes` to store in `uns`."""
    return variable_genes if isinstance(variable_genes, str) else "mask"


class PBLRInput(NamedTuple):
    """The paper's expression matrix x, as `counts` multiplied by per-cell `factors`."""

    counts: CountMatrix
    factors: np.ndarray

    @classmethod
    def from_counts(cls, counts: CountMatrix, *, normalize_depth: bool = False) -> "PBLRInput":
        """Use counts as x, also if they were recovered from normalized data. Values such as RPKM keep their scale."""
        factors = counts.scale_factors if counts.scale.content == "continuous" else np.ones(counts.shape[0])
        if normalize_depth:
            factors = factors / compute_size_factors(counts.depth)
        return cls(counts, factors.astype(np.float32))

    def read_expression(self, genes: np.ndarray | None = None) -> sparse.csr_array:
        """Read the columns `genes` of x into memory."""
        return self.counts.stack(partial(_scale_block, genes), self.factors)

    def read_log_expression(self, genes: np.ndarray | None = None) -> np.ndarray:
        """Read the columns `genes` of log10(x + 1) into a dense float32 array."""
        return self.counts.stack(partial(_log_transform_block, genes), self.factors)

    def select_genes(
        self, adata: AnnData, variable_genes: str | np.ndarray, among: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a boolean mask of the variable genes over the columns of `counts`.

        Parameters
        ----------
        adata
            The object whose `var` a user-supplied mask refers to.
        variable_genes
            A key of `GENE_SELECTORS`, a boolean array of shape `(adata.n_vars,)`, or such a column of `adata.var`.
        among
            Indices of the candidate columns. By default all columns are candidates.
        """
        selected_mask = np.zeros(self.counts.shape[1], bool)
        if isinstance(variable_genes, str) and variable_genes in GENE_SELECTORS:
            require_memory(
                _SELECTION_BYTES_PER_NONZERO * self.counts.n_detected.sum(),
                f"Selecting genes with `variable_genes={variable_genes!r}`",
                "Pass a boolean mask as `variable_genes`, or use the default `method`.",
            )
            candidates = slice(None) if among is None else among
            selected_mask[candidates] = GENE_SELECTORS[variable_genes](self.read_expression(among))
            return selected_mask
        if variable_genes is None or (isinstance(variable_genes, str) and variable_genes not in adata.var):
            raise ValueError(
                f"`variable_genes` must be one of {list(GENE_SELECTORS)}, a boolean mask, or the name of a boolean "
                f"column of `adata.var`, not {variable_genes!r}."
            )
        columns = self.counts.source.columns[read_mask(adata, variable_genes, "variable_genes")]
        if among is not None:
            columns = np.intersect1d(columns, among)
        selected_mask[columns] = True
        return selected_mask
