"""Block coordinate ascent on the log posterior, over the dropout, gene and cell parameters."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import multiply_sparse_dense, sum_rows
from truecounts._utils import thread_map

from .dispersion import INITIAL_DISPERSION_INDEX, estimate_dispersions
from .dropout import sample_entries, update_dropout_parameters
from .factors import compute_residuals
from .likelihood import (
    LOG_ZERO,
    NO_OFFSETS,
    Likelihood,
    Offsets,
    Parameters,
    compute_derivatives,
    initialize_design,
    make_cell_parameters,
    make_row_blocks,
)
from .newton import FIXED_PRECISION, FREE_PRECISION, MAX_ITER, Derivatives, Regressors, is_unconverged, run_newton_step
from .tables import N_DISPERSIONS, NO_DROPOUT

_INITIAL_PRIOR_VARIANCE = 0.02
# Each gene scales the prior variances by a heavy-tailed factor, which shrinks noise genes much more than markers.
_PRIOR_DEGREES_OF_FREEDOM = 4
_MIN_LOG_BAYES_FACTOR = 4  # The evidence that a gene needs to have nonzero loadings.
_UPPER_BOUND_FACTOR = 3  # A gene's mean is at most this multiple of its largest observed fraction of a cell.


class GeneState:
    """The parameters of a set of genes and their approximate posterior, conditional on the cells' parameters.

    The prior variance of loading `k` of gene `g` is `prior_scales[g] * prior_variances[k]`, where `prior_variances`
    belongs to the `Optimizer`.
    """

    def __init__(self, counts: sparse.csc_array, cells: Parameters) -> None:
        n_genes = counts.shape[1]
        depth = np.exp(cells.log_depth)
        gene_starts = counts.indptr[:-1]
        coefficients = np.zeros((n_genes, cells.coordinates.shape[1]), np.float32)
        coefficients[:, 0] = 1
        coefficients[:, 1] = np.log(np.add.reduceat(counts.data, gene_starts) / depth.sum())
        max_fractions = np.maximum.reduceat((counts.data + 1) / depth.take(counts.indices), gene_starts)

        self.counts = counts
        self.parameters = Parameters(
            coordinates=coefficients,
            upper_bounds=np.log(_UPPER_BOUND_FACTOR * max_fractions),
            lookup_indices=np.full(n_genes, INITIAL_DISPERSION_INDEX, np.int32),
        )
        self.prior_scales = np.ones(n_genes, np.float32)
        self.is_flat = np.zeros(n_genes, bool)
        # These three come from each gene's latest `NewtonStep`.
        self.information = np.zeros(self.parameters.loadings.shape, np.float32)
        self.total_weight = np.zeros(n_genes, np.float32)
        self.increases = np.full(n_genes, np.inf, np.float32)

    def _compute_prior_precisions(self, prior_variances: np.ndarray) -> np.ndarray:
        return 1 / np.outer(self.prior_scales, prior_variances)

    def _count_effective_parameters(self, prior_variances: np.ndarray) -> np.ndarray:
        """Return the fraction of each loading's posterior precision that comes from the data."""
        posterior_precisions = self.information + self._compute_prior_precisions(prior_variances)
        return np.maximum(self.information / posterior_precisions, 1e-4)

    def update_coefficients(
        self,
        cells: Parameters,
        likelihood: Likelihood,
        prior_variances: np.ndarray,
        factor_variances: np.ndarray,
        iteration: int,
        gene_indices: np.ndarray | None = None,
    ) -> None:
        """Run Newton step number `iteration` on the coefficients of the genes at `gene_indices`, by default all."""
        if gene_indices is None:
            counts = self.counts
            gene_indices = np.arange(counts.shape[1])
        else:
            counts = self.counts[:, gene_indices]
        genes = self.parameters.take(gene_indices)
        regressors = Regressors.from_design(
            cells.coordinates[:, 1:], factor_variances, np.exp(cells.log_depth), iteration
        )
        prior_precisions = np.insert(self._compute_prior_precisions(prior_variances), 0, FREE_PRECISION, axis=1)

        def process_block(block: slice) -> None:
            indices = gene_indices[block]
            derivatives = Derivatives.from_entries(
                regressors, *compute_derivatives(counts, block, genes, cells, likelihood)
            )
            step = run_newton_step(regressors, derivatives, genes.coordinates[block, 1:], prior_precisions[indices])
            self.parameters.coordinates[indices, 1:] = step.coefficients
            self.information[indices] = step.information
            self.total_weight[indices] = step.total_weight
            self.increases[indices] = step.increase

        n_cells, n_genes = counts.shape
        thread_map(process_block, make_row_blocks(n_genes, n_cells))

    def update_dispersions(self, cells: Parameters, likelihood: Likelihood) -> None:
        """Estimate each gene's dispersion at its current coefficients."""
        self.parameters.lookup_indices[:] = estimate_dispersions(
            self.counts, cells, self.parameters, likelihood
        ).indices

    def estimate_prior_variances(self, prior_variances: np.ndarray) -> np.ndarray:
        """Return MacKay's fixed-point update of each regressor's prior variance."""
        sums_of_squares = (1 / self.prior_scales) @ self.parameters.loadings**2
        return np.maximum(sums_of_squares / self._count_effective_parameters(prior_variances).sum(axis=0), 1e-6)

    def update_prior_scales(self, prior_variances: np.ndarray) -> None:
        """Apply MacKay's fixed-point update to each gene's prior scale."""
        sums_of_squares = self.parameters.loadings**2 @ (1 / prior_variances)
        n_effective = self._count_effective_parameters(prior_variances).sum(axis=1)
        self.prior_scales = (_PRIOR_DEGREES_OF_FREEDOM + sums_of_squares) / (_PRIOR_DEGREES_OF_FREEDOM + n_effective)

    def compute_log_mean_variances(self, prior_variances: np.ndarray) -> np.ndarray:
        """Return the average posterior variance of each gene's log means: effective parameters over total weight."""
        n_effective = 1 + ~self.is_flat * self._count_effective_parameters(prior_variances).sum(axis=1)
        return n_effective / (self.total_weight + 1)

    def compute_loading_variances(self, prior_variances: np.ndarray, rank: int) -> np.ndarray:
        """Return the posterior variance of the last `rank` loadings, as a weighted average over the genes."""
        variances = ~self.is_flat[:, None] / (self.information + self._compute_prior_precisions(prior_variances))
        return self.total_weight @ variances[:, variances.shape[1] - rank :] / self.total_weight.sum()

    def mark_flat_genes(self, prior_variances: np.ndarray) -> None:
        """Set the loadings of genes with a low Bayes factor (by Laplace's approximation) to zero."""
        loadings = self.parameters.loadings
        precisions = self._compute_prior_precisions(prior_variances)
        evidence = (self.information + precisions) * loadings**2 - np.log1p(self.information / precisions)
        self.is_flat = evidence.sum(axis=1) / 2 < _MIN_LOG_BAYES_FACTOR
        loadings[self.is_flat] = 0

    def append_loadings(self, n_loadings: int) -> None:
        """Append `n_loadings` zero loadings to each gene."""
        padding = ((0, 0), (0, n_loadings))
        self.parameters = self.parameters._replace(coordinates=np.pad(self.parameters.coordinates, padding))
        self.information = np.pad(self.information, padding)


class CellUpdate(NamedTuple):
    """The result of one Newton step on the cells."""

    increases: np.ndarray  # The predicted increase of each cell's log posterior.
    factor_variances: np.ndarray  # The posterior variance of each factor, as a weighted average over the cells.


@dataclass(frozen=True)
class Encoder:
    """An estimator of the cells' latent factors, and optionally their depth, for fixed gene parameters."""

    genes: Parameters
    loading_variances: np.ndarray  # The average posterior variance of the loadings on each factor.
    gene_weights: np.ndarray  # Each gene's weight in a typical cell, up to a common factor.
    likelihood: Likelihood
    free_depth: bool

    def select_genes(self, indices: np.ndarray) -> "Encoder":
        """Return the encoder for the genes at `indices`."""
        return replace(self, genes=self.genes.take(indices), gene_weights=self.gene_weights[indices])

    def update_cells(
        self, counts: sparse.csr_array, cells: Parameters, iteration: int, offsets: Offsets = NO_OFFSETS
    ) -> CellUpdate:
        """Run Newton step number `iteration` on `cells` in place, under a standard normal prior on the factors."""
        n_columns = cells.coordinates.shape[1]
        rank = len(self.loading_variances)
        fitted_columns = np.append(0, np.arange(n_columns - rank, n_columns))
        design = self.genes.coordinates[:, fitted_columns]
        regressors = Regressors.from_design(design, self.loading_variances, self.gene_weights, iteration)
        depth_precision = FREE_PRECISION if self.free_depth else FIXED_PRECISION
        prior_precisions = np.append(depth_precision, np.ones(rank)).astype(np.float32)

        def process_block(block: slice) -> np.ndarray:
            entries = compute_derivatives(counts, block, cells, self.genes, self.likelihood, offsets)
            # The prior on the log depth is centered on its current value.
            initial = cells.coordinates[block, fitted_columns]
            initial[:, 0] = 0
            step = run_newton_step(
                regressors, Derivatives.from_entries(regressors, *entries), initial, prior_precisions
            )
            step.coefficients[:, 0] += cells.log_depth[block]
            cells.coordinates[block, fitted_columns] = step.coefficients
            cells.upper_bounds[block] = step.coefficients[:, 0]
            return np.column_stack([step.increase, step.total_weight, 1 / (1 + step.information)])

        results = np.vstack(thread_map(process_block, make_row_blocks(*counts.shape)))
        total_weight = results[:, 1]
        factor_variances = total_weight @ results[:, 2:] / (total_weight.sum() + np.float32(1e-30))
        return CellUpdate(increases=results[:, 0], factor_variances=factor_variances)

    def encode(
        self,
        counts: sparse.csr_array,
        depth: np.ndarray,
        known_regressors: np.ndarray,
        dropout_indices: np.ndarray,
        offsets: Offsets = NO_OFFSETS,
    ) -> np.ndarray:
        """Return the design matrix of new cells, after Newton steps on each cell until it converges.

        Parameters
        ----------
        counts
            Shape `(n_cells, n_genes)`, for the encoder's genes.
        depth
            Each cell's total count over all genes.
        known_regressors
            The cells' continuous covariates and population axes.
        dropout_indices
            Each cell's row of the dropout parameters.
        offsets
            The effects of the cells' labels.
        """
        rank = len(self.loading_variances)
        cells = make_cell_parameters(initialize_design(depth, known_regressors, rank), dropout_indices)
        has_free_columns = (self.free_depth or rank > 0) and counts.shape[1] > 0
        active = np.flatnonzero((depth > 0) & has_free_columns)
        for iteration in range(MAX_ITER):
            if not len(active):
                break
            active_cells = cells.take(active)
            active_counts = counts[active]
            update = self.update_cells(active_counts, active_cells, iteration, offsets.take_cells(active))
            cells.coordinates[active] = active_cells.coordinates
            cells.upper_bounds[active] = active_cells.upper_bounds
            active = active[is_unconverged(update.increases, np.diff(active_counts.indptr))]
        cells.log_depth[depth == 0] = LOG_ZERO
        return cells.coordinates


class Optimizer:
    """The mutable state of a fit, with the updates of block coordinate ascent.

    Parameters
    ----------
    counts
        Shape `(n_cells, n_genes)`. Every gene has a nonzero count.
    cells
        The initial parameters of the cells, which are updated in place.
    dropout_parameters
        The initial values, of shape `(n_dropout_groups, 3)`, or `None` for a model without dropout.
    rng
        The generator for the entries on which dropout is fitted.
    free_depth
        Whether to fit each cell's depth instead of keeping its initial value.
    csc_counts
        `counts` in CSC format, if the caller has it.
    """

    def __init__(
        self,
        counts: sparse.csr_array,
        cells: Parameters,
        dropout_parameters: np.ndarray | None,
        rng: np.random.Generator,
        *,
        free_depth: bool,
        csc_counts: sparse.csc_array | None = None,
    ) -> None:
        self.counts = counts
        self.cells = cells
        self.free_depth = free_depth
        self.genes = GeneState(counts.tocsc() if csc_counts is None else csc_counts, cells)
        if dropout_parameters is None:
            self.likelihood = Likelihood.from_dropout_parameters(np.array([NO_DROPOUT]))
            self.dropout_entries = None
        else:
            self.likelihood = Likelihood.from_dropout_parameters(dropout_parameters)
            self.dropout_entries = sample_entries(counts, cells.lookup_indices // N_DISPERSIONS, rng)
        # The prior variance of the loadings on each regressor, and the average posterior variance of each factor.
        self.prior_variances = np.full(cells.regressors.shape[1], _INITIAL_PRIOR_VARIANCE, np.float32)
        self.factor_variances = np.zeros(0, np.float32)
        self.n_iter = 0

    @property
    def rank(self) -> int:
        """The number of latent factors."""
        return len(self.factor_variances)

    def make_encoder(self) -> Encoder:
        """Return an encoder for the current gene parameters."""
        loading_variances = self.genes.compute_loading_variances(self.prior_variances, self.rank)
        return Encoder(
            self.genes.parameters, loading_variances, self.genes.total_weight, self.likelihood, self.free_depth
        )

    def run_iteration(self, iteration: int, *, update_dispersions: bool) -> float:
        """Update the dropout, gene and cell parameters once, and return the predicted log posterior increase."""
        if self.dropout_entries is not None:
            dropout_parameters = update_dropout_parameters(
                self.dropout_entries, self.cells, self.genes.parameters, self.likelihood.dropout_parameters
            )
            self.likelihood = Likelihood.from_dropout_parameters(dropout_parameters)
        if update_dispersions:
            self.genes.update_dispersions(self.cells, self.likelihood)
        self.genes.update_coefficients(
            self.cells, self.likelihood, self.prior_variances, self.factor_variances, iteration
        )
        increase = self.genes.increases.sum()
        self.prior_variances = self.genes.estimate_prior_variances(self.prior_variances)
        self.genes.update_prior_scales(self.prior_variances)
        if self.free_depth or self.rank:
            update = self.make_encoder().update_cells(self.counts, self.cells, iteration)
            self.factor_variances = update.factor_variances
            increase += update.increases.sum()
        self.n_iter += 1
        return float(increase)

    def run_until_converged(self, tolerance: float) -> bool:
        """Iterate until the increase per nonzero count is below `tolerance`, and return whether that happened."""
        for iteration in range(MAX_ITER):
            # Dispersions cost as much as a Newton step and change little, so every third iteration updates them.
            increase = self.run_iteration(iteration, update_dispersions=iteration % 3 == 1)
            if iteration > 0 and increase < tolerance * self.counts.nnz + 1:
                return True
        return False

    def _converge_genes(self, genes: GeneState) -> int:
        """Run Newton steps on each gene until it converges, and return the number of genes that did not."""
        n_nonzero = np.diff(genes.counts.indptr)
        for iteration in range(MAX_ITER):
            active = np.flatnonzero(is_unconverged(genes.increases, n_nonzero))
            if not len(active):
                break
            genes.update_coefficients(
                self.cells, self.likelihood, self.prior_variances, self.factor_variances, iteration, active
            )
            genes.update_prior_scales(self.prior_variances)
        return len(active)

    def reset_dropout_parameters(self, parameters: np.ndarray) -> None:
        """Give every dropout group the row `parameters`, and refit the genes before dropout is updated again."""
        n_groups = len(self.likelihood.dropout_parameters)
        self.likelihood = Likelihood.from_dropout_parameters(np.tile(parameters, (n_groups, 1)))
        for _ in range(3):
            self.genes.increases[:] = np.inf
            self._converge_genes(self.genes)
            self.genes.update_dispersions(self.cells, self.likelihood)

    def compute_residuals(self) -> np.ndarray:
        """Return the standardized residuals, with shape `(n_genes, n_cells)`."""
        return compute_residuals(self.genes.counts, self.cells, self.genes.parameters, self.likelihood)

    def append_regressors(self, regressors: np.ndarray, *, are_factors: bool) -> None:
        """Append columns to the design matrix. Factors must be appended last, and later iterations update them."""
        n_regressors = regressors.shape[1]
        self.cells = self.cells._replace(coordinates=np.hstack([self.cells.coordinates, regressors]))
        self.genes.append_loadings(n_regressors)
        initial_variances = np.full(n_regressors, _INITIAL_PRIOR_VARIANCE, np.float32)
        self.prior_variances = np.append(self.prior_variances, initial_variances)
        self.factor_variances = np.zeros(n_regressors if are_factors else 0, np.float32)

    def prescreen_genes(self, counts: sparse.csc_array) -> np.ndarray:
        """Return whether each column of `counts` may have nonzero loadings, by a lenient Poisson score test.

        The test reads only the nonzero counts, and avoids the cost of fitting loadings for most rare genes.
        """
        depth = np.exp(self.cells.log_depth)
        centered = self.cells.regressors - np.average(self.cells.regressors, axis=0, weights=depth)
        gene_totals = sum_rows(counts.T)
        information = np.outer(gene_totals, np.average(centered**2, axis=0, weights=depth) * self.prior_variances)
        squared_scores = multiply_sparse_dense(counts.T, centered) ** 2 * self.prior_variances
        log_bayes_factors = (squared_scores / (1 + information) - np.log1p(information)).sum(axis=1) / 2
        return log_bayes_factors > _MIN_LOG_BAYES_FACTOR - 1

    def initialize_genes(self, counts: sparse.csc_array) -> GeneState:
        """Return the state of additional genes after one update, to be completed by `finalize_genes`."""
        genes = GeneState(counts, self.cells)
        genes.update_coefficients(self.cells, self.likelihood, self.prior_variances, self.factor_variances, 0)
        genes.update_prior_scales(self.prior_variances)
        genes.update_dispersions(self.cells, self.likelihood)
        return genes

    def finalize_genes(self, genes: GeneState) -> int:
        """Converge `genes` with all other parameters fixed, mark the flat ones, and return the number unconverged."""
        n_unconverged = self._converge_genes(genes)
        genes.mark_flat_genes(self.prior_variances)
        return n_unconverged
