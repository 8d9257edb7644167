"""Sample the cells on which a model is fitted."""

from collections.abc import Callable

import numpy as np


def _take_quotas(
    strata: np.ndarray, candidates: np.ndarray, compute_quotas: Callable[[np.ndarray], np.ndarray | int]
) -> np.ndarray:
    """Return the first `compute_quotas(stratum_sizes)` of the `candidates` in each stratum, as sorted indices."""
    candidates = candidates[np.argsort(strata[candidates], kind="stable")]
    _, starts, stratum_sizes = np.unique(strata[candidates], return_index=True, return_counts=True)
    stops = np.repeat(starts + compute_quotas(stratum_sizes), stratum_sizes)
    return np.sort(candidates[np.arange(len(candidates)) < stops])


def sample_stratified(strata: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of about `size` cells, sampled without replacement.

    Half of the sample is allocated equally to the strata, so that rare ones are represented, and the rest
    proportionally. `strata` has shape `(n_cells,)`, and cells whose stratum is negative are excluded.
    """

    def compute_quotas(stratum_sizes: np.ndarray) -> np.ndarray:
        equal_quotas = np.minimum(stratum_sizes, max(size // (2 * len(stratum_sizes)), 1))
        remaining_cells = stratum_sizes - equal_quotas
        n_unallocated = max(size - equal_quotas.sum(), 0)
        return equal_quotas + np.ceil(remaining_cells * n_unallocated / max(remaining_cells.sum(), 1))

    candidates = rng.permutation(np.flatnonzero(strata >= 0))
    if len(candidates) <= size:
        return np.sort(candidates)
    return _take_quotas(strata, candidates, compute_quotas)


def sample_indices(n_cells: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of at most `size` cells, sampled without replacement."""
    return sample_stratified(np.zeros(n_cells, int), size, rng)


def sample_capped(strata: np.ndarray, max_per_stratum: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of at most `max_per_stratum` cells from each non-negative stratum."""
    candidates = rng.permutation(np.flatnonzero(strata >= 0))
    return _take_quotas(strata, candidates, lambda _: max_per_stratum)


def select_evenly_spaced(values: np.ndarray, size: int) -> np.ndarray:
    """Return at most `size` elements of `values`, at evenly spaced indices."""
    size = min(size, len(values))
    indices = ((np.arange(size) + 0.5) * len(values) / max(size, 1)).astype(int)
    return values[indices]
