"""The initial state of the ADMM solver. The problem is convex, so it affects only the number of iterations.

The solution is approximately a constant baseline for each gene, plus residuals at the nonzero entries. The multiplier
is then approximately those residuals, scaled to a spectral norm of at most 1: the column of a gene detected in k cells
has a squared norm of k / (k + K), where K makes the squared norms sum to the rank. Raising a gene's baseline increases
the nuclear norm in proportion to the baseline, and decreases it by the sum of the gene's multipliers. For a rarely
detected gene, the two terms balance below its nonzero mean.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from .boundaries import GeneBounds

# Halving or doubling either threshold factor changes the number of iterations by up to about a third.
_INITIAL_THRESHOLD_FACTOR = 0.5  # Multiplies the geometric mean of the largest and the RMS singular value.
_MIN_THRESHOLD_FACTOR = 1.2  # Multiplies the RMS singular value.
_MIN_SINGULAR_VALUE_RATIO = 1e-3  # A float32 Gram matrix cannot resolve values below this fraction of the largest.
_EPSILON = 1e-6
_MULTIPLIER_SCALE = 0.7  # A multiplier that starts below the threshold keeps the rank low in the first iterations.


class InitialState(NamedTuple):
    """The solver's starting point and threshold schedule."""

    state: np.ndarray
    threshold: float
    min_threshold: float
    solution_norm: float  # The Frobenius norm of the initial estimate of X.


def _estimate_multiplier_norms(n_detections: np.ndarray, n_cells: int) -> np.ndarray:
    """Return the norm of each gene's column of the multiplier, sqrt(k / (k + K))."""
    # A norm of negative order is a soft minimum, so the rank is somewhat below the smaller dimension.
    rank = np.linalg.norm(np.array([n_cells, np.count_nonzero(n_detections)]), -1.25)

    def compute_excess_rank(half_saturation: float) -> float:
        return np.sum(n_detections / (n_detections + half_saturation)) - rank

    half_saturation = optimize.brentq(compute_excess_rank, _EPSILON, 2 * n_detections.sum())
    return np.sqrt(n_detections / (n_detections + half_saturation))


def _sum_column_squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", values, values, dtype=float)


def initialize_state(log_expression: np.ndarray, gene_bounds: GeneBounds) -> InitialState:
    """Return the initial state for a float32 cells x genes block that has at least one nonzero entry."""
    zero_fractions, means, bounds = gene_bounds
    is_detected = log_expression > 0
    genes_per_cell = is_detected.sum(axis=1)
    multiplier_norms = _estimate_multiplier_norms(is_detected.sum(axis=0), len(log_expression))

    # Estimate X: the observed value at the nonzero entries, and the gene's baseline at the zeros.
    equilibria = np.linalg.norm(np.minimum(means, bounds)) * multiplier_norms * np.sqrt(1 - zero_fractions)
    unbounded_baselines = equilibria * means / (np.hypot(equilibria, means) + _EPSILON)
    baselines = np.minimum(unbounded_baselines, bounds).astype(np.float32)
    cell_weights = (genes_per_cell / (genes_per_cell + 1)).astype(np.float32)
    state = np.outer(cell_weights, baselines)
    residuals = np.subtract(log_expression, state, out=np.zeros_like(log_expression), where=is_detected)
    np.copyto(state, log_expression, where=is_detected)

    # The column sums of a non-negative matrix approximate its first right singular vector.
    first_vector = state.sum(axis=0)
    max_singular_value = float(np.linalg.norm(state @ first_vector) / np.linalg.norm(first_vector))
    solution_norm = _sum_column_squares(state).sum() ** 0.5
    mean_square = (solution_norm**2 - max_singular_value**2) / min(log_expression.shape)
    rms_singular_value = max(mean_square, (_MIN_SINGULAR_VALUE_RATIO * max_singular_value) ** 2) ** 0.5
    min_threshold = _MIN_THRESHOLD_FACTOR * rms_singular_value
    threshold = max(_INITIAL_THRESHOLD_FACTOR * (max_singular_value * rms_singular_value) ** 0.5, min_threshold)

    # Scale the residuals to Z / beta, and subtract them from X.
    residual_norms = np.sqrt(_sum_column_squares(residuals)) + _EPSILON
    residuals *= (_MULTIPLIER_SCALE * threshold * multiplier_norms / residual_norms).astype(np.float32)
    state -= residuals
    return InitialState(state, float(threshold), float(min_threshold), float(solution_norm))
