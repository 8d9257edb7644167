"""The imputation of the PBLR paper: partition the matrix into blocks, then bound and complete each block."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from truecounts._stats import sample_indices

from .admm import MAX_ITERATIONS, TOLERANCE, complete_block, estimate_solver_bytes
from .boundaries import BOUNDARIES, compute_gene_bounds, fit_decay

# Limits min(n_cells, n_genes). Above 32,766 the size of the eigensolver's workspace overflows LAPACK's integers.
MAX_GRAM_ORDER = 30_000

_MAX_VALIDATION_CELLS = 500
_MAX_VALIDATION_GENES = 1000
_MASKING_RATE = 0.25  # An entry is masked with this multiple of its fitted dropout probability.


class BlockConvergence(NamedTuple):
    """The solver's status for each block, in the order of `iter_blocks`."""

    n_iter: np.ndarray
    converged: np.ndarray


def iter_blocks(populations: np.ndarray, selected: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each block's cell and gene indices: the `selected` genes per population, then the rest in all cells."""
    for population in range(populations.max() + 1):
        yield np.flatnonzero(populations == population), np.flatnonzero(selected)
    yield np.arange(len(populations)), np.flatnonzero(~selected)


def estimate_peak_bytes(populations: np.ndarray, selected: np.ndarray) -> int:
    """Return the memory for the dense matrix, a copy of its largest block, and the solver's arrays for that block."""
    block_bytes = [
        4 * len(cells) * len(genes) + estimate_solver_bytes(len(cells), len(genes))
        for cells, genes in iter_blocks(populations, selected)
    ]
    return 4 * len(populations) * len(selected) + max(block_bytes)


def impute_blocks(
    log_expression: np.ndarray,
    populations: np.ndarray,
    selected: np.ndarray,
    boundary: str | None,
    *,
    delta: float = 0.0,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITERATIONS,
) -> BlockConvergence:
    """Impute the zeros of every block in place.

    Parameters
    ----------
    log_expression
        Float32 array of shape `(n_cells, n_genes)`: log10(x + 1).
    populations
        Integer array of shape `(n_cells,)`: each cell's population.
    selected
        Boolean array of shape `(n_genes,)`: the genes that are imputed separately in each population.
    boundary
        One of `BOUNDARIES`, or None for no upper bounds.
    delta, tol, max_iter
        Passed to `complete_block`.
    """
    n_iter = []
    converged = []
    for cells, genes in iter_blocks(populations, selected):
        # An undetected gene stays zero under any boundary, so the solver skips it.
        is_detected = log_expression[cells].any(axis=0)
        index = np.ix_(cells, genes[is_detected[genes]])
        block = log_expression[index]
        solution = complete_block(block, compute_gene_bounds(block, boundary), delta=delta, tol=tol, max_iter=max_iter)
        log_expression[index] = solution.values
        n_iter.append(solution.n_iter)
        converged.append(solution.converged)
        del block, solution  # Free both before the next block is copied.
    return BlockConvergence(np.array(n_iter), np.array(converged))


def compute_boundary_errors(
    log_expression: np.ndarray, populations: np.ndarray, selected: np.ndarray, rng: np.random.Generator
) -> dict[str, float]:
    """Return each boundary's squared error at masked entries of a random submatrix.

    Parameters
    ----------
    log_expression, populations, selected
        As in `impute_blocks`. They are not modified.
    rng
        Draws the submatrix and the mask.
    """
    n_cells, n_genes = log_expression.shape
    cells = sample_indices(n_cells, _MAX_VALIDATION_CELLS, rng)
    genes = sample_indices(n_genes, _MAX_VALIDATION_GENES, rng)
    sample = log_expression[np.ix_(cells, genes)]

    # Low values are masked more often, as in the paper's dropout model. A uniform mask would favor the highest bound.
    zero_fractions, nonzero_means, _ = compute_gene_bounds(sample, None)
    is_partly_detected = (zero_fractions > 0) & (zero_fractions < 1)
    decay_rate = 0.0
    if is_partly_detected.any():
        decay_rate = fit_decay(zero_fractions[is_partly_detected], nonzero_means[is_partly_detected]).rate
    masking_probabilities = _MASKING_RATE * np.exp(-decay_rate * sample**2)
    is_masked = (sample > 0) & (rng.random(sample.shape) < masking_probabilities)

    errors = {}
    for boundary in BOUNDARIES:
        imputed = sample * ~is_masked
        impute_blocks(imputed, populations[cells], selected[genes], boundary)
        errors[boundary] = float(np.square(imputed - sample)[is_masked].sum())
    return errors
