"""The replicates of the differential test: samples, random folds, or all cells of a condition."""

from typing import NamedTuple

import numpy as np

from truecounts._io import Labels
from truecounts._stats import split_indices_by_label
from truecounts._utils import Seed, make_rng

_MIN_REPLICATE_CELLS = 20
_MIN_SAMPLES = 2
_MIN_FOLDS = 3
_MAX_FOLDS = 10
# Above this fraction of samples with both conditions, pairing gains more than dropping the other samples costs.
_MIN_PAIRED_FRACTION = 0.6


class Replicates(NamedTuple):
    """The cell indices of each replicate of the two conditions. Paired replicates are in the same order."""

    first: list[np.ndarray]
    second: list[np.ndarray]
    is_paired: bool


def _assign_folds(conditions: Labels, rng: Seed) -> np.ndarray:
    """Return a random fold for each cell. No fold contains cells of both conditions."""
    folds = np.zeros(len(conditions.codes), int)
    for code in range(2):
        cells = make_rng(rng).permutation(np.flatnonzero(conditions.codes == code))
        n_folds = np.clip(len(cells) // (2 * _MIN_REPLICATE_CELLS), _MIN_FOLDS, _MAX_FOLDS)
        folds[cells] = code * _MAX_FOLDS + np.arange(len(cells)) % n_folds
    return folds


def _split_condition(conditions: Labels, code: int, samples: np.ndarray, min_replicates: int) -> dict[int, np.ndarray]:
    """Return the cell indices of each sample that has at least `_MIN_REPLICATE_CELLS` cells in one condition."""
    cells = np.flatnonzero(conditions.codes == code)
    cells_by_sample = {
        sample: cells[indices]
        for sample, indices in enumerate(split_indices_by_label(samples[cells]))
        if len(indices) >= _MIN_REPLICATE_CELLS
    }
    if len(cells_by_sample) < min_replicates:
        requirement = f"at least {_MIN_REPLICATE_CELLS} cells"
        if min_replicates > 1:
            requirement = f"{min_replicates} replicates of {requirement}, and has {len(cells_by_sample)}"
        raise ValueError(
            f"The condition {conditions.names[code]!r} of `condition_key` has {len(cells):,} cells, but needs "
            f"{requirement}. Pool samples or conditions, or pass more cells."
        )
    return cells_by_sample


def make_replicates(conditions: Labels, samples: np.ndarray | None, *, use_folds: bool, rng: Seed) -> Replicates:
    """Split the cells of two conditions into replicates, which are paired if most samples have both conditions.

    Parameters
    ----------
    conditions
        Each cell's condition: 0, 1, or -1 for an excluded cell.
    samples
        Each cell's sample, of shape `(n_cells,)`, or None if there are no biological replicates.
    use_folds
        Without `samples`, whether the replicates are random folds of each condition, instead of all its cells.
    rng
        Seeds the folds.
    """
    if samples is not None:
        min_replicates = _MIN_SAMPLES
    elif use_folds:
        samples = _assign_folds(conditions, rng)
        min_replicates = _MIN_FOLDS
    else:
        samples = conditions.codes
        min_replicates = 1
    first, second = (_split_condition(conditions, code, samples, min_replicates) for code in range(2))
    shared_samples = [sample for sample in first if sample in second]
    if len(shared_samples) > max(1, _MIN_PAIRED_FRACTION * max(len(first), len(second))):
        return Replicates(
            [first[sample] for sample in shared_samples], [second[sample] for sample in shared_samples], is_paired=True
        )
    return Replicates(list(first.values()), list(second.values()), is_paired=False)
