"""Classify values from which no integer counts can be recovered.

Each function takes a `sample` of cells, as a CSR matrix of stored values.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._stats import broadcast_to_data, compute_gene_moments, correlate_columns, count_detections

from .scale_factors import EXACT_FIT_ERROR, MAX_LOG_VALUE, compute_quantization_errors, is_decimal_step
from .scales import Scale

# Under any monotonic transform, a cell's counts of 1 remain tied at its minimum. These bounds are for the median cell.
_MIN_TIED_FRACTION = 0.05
_MIN_TIED_VALUES = 3
_ROUNDING_SCALES = ("linear", "log1p", "log2p1", "log10p1")  # Values may be rounded before a logarithm is taken.

_MIN_GENES = 20  # Statistics across fewer genes are unreliable.
_MIN_DETECTIONS = 20  # A gene that is detected in this many cells, or in half of them, is common.
_MAX_GENES_TESTED = 100  # For a quantization step of their own.
# The open intervals in which the quartiles of the genes' standard deviations lie after scaling to unit variance.
_LOWER_QUARTILE_BOUNDS = (0.85, 1.02)
_UPPER_QUARTILE_BOUNDS = (0.98, 1.15)
# In expression data, genes that are detected more often also have higher nonzero values. Scaling genes reverses that.
_MIN_DETECTION_CORRELATION = -0.5

# A correction leaves the values of rarely detected genes just below 1, and above log1p(1) = 0.69.
_MIN_CORRECTED_30TH_PERCENTILE = 0.5
_MIN_CORRECTED_75TH_PERCENTILE = 0.72
# Normalization, unlike a correction, would lower those values in cells that detect more genes.
_MIN_CORRECTED_DEPTH_CORRELATION = -0.3


def _compute_spearman_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(correlate_columns(np.column_stack([first, second]), "spearman")[0, 1])


def is_corrected_counts(rare_values: np.ndarray, n_detected: np.ndarray) -> bool:
    """Return whether the values are unnormalized counts that a correction, as for ambient RNA, made fractional.

    Parameters
    ----------
    rare_values
        Array of shape `(n_values,)`: the nonzero values of the rarely detected genes.
    n_detected
        Array of shape `(n_values,)`: the number of genes that the cell of each value detects.
    """
    percentile_30, median, percentile_75 = np.quantile(rare_values, [0.3, 0.5, 0.75])
    return bool(
        percentile_30 > _MIN_CORRECTED_30TH_PERCENTILE
        and median <= 1
        and percentile_75 > _MIN_CORRECTED_75TH_PERCENTILE
        and _compute_spearman_correlation(rare_values, n_detected) > _MIN_CORRECTED_DEPTH_CORRELATION
    )


def _has_tied_minimum(sample: sparse.csr_array) -> bool:
    """Return whether many values of the median cell equal its minimum, unless that is an effect of rounding."""
    values = pd.Series(sample.data)
    cell_indices = broadcast_to_data(sample, np.arange(sample.shape[0]))
    cell_minimums = values.groupby(cell_indices).transform("min")
    steps = np.minimum(cell_minimums.to_numpy(), MAX_LOG_VALUE)
    if any(is_decimal_step(Scale(name).inverse_transform(steps)) for name in _ROUNDING_SCALES):
        return False
    ties = (values == cell_minimums).groupby(cell_indices)
    return bool(ties.mean().median() >= _MIN_TIED_FRACTION and ties.sum().median() >= _MIN_TIED_VALUES)


def _has_unit_variance(variances: np.ndarray) -> bool:
    lower_quartile, upper_quartile = np.sqrt(np.quantile(variances, [0.25, 0.75]))
    return bool(
        _LOWER_QUARTILE_BOUNDS[0] < lower_quartile < _LOWER_QUARTILE_BOUNDS[1]
        and _UPPER_QUARTILE_BOUNDS[0] < upper_quartile < _UPPER_QUARTILE_BOUNDS[1]
    )


def _is_quantized_per_gene(sample: sparse.csr_array, genes: np.ndarray) -> bool:
    """Return whether the values of most of `genes` are exact multiples of a step that is specific to the gene."""
    if sample.data.max() > MAX_LOG_VALUE:
        return False
    genes_by_cells = sample[:, genes].T.tocsr()
    return any(
        (compute_quantization_errors(genes_by_cells, Scale(name)) < EXACT_FIT_ERROR).mean() > 0.5
        for name in ("linear", "log1p")
    )


def _is_scaled_per_gene(sample: sparse.csr_array) -> bool:
    """Return whether each gene was divided by a factor of its own."""
    n_detections = count_detections(sample)
    is_detected = n_detections > 0
    if is_detected.sum() < _MIN_GENES:
        return False
    means, variances = compute_gene_moments(sample)
    nonzero_means = means[is_detected] / n_detections[is_detected]
    if _compute_spearman_correlation(n_detections[is_detected], nonzero_means) < _MIN_DETECTION_CORRELATION:
        return True
    common_genes = np.flatnonzero(n_detections >= min(_MIN_DETECTIONS, sample.shape[0] / 2))
    if len(common_genes) < _MIN_GENES:
        return False
    if _has_unit_variance(variances[common_genes]):
        return True
    return _is_quantized_per_gene(sample, common_genes[:_MAX_GENES_TESTED])


def diagnose_irreversible_transform(sample: sparse.csr_array) -> str | None:
    """Return a clause for an error message if the values show a transform that cannot be inverted, or else None."""
    if _has_tied_minimum(sample):
        return "it contains counts under a transform that cannot be inverted, as when they were logged twice."
    if _is_scaled_per_gene(sample):
        return "it contains values that were scaled gene by gene, as by `sc.pp.scale` or a CLR across cells."
    return None
