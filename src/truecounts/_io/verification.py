"""Recognize the input and the result of an imputation from a small stored block of both.

The block identifies them after they were subset, renamed or moved to another matrix of the object. A record stores the
block under `values["witnesses"]`, and each cell's row in it, or -1, under `cell_arrays["witness"]`.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from truecounts._stats import select_evenly_spaced, select_top_k

from .records import Record, find_record_keys, read_gene_arrays, read_record
from .scale_factors import MAX_LOG_VALUE
from .source import MatrixSource, match_names

# The block is large enough that most subsets of the object retain a part of it.
_N_BLOCK_CELLS = 256
_N_BLOCK_GENES = 64
_N_CANDIDATE_GENES = 2000  # The genes of the block are among this many with the highest totals.

_RTOL = 2e-3  # Accepts a cast to float16.
_ATOL = 1e-6
_MAX_MISMATCH_FRACTION = 0.01  # Rounding may move a value across a threshold.

# Another measurement of the same cells is nonzero at some of the imputed zeros too, but not at nearly all of them.
_MIN_IMPUTED_ZEROS = 3
_MIN_FILLED_FRACTION = 0.98


def select_verification_block(
    probe_indices: np.ndarray, gene_totals: np.ndarray, estimated_columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select the cells and genes of a verification block.

    Parameters
    ----------
    probe_indices
        The cells from which to select.
    gene_totals
        Array of shape `(n_genes,)`: each gene's total count.
    estimated_columns
        The indices of the genes that are imputed.

    Returns
    -------
    Indices into `probe_indices`, and the indices of highly expressed genes. Equally many genes are selected among all
    expressed genes and among `estimated_columns`.
    """

    def select_genes(candidates: np.ndarray) -> np.ndarray:
        top_genes = candidates[select_top_k(gene_totals[candidates], _N_CANDIDATE_GENES)]
        return select_evenly_spaced(top_genes, _N_BLOCK_GENES)

    rows = select_evenly_spaced(np.arange(len(probe_indices)), _N_BLOCK_CELLS)
    return rows, np.union1d(select_genes(np.flatnonzero(gene_totals)), select_genes(estimated_columns))


def get_input_columns(record: Record, source: MatrixSource) -> np.ndarray:
    """Return for each gene of `source` its column in the input of `record`, or -1, even if the gene was renamed."""
    source_arrays = read_gene_arrays(source.owner, source.adata, record.key)
    if source_arrays is not None:
        return source_arrays["column"]
    input_columns = match_names(source.owner.var_names, pd.Index(record.values["input"]["var_names"]))
    adata_arrays = read_gene_arrays(source.adata, source.adata, record.key) if source.use_raw else None
    if adata_arrays is None:
        return input_columns
    # A gene of `.raw` that has been renamed is identified through the gene of `adata` with the same name.
    adata_columns = match_names(source.owner.var_names, source.adata.var_names)
    is_renamed = (input_columns < 0) & (adata_columns >= 0)
    return np.where(is_renamed, adata_arrays["column"][adata_columns], input_columns)


def locate_input_columns(record: Record, source: MatrixSource, columns: np.ndarray) -> np.ndarray:
    """Return the column of `source`, or -1, for each of these `columns` of the input of `record`."""
    input_columns = get_input_columns(record, source)
    # The extra last element absorbs the genes whose input column is -1.
    source_columns = np.full(len(record.values["input"]["var_names"]) + 1, -1)
    source_columns[input_columns] = np.arange(len(input_columns))
    return source_columns[columns]


class VerificationBlock(NamedTuple):
    """The part of a stored verification block whose cells and genes are still in a matrix."""

    cells: np.ndarray  # Row indices in the matrix.
    columns: np.ndarray  # Column indices in the matrix.
    observed: np.ndarray  # The input of the imputation, of shape `(len(cells), len(columns))`.
    estimated: np.ndarray  # The result of the imputation, of the same shape.

    @classmethod
    def from_record(cls, record: Record, source: MatrixSource, max_genes: int | None = None) -> "VerificationBlock":
        """Return the part of the block of `record` that is in `source`, limited to the `max_genes` most detected."""
        stored = record.values["witnesses"]
        block_rows = record.cell_arrays["witness"]
        cells = np.flatnonzero(block_rows >= 0)
        observed = stored["observed"][block_rows[cells]]
        estimated = stored["estimated"][block_rows[cells]]
        source_columns = locate_input_columns(record, source, stored["columns"])
        genes = np.flatnonzero(source_columns >= 0)
        if max_genes:
            # A gene that the imputation changed counts as one more detection.
            priorities = (observed > 0).sum(axis=0) + (observed != estimated).any(axis=0)
            genes = genes[select_top_k(priorities[genes], max_genes)]
        return cls(cells, source_columns[genes], observed[:, genes], estimated[:, genes])

    def read(self, source: MatrixSource) -> np.ndarray:
        """Return the current values of `source` for the cells and columns of the block."""
        if not self.observed.size:
            return self.observed
        return source.open_matrix().take(self.cells, self.columns).toarray()


def values_match(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether nearly all values are equal up to rounding."""
    n_mismatches = np.sum(~np.isclose(actual, expected, rtol=_RTOL, atol=_ATOL))
    return bool(n_mismatches <= _MAX_MISMATCH_FRACTION * np.count_nonzero(expected))


def _detect_copied_result(source: MatrixSource, key: str) -> str | None:
    """Return the scale of `source` if it is a possibly transformed copy of the imputed layer `key`, or else None."""
    try:
        record = read_record(source.adata, key, "imputation", check_genes=False)
    except ValueError:  # The record belongs to other cells, and so is no evidence.
        return None
    if "witnesses" not in record.values:
        return None
    block = VerificationBlock.from_record(record, source)
    current = block.read(source)
    is_imputed_zero = (block.observed == 0) & (block.estimated > 0)
    if is_imputed_zero.sum() < _MIN_IMPUTED_ZEROS or (current[is_imputed_zero] > 0).mean() <= _MIN_FILLED_FRACTION:
        return None
    if values_match(current, block.estimated):
        return str(record.params["input_scale"])
    is_log_transformed = "log1p" in source.adata.uns and current.max() < MAX_LOG_VALUE
    return "log1p" if is_log_transformed else "linear"


def detect_imputed_scale(source: MatrixSource, *, is_integer: bool) -> str | None:
    """Return the `input_scale` of `source` if it contains the result of an imputation, and otherwise None.

    A copy of an imputed layer is detected even if it was normalized or log-transformed. `is_integer` states that all
    values of `source` are integers, which rules out such a copy.
    """
    for key in find_record_keys(source.adata, "imputation"):
        if source.layer == key:
            return str(source.adata.uns[key].get("params", {}).get("input_scale", "linear"))
        scale_name = None if is_integer else _detect_copied_result(source, key)
        if scale_name is not None:
            return scale_name
    return None
