"""The batch effects in a fitted model's predictions, which denoising removes.

The model is fitted with the batch as a covariate, so it describes each batch as it was measured. The effects are
estimated from its predictions and not from the counts: what shrinkage has left out of them needs no correction.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._integration import fit_additive_effects
from truecounts._io.count_matrix import CountMatrix
from truecounts._stats import make_indicator_matrix, sample_stratified
from truecounts._utils import get_block_row_count, limit_blas_threads, make_slices, thread_imap

from .model import SAMPLE_CELLS, CellEmbedding, CountModel


@limit_blas_threads()
def estimate_batch_effects(
    model: CountModel,
    cells: CellEmbedding,
    counts: CountMatrix,
    predict: Callable[[sparse.csr_array, np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the log effects to subtract, as a table with the rows of `model.offsets`.

    A batch's rows have its effect on all cell types. A population's row has what remains of its difference from the
    same type and covariates in other batches.

    Parameters
    ----------
    model, cells, counts
        The result and the input of a fit whose last categorical covariate is the batch.
    predict
        Returns the denoised values of a block of counts, given the indices of its cells.
    rng
        Samples the cells.
    """
    # A stratum is a cell type under one combination of the categorical covariates that are kept.
    keys = [model.population_groups[cells.populations], *cells.offset_rows[:, 1:-1].T]
    strata = pd.MultiIndex.from_arrays(keys).factorize()[0]
    first_batch_row = cells.offset_rows[:, -1].min()
    batches = cells.offset_rows[:, -1] - first_batch_row
    labels = np.column_stack([cells.populations, strata, batches])
    n_labels = labels.max(axis=0) + 1
    sample = sample_stratified(np.where(counts.depth > 0, batches, -1), 2 * SAMPLE_CELLS, rng)
    sample_counts = counts.take(sample)
    n_continuous = model.n_continuous_covariates

    def sum_predictions(rows: slice) -> np.ndarray:
        indices = sample[rows]
        values = predict(sample_counts[rows], indices)
        if n_continuous:  # Their effects are kept, so they must not count as differences between batches.
            values /= np.exp(
                cells.coordinates[indices, 2 : 2 + n_continuous] @ model.genes.loadings[:, :n_continuous].T
            )
        return make_indicator_matrix(labels[indices], n_labels).T @ values

    blocks = make_slices(len(sample), get_block_row_count(counts.shape[1], 1 << 23, 1))
    totals = sum(thread_imap(sum_predictions, blocks), np.float32(0))
    population_totals, stratum_totals, batch_totals = np.split(totals, np.cumsum(n_labels)[:-1])

    def sum_exposures(indices: np.ndarray) -> sparse.csr_array:
        entries = (counts.depth[indices].astype(np.float32), (strata[indices], batches[indices]))
        return sparse.csr_array(entries, tuple(n_labels[1:]))

    rates, effects = fit_additive_effects(stratum_totals, batch_totals, sum_exposures(sample).toarray())
    table = np.zeros_like(model.offsets)
    table[first_batch_row : first_batch_row + len(effects)] = np.log(effects)
    for population, population_total in enumerate(population_totals):
        exposures = sum_exposures(sample[cells.populations[sample] == population])
        table[population] = np.log((population_total + 1) / ((rates * (exposures @ effects)).sum(axis=0) + 1))
    return table
