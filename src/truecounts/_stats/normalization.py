"""Size factors, normalization and scaling of count matrices."""

import numpy as np
from scipy import sparse

from truecounts._utils import kernel
from truecounts._utils.types import DenseOrCSRT

from .fast_math import log1p_ratio
from .sparse import broadcast_to_data, replace_data

_MAX_Z_SCORE = 10  # As in scanpy's and Seurat's tutorials.
_MIN_NORM = 1e-20  # Avoids dividing a row of zeros by zero.


def compute_size_factors(depth: np.ndarray) -> np.ndarray:
    """Return each cell's depth divided by the median of the nonempty cells, and 1 for an empty cell."""
    median_depth = np.median(depth[depth > 0] if depth.any() else 1)
    return np.where(depth > 0, depth / median_depth, 1)


def normalize_counts(counts: DenseOrCSRT, size_factors: np.ndarray) -> DenseOrCSRT:
    """Divide each row by its size factor. A row whose size factor is zero is unchanged."""
    size_factors = np.where(size_factors > 0, size_factors, 1)
    if isinstance(counts, np.ndarray):
        return counts / size_factors[:, None]
    return replace_data(counts, counts.data / broadcast_to_data(counts, size_factors.astype(np.float32)))


@kernel
def _log_normalize_values(data: np.ndarray, indptr: np.ndarray, scales: np.ndarray, result: np.ndarray) -> None:
    """Fill the stored values of the result. NumPy's `log1p` is vectorized only with AVX-512."""
    for row in range(len(scales)):
        scale = scales[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            normalized = np.float32(data[entry] * scale)
            result[entry] = normalized * log1p_ratio(normalized)


def log_normalize(counts: DenseOrCSRT, size_factors: np.ndarray) -> DenseOrCSRT:
    """Return `log1p` of the result of `normalize_counts`."""
    if isinstance(counts, np.ndarray):
        return np.log1p(normalize_counts(counts, size_factors))
    inverse_size_factors = (1 / np.where(size_factors > 0, size_factors, 1)).astype(np.float32)
    data = np.empty(len(counts.data), np.float32)
    _log_normalize_values(counts.data, counts.indptr, inverse_size_factors, data)
    return replace_data(counts, data)


def scale_genes(log_expression: sparse.csr_array, means: np.ndarray, variances: np.ndarray) -> sparse.csr_array:
    """Divide each gene by its standard deviation, and clip it at a z-score of `_MAX_Z_SCORE`.

    The genes are not centered, so the result stays sparse. `means` and `variances` have shape `(n_genes,)`.
    """
    inverse_stds = np.where(variances > 0, variances, np.inf) ** -0.5
    upper_bounds = (means * inverse_stds + _MAX_Z_SCORE).astype(np.float32)
    scaled = log_expression.data * inverse_stds.astype(np.float32)[log_expression.indices]
    return replace_data(log_expression, np.minimum(scaled, upper_bounds[log_expression.indices]))


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale each row to a Euclidean norm of 1. A row of zeros is unchanged."""
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), _MIN_NORM)
