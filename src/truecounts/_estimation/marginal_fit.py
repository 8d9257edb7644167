"""Negative binomial regression of each gene on depth, within each group.

The coefficients are fitted by Fisher scoring. The dispersion is the posterior geometric mean on a grid, from the
Cox-Reid adjusted likelihood and an empirical Bayes prior.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._simulation.model import MIN_MEAN
from truecounts._stats import compute_grid_posterior, multiply_sparse_dense, take_columns
from truecounts._stats.fast_math import ONE, ZERO, exp, float32
from truecounts._stats.negative_binomial import compute_log_binomial_coefficients
from truecounts._utils import kernel, make_slices, thread_map

_DISPERSION_GRID = np.geomspace(0.002, 64, 21)  # From nearly Poisson to nearly all-or-nothing.
_N_DISPERSION_UPDATES = 2
_BLOCK_GENES = 1024
# The likelihood of a dispersion is computed from histograms of the log means. Lower means contribute nothing to it.
_MIN_LOG_MEAN = float32(-12)
_BINS_PER_UNIT = float32(10)
_N_SCORING_STEPS = 2  # After each dispersion update.
_MAX_SLOPE = 1.0  # A gene's mean does not decrease with depth, and grows at most with its square.
_INITIAL_SLOPE_VARIANCE = 0.05  # Only weights the genes in the estimate of the prior variance of the slopes.
_PSEUDOCOUNT = 0.5  # Jeffreys' prior: a gene that is undetected in a small group is rare there, not absent.


class Offsets(NamedTuple):
    """The fixed terms of a group's log means, from trends, conditions and samples: `design @ effects`."""

    design: sparse.csr_array  # Cells x terms.
    effects: np.ndarray  # Terms x genes.

    @classmethod
    def make_empty(cls, n_cells: int, n_genes: int) -> "Offsets":
        """Return offsets with no terms."""
        return cls(sparse.csr_array((n_cells, 0), dtype=float32), np.empty((0, n_genes), float32))


class Marginals(NamedTuple):
    """The fit of one group: log mean = intercept + log depth + slope x centered log depth + offsets."""

    intercepts: np.ndarray
    slopes: np.ndarray
    dispersions: np.ndarray
    log_depths: np.ndarray
    offsets: Offsets

    def predict_means(self, gene_indices: np.ndarray) -> np.ndarray:
        """Return the fitted means of the group's cells, with shape `(n_cells, len(gene_indices))`."""
        log_depths = self.log_depths.astype(float32)[:, None]
        centered_log_depths = log_depths - log_depths.mean()
        design = np.hstack([log_depths, np.ones_like(log_depths), centered_log_depths])
        coefficients = [np.ones(len(gene_indices)), self.intercepts[gene_indices], self.slopes[gene_indices]]
        log_means = design @ np.array(coefficients, float32)
        if len(self.offsets.effects):
            multiply_sparse_dense(self.offsets.design, self.offsets.effects[:, gene_indices], add_to=log_means)
        return np.exp(log_means, out=log_means)


class _GroupData(NamedTuple):
    """The data of one group and one block of genes, as the plain arrays that the kernel takes."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    offset_data: np.ndarray
    offset_indices: np.ndarray
    offset_indptr: np.ndarray
    offset_effects: np.ndarray
    log_depths: np.ndarray
    mean_log_depth: float32


class _GeneSums(NamedTuple):
    """Sums over the cells for each gene: the score, the Fisher information, and the total of the means."""

    intercept_score: np.ndarray
    slope_score: np.ndarray
    intercept_information: np.ndarray
    cross_information: np.ndarray
    slope_information: np.ndarray
    expected_totals: np.ndarray


def fit_marginals(
    counts: list[sparse.csr_array], log_depths: list[np.ndarray], offsets: list[Offsets] | None = None
) -> list[Marginals]:
    """Fit the marginal distributions of each group.

    Parameters
    ----------
    counts
        For each group, a matrix of shape `(n_cells, n_genes)`.
    log_depths
        For each group, an array of shape `(n_cells,)`.
    offsets
        For each group, the fixed terms of the log means. By default there are none.
    """
    gene_totals = np.sum([_sum_genes(block) for block in counts], axis=0)
    pooled_rates = gene_totals / np.exp(np.concatenate(log_depths)).sum()
    group_offsets = offsets or [Offsets.make_empty(*block.shape) for block in counts]
    return [_fit_group(*group, pooled_rates) for group in zip(counts, log_depths, group_offsets, strict=True)]


def _sum_genes(counts: sparse.csr_array) -> np.ndarray:
    """Return each gene's total count in float64."""
    return np.bincount(counts.indices, counts.data, counts.shape[1])


def _fit_group(
    counts: sparse.csr_array, log_depths: np.ndarray, offsets: Offsets, pooled_rates: np.ndarray
) -> Marginals:
    """Fit one group. `pooled_rates` contains each gene's count per unit of depth over all groups."""
    gene_totals = _sum_genes(counts)
    total_depth = np.exp(log_depths).sum()
    gene_blocks = make_slices(counts.shape[1], _BLOCK_GENES)

    def prepare_block(genes: slice) -> _GroupData:
        block = take_columns(counts, np.arange(genes.start, genes.stop))
        return _GroupData(
            data=block.data,
            indices=block.indices,
            indptr=block.indptr,
            offset_data=offsets.design.data,
            offset_indices=offsets.design.indices,
            offset_indptr=offsets.design.indptr,
            offset_effects=np.ascontiguousarray(offsets.effects[:, genes]),
            log_depths=log_depths.astype(float32),
            mean_log_depth=float32(log_depths.mean()),
        )

    blocks = list(zip(gene_blocks, thread_map(prepare_block, gene_blocks), strict=True))
    loss_table = _tabulate_losses(float(counts.data.max(initial=1)))
    # These three arrays are updated in place.
    intercepts = np.log(np.maximum(gene_totals, 1e-6) / total_depth).astype(float32)
    slopes = np.zeros_like(intercepts)
    dispersions = np.zeros_like(intercepts)

    def accumulate_block(job: tuple[slice, _GroupData], n_bins: int) -> tuple[np.ndarray, np.ndarray]:
        genes, block = job
        histograms = np.zeros((len(intercepts[genes]), n_bins, 2), float32)
        return _accumulate_sums(block, intercepts[genes], slopes[genes], dispersions[genes], histograms), histograms

    def compute_sums() -> _GeneSums:
        return _GeneSums(*np.hstack(thread_map(lambda job: accumulate_block(job, 0)[0], blocks), dtype=float))

    def compute_losses(job: tuple[slice, _GroupData]) -> np.ndarray:
        _, histograms = accumulate_block(job, len(loss_table) // 2)
        return histograms.reshape(len(histograms), -1) @ loss_table

    if len(offsets.effects):
        intercepts += np.log(np.maximum(gene_totals, 1e-6) / compute_sums().expected_totals)
    count_log_likelihoods = _compute_count_log_likelihoods(counts, gene_totals)
    for _ in range(_N_DISPERSION_UPDATES):
        log_likelihoods = count_log_likelihoods.T - np.vstack(thread_map(compute_losses, blocks))
        posterior, _ = compute_grid_posterior(log_likelihoods, gene_totals)
        dispersions[:] = np.exp(posterior @ np.log(_DISPERSION_GRID))
        for _ in range(_N_SCORING_STEPS):
            _run_scoring_step(intercepts, slopes, compute_sums())

    # Match each gene's expected total to its observed total, shrunk toward the pooled rate by the pseudocount.
    prior_totals = np.maximum(pooled_rates * total_depth, MIN_MEAN)
    shrunken_totals = (gene_totals + _PSEUDOCOUNT) / (1 + _PSEUDOCOUNT / prior_totals)
    intercepts += np.log(shrunken_totals / compute_sums().expected_totals)
    return Marginals(intercepts, slopes, dispersions, log_depths, offsets)


def _tabulate_losses(max_count: float) -> np.ndarray:
    """Return the negative log-likelihood's terms in the mean, with a row for each bin of `_accumulate_sums`."""
    n_bins = int((np.log(max_count) + 5 - _MIN_LOG_MEAN) * _BINS_PER_UNIT)
    means = np.exp(_MIN_LOG_MEAN + np.arange(-1, n_bins + 1) / _BINS_PER_UNIT)
    per_count = np.log1p(np.outer(means, _DISPERSION_GRID))
    # Sheppard's correction removes the variance that interpolation between two bins adds.
    per_count = per_count[1:-1] - np.diff(per_count, 2, axis=0) / 12
    return np.hstack([per_count / _DISPERSION_GRID, per_count]).reshape(2 * n_bins, -1)


@kernel
def _accumulate_sums(
    group: _GroupData, intercepts: np.ndarray, slopes: np.ndarray, dispersions: np.ndarray, histograms: np.ndarray
) -> np.ndarray:
    """Return the fields of `_GeneSums` as rows, or instead fill `histograms` if it has any bins.

    `histograms` has shape `(n_genes, n_bins, 2)`: the number of cells and their total count, by log mean.
    """
    n_genes = len(intercepts)
    sums = np.zeros((6, n_genes), float32)
    max_position = float32(histograms.shape[1] - 1.001)
    counts = np.empty(n_genes, float32)
    means = np.empty(n_genes, float32)
    residuals = np.empty(n_genes, float32)
    weights = np.empty(n_genes, float32)
    for cell in range(len(group.log_depths)):
        log_depth = group.log_depths[cell]
        centered = log_depth - group.mean_log_depth
        for gene in range(n_genes):
            counts[gene] = 0
            means[gene] = intercepts[gene] + log_depth + slopes[gene] * centered
        for entry in range(group.offset_indptr[cell], group.offset_indptr[cell + 1]):
            term_weight = group.offset_data[entry]
            term_effects = group.offset_effects[group.offset_indices[entry]]
            for gene in range(n_genes):
                means[gene] += term_weight * term_effects[gene]
        for entry in range(group.indptr[cell], group.indptr[cell + 1]):
            counts[np.uint32(group.indices[entry])] = group.data[entry]
        if histograms.size:
            for gene in range(n_genes):
                position = min(max((means[gene] - _MIN_LOG_MEAN) * _BINS_PER_UNIT, ZERO), max_position)
                lower_bin = np.uint32(np.int32(position))
                fraction = position - float32(lower_bin)
                histograms[gene, lower_bin, 0] += ONE - fraction
                histograms[gene, lower_bin, 1] += (ONE - fraction) * counts[gene]
                histograms[gene, lower_bin + np.uint32(1), 0] += fraction
                histograms[gene, lower_bin + np.uint32(1), 1] += fraction * counts[gene]
            continue
        for gene in range(n_genes):
            means[gene] = exp(means[gene])

        for gene in range(n_genes):
            mean_variance_ratio = ONE / (ONE + dispersions[gene] * means[gene])
            residuals[gene] = (counts[gene] - means[gene]) * mean_variance_ratio
            weights[gene] = means[gene] * mean_variance_ratio
        _add_scaled(sums[0], ONE, residuals)
        _add_scaled(sums[1], centered, residuals)
        _add_scaled(sums[2], ONE, weights)
        _add_scaled(sums[3], centered, weights)
        _add_scaled(sums[4], centered * centered, weights)
        _add_scaled(sums[5], ONE, means)
    return sums


@kernel
def _add_scaled(totals: np.ndarray, factor: float32, values: np.ndarray) -> None:
    """Add `factor * values` to `totals`, in place."""
    for gene in range(len(totals)):
        totals[gene] += factor * values[gene]


def _compute_count_log_likelihoods(counts: sparse.csr_array, gene_totals: np.ndarray) -> np.ndarray:
    """Return the terms of the log-likelihood that do not depend on the means, with shape `(n_grid, n_genes)`."""
    n_cells, n_genes = counts.shape
    value_codes, values = pd.factorize(counts.data)
    log_coefficients = compute_log_binomial_coefficients(values.astype(float), _DISPERSION_GRID)
    value_terms = log_coefficients + np.outer(values, np.log(_DISPERSION_GRID))
    histograms = sparse.coo_array((np.ones(len(value_codes)), (counts.indices, value_codes)), (n_genes, len(values)))
    # Without the Cox-Reid adjustment for the fitted mean, small groups would be biased toward Poisson.
    cox_reid_terms = np.log1p(np.outer(_DISPERSION_GRID, gene_totals / n_cells)) / 2
    return (histograms @ value_terms).T + cox_reid_terms


def _run_scoring_step(intercepts: np.ndarray, slopes: np.ndarray, sums: _GeneSums) -> None:
    """Update `intercepts` and `slopes` in place, shrinking the slopes under an estimated zero-mean normal prior."""
    # The slope's information and score, with the intercept profiled out.
    information = np.maximum(sums.slope_information - sums.cross_information**2 / sums.intercept_information, 1e-9)
    score = sums.slope_score - sums.cross_information / sums.intercept_information * sums.intercept_score
    unshrunken_slopes = slopes + score / information
    error_variances = 1 / information

    prior_variance = 0.0
    if information.max() > 1:
        precisions = 1 / (_INITIAL_SLOPE_VARIANCE + error_variances)
        prior_variance = max(np.average(unshrunken_slopes**2 - error_variances, weights=precisions**2), 0)
    shrunken_slopes = unshrunken_slopes * prior_variance / (prior_variance + error_variances)
    new_slopes = np.clip(shrunken_slopes, -_MAX_SLOPE, _MAX_SLOPE)

    intercept_score = sums.intercept_score - sums.cross_information * (new_slopes - slopes)
    intercepts += np.clip(intercept_score / sums.intercept_information, -1, 1)
    slopes[:] = new_slopes
