"""The two factorizations of PBLR's consensus clustering: symmetric NMF and incomplete NMF.

Each runs from `N_STARTS` random initializations, and labels every cell with the index of its largest factor.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from truecounts._stats import normalize_rows
from truecounts._utils import kernel, thread_imap, thread_map, track_progress

N_STARTS = 20

_SYMMETRIC_TOLERANCE = 1e-3  # The norm of the projected gradient, relative to that of the first iteration.
_SYMMETRIC_MAX_ITERATIONS = 1000
_COORDINATE_DESCENT_SWEEPS = 6  # Solving each least-squares subproblem more accurately saves few outer iterations.
_INCOMPLETE_ITERATIONS = 200
_EPSILON = np.float32(1e-12)  # Keeps products above the subnormal range, where arithmetic is slow.


class SymmetricFit(NamedTuple):
    """The result of symmetric NMF from several initializations."""

    factors: np.ndarray  # Shape `(n_starts, rank, n_cells)`.
    converged: np.ndarray  # Shape `(n_starts,)`.


def _compute_cosine_affinity(vectors: np.ndarray) -> np.ndarray:
    vectors = normalize_rows(vectors)
    distances = vectors @ vectors.T
    np.subtract(1, distances, out=distances)
    np.fill_diagonal(distances, 0)
    distances /= -max(distances.max(), 1e-6)
    return np.exp(distances, out=distances)


def iter_affinities(log_expression: np.ndarray) -> Iterator[np.ndarray]:
    """Yield exp(-D / max D) for the Pearson, Spearman and cosine distances D between cells."""
    ranks = stats.rankdata(log_expression, axis=1).astype(np.float32)
    for values in (log_expression, ranks):
        yield _compute_cosine_affinity(values - values.mean(axis=1, keepdims=True))
    yield _compute_cosine_affinity(log_expression)


@kernel
def _run_coordinate_descent(factor: np.ndarray, gram: np.ndarray, targets: np.ndarray) -> float:
    """Move `factor` in place toward the non-negative least-squares solution of `gram @ factor = targets`.

    Returns the squared norm of the projected gradient during the first sweep.
    """
    rank, n_cells = factor.shape
    gradient = np.empty(n_cells, np.float32)
    squared_norm = 0.0
    for sweep in range(_COORDINATE_DESCENT_SWEEPS):
        for row in range(rank):
            for cell in range(n_cells):
                gradient[cell] = -targets[row, cell]
            for other_row in range(rank):
                weight = gram[row, other_row]
                for cell in range(n_cells):
                    gradient[cell] += weight * factor[other_row, cell]
            if sweep == 0:
                for cell in range(n_cells):
                    squared_norm += gradient[cell] ** 2 * ((gradient[cell] < 0) | (factor[row, cell] > 0))
            step_size = np.float32(1) / gram[row, row]
            for cell in range(n_cells):
                factor[row, cell] = max(factor[row, cell] - step_size * gradient[cell], np.float32(0))
    return squared_norm


@kernel
def _run_batched_coordinate_descent(factors: np.ndarray, grams: np.ndarray, targets: np.ndarray) -> np.ndarray:
    squared_norms = np.empty(len(factors))
    for start in range(len(factors)):
        squared_norms[start] = _run_coordinate_descent(factors[start], grams[start], targets[start])
    return squared_norms


def fit_symmetric_nmf(affinity: np.ndarray, initial_factors: np.ndarray) -> SymmetricFit:
    """Find, from each initialization, a non-negative H for which H'H approximates the cells x cells `affinity`.

    This is alternating least squares on |A - W'H|² + |W - H|² (Kuang, Yun and Park 2015). Their penalty weight,
    max(A)², is 1 for these affinities. `initial_factors` has shape `(n_starts, rank, n_cells)`, and all starts share
    each product with `affinity`.
    """
    n_starts, rank, n_cells = initial_factors.shape
    factors = initial_factors.copy()
    converged = np.zeros(n_starts, bool)
    penalty = np.eye(rank, dtype=np.float32)
    # W and H contain only the starts that have not converged.
    active_starts = np.arange(n_starts)
    w = initial_factors.copy()
    h = initial_factors.copy()
    for iteration in range(_SYMMETRIC_MAX_ITERATIONS):
        squared_norms = np.zeros(len(active_starts))
        for updated, fixed in ((w, h), (h, w)):
            targets = (fixed.reshape(-1, n_cells) @ affinity).reshape(fixed.shape)
            targets += fixed
            squared_norms += _run_batched_coordinate_descent(updated, fixed @ fixed.mT + penalty, targets)
        if iteration == 0:
            thresholds = _SYMMETRIC_TOLERANCE**2 * squared_norms
        factors[active_starts] = h
        is_active = squared_norms > thresholds[active_starts]
        converged[active_starts] = ~is_active
        if not is_active.any():
            break
        if not is_active.all():
            active_starts = active_starts[is_active]
            w = w[is_active]
            h = h[is_active]
    return SymmetricFit(factors, converged)


def run_symmetric_nmf(affinity: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cells x starts labels from symmetric NMF of an `affinity` whose maximum is 1."""
    # At this scale, the mean of the initial H'H equals that of `affinity`.
    scale = 2 * float(affinity.mean() / rank) ** 0.5
    initial_factors = scale * rng.random((N_STARTS, rank, len(affinity)), np.float32)
    fits = thread_map(partial(fit_symmetric_nmf, affinity), np.array_split(initial_factors, 2))
    n_unconverged = sum(np.count_nonzero(~fit.converged) for fit in fits)
    if n_unconverged:
        warnings.warn(
            f"Symmetric NMF with `n_clusters={rank}` did not converge within {_SYMMETRIC_MAX_ITERATIONS} iterations "
            f"in {n_unconverged} of {N_STARTS} runs. Lower `n_clusters`, or use method='ensemble'.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return np.concatenate([fit.factors for fit in fits]).argmax(axis=1).T


def fit_incomplete_nmf(
    log_expression: np.ndarray, weights: np.ndarray, cell_factors: np.ndarray, gene_factors: np.ndarray
) -> None:
    """Fit `cell_factors.T @ gene_factors` to the nonzero entries of `log_expression` by multiplicative updates.

    Parameters
    ----------
    log_expression
        Float32 array of shape `(n_cells, n_genes)`.
    weights
        Array of the same shape and dtype: 1 at the nonzero entries, and 0 elsewhere.
    cell_factors, gene_factors
        The initial factors, of shapes `(rank, n_cells)` and `(rank, n_genes)`. They are updated in place.
    """
    fitted = np.empty_like(log_expression)

    def update_factor(updated: np.ndarray, fixed: np.ndarray, observed: np.ndarray, predicted: np.ndarray) -> None:
        np.matmul(cell_factors.T, gene_factors, out=fitted)
        np.multiply(fitted, weights, out=fitted)  # `predicted` is a view of `fitted`.
        updated *= (fixed @ observed) / (fixed @ predicted + _EPSILON)
        np.maximum(updated, _EPSILON, out=updated)

    for _ in range(_INCOMPLETE_ITERATIONS):
        update_factor(cell_factors, gene_factors, log_expression.T, fitted.T)
        update_factor(gene_factors, cell_factors, log_expression, fitted)


def run_incomplete_nmf(log_expression: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cells x starts labels from NMF of the nonzero entries of a cells x genes matrix."""
    n_cells, n_genes = log_expression.shape
    weights = (log_expression > 0).astype(np.float32)

    def fit_labels(start_rng: np.random.Generator) -> np.ndarray:
        cell_factors = start_rng.random((rank, n_cells), np.float32)
        gene_factors = start_rng.random((rank, n_genes), np.float32)
        fit_incomplete_nmf(log_expression, weights, cell_factors, gene_factors)
        return cell_factors.argmax(axis=0)

    labels = track_progress(thread_imap(fit_labels, rng.spawn(N_STARTS)), "Incomplete NMF", N_STARTS)
    return np.column_stack(list(labels))
