"""The log-linear negative binomial model behind every simulation, and its sampler for a block of cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._stats import drop_zeros, make_csr, multiply_sparse_dense, select_evenly_spaced
from truecounts._stats.fast_math import HALF, ZERO, exp, float32
from truecounts._stats.negative_binomial import compute_detection_probability, compute_quantiles
from truecounts._utils import get_block_row_count, kernel

from .copula import Copula

# A block's four dense arrays fit the CPU cache. The block size depends only on the number of genes, so neither
# threads nor chunks can change the rounding of a matrix product, and with it a count.
_BLOCK_ENTRIES = 1 << 19
_MIN_BLOCK_CELLS = 16
_MAX_BLOCK_CELLS = 2048

MIN_MEAN = 1e-20  # Replaces zero, which has no logarithm.

Columns = dict[str, np.ndarray | pd.Categorical]  # Columns for `obs` or `var`, by name.


def get_block_size(n_genes: int) -> int:
    """Return the number of cells that are sampled together."""
    return get_block_row_count(n_genes, _BLOCK_ENTRIES, _MIN_BLOCK_CELLS, _MAX_BLOCK_CELLS)


@dataclass(frozen=True)
class Cells:
    """The per-cell inputs of the sampler. Indexing selects a subset of the cells."""

    design: sparse.csr_array  # Cells x terms.
    group_codes: np.ndarray
    library_sizes: np.ndarray
    rng_keys: np.ndarray | None = None  # The key of each cell's random sequence, required to draw true counts.
    template_indices: np.ndarray | None = None  # For a twin, each cell's reference cell within its group.

    def __len__(self) -> int:
        return len(self.group_codes)

    def __getitem__(self, rows: slice | np.ndarray) -> "Cells":
        return Cells(
            design=self.design[rows],
            group_codes=self.group_codes[rows],
            library_sizes=self.library_sizes[rows],
            rng_keys=None if self.rng_keys is None else self.rng_keys[rows],
            template_indices=None if self.template_indices is None else self.template_indices[rows],
        )

    def select_representatives(self, max_cells: int) -> "Cells":
        """Return at most `max_cells` cells, evenly spaced over the groups and their library sizes."""
        return self[select_evenly_spaced(np.lexsort((self.library_sizes, self.group_codes)), max_cells)]


@kernel
def _fill_moments(means: np.ndarray, dispersions: np.ndarray, bcv: np.ndarray) -> None:
    """Convert log means and dispersion factors to means and dispersions, in place."""
    bcv_common = bcv[0]
    bcv_trend = bcv[1]
    for entry in range(len(means)):
        mean = exp(max(means[entry], float32(-60)))
        means[entry] = mean
        gene_bcv = bcv_common + bcv_trend / np.sqrt(mean)
        dispersions[entry] = dispersions[entry] * gene_bcv * gene_bcv


@kernel
def _find_candidates(
    log_means: np.ndarray, scores: np.ndarray, is_candidate: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> None:
    """Fill the CSR pattern of the entries whose quantile may be nonzero. `indices` needs one spare element.

    The probability of a nonzero count is at most the mean, so the quantile is zero if the normal tail beyond the score
    is larger. That tail's logarithm exceeds -0.7 - 0.8 z - z² / 2 for z >= 0. `is_candidate` is scratch space.
    """
    entry = np.uint64(0)
    for cell in range(len(scores)):
        cell_scores = scores[cell]
        cell_log_means = log_means[cell]
        for gene in range(len(is_candidate)):
            score = max(cell_scores[gene], ZERO)
            is_candidate[gene] = cell_log_means[gene] > float32(-0.7) - score * (float32(0.8) + HALF * score)
        for gene in range(len(is_candidate)):
            indices[entry] = gene
            entry += np.uint64(is_candidate[gene])
        indptr[cell + 1] = entry


@kernel
def _take_entries(
    table: np.ndarray, rows: np.ndarray, indices: np.ndarray, indptr: np.ndarray, values: np.ndarray
) -> None:
    """Fill the `values` of a CSR pattern from `table[rows]`."""
    for cell in range(len(rows)):
        row = table[rows[cell]]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            values[entry] = row[np.uint32(indices[entry])]


@dataclass(frozen=True)
class ExpressionModel:
    """A negative binomial model with mean = exp(design @ effects) and dispersion = factor x (common + trend / √mean)².

    Term 0 scales all genes of a cell, and term 1 + k is the log profile of group k. Any other terms follow.
    """

    group_names: list[str]
    effects: np.ndarray  # Terms x genes.
    dispersion_factors: np.ndarray  # 1 x genes, or groups x genes.
    bcv: np.ndarray  # The common and trend coefficients of the biological coefficient of variation.
    median_library_size: float
    # Groups x genes of factors on the means at which quantiles are taken. A twin's copula factors are not normal, so
    # its counts average to the model's means only with this correction.
    mean_adjustments: np.ndarray | None = None

    @property
    def n_genes(self) -> int:
        """The number of genes."""
        return self.effects.shape[1]

    @cached_property
    def _log_mean_adjustments(self) -> np.ndarray:
        assert self.mean_adjustments is not None
        return np.log(self.mean_adjustments)

    def compute_moments(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and the dispersions, both of shape `(n_cells, n_genes)`."""
        means = multiply_sparse_dense(cells.design, self.effects)
        dispersions = self.dispersion_factors[cells.group_codes % len(self.dispersion_factors)]
        _fill_moments(means.ravel(), dispersions.ravel(), self.bcv)
        return means, dispersions

    def compute_detection_probabilities(self, cells: Cells) -> np.ndarray:
        """Return each entry's probability of a nonzero true count."""
        return compute_detection_probability(*self.compute_moments(cells))

    def draw_counts(self, cells: Cells, copula: Copula) -> sparse.csr_array:
        """Draw the true counts of a block of cells."""
        assert cells.rng_keys is not None
        log_means = multiply_sparse_dense(cells.design, self.effects)
        scores = copula.draw_scores(cells.rng_keys, cells.group_codes, cells.template_indices)

        # Most counts are certainly zero, and need neither their moments nor a quantile.
        genes = np.empty(scores.size + 1, np.int32)
        indptr = np.zeros(len(cells) + 1, np.int32)
        adjusted_log_means = log_means
        if self.mean_adjustments is not None:
            adjusted_log_means = log_means + self._log_mean_adjustments[cells.group_codes]
        _find_candidates(adjusted_log_means, scores, np.empty(self.n_genes, bool), genes, indptr)
        genes = genes[: indptr[-1]]

        def take_candidates(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
            values = np.empty(len(genes), table.dtype)
            _take_entries(table, rows.astype(np.intp) % len(table), genes, indptr, values)
            return values

        means = take_candidates(log_means, np.arange(len(cells)))
        dispersions = take_candidates(self.dispersion_factors, cells.group_codes)
        _fill_moments(means, dispersions, self.bcv)
        if self.mean_adjustments is not None:
            # Using `adjusted_log_means` would round differently, and change what a saved twin draws for a seed.
            means *= take_candidates(self.mean_adjustments, cells.group_codes)
        quantiles = compute_quantiles(means, dispersions, take_candidates(scores, np.arange(len(cells))))
        return drop_zeros(make_csr(quantiles, genes, indptr, scores.shape))
