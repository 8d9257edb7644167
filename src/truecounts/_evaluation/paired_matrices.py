"""A block reader for a result and its ground truth, which converts the result to counts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._imputation.stored_result import StoredImputation
from truecounts._io import Scale, read_counts, read_mask
from truecounts._io.block_matrix import BlockMatrix
from truecounts._io.csr_reader import to_canonical_csr
from truecounts._io.records import find_record_keys
from truecounts._io.source import MatrixSource
from truecounts._stats import count_detections, make_csr, mask_columns, materialize
from truecounts._utils import logger
from truecounts._utils.types import MatrixContainer

Result = TypeVar("Result")
# Both take blocks of counts in float64, with a column for every gene. The first takes the result's and the true counts.
BlockFunction = Callable[[sparse.csr_array, sparse.csr_array], Result]
BlockTransform = Callable[[sparse.csr_array], sparse.csr_array]

_ROUNDING_TOLERANCE = 1e-5  # The relative error of a count after normalization and a logarithm in float32.


def _is_integer_block(block: sparse.csr_array) -> bool:
    return np.array_equal(block.data, np.rint(block.data), equal_nan=True)


def _infer_result_scale(source: MatrixSource, input_scale: str) -> tuple[Scale, np.ndarray]:
    """Return the scale and the per-cell scale factors that convert the values of `source` to counts.

    No inverse transform turns imputed values into integers, so they get the scale of the matrix they were imputed from.
    """
    adata = source.adata
    ones = np.ones(adata.n_obs)
    # An imputed layer has a record of its scale.
    if source.layer in find_record_keys(adata, "imputation"):
        stored = StoredImputation(adata, str(source.layer))
        if input_scale in ("auto", stored.scale.name):
            return stored.scale, stored.get_scale_factors()
    if input_scale == "counts" or (input_scale == "auto" and all(source.open_matrix().map(_is_integer_block))):
        return Scale(), ones
    # Another layer may contain transformed integer counts.
    if source.layer is not None:
        with suppress(ValueError):
            counts = read_counts(adata, source.layer, False, input_scale)
            if counts.scale.is_discrete:
                return counts.scale, counts.scale_factors
    # Otherwise the values have the scale of X.
    if adata.X is None and input_scale == "auto":
        return Scale(), ones
    counts = read_counts(adata, input_scale=input_scale, allow_imputed=True)
    if counts.scale.is_normalized:
        logger.info("Read %s as %s, the scale of X.", source.name, counts.scale)
        if counts.is_imputed:
            raise ValueError(
                f"Cannot convert {source.name} (`layer={source.layer!r}`) to counts: X contains normalized imputed "
                "values, whose per-cell scale factors are unknown. Set `layer` to the layer that X was copied from."
            )
    return counts.scale, ones if counts.scale.content == "continuous" else counts.scale_factors


def _validate_values(values: np.ndarray, matrix_name: str, parameter: str) -> None:
    if not (np.isfinite(values).all() and values.min(initial=0) >= 0):
        raise ValueError(
            f"`{parameter}`: {matrix_name} contains negative, NaN or infinite values. "
            "Pass expression values that were not centered or regressed out."
        )


@dataclass(frozen=True)
class _BlockConverter:
    """The conversion of blocks to counts. It has no per-cell arrays, so dask can share it."""

    scale: Scale
    is_gene: np.ndarray
    result_name: str
    truth_name: str

    def apply_to_pair(
        self,
        function: BlockFunction[Result],
        block: sparse.csr_array,
        scale_factors: np.ndarray,
        true_block: MatrixContainer,
    ) -> Result:
        return function(self._convert_result(block, scale_factors), self._convert_truth(true_block))

    def apply_to_result(
        self, transform: BlockTransform, block: sparse.csr_array, scale_factors: np.ndarray
    ) -> sparse.csr_array:
        return transform(self._convert_result(block, scale_factors))

    def apply_to_truth(self, transform: BlockTransform, block: sparse.csr_array) -> sparse.csr_array:
        return transform(self._convert_truth(block))

    def _convert_result(self, block: sparse.csr_array, scale_factors: np.ndarray) -> sparse.csr_array:
        _validate_values(block.data, self.result_name, "layer")
        counts = self.scale.compute_unrounded_counts(block, scale_factors)
        if self.scale.is_normalized and self.scale.is_discrete:
            # Counts that were tied before normalization must be tied again for rank correlations.
            rounded = np.rint(counts)
            counts = np.where(np.abs(counts - rounded) <= _ROUNDING_TOLERANCE * rounded, rounded, counts)
        return make_csr(counts, block.indices, block.indptr, block.shape)

    def _convert_truth(self, block: MatrixContainer) -> sparse.csr_array:
        counts = to_canonical_csr(materialize(block), np.float64)
        _validate_values(counts.data, self.truth_name, "truth")
        return counts if self.is_gene.all() else mask_columns(counts, self.is_gene)


class PairedMatrices:
    """A result and its ground truth, read together in blocks of cells.

    The parameters are those of `truecounts.metrics.squared_error`.

    Attributes
    ----------
    genes
        The indices of the columns to compare.
    """

    def __init__(
        self, adata: AnnData, layer: str | None, truth: str | None, mask_var: str | np.ndarray | None, input_scale: str
    ) -> None:
        result_source = MatrixSource(adata, layer)
        truth_source = MatrixSource(adata, truth)
        scale, self._scale_factors = _infer_result_scale(result_source, input_scale)
        self._converter = _BlockConverter(scale, result_source.is_gene, result_source.name, truth_source.name)
        self._result = result_source.open_matrix(genes_only=True)
        self._truth = truth_source.container
        if getattr(self._truth, "format", "csr") != "csr":  # Other sparse formats cannot be sliced by row efficiently.
            self._truth = truth_source.open_matrix().take()

        user_mask = read_mask(adata, mask_var)
        gene_mask = result_source.is_gene if user_mask is None else result_source.is_gene & user_mask
        self.genes = np.flatnonzero(gene_mask)

    def count_nonzero(self) -> int:
        """Return the total number of nonzero values of `genes` in the two matrices."""
        matrices = (self._result, BlockMatrix(self._truth))
        return sum(int(matrix.sum(count_detections)[self.genes].sum()) for matrix in matrices)

    def map(self, function: BlockFunction[Result]) -> list[Result]:
        """Return `function(counts, true_counts)` for each block, in order."""
        return self._result.map(partial(self._converter.apply_to_pair, function), self._scale_factors, self._truth)

    def sum(self, function: BlockFunction[Result]) -> Result:
        """Return the sum of `function(counts, true_counts)` over all blocks."""
        return self._result.sum(partial(self._converter.apply_to_pair, function), self._scale_factors, self._truth)

    def stack(self, transform: BlockTransform) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the result's counts and the true counts in memory, after applying `transform` to each block."""
        return (
            self._result.stack(partial(self._converter.apply_to_result, transform), self._scale_factors),
            BlockMatrix(self._truth).stack(partial(self._converter.apply_to_truth, transform)),
        )
