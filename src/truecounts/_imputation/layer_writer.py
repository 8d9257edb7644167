"""The imputer protocol, and the conversion of its predictions to a layer with the input's scale and container."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np
from scipy import sparse

from truecounts._io.count_matrix import CountMatrix
from truecounts._io.scales import Scale
from truecounts._stats import assign_stored_entries, broadcast_to_data, mask_columns, merge_with_pattern, take_columns
from truecounts._utils import import_dask_array, limit_blas_threads, require_memory

if TYPE_CHECKING:
    import dask.array

Layer: TypeAlias = "np.ndarray | sparse.csr_array | sparse.csr_matrix | dask.array.Array"
# Named arrays with a row for each cell, in the order in which `Predictor.predict` takes them.
CellArrays: TypeAlias = Mapping[str, np.ndarray]

_MIN_FILLED_MEAN = 0.05  # A gene with a higher mean count is filled in most cells.


class Predictor(Protocol):
    """A function of a block of cells that estimates their counts.

    It is pickled for dask workers, so it must contain no array with a row for each cell. Those are passed as
    `CellArrays`, and each call receives only its block's rows.
    """

    def predict(self, block: sparse.csr_array, /, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return a new dense float32 array of estimated counts, given the observed counts `block`."""


class Imputer(Predictor, Protocol):
    """A predictor that was fitted to all columns of the input, with the description of its fit."""

    stores_cell_arrays: ClassVar[bool]  # Whether the record includes them, so that predictions can be repeated.

    def select_genes(self, columns: np.ndarray) -> Self:
        """Return an imputer for blocks that contain only these columns of the input."""

    def find_fillable_genes(self, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return a mask that includes every gene with a nonzero estimate at a zero of these cells."""

    def to_dict(self) -> dict[str, Any]:
        """Return the imputer's entries of `uns[key]`."""

    def get_var_columns(self) -> dict[str, np.ndarray]:
        """Return a value for each column of the input, by the suffix of its name in `var`."""

    def describe_fit(self) -> str:
        """Return a summary for the log."""


@dataclass(frozen=True)
class LayerSpec:
    """The entries of a layer that are estimated, and its scale and container."""

    scale: Scale
    max_value: float  # The upper bound on the estimates, on `scale`.
    columns: np.ndarray  # For each gene of the layer, its column in the input, which may be `.raw`.
    is_estimated: np.ndarray  # For each gene of the layer. The other genes are copied.
    keep_observed: bool  # Whether only zeros are estimated (imputation) or all entries (denoising).
    is_sparse: bool = False
    lazy: bool = False

    @classmethod
    def from_counts(
        cls, counts: CountMatrix, mask: np.ndarray | None, *, keep_observed: bool, lazy: bool | None
    ) -> "LayerSpec":
        """Specify the layer for `counts`, and raise `MemoryError` before any fit if it would not fit in memory.

        `mask` limits the estimated genes. `lazy=None` makes the layer a dask array if the input is one.
        """
        columns = counts.source.columns
        is_gene = counts.source.is_gene[columns]
        is_estimated = is_gene if mask is None else is_gene & mask
        copies_genes = bool((is_estimated != is_gene).any())
        spec = cls(
            scale=counts.scale,
            max_value=counts.max_value,
            columns=columns,
            is_estimated=is_estimated,
            keep_observed=keep_observed,
            is_sparse=counts.matrix.is_sparse and (keep_observed or copies_genes),
            lazy=counts.matrix.is_dask if lazy is None else lazy,
        )
        if spec.lazy:
            import_dask_array()
        else:
            advice = "Estimate fewer genes with `mask_var`, or pass `lazy=True` and write the layer to disk."
            require_memory(spec._estimate_bytes(counts), "The new layer", advice)
        return spec

    @property
    def estimated_columns(self) -> np.ndarray:
        """The columns of the input that are estimated."""
        return self.columns[self.is_estimated]

    def _estimate_bytes(self, counts: CountMatrix) -> float:
        n_cells = counts.shape[0]
        n_entries = n_cells * len(self.columns)
        value_bytes = np.dtype(counts.matrix.dtype).itemsize
        if not self.is_sparse:
            return n_entries * value_bytes
        min_total = _MIN_FILLED_MEAN * n_cells if self.keep_observed else 0
        n_filled_genes = (counts.gene_totals[self.estimated_columns] >= min_total).sum()
        n_stored = min(counts.n_detected.sum() + n_cells * n_filled_genes, n_entries)
        return n_stored * (value_bytes + 4.0)  # Each value has a 32-bit index.


def write_layer(counts: CountMatrix, spec: LayerSpec, imputer: Imputer, cell_arrays: CellArrays) -> Layer:
    """Return the layer that `spec` describes, with the predictions of `imputer` for every block of `counts`."""
    # `counts.matrix` omits features that are not genes, and the layer must copy them.
    source = counts.source
    matrix = counts.matrix if source.is_gene.all() else source.open_matrix(dtype=counts.matrix.dtype)
    process_block = partial(_write_block, spec, imputer.select_genes(spec.estimated_columns))
    arrays = (counts.scale_factors, *cell_arrays.values())
    if spec.lazy:
        empty: np.ndarray = np.empty((0, len(spec.columns)), matrix.dtype)
        return matrix.stack_lazy(process_block, *arrays, like=matrix.sparse_type(empty) if spec.is_sparse else empty)
    with limit_blas_threads():
        layer = matrix.stack(process_block, *arrays, description="Filling")
    return matrix.sparse_type(layer) if spec.is_sparse else layer


def _write_block(
    spec: LayerSpec, imputer: Imputer, block: sparse.csr_array, scale_factors: np.ndarray, *cell_arrays: np.ndarray
) -> np.ndarray | sparse.csr_array:
    """Return the result of `compute_layer_block`, without evaluating the rare genes whose zeros all remain zero."""
    if spec.keep_observed and spec.is_sparse:
        is_fillable = imputer.find_fillable_genes(*cell_arrays)
        is_estimated = spec.is_estimated.copy()
        is_estimated[spec.is_estimated] = is_fillable
        spec = replace(spec, is_estimated=is_estimated)
        imputer = imputer.select_genes(np.flatnonzero(is_fillable))
    return compute_layer_block(spec, imputer, block, scale_factors, *cell_arrays)


def compute_layer_block(
    spec: LayerSpec, predictor: Predictor, block: sparse.csr_array, scale_factors: np.ndarray, *cell_arrays: np.ndarray
) -> np.ndarray | sparse.csr_array:
    """Return the layer's rows for one block of cells.

    Parameters
    ----------
    spec
        The specification of the layer.
    predictor
        A predictor for `spec.estimated_columns`.
    block
        The cells' values in all columns of the input, on the input's scale.
    scale_factors
        Each cell's linear value of one count.
    cell_arrays
        The cells' rows of the predictor's arrays.
    """
    layer_values = take_columns(block, spec.columns)
    estimated_genes = np.flatnonzero(spec.is_estimated)
    observed = take_columns(layer_values, estimated_genes)
    estimates = predictor.predict(spec.scale.to_counts(observed, scale_factors), *cell_arrays)
    copied = layer_values if spec.keep_observed else mask_columns(layer_values, ~spec.is_estimated)
    scale_factors = scale_factors.astype(np.float32)

    if not spec.is_sparse:
        layer = _convert_to_scale(spec, estimates, scale_factors[:, None]).astype(copied.dtype, copy=False)
        if len(estimated_genes) < len(spec.columns):
            estimated_values = layer
            layer = np.zeros(copied.shape, copied.dtype)
            layer[:, estimated_genes] = estimated_values
        assign_stored_entries(layer, copied, copied.data)
        return layer

    merged, copied_positions = merge_with_pattern(estimates, estimated_genes, copied)
    if spec.scale.is_normalized:
        scale_factors = broadcast_to_data(merged, scale_factors)
    merged.data = _convert_to_scale(spec, merged.data, scale_factors).astype(copied.dtype, copy=False)
    merged.data[copied_positions] = copied.data
    return merged


def _convert_to_scale(spec: LayerSpec, counts: np.ndarray, scale_factors: np.ndarray) -> np.ndarray:
    """Return `counts` on the layer's scale and clipped to `spec.max_value`. `counts` may be overwritten."""
    values = spec.scale.from_counts(counts, scale_factors)
    return np.minimum(values, spec.max_value, out=values)


def compute_filled_fraction(layer: Layer, counts: CountMatrix) -> float:
    """Return the fraction of the genes' zeros in `counts` that are nonzero in the in-memory `layer`."""
    columns = counts.source.columns
    column_multiplicities = np.bincount(columns, minlength=counts.shape[1])
    n_observed = counts.matrix.sum(partial(_count_nonzeros, column_multiplicities))
    is_gene = counts.source.is_gene[columns]
    genes = layer if is_gene.all() else layer[:, is_gene]
    n_nonzero = np.count_nonzero(genes) if isinstance(genes, np.ndarray) else genes.nnz
    n_zeros = genes.shape[0] * genes.shape[1] - n_observed
    return (n_nonzero - n_observed) / max(n_zeros, 1)


def _count_nonzeros(column_multiplicities: np.ndarray, block: sparse.csr_array) -> int:
    """Return the number of nonzero entries of `block`, counting each column as often as the layer contains it."""
    if (column_multiplicities == 1).all():
        return int(block.nnz)
    return int(column_multiplicities[block.indices].sum())
