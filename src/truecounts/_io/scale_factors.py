"""Estimate each cell's scale factor: the linear value that normalization turned one count into.

Normalization multiplies a cell's counts by one factor. After the correct inverse transform, the cell's values are
therefore integer multiples of that factor.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._stats import broadcast_to_data, replace_data
from truecounts._utils import kernel

from .scales import COUNT_ATOL, COUNT_RTOL, Scale

MAX_LOG_VALUE = 30.0  # Larger values are not logarithms: even in base 2, this one corresponds to a billion.
EXACT_FIT_ERROR = 1e-4  # A smaller quantization error is that of float32, and does not occur by coincidence.

_POWER_OF_TEN_TOLERANCE = 1e-3  # On the log10 scale. It identifies the step of values that were rounded to decimals.
_MAX_DIVISOR = 8  # If there are few genes, a cell's smallest value may be several counts.
_MAX_TESTED_COUNT = 40.0  # For larger counts, rounded or float16 values are too coarse to test.
_TIE_TOLERANCE = 1e-3  # In counts. A value this close to the cell's minimum is a tie, and so no evidence.
# Each further divisor is another opportunity to fit by coincidence, so it requires more distinct counts.
_DISTINCT_COUNTS_PER_DIVISOR = 2
_MAX_REQUIRED_DISTINCT_COUNTS = 6

_MIN_SINGLETON_FRACTION = 0.005  # Count data has more counts of 1 than this among its nonzero values.


class ScaleFactorFit(NamedTuple):
    """The scale factors of a block of cells. Both arrays have shape `(n_cells,)`."""

    scale_factors: np.ndarray
    # The mean distance of a cell's tested counts from integers. It is infinite if no scale factor yields integers,
    # NaN if the cell has no value to test, and zero if the estimator does not expect integers.
    quantization_errors: np.ndarray


ScaleFactorEstimator = Callable[[sparse.csr_array], ScaleFactorFit]


@kernel
def _find_quantization_steps(values: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each cell the largest step of which its small values are multiples, and the quantization error."""
    n_cells = len(indptr) - 1
    steps = np.ones(n_cells)
    errors = np.full(n_cells, np.nan)
    is_count_observed = np.zeros(int(_MAX_TESTED_COUNT) + 1, np.bool_)
    for cell in range(n_cells):
        if indptr[cell] == indptr[cell + 1]:
            continue
        min_value = values[indptr[cell] : indptr[cell + 1]].min()
        steps[cell] = min_value
        errors[cell] = np.inf
        # Test the hypothesis that the smallest value is `divisor` counts.
        for divisor in range(1, _MAX_DIVISOR + 1):
            total_error = 0.0
            n_tested = 0
            is_count_observed[:] = False
            for entry in range(indptr[cell], indptr[cell + 1]):
                count = values[entry] / min_value * divisor
                if divisor + _TIE_TOLERANCE < count <= _MAX_TESTED_COUNT:
                    error = abs(count - np.rint(count))
                    total_error += error
                    n_tested += 1
                    is_count_observed[int(count + 0.5)] = True
                    if error > COUNT_ATOL + COUNT_RTOL * count:
                        total_error = np.inf
                        break
            n_required = min(_DISTINCT_COUNTS_PER_DIVISOR * (divisor - 1), _MAX_REQUIRED_DISTINCT_COUNTS)
            if total_error < np.inf and is_count_observed.sum() >= n_required:
                steps[cell] = min_value / divisor
                errors[cell] = total_error / n_tested if n_tested else np.nan
                break
    return steps, errors


def estimate_integer_factors(scale: Scale, block: sparse.csr_array) -> ScaleFactorFit:
    """Estimate the scale factors that make each cell's counts integers."""
    return ScaleFactorFit(*_find_quantization_steps(scale.inverse_transform(block.data), block.indptr))


def estimate_rare_gene_factors(scale: Scale, is_rare_gene: np.ndarray, block: sparse.csr_array) -> ScaleFactorFit:
    """Estimate each cell's scale factor as its median among the rarely detected genes, which mostly have a count of 1.

    A cell that detects none of those genes gets its smallest value, and an empty cell gets 1.
    """
    n_cells = block.shape[0]
    values = pd.Series(scale.inverse_transform(block.data))
    cell_indices = broadcast_to_data(block, np.arange(n_cells))
    medians = values.where(is_rare_gene[block.indices]).groupby(cell_indices).median()
    scale_factors = medians.fillna(values.groupby(cell_indices).min()).reindex(range(n_cells), fill_value=1)
    return ScaleFactorFit(scale_factors.to_numpy(), np.zeros(n_cells))


def make_constant_factors(scale_factor: float, block: sparse.csr_array) -> ScaleFactorFit:
    """Return the same `scale_factor` for every cell of `block`."""
    return ScaleFactorFit(np.full(block.shape[0], scale_factor), np.zeros(block.shape[0]))


def is_decimal_step(steps: np.ndarray) -> bool:
    """Return whether most `steps` are the same negative power of ten."""
    n_decimals = -np.log10(steps)
    median_decimals = np.rint(np.median(n_decimals))
    has_median_decimals = np.abs(n_decimals - median_decimals) < _POWER_OF_TEN_TOLERANCE
    return bool(median_decimals >= 1 and has_median_decimals.mean() > 0.5)


def _is_rounding_artifact(sample: sparse.csr_array, scale: Scale, fit: ScaleFactorFit) -> bool:
    """Return whether the quantization step in `fit` comes from rounding the values, and not from counting.

    The step of rounded values is either decimal, before or after the transform, or rarely occurs as a value.
    """
    has_fit = np.isfinite(fit.quantization_errors)
    if not has_fit.any():
        return False
    steps = fit.scale_factors[has_fit]
    if is_decimal_step(steps) or is_decimal_step(scale.transform(steps)):
        return True
    is_singleton = scale.inverse_transform(sample.data) < 1.5 * broadcast_to_data(sample, fit.scale_factors)
    return bool(is_singleton[broadcast_to_data(sample, has_fit)].mean() < _MIN_SINGLETON_FRACTION)


def compute_quantization_errors(sample: sparse.csr_array, scale: Scale) -> np.ndarray:
    """Return each row's quantization error as counts on `scale`. All are infinite if the values were merely rounded."""
    if scale.is_logarithmic:  # Larger values could overflow in the inverse transform.
        sample = replace_data(sample, np.minimum(sample.data, MAX_LOG_VALUE))
    fit = estimate_integer_factors(scale, sample)
    if _is_rounding_artifact(sample, scale, fit):
        return np.full(sample.shape[0], np.inf)
    return fit.quantization_errors
