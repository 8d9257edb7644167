"""The parameters of the model, and the likelihood and its derivatives at every entry of a block of counts."""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from truecounts._stats import make_csr, multiply_sparse_dense
from truecounts._stats.fast_math import exp, log
from truecounts._utils import get_block_row_count, inline, kernel, make_slices

from .tables import (
    BIN_WIDTH,
    DISPERSIONS,
    MEAN_MECHANISM,
    MIN_LOG_MEAN,
    N_BINS,
    N_DISPERSIONS,
    tabulate_log_zero_probability,
)

Scalar: TypeAlias = float | np.float32

LOG_ZERO = -100.0  # A finite log(0): the log depth of an empty cell, and the intercept of an undetected gene.
_BLOCK_ENTRIES = 1 << 19  # A few arrays of this size fit in the CPU cache.
_MIN_BLOCK_ROWS = 32

# The kernels need float32 constants, because numba would promote their arithmetic to float64 otherwise.
_ZERO = np.float32(0)
_ONE = np.float32(1)
_MIN_LOG_MEAN = np.float32(MIN_LOG_MEAN)
_MAX_LOG_MEAN = np.float32(MIN_LOG_MEAN + BIN_WIDTH * (N_BINS - 1))
_INVERSE_BIN_WIDTH = np.float32(1 / BIN_WIDTH)
MAX_GRID_POSITION = np.float32(N_BINS - 1.001)
_DISPERSIONS = DISPERSIONS.astype(np.float32)
_BOUND, _LOOKUP, _DISPERSION, _INTERCEPT, _SLOPE = range(5)  # The rows of `_tabulate_summands`.


class Parameters(NamedTuple):
    """The parameters of cells or of genes, which have the same fields so that one kernel serves both.

    Attributes
    ----------
    coordinates
        For cells, the design matrix with the columns `[log depth, 1, *regressors]`. For genes, the coefficients
        `[1, intercept, *loadings]`. The log means are `cells.coordinates @ genes.coordinates.T`.
    upper_bounds
        An entry's log mean is clipped to the sum of its cell's and its gene's value.
    lookup_indices
        An entry's row in a lookup table is the sum of its cell's value, `dropout_index * N_DISPERSIONS`, and its
        gene's value, which is an index into `DISPERSIONS`.
    """

    coordinates: np.ndarray
    upper_bounds: np.ndarray
    lookup_indices: np.ndarray

    @property
    def log_depth(self) -> np.ndarray:
        """A view of the cells' log depth."""
        return self.coordinates[:, 0]

    @property
    def regressors(self) -> np.ndarray:
        """A view of the cells' continuous covariates, population axes and latent factors, in that order."""
        return self.coordinates[:, 2:]

    @property
    def intercepts(self) -> np.ndarray:
        """A view of the genes' intercepts."""
        return self.coordinates[:, 1]

    @property
    def loadings(self) -> np.ndarray:
        """A view of the genes' coefficients for the regressors."""
        return self.coordinates[:, 2:]

    def take(self, indices: slice | np.ndarray) -> "Parameters":
        """Return the parameters of the cells or genes at `indices`."""
        return Parameters(self.coordinates[indices], self.upper_bounds[indices], self.lookup_indices[indices])


def compute_finite_log(values: np.ndarray) -> np.ndarray:
    """Return the natural logarithm of `values`, with `LOG_ZERO` for zeros."""
    return np.log(values, out=np.full(len(values), LOG_ZERO), where=values > 0)


def initialize_design(depth: np.ndarray, known_regressors: np.ndarray, rank: int) -> np.ndarray:
    """Return the cells' design matrix `[log depth, 1, *known_regressors]`, followed by `rank` zero factors."""
    n_cells = len(depth)
    columns = [compute_finite_log(depth), np.ones(n_cells), known_regressors, np.zeros((n_cells, rank))]
    return np.column_stack(columns).astype(np.float32)


def make_cell_parameters(design: np.ndarray, dropout_indices: np.ndarray) -> Parameters:
    """Return the parameters of cells, given their design matrix and their rows of `dropout_parameters`."""
    # A gene's upper bound is relative to depth, so a cell contributes its log depth.
    return Parameters(design, design[:, 0].copy(), (dropout_indices * N_DISPERSIONS).astype(np.int32))


class Offsets(NamedTuple):
    """The additive effects of categorical variables on the log means."""

    table: np.ndarray  # Shape (n_labels, n_genes), with the labels of all variables stacked.
    rows: np.ndarray  # Shape (n_cells, n_variables): each cell's rows of `table`.

    def take_cells(self, indices: np.ndarray) -> "Offsets":
        """Return the offsets of the cells at `indices`."""
        return Offsets(self.table, self.rows[indices]) if self.rows.size else self

    def add_to(self, log_means: np.ndarray, block: slice, *, genes_as_rows: bool = False) -> None:
        """Add the offsets in place to `log_means`, whose rows are the cells, or the genes, in `block`."""
        if genes_as_rows:
            for rows in self.rows.T:
                log_means += np.ascontiguousarray(self.table[:, block].T).take(rows, axis=1, mode="clip")
        elif self.rows.size:
            rows = self.rows[block]
            indptr = np.arange(len(rows) + 1) * rows.shape[1]
            indicators = make_csr(np.ones(rows.size, np.float32), rows.ravel(), indptr, (len(rows), len(self.table)))
            multiply_sparse_dense(indicators, self.table, add_to=log_means)


NO_OFFSETS = Offsets(np.empty((0, 0)), np.empty((0, 0), int))


class Likelihood(NamedTuple):
    """The dropout parameters, with the lookup tables for the log-likelihood of a zero count."""

    dropout_parameters: np.ndarray
    log_zero_probability: np.ndarray
    zero_scores: np.ndarray  # The flattened derivative of `log_zero_probability`. It is empty without dropout.

    @classmethod
    def from_dropout_parameters(cls, dropout_parameters: np.ndarray) -> "Likelihood":
        """Tabulate the likelihood of a zero under `dropout_parameters`."""
        log_zero_probability = tabulate_log_zero_probability(dropout_parameters)
        zero_scores = np.gradient(log_zero_probability, BIN_WIDTH, axis=2).astype(np.float32).ravel()
        likelihood = cls(dropout_parameters.astype(np.float32), log_zero_probability, zero_scores)
        return likelihood if likelihood.has_dropout else likelihood._replace(zero_scores=zero_scores[:0])

    @property
    def has_dropout(self) -> bool:
        """Whether there is dropout. Only `NO_DROPOUT` has a slope of 0."""
        return bool(self.dropout_parameters[:, 1].any())


def make_row_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Split the rows of a matrix into blocks whose dense arrays fit in the CPU cache."""
    return make_slices(n_rows, get_block_row_count(n_columns, _BLOCK_ENTRIES, _MIN_BLOCK_ROWS))


@inline
def get_grid_position(log_mean: Scalar) -> np.float32:
    """Return the fractional index of `log_mean` in `LOG_MEANS`, clipped so that the next bin exists."""
    return min(max((log_mean - _MIN_LOG_MEAN) * _INVERSE_BIN_WIDTH, _ZERO), MAX_GRID_POSITION)


@inline
def interpolate_table(table: np.ndarray, row: int, log_mean: Scalar) -> float:
    """Interpolate one row of a flattened lookup table linearly at `log_mean`."""
    position = get_grid_position(log_mean)
    lower_bin = np.int32(position)
    index = np.uint32(row * np.int32(N_BINS) + lower_bin)
    return table[index] + (position - np.float32(lower_bin)) * (table[index + np.uint32(1)] - table[index])


@kernel
def _fill_derivatives(
    log_means: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    zero_scores: np.ndarray,
    depends_on_mean: bool,
    damping: Scalar,
    weights: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Overwrite `log_means` with the scores, and fill `weights`. `scratch` has three rows of zeros.

    `rows` and `columns` come from `_tabulate_summands`. `zero_scores` is empty if there is no dropout.
    """
    row_counts = scratch[0]
    row_zero_scores = scratch[1]
    retention_scores = scratch[2]  # The derivative of the log probability that a nonzero count escapes dropout.
    n_columns = len(row_counts)
    for row in range(len(log_means)):
        values = log_means[row]
        row_weights = weights[row]
        row_bound = rows[_BOUND, row]
        row_dispersion = rows[_DISPERSION, row]
        entries = range(np.uint32(indptr[row]), np.uint32(indptr[row + 1]))
        # With a dense row of counts, the loops over the columns have no branch and vectorize.
        for entry in entries:
            row_counts[np.uint32(indices[entry])] = counts[entry]
        for column in range(n_columns):
            values[column] = min(values[column], row_bound + columns[_BOUND, column])
            row_weights[column] = exp(values[column])

        if len(zero_scores):
            row_lookup = rows[_LOOKUP, row]
            row_intercept = rows[_INTERCEPT, row]
            row_slope = rows[_SLOPE, row]
            for column in range(n_columns):
                lookup = np.int32(row_lookup + columns[_LOOKUP, column])
                row_zero_scores[column] = interpolate_table(zero_scores, lookup, values[column])
            # Dropout depends on the mean, or on the rate, for which its posterior mean is substituted.
            for column in range(0 if depends_on_mean else n_columns):
                dispersion = row_dispersion + columns[_DISPERSION, column]
                rate_ratio = (_ONE + dispersion * row_counts[column]) / (_ONE + dispersion * row_weights[column])
                values[column] += log(rate_ratio)
            for column in range(n_columns):
                slope = row_slope + columns[_SLOPE, column]
                logit = row_intercept + columns[_INTERCEPT, column] + slope * values[column]
                retention_scores[column] = -slope / (_ONE + exp(-logit))

        for column in range(n_columns):
            mean = row_weights[column]
            shrinkage = _ONE / (_ONE + (row_dispersion + columns[_DISPERSION, column]) * mean)
            residual = row_counts[column] - mean
            values[column] = residual * shrinkage + retention_scores[column] * (_ONE if depends_on_mean else shrinkage)
            # A count far above its mean gets more than its expected weight, or the step would overshoot.
            row_weights[column] = (mean + max(damping * residual, _ZERO)) * shrinkage
        for column in range(n_columns if len(zero_scores) else 0):
            is_zero = row_counts[column] == 0
            values[column] = row_zero_scores[column] if is_zero else values[column]
            row_weights[column] = abs(row_zero_scores[column]) if is_zero else row_weights[column]
        for entry in entries:
            row_counts[np.uint32(indices[entry])] = _ZERO


def _tabulate_summands(parameters: Parameters, likelihood: Likelihood, *, are_genes: bool) -> np.ndarray:
    """Return five rows of values for cells or for genes. An entry's value is the sum of its cell's and its gene's."""
    summands = np.zeros((5, len(parameters.upper_bounds)), np.float32)
    summands[_BOUND] = parameters.upper_bounds
    summands[_LOOKUP] = parameters.lookup_indices
    if are_genes:
        summands[_DISPERSION] = _DISPERSIONS.take(parameters.lookup_indices)
    elif likelihood.has_dropout:
        summands[_INTERCEPT:] = likelihood.dropout_parameters.T[:2].take(parameters.lookup_indices // N_DISPERSIONS, 1)
    return summands


def compute_derivatives(
    counts: sparse.csr_array | sparse.csc_array,
    block: slice,
    rows: Parameters,
    columns: Parameters,
    likelihood: Likelihood,
    offsets: Offsets = NO_OFFSETS,
    *,
    damped: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the approximate negative second derivative of the log-likelihood in each log mean.

    Parameters
    ----------
    counts
        Shape `(n_cells, n_genes)`. The rows of the result are cells if it is CSR, and genes if it is CSC.
    block
        The rows of the result to compute.
    rows, columns
        The parameters of all cells and all genes for CSR, and the reverse for CSC.
    likelihood, offsets
        The remaining parameters of the model.
    damped
        Whether to increase the weights of counts above their mean, as a Newton step requires.

    Returns
    -------
    The scores and the weights, each of shape `(n_block_rows, n_columns)`.
    """
    genes_as_rows = counts.format == "csc"
    rows = rows.take(block)
    scores = rows.coordinates @ columns.coordinates.T
    offsets.add_to(scores, block, genes_as_rows=genes_as_rows)
    weights = np.empty_like(scores)
    _fill_derivatives(
        scores,
        counts.data,
        counts.indices,
        counts.indptr[block.start : block.stop + 1],
        _tabulate_summands(rows, likelihood, are_genes=genes_as_rows),
        _tabulate_summands(columns, likelihood, are_genes=not genes_as_rows),
        likelihood.zero_scores,
        bool(likelihood.dropout_parameters[0, 2] == MEAN_MECHANISM),
        np.float32(0.5 if damped else 0),
        weights,
        np.zeros((3, scores.shape[1]), np.float32),
    )
    return scores, weights


@kernel
def _sum_log_likelihoods(
    log_means: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    cells: Parameters,
    genes: Parameters,
    log_zero_probability: np.ndarray,
    dropout_parameters: np.ndarray,
) -> np.ndarray:
    totals = np.zeros(len(log_means))
    gene_lookups = genes.lookup_indices
    for cell in range(len(log_means)):
        values = log_means[cell]
        cell_lookup = cells.lookup_indices[cell]
        total = _ZERO
        intercept = dropout_parameters[cell_lookup // N_DISPERSIONS, 0]
        slope = dropout_parameters[cell_lookup // N_DISPERSIONS, 1]
        for gene in range(len(values)):
            total += interpolate_table(log_zero_probability, cell_lookup + gene_lookups[gene], values[gene])
        for entry in range(indptr[cell], indptr[cell + 1]):
            index = np.uint32(indices[entry])
            log_mean = min(values[index], _MAX_LOG_MEAN)
            dispersion = _DISPERSIONS[gene_lookups[index]]
            count = counts[entry]
            total += count * log_mean - (count + _ONE / dispersion) * log(_ONE + dispersion * exp(log_mean))
            total -= interpolate_table(log_zero_probability, cell_lookup + gene_lookups[index], log_mean)
            if slope:
                total -= log(_ONE + exp(intercept + slope * log_mean))
        totals[cell] = total
    return totals


def compute_cell_log_likelihoods(
    counts: sparse.csr_array, cells: Parameters, genes: Parameters, likelihood: Likelihood, offsets: Offsets
) -> np.ndarray:
    """Return each cell's log-likelihood, up to a constant that does not depend on its means."""
    log_means = cells.coordinates @ genes.coordinates.T
    offsets.add_to(log_means, slice(None))
    return _sum_log_likelihoods(
        log_means,
        counts.data,
        counts.indices,
        counts.indptr,
        cells,
        genes,
        likelihood.log_zero_probability.ravel(),
        likelihood.dropout_parameters,
    )
