"""Read a matrix of an AnnData as counts, whatever normalization was applied to it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts._stats import hash_rows, select_top_k, stack_rows, sum_rows
from truecounts._stats.depth import compute_fano_factors, compute_gene_weights, sum_depth_moments
from truecounts._utils.types import DenseOrCSRT

from .block_matrix import BlockMatrix, PerCell
from .scale_inference import InferredScale, infer_scale
from .scales import Scale, check_input_scale, get_log_scale_name
from .source import MatrixSource, describe_alternatives
from .verification import detect_imputed_scale

Result = TypeVar("Result")

_N_PROBE_CELLS = 400  # Enough to infer the scale.
_PROBE_CELLS_PER_DEEP_CELL = 20  # At least one probed cell in this many must detect an average number of genes.
_SAMPLED_CELLS_PER_FAILED_CELL = 100  # A second inference adds one failed cell for this many sampled cells.
_MAX_FLOAT32_INTEGER = 2**24  # float32 cannot represent all integers above this.
_MAX_VALUE = 1e15  # Squares and sums of larger values overflow float32.


@dataclass(frozen=True)
class CountMatrix:
    """A validated matrix whose blocks are read as float32 counts.

    `map`, `sum` and `stack` have the parameters of the methods of `BlockMatrix`.
    """

    source: MatrixSource
    matrix: BlockMatrix  # The values on the user's scale. Features other than genes are read as zeros.
    scale: Scale
    scale_factors: np.ndarray  # Each cell's linear value of one count.
    depth: np.ndarray  # Each cell's total count.
    n_detected: np.ndarray  # Each cell's number of detected genes.
    depth_moments: np.ndarray  # The result of `sum_depth_moments`.
    max_value: float  # On the user's scale.
    probe_indices: np.ndarray  # A small, evenly spaced sample of cells.
    probe_rows: sparse.csr_array  # The rows of `matrix` for `probe_indices`.
    row_hashes: np.ndarray  # Equal for cells with equal values.
    is_imputed: bool = False

    def __str__(self) -> str:
        return f"{self.source.name} read as {'imputed values' if self.is_imputed else self.scale}"

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cells and genes."""
        return self.matrix.shape

    @property
    def gene_totals(self) -> np.ndarray:
        """Each gene's total count."""
        return self.depth_moments[0]

    @property
    def gene_weights(self) -> np.ndarray:
        """Each gene's weight in the size factors: those of a block of counts are `block @ gene_weights`."""
        return compute_gene_weights(compute_fano_factors(self.depth_moments, int(np.count_nonzero(self.depth))))

    @property
    def var_names(self) -> pd.Index:
        """The names of the columns."""
        return self.source.owner.var_names

    @property
    def params(self) -> dict[str, Any]:
        """The location and scale of the input, for the parameters of a record."""
        return {"layer": self.source.layer, "use_raw": bool(self.source.use_raw), "input_scale": self.scale.name}

    def map(
        self,
        function: Callable[[sparse.csr_array, *PerCell], Result],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> list[Result]:
        """Return the results of `function` for all blocks, in order."""
        return self.matrix.map(self._wrap_function(function), self.scale_factors, *per_cell, description=description)

    def sum(
        self,
        function: Callable[[sparse.csr_array, *PerCell], Result],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> Result:
        """Return the sum of the results of `function` for all blocks."""
        return self.matrix.sum(self._wrap_function(function), self.scale_factors, *per_cell, description=description)

    def stack(
        self,
        function: Callable[[sparse.csr_array, *PerCell], DenseOrCSRT],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> DenseOrCSRT:
        """Return the dense or CSR results of `function`, stacked vertically."""
        return self.matrix.stack(self._wrap_function(function), self.scale_factors, *per_cell, description=description)

    def enlarge_blocks(self) -> "CountMatrix":
        """Return the same counts in large blocks, for a function with a high overhead for each call."""
        return replace(self, matrix=self.matrix.enlarge_blocks())

    def take(self, cells: np.ndarray | None = None) -> sparse.csr_array:
        """Return the counts of `cells` (sorted indices, by default all) as a new matrix in memory."""
        scale_factors = self.scale_factors if cells is None else self.scale_factors[cells]
        return self.scale.to_counts(self.matrix.take(cells), scale_factors)

    def take_integer_counts(self, cells: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
        """Return the result of `take` with non-integer counts rounded stochastically, which preserves the means."""
        counts = self.take(cells)
        if not self.scale.is_discrete:
            counts.data = np.floor(counts.data + rng.random(counts.nnz)).astype(np.float32)
            counts.eliminate_zeros()
        return counts

    def _wrap_function(
        self, function: Callable[[sparse.csr_array, *PerCell], Result]
    ) -> Callable[[sparse.csr_array, np.ndarray, *PerCell], Result]:
        """Return a picklable function of stored values and scale factors that applies `function` to their counts."""
        wrapped = partial(_apply_to_counts, function, self.scale)
        # mypy cannot match the signature of a `partial` with variadic type parameters.
        return cast("Callable[[sparse.csr_array, np.ndarray, *PerCell], Result]", wrapped)


def _apply_to_counts(
    function: Callable[..., Result], scale: Scale, block: sparse.csr_array, scale_factors: np.ndarray, *per_cell: object
) -> Result:
    return function(scale.to_counts(block, scale_factors), *per_cell)


@contextmanager
def _add_source_to_errors(source: MatrixSource) -> Iterator[None]:
    """Complete the message of a `ValueError` with the name of the matrix and the alternatives to it."""
    try:
        yield
    except ValueError as error:
        advice = describe_alternatives(source.adata, exclude=source)
        raise ValueError(f"Cannot read {source.name} as counts: {error} {advice}") from None


class _ValueSummary(NamedTuple):
    """The statistics of one block of stored values. The arrays have one element for each cell."""

    min_value: float
    max_value: float
    is_integer: bool
    probe_rows: sparse.csr_array
    n_detected: np.ndarray
    totals: np.ndarray
    row_hashes: np.ndarray


def _summarize_values(block: sparse.csr_array, is_probed: np.ndarray) -> tuple[np.ndarray, list[_ValueSummary]]:
    """Return the depth moments, which `BlockMatrix.sum` adds, and a one-element list, which it concatenates."""
    summary = _ValueSummary(
        min_value=block.data.min(initial=0),
        max_value=block.data.max(initial=0),
        is_integer=np.array_equal(block.data, np.rint(block.data)),
        probe_rows=block[is_probed],
        n_detected=np.diff(block.indptr),
        totals=sum_rows(block),
        row_hashes=hash_rows(block),
    )
    return sum_depth_moments(block, summary.totals), [summary]


def _check_value_range(min_value: float, max_value: float) -> None:
    if not np.isfinite([min_value, max_value]).all():
        raise ValueError("it contains NaN or infinite values.")
    if min_value < 0:
        raise ValueError(f"it contains negative values (down to {min_value:.3g}), as after scaling or regressing out.")
    if max_value > _MAX_VALUE:
        raise ValueError(f"its maximum of {max_value:.3g} exceeds the limit of {_MAX_VALUE:g}.")
    if max_value == 0:
        raise ValueError("it contains only zeros.")


def _scan_values(source: MatrixSource) -> CountMatrix:
    """Validate the matrix in one pass, and return it with its values interpreted as counts."""
    matrix = source.open_matrix(genes_only=True)
    n_cells = matrix.shape[0]
    is_probed = np.arange(n_cells) % math.ceil(n_cells / _N_PROBE_CELLS) == 0
    depth_moments, summaries = matrix.sum(_summarize_values, is_probed)
    # NumPy's reductions propagate NaN, unlike the built-in ones.
    min_value = float(np.min([summary.min_value for summary in summaries]))
    max_value = float(np.max([summary.max_value for summary in summaries]))
    with _add_source_to_errors(source):
        _check_value_range(min_value, max_value)
    is_integer = all(summary.is_integer for summary in summaries)
    return CountMatrix(
        source=source,
        matrix=matrix.to_float64() if max_value >= _MAX_FLOAT32_INTEGER else matrix,
        scale=Scale("counts", "whole" if is_integer else "fractional"),
        scale_factors=np.ones(n_cells),
        depth=np.concatenate([summary.totals for summary in summaries]),
        n_detected=np.concatenate([summary.n_detected for summary in summaries]),
        depth_moments=depth_moments,
        max_value=max_value,
        probe_indices=np.flatnonzero(is_probed),
        probe_rows=stack_rows([summary.probe_rows for summary in summaries]),
        row_hashes=np.concatenate([summary.row_hashes for summary in summaries]),
    )


class _CountSummary(NamedTuple):
    """The statistics of one block of recovered counts. The arrays have one element for each cell."""

    scale_factors: np.ndarray
    depth: np.ndarray
    has_failed: np.ndarray  # Whether integer counts were expected, and no scale factor yields them.


def _summarize_counts(inferred: InferredScale, block: sparse.csr_array) -> tuple[np.ndarray, list[_CountSummary]]:
    """Return the depth moments and a one-element list, as `_summarize_values` does."""
    fit = inferred.estimate_factors(block)
    counts = inferred.scale.to_counts(block, fit.scale_factors)
    summary = _CountSummary(fit.scale_factors, sum_rows(counts), np.isinf(fit.quantization_errors))
    return sum_depth_moments(counts, summary.depth), [summary]


def _apply_inferred_scale(
    scanned: CountMatrix, sample: sparse.csr_array, input_scale: str
) -> tuple[CountMatrix, np.ndarray]:
    """Infer the scale from `sample`, and return the matrix on it and the indices of the cells that contradict it."""
    uns = scanned.source.adata.uns
    log_hint = get_log_scale_name(float(uns["log1p"].get("base") or math.e)) if "log1p" in uns else None
    with _add_source_to_errors(scanned.source):
        inferred = infer_scale(sample, scanned.max_value, input_scale, log_hint)
    depth_moments, summaries = scanned.matrix.sum(partial(_summarize_counts, inferred))
    scale_factors = np.concatenate([summary.scale_factors for summary in summaries])
    depth = np.concatenate([summary.depth for summary in summaries])
    has_failed = np.concatenate([summary.has_failed for summary in summaries])
    scale_factors[depth == 0] = np.median(scale_factors[depth > 0])
    counts = replace(
        scanned, scale=inferred.scale, scale_factors=scale_factors, depth=depth, depth_moments=depth_moments
    )
    return counts, np.flatnonzero(has_failed)


def _read_inference_sample(scanned: CountMatrix) -> sparse.csr_array:
    """Return the probed cells or, if they are mostly empty barcodes, the cells that detect the most genes."""
    n_deep_cells = np.sum(np.diff(scanned.probe_rows.indptr) >= np.mean(scanned.n_detected))
    if n_deep_cells < min(scanned.shape[0], _N_PROBE_CELLS) // _PROBE_CELLS_PER_DEEP_CELL:
        return scanned.matrix.take(select_top_k(scanned.n_detected, _N_PROBE_CELLS))
    return scanned.probe_rows


def _recover_counts(scanned: CountMatrix, input_scale: str) -> CountMatrix:
    """Infer the scale from a sample, and infer it once more if cells in the full matrix contradict it."""
    sample = _read_inference_sample(scanned)
    counts, failed_cells = _apply_inferred_scale(scanned, sample, input_scale)
    if not len(failed_cells):
        return counts
    # The failed cells with the most genes are added: few enough not to dominate the sample, but at least one.
    n_added = sample.shape[0] // _SAMPLED_CELLS_PER_FAILED_CELL + 1
    added_cells = failed_cells[select_top_k(scanned.n_detected[failed_cells], n_added)]
    counts, _ = _apply_inferred_scale(scanned, stack_rows([sample, scanned.matrix.take(added_cells)]), input_scale)
    return counts


def read_counts(
    adata: AnnData,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    *,
    allow_imputed: bool = False,
) -> CountMatrix:
    """Validate a matrix of `adata`, and recover the counts from which its values were computed.

    Each cell's depth is the total of its recovered counts, and so does not depend on the normalization.

    Parameters
    ----------
    adata
        The annotated data matrix.
    layer, use_raw
        Read this layer, or `.raw`, instead of `X`.
    input_scale
        The transform of the values, or "auto" to infer it.
    allow_imputed
        Whether to accept a matrix that contains the result of an imputation, instead of raising `ValueError`.
    """
    check_input_scale(input_scale)
    source = MatrixSource(adata, layer, use_raw)
    scanned = _scan_values(source)
    is_integer = scanned.scale.is_discrete

    imputed_scale = detect_imputed_scale(source, is_integer=is_integer)
    if imputed_scale is not None:
        if not allow_imputed:
            raise ValueError(
                f"{source.name} contains imputed values, but observed counts are required. "
                f"{describe_alternatives(adata, exclude=source)}"
            )
        scanned = replace(scanned, is_imputed=True)
        if input_scale == "auto":
            input_scale = imputed_scale

    if input_scale == "counts" or (is_integer and input_scale == "auto"):
        return scanned
    return _recover_counts(scanned, input_scale)
