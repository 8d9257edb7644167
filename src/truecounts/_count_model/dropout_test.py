"""Likelihood-ratio tests for whether there is dropout, and for whether it depends on the rate or on the mean."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse, special

from truecounts._stats import (
    compute_group_means,
    count_detections,
    relabel_by_size,
    sample_indices,
    select_evenly_spaced,
    select_top_k,
)
from truecounts._utils import thread_map

from .dispersion import compute_dispersion_log_likelihoods
from .likelihood import initialize_design, make_cell_parameters
from .optimizer import Optimizer
from .tables import DISPERSIONS, MEAN_MECHANISM, RATE_MECHANISM

_N_TEST_CELLS = 500

_N_DETECTION_GENES = 500
_N_DETECTION_ITERATIONS = 5
# The fraction by which dropout must increase the log-likelihood. On UMI counts, where modeling dropout reduces
# accuracy, the increase is below 1%. With simulated dropout it is 2.5% or more.
_MIN_RELATIVE_INCREASE = 0.015

_N_MECHANISM_GENES = 250
_N_CANDIDATE_GENES = 1000
_MIN_INCREASE_PER_ENTRY = 1e-4  # Mechanisms whose likelihoods differ by less also impute similar values.
_MAX_PROFILE_ITERATIONS = 5
_PROFILE_TOLERANCE = 5  # After a smaller step, further ones change the log-likelihood by less than 2.
_FINITE_DIFFERENCE_STEP = 1e-3
_RIDGE = 1.0  # Limits the steps of genes with few counts.
_LOG_SHAPE_GRID = np.linspace(-4, 10, 141)
_LOGIT_GRID = np.linspace(-25, 25, 501)
_GRID_POINTS_PER_UNIT = 10
_MAX_LOGIT = 300  # Prevents overflow.


def detect_dropout(counts: sparse.csr_array, depth: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Test for dropout on a small sample of cells and genes, without using any labels.

    Parameters
    ----------
    counts
        Shape `(n_cells, n_genes)`.
    depth
        Each cell's total count, or any multiple of it.
    rng
        The generator for the sample.

    Returns
    -------
    Dropout parameters of shape `(1, 3)` for all cells, or `None` if they do not increase the likelihood enough.
    """
    cell_indices = sample_indices(len(depth), _N_TEST_CELLS, rng)
    counts = counts[cell_indices]
    detected_genes = np.flatnonzero(count_detections(counts))
    counts = counts[:, np.sort(rng.permutation(detected_genes)[:_N_DETECTION_GENES])]
    n_cells, n_genes = counts.shape
    if counts.nnz == n_cells * n_genes:
        return None

    def fit_hypothesis(dropout_parameters: np.ndarray | None) -> tuple[float, np.ndarray]:
        design = initialize_design(depth[cell_indices], np.empty((n_cells, 0)), 0)
        cells = make_cell_parameters(design, np.zeros(n_cells))
        # Depth is fitted under both hypotheses, or the increase from fitting it would be attributed to dropout.
        optimizer = Optimizer(counts, cells, dropout_parameters, rng, free_depth=True)
        for iteration in range(_N_DETECTION_ITERATIONS):
            optimizer.run_iteration(iteration, update_dispersions=iteration % 2 == 1)
        log_likelihoods = compute_dispersion_log_likelihoods(
            optimizer.genes.counts, optimizer.cells, optimizer.genes.parameters, optimizer.likelihood
        )
        return log_likelihoods.max(axis=1).sum(), optimizer.likelihood.dropout_parameters

    hypotheses = (None, np.array([[0, -1, RATE_MECHANISM]]))
    (null_log_likelihood, _), (log_likelihood, dropout_parameters) = thread_map(fit_hypothesis, hypotheses)
    return dropout_parameters if log_likelihood > (1 - _MIN_RELATIVE_INCREASE) * null_log_likelihood else None


@cache
def _tabulate_gamma_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Hermite nodes for the log of a unit-mean gamma variable, with a row for each shape, and weights."""
    normal_nodes, weights = special.roots_hermitenorm(12)
    shapes = np.exp(_LOG_SHAPE_GRID)[:, None]
    nodes = np.log(special.gammaincinv(shapes, special.ndtr(normal_nodes)) / shapes + 1e-300)
    return nodes, weights / weights.sum()


@lru_cache(maxsize=2)
def _tabulate_marginal_logits(slope: float) -> np.ndarray:
    """Return the logit of dropout averaged over a gamma rate, by log shape (rows) and logit at the mean (columns)."""
    nodes, weights = _tabulate_gamma_quadrature()
    odds = np.exp(_LOGIT_GRID)[:, None] * np.exp(np.clip(slope * nodes, -_MAX_LOGIT, _MAX_LOGIT))[:, None]
    retention = 1 / (1 + odds)
    return np.log((odds * retention) @ weights / (retention @ weights))


def _interpolate_marginal_logits(table: np.ndarray, shapes: np.ndarray, logits: np.ndarray) -> np.ndarray:
    rows = (np.log(shapes) - _LOG_SHAPE_GRID[0]) * _GRID_POINTS_PER_UNIT
    columns = (logits - _LOGIT_GRID[0]) * _GRID_POINTS_PER_UNIT
    return ndimage.map_coordinates(table, np.broadcast_arrays(rows, columns), order=1, mode="nearest")


def _compute_odds(logits: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(logits, -_MAX_LOGIT, _MAX_LOGIT))


class _CountTerms(NamedTuple):
    """The terms of the likelihood that do not depend on the dropout parameters."""

    log_means: np.ndarray
    sizes: np.ndarray
    log_variance_ratios: np.ndarray
    log_pmf: np.ndarray  # Without the summand -log(count!).


class _ProfileLikelihood(NamedTuple):
    """The exact likelihood of the dropout parameters, maximized over each gene's intercept and dispersion."""

    counts: np.ndarray  # Dense, of shape (n_cells, n_genes).
    log_means: np.ndarray
    depends_on_mean: bool
    excluded_log_depth: np.ndarray | float = 0  # The part of `log_means` on which dropout does not depend.

    def _compute_count_terms(self, gene_parameters: np.ndarray) -> _CountTerms:
        """Evaluate the negative binomial, given rows of the genes' intercept shifts and log dispersions."""
        intercept_shifts, log_dispersions = gene_parameters
        counts = self.counts
        log_means = self.log_means + intercept_shifts
        sizes = np.exp(-log_dispersions)
        log_variance_ratios = np.log(1 + np.exp(log_means + log_dispersions))
        log_pmf = counts * (log_means + log_dispersions) - (counts + sizes) * log_variance_ratios
        cells, genes = np.nonzero(counts > 0)
        log_pmf[cells, genes] += special.gammaln(counts[cells, genes] + sizes[genes]) - special.gammaln(sizes)[genes]
        return _CountTerms(log_means, sizes, log_variance_ratios, log_pmf)

    def _compute_log_likelihoods(self, terms: _CountTerms, coefficients: np.ndarray) -> np.ndarray:
        """Return each entry's log-likelihood, given the intercept and the slope of the dropout logit."""
        intercept, slope = coefficients
        counts = self.counts
        log_means, sizes, log_variance_ratios, log_pmf = terms
        # The odds of dropout, under the rate's prior and under its posterior given the count.
        if self.depends_on_mean:
            prior_odds = _compute_odds(intercept + slope * (log_means - self.excluded_log_depth))
            posterior_odds = prior_odds
        else:
            table = _tabulate_marginal_logits(slope)
            log_posterior_means = log_means + np.log(1 + counts / sizes) - log_variance_ratios
            prior_odds = _compute_odds(_interpolate_marginal_logits(table, sizes, intercept + slope * log_means))
            posterior_odds = _compute_odds(
                _interpolate_marginal_logits(table, counts + sizes, intercept + slope * log_posterior_means)
            )
        is_zero = counts == 0
        retained = np.exp(log_pmf * is_zero) / (1 + posterior_odds)
        return np.log(retained + is_zero * prior_odds / (1 + prior_odds)) + log_pmf * ~is_zero

    def _compute_scores(self, gene_parameters: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return each entry's forward differences in its gene's two parameters and in the two `coefficients`."""
        terms = self._compute_count_terms(gene_parameters)

        def evaluate_step(step: np.ndarray) -> np.ndarray:
            shifted_terms = self._compute_count_terms(gene_parameters + step[:2, None]) if step[:2].any() else terms
            return self._compute_log_likelihoods(shifted_terms, coefficients + step[2:])

        *shifted, unshifted = thread_map(evaluate_step, _FINITE_DIFFERENCE_STEP * np.eye(5, 4))
        return (np.array(shifted) - unshifted) / _FINITE_DIFFERENCE_STEP

    def maximize(self, dispersions: np.ndarray, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the maximum log-likelihood and its coefficients, by the Berndt-Hall-Hall-Hausman algorithm."""
        gene_parameters = np.array([np.zeros_like(dispersions), np.log(dispersions)])
        coefficients = coefficients.astype(float)
        ridge = _RIDGE * np.eye(2)
        for _ in range(_MAX_PROFILE_ITERATIONS):
            scores = self._compute_scores(gene_parameters, coefficients)
            information = np.einsum("acg,bcg->gab", scores, scores)
            gradient = scores.sum(axis=1).T
            # Eliminate each gene's parameters by a Schur complement, solve for the coefficients, and substitute back.
            gene_system = np.dstack([information[:, :2, 2:], gradient[:, :2]])
            eliminated = np.linalg.solve(information[:, :2, :2] + ridge, gene_system)
            dropout_system = np.dstack([information[:, 2:, 2:], gradient[:, 2:]])
            reduced_system = (dropout_system - information[:, 2:, :2] @ eliminated).sum(axis=0)
            dropout_step = np.linalg.solve(reduced_system[:, :2] + ridge, reduced_system[:, 2])
            dropout_step /= max(1, 2 * np.abs(dropout_step).max())
            gene_steps = eliminated[:, :, 2] - eliminated[:, :, :2] @ dropout_step
            gene_steps /= np.maximum(1, 2 * np.abs(gene_steps).max(axis=1, keepdims=True))

            coefficients = coefficients + dropout_step
            previous_gene_parameters = gene_parameters
            gene_parameters = gene_parameters + gene_steps.T
            gene_parameters[1] = gene_parameters[1].clip(*np.log(DISPERSIONS[[0, -1]]))
            gene_changes = (gene_parameters - previous_gene_parameters).T
            increase = (np.vdot(gradient[:, :2], gene_changes) + gradient[:, 2:].sum(axis=0) @ dropout_step) / 2
            if increase < _PROFILE_TOLERANCE:
                break
        return float(
            self._compute_log_likelihoods(self._compute_count_terms(gene_parameters), coefficients).sum()
        ), coefficients


def detect_mean_mechanism(optimizer: Optimizer, populations: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Test whether dropout depends on the mean, given a fit in which it depends on the rate.

    The test uses the profile likelihood. More dropout, a higher mean and a lower dispersion nearly compensate for each
    other, so coordinate ascent stalls, and the mechanisms differ by only a few times 1e-4 nats per entry.

    Parameters
    ----------
    optimizer
        A converged fit with `RATE_MECHANISM`. It is not modified.
    populations
        The population of each of its cells.
    rng
        The generator for the sample of cells.

    Returns
    -------
    One row of dropout parameters with `MEAN_MECHANISM`, or `None` if that does not increase the likelihood enough.
    """
    cell_indices = sample_indices(optimizer.counts.shape[0], _N_TEST_CELLS, rng)
    candidate_genes = select_top_k(count_detections(optimizer.counts), _N_CANDIDATE_GENES)
    gene_indices = select_evenly_spaced(candidate_genes, _N_MECHANISM_GENES)
    cells = optimizer.cells.take(cell_indices)
    genes = optimizer.genes.parameters.take(gene_indices)
    counts = optimizer.counts[cell_indices][:, gene_indices].toarray().astype(float)
    log_means = (cells.coordinates @ genes.coordinates.T).astype(float)
    log_depth = cells.coordinates[:, :1]
    labels = relabel_by_size(populations[cell_indices])
    centered_log_depth = log_depth - compute_group_means(log_depth, labels)[labels]

    hypotheses = [
        _ProfileLikelihood(counts, log_means, depends_on_mean=False),
        _ProfileLikelihood(counts, log_means, depends_on_mean=True),
        # ESCO evaluates the mean at the population's average depth.
        _ProfileLikelihood(counts, log_means, depends_on_mean=True, excluded_log_depth=centered_log_depth),
    ]
    dispersions = DISPERSIONS[genes.lookup_indices]
    initial = optimizer.likelihood.dropout_parameters[0, :2]
    fits = [hypothesis.maximize(dispersions, initial) for hypothesis in hypotheses]
    null_log_likelihood, _ = fits[0]
    log_likelihood, (intercept, slope) = max(fits[1:], key=lambda fit: fit[0])
    if log_likelihood > null_log_likelihood + _MIN_INCREASE_PER_ENTRY * counts.size and slope < 0:
        return np.array([intercept, slope, MEAN_MECHANISM])
    return None
