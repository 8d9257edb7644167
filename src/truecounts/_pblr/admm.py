"""Bounded low-rank matrix completion by ADMM (Zhang and Zhang 2021, Algorithm 1 of the supplement).

The solver minimizes the nuclear norm of X, subject to 0 <= X <= bound at the zeros of the input and to a residual
norm of at most `delta` at its nonzero entries.

The paper's ADMM stores three matrices: X, Y and the multiplier Z. The Douglas-Rachford form stores only
state = X - Z / beta. Y is the projection of the state onto the constraints, X is 2Y - state with its singular values
soft-thresholded at 1 / beta, and the state moves by X - Y.

No single beta suits all entries: the mean of a rarely detected gene changes only under a high threshold 1 / beta, and
the small singular values only under a low one. The threshold therefore starts high, where the rank is low, and decays.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from truecounts._utils import limit_blas_threads, make_slices, thread_map, track_progress

from .boundaries import GeneBounds
from .initialization import InitialState, initialize_state
from .spectrum import Spectrum, compute_leading_spectrum, multiply_symmetric

TOLERANCE = 2e-3
MAX_ITERATIONS = 200

_RELAXATION = 1.7  # The over-relaxed iteration converges for any factor below 2.
_THRESHOLD_DECAY = 0.8  # Per iteration.
_MIN_IMPUTED_VALUE = 1e-4  # Smaller values are set to zero.
_BLOCK_ROWS = 512


class Solution(NamedTuple):
    """A completed block, with the solver's iteration count and convergence status."""

    values: np.ndarray
    n_iter: int
    converged: bool


@dataclass(frozen=True)
class _Constraints:
    observed: np.ndarray
    upper_bounds: np.ndarray  # Broadcast to the shape of `observed`.
    delta: float

    @property
    def row_slices(self) -> list[slice]:
        return make_slices(len(self.observed), _BLOCK_ROWS)

    def _compute_residuals(self, state: np.ndarray, rows: slice) -> np.ndarray:
        return (state[rows] - self.observed[rows]) * (self.observed[rows] > 0)

    def compute_residual_scale(self, state: np.ndarray) -> float:
        """Return the fraction of the residuals at the nonzero entries that `delta` permits."""
        if not self.delta:
            return 0.0
        sum_of_squares = sum(_sum_squares(self._compute_residuals(state, rows)) for rows in self.row_slices)
        return self.delta / max(sum_of_squares**0.5, self.delta)

    def project(self, state: np.ndarray, rows: slice, residual_scale: float = 0.0) -> np.ndarray:
        """Return the projection of `state[rows]` onto the constraints."""
        observed = self.observed[rows]
        projection = self.upper_bounds[rows] * (observed == 0)
        np.minimum(projection, state[rows], out=projection)
        # At a nonzero entry the minimum is at most 0, so the maximum restores the observed value.
        np.maximum(projection, observed, out=projection)
        if residual_scale:
            return projection + residual_scale * self._compute_residuals(state, rows)
        return projection


def _sum_squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=float))


def _reflect_state(constraints: _Constraints, state: np.ndarray, reflection: np.ndarray, decay: float) -> None:
    """Write 2Y - state to `reflection`, after scaling Z / beta = Y - state by the threshold's last `decay`."""
    residual_scale = constraints.compute_residual_scale(state)

    def reflect_rows(rows: slice) -> None:
        projection = constraints.project(state, rows, residual_scale)
        scaled_multiplier = projection - state[rows]
        scaled_multiplier *= decay
        np.subtract(projection, scaled_multiplier, out=state[rows])
        np.add(projection, scaled_multiplier, out=reflection[rows])

    thread_map(reflect_rows, constraints.row_slices)


def _build_shrinkage_factors(spectrum: Spectrum, threshold: float) -> list[np.ndarray]:
    """Return the matrices that soft-threshold the singular values when multiplied, in order, from the right."""
    singular_values = spectrum.values[: spectrum.rank]
    factor = spectrum.vectors[: spectrum.rank] * np.sqrt(1 - threshold / singular_values)[:, None]
    if 2 * spectrum.rank < factor.shape[1]:  # Two thin products cost less than one square product.
        return [factor.T, factor]
    return [multiply_symmetric(factor.T, factor)]


def _update_state(state: np.ndarray, reflection: np.ndarray, shrinkage_factors: list[np.ndarray]) -> float:
    """Move `state` along X - Y in place, and return the Frobenius norm of X - Y."""

    def update_rows(rows: slice) -> float:
        step = reduce(np.matmul, shrinkage_factors, reflection[rows])
        step -= (state[rows] + reflection[rows]) / 2
        state[rows] += _RELAXATION * step
        return _sum_squares(step)

    return sum(thread_map(update_rows, make_slices(len(state), _BLOCK_ROWS))) ** 0.5


def _run_iterations(constraints: _Constraints, initial: InitialState, tol: float, max_iter: int) -> tuple[int, bool]:
    """Update `initial.state` in place until X and Y agree, and return the iteration count and whether they do.

    The state must have at least as many rows as columns.
    """
    state = initial.state
    reflection = np.empty_like(state)
    threshold = initial.threshold
    decay = 1.0
    spectrum = None
    for iteration in track_progress(range(1, max_iter + 1), "Imputing"):
        _reflect_state(constraints, state, reflection, decay)
        spectrum = compute_leading_spectrum(multiply_symmetric(reflection.T, reflection), threshold, spectrum)
        step_norm = _update_state(state, reflection, _build_shrinkage_factors(spectrum, threshold))
        if step_norm <= tol * initial.solution_norm:
            return iteration, True
        decay = max(_THRESHOLD_DECAY, initial.min_threshold / threshold)
        threshold *= decay
    return max_iter, False


def estimate_solver_bytes(n_cells: int, n_genes: int) -> int:
    """Return the memory that `complete_block` allocates for a block of this shape."""
    # The state and its reflection, and a transposed copy of a wide block.
    n_copies = 3 if n_cells < n_genes else 2
    # The Gram matrix and its eigendecomposition.
    n_gram_entries = 4 * min(n_cells, n_genes) ** 2
    return 4 * (n_copies * n_cells * n_genes + n_gram_entries)


@limit_blas_threads()
def complete_block(
    log_expression: np.ndarray,
    gene_bounds: GeneBounds,
    *,
    delta: float = 0.0,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITERATIONS,
) -> Solution:
    """Impute the zeros of one block by bounded nuclear norm minimization.

    Parameters
    ----------
    log_expression
        Float32 array of shape `(n_cells, n_genes)`: log10(x + 1).
    gene_bounds
        The block's per-gene statistics and upper bounds, from `compute_gene_bounds`.
    delta
        Maximum Frobenius norm of the residuals at the nonzero entries while solving. The result keeps those entries.
    tol
        The solver stops once the norm of X - Y is at most `tol` times that of the initial estimate.
    max_iter
        Maximum number of iterations. The caller must warn if `converged` is false.
    """
    # Any value added to a single row or column would increase its norm.
    if min(log_expression.shape) <= 1 or log_expression.all() or not log_expression.any():
        return Solution(log_expression, n_iter=0, converged=True)
    # The bounds must be finite, so that multiplying them by a mask gives zeros.
    finite_bounds = np.minimum(gene_bounds.bound, np.finfo(np.float32).max).astype(np.float32)
    upper_bounds = np.broadcast_to(finite_bounds, log_expression.shape)
    initial = initialize_state(log_expression, gene_bounds)
    is_wide = log_expression.shape[0] < log_expression.shape[1]
    if is_wide:
        log_expression = log_expression.T
        upper_bounds = upper_bounds.T
        initial = initial._replace(state=initial.state.T.copy())

    constraints = _Constraints(np.ascontiguousarray(log_expression), upper_bounds, delta)
    n_iter, converged = _run_iterations(constraints, initial, tol, max_iter)
    state = initial.state
    for rows in constraints.row_slices:
        state[rows] *= state[rows] >= _MIN_IMPUTED_VALUE
        state[rows] = constraints.project(state, rows)
    return Solution(state.T if is_wide else state, n_iter, converged)
