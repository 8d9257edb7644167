"""Maximum likelihood estimation of the dropout parameters, given the cells' and the genes' parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from .likelihood import Parameters
from .tables import (
    BIN_WIDTH,
    DISPERSIONS,
    LOG_MEANS,
    LOG_RATES,
    MEAN_MECHANISM,
    MIN_LOG_MEAN,
    N_BINS,
    N_DISPERSIONS,
    compute_dropout_probability,
    tabulate_rate_distribution,
)

_BOUNDS = ((-12, 8), (-4, -1e-3))  # For the intercept and the slope. Dropout never increases with expression.
_MAX_ENTRIES_PER_GROUP = 30_000
_MAX_ENTRIES = 200_000
# The log-likelihood increase per entry that justifies separate parameters for each dropout group.
# It corresponds to a difference of about 20% in the odds of dropout.
_MIN_INCREASE_PER_ENTRY = 1e-3


class EntrySample(NamedTuple):
    """A random sample of matrix entries, sorted by dropout group and with the same number from each group."""

    cell_indices: np.ndarray
    gene_indices: np.ndarray
    dropout_indices: np.ndarray
    counts: np.ndarray


def sample_entries(counts: sparse.csr_array, dropout_indices: np.ndarray, rng: np.random.Generator) -> EntrySample:
    """Sample entries of `counts` with replacement, stratified by the cells' dropout groups."""
    _, group_sizes = np.unique(dropout_indices, return_counts=True)
    n_groups = len(group_sizes)
    n_per_group = min(_MAX_ENTRIES_PER_GROUP, _MAX_ENTRIES // n_groups + 1000)
    group_starts = np.cumsum(group_sizes) - group_sizes
    ranks = group_starts[:, None] + rng.integers(group_sizes[:, None], size=(n_groups, n_per_group))
    cell_indices = np.argsort(dropout_indices, kind="stable")[np.sort(ranks.ravel())]
    gene_indices = rng.integers(counts.shape[1], size=len(cell_indices))
    values = np.asarray(counts[cell_indices, gene_indices]).ravel()
    return EntrySample(cell_indices, gene_indices, dropout_indices[cell_indices], values)


class _DropoutObjective:
    """The negative log-likelihood of sampled entries as a function of the dropout intercepts and slopes."""

    def __init__(
        self, entries: EntrySample, cells: Parameters, genes: Parameters, dropout_parameters: np.ndarray
    ) -> None:
        n_groups = len(dropout_parameters)
        self.depends_on_mean = dropout_parameters[0, 2] == MEAN_MECHANISM
        self.n_entries_per_group = len(entries.counts) / n_groups
        cells = cells.take(entries.cell_indices)
        genes = genes.take(entries.gene_indices)
        log_means = np.einsum("ik,ik->i", cells.coordinates, genes.coordinates)
        log_means = np.minimum(log_means, cells.upper_bounds + genes.upper_bounds)
        is_zero = entries.counts == 0

        # The zeros are summarized by a histogram over dropout group, dispersion and log mean.
        bins = np.clip(np.rint((log_means[is_zero] - MIN_LOG_MEAN) / BIN_WIDTH), 0, N_BINS - 1).astype(int)
        table_rows = entries.dropout_indices[is_zero] * N_DISPERSIONS + genes.lookup_indices[is_zero]
        histogram = np.bincount(table_rows * N_BINS + bins, minlength=n_groups * N_DISPERSIONS * N_BINS)
        histogram = histogram.reshape(n_groups, -1)
        occupied_bins = np.flatnonzero(histogram.any(axis=0))
        self.zero_histogram = histogram[:, occupied_bins].astype(np.float32)
        self.rate_distribution = tabulate_rate_distribution()[occupied_bins]
        self.zero_log_means = LOG_MEANS[occupied_bins % N_BINS]

        # Each nonzero entry has a normal distribution for the log value on which its dropout depends.
        self.nonzero_groups = entries.dropout_indices[~is_zero]
        self.n_nonzero = np.bincount(self.nonzero_groups, minlength=n_groups)
        nonzero_log_means = log_means[~is_zero]
        if self.depends_on_mean:
            self.locations = nonzero_log_means
            self.variances = np.zeros_like(nonzero_log_means)
        else:
            # The rate has a gamma posterior, approximated here as log-normal. Substituting the
            # posterior mean would bias the likelihood in favor of dropout.
            sizes = 1 / DISPERSIONS[genes.lookup_indices[~is_zero]]
            shapes = entries.counts[~is_zero] + sizes
            self.locations = (special.digamma(shapes) - np.log1p(sizes * np.exp(-nonzero_log_means))).astype(np.float32)
            self.variances = (1 / shapes + 0.5 / shapes**2).astype(np.float32)

    def _evaluate_nonzeros(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log probability that the nonzero entries escaped dropout, and its gradient.

        The logistic function is integrated over the normal distribution by the probit approximation.
        """
        intercepts = np.repeat(coefficients[:, 0].astype(np.float32), self.n_nonzero)
        slopes = np.repeat(coefficients[:, 1].astype(np.float32), self.n_nonzero)
        scaled_variances = np.float32(np.pi / 8) * slopes * self.variances
        attenuation = 1 / np.sqrt(1 + scaled_variances * slopes)
        logits = np.minimum((intercepts + slopes * self.locations) * attenuation, 60)
        odds = np.exp(logits)
        intercept_scores = -odds / (1 + odds) * attenuation
        slope_scores = intercept_scores * (self.locations - logits * scaled_variances * attenuation)
        gradient = np.column_stack(
            [np.bincount(self.nonzero_groups, scores, len(coefficients)) for scores in (intercept_scores, slope_scores)]
        )
        return (-np.log1p(odds)).sum(dtype=float), gradient

    def _evaluate_zeros(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log probability of the zero entries, and its gradient."""
        grid = self.zero_log_means if self.depends_on_mean else LOG_RATES
        dropout = compute_dropout_probability(coefficients, grid)
        detection = -np.expm1(-np.exp(LOG_RATES))
        if self.depends_on_mean:
            detection = np.minimum(self.rate_distribution @ detection.astype(np.float32), 1)
            zero_probability = 1 - (1 - dropout) * detection
            weights = self.zero_histogram / zero_probability
        else:
            zero_probability = (1 - (1 - dropout) * detection).astype(np.float32) @ self.rate_distribution.T
            weights = (self.zero_histogram / zero_probability) @ self.rate_distribution
        scores = weights * detection * dropout * (1 - dropout)
        gradient = np.column_stack([scores.sum(axis=1), scores @ grid])
        return (self.zero_histogram * np.log(zero_probability)).sum(dtype=float), gradient

    def compute_loss(self, flat_coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient at the concatenated `(intercept, slope)` pairs of all dropout groups."""
        coefficients = flat_coefficients.reshape(-1, 2)
        nonzero_log_likelihood, gradient = self._evaluate_nonzeros(coefficients)
        zero_log_likelihood, zero_gradient = self._evaluate_zeros(coefficients)
        gradient += zero_gradient
        log_likelihood = nonzero_log_likelihood + zero_log_likelihood
        return -log_likelihood / self.n_entries_per_group, -gradient.ravel() / self.n_entries_per_group


def _minimize_loss(
    compute_loss: Callable[[np.ndarray], tuple[float, np.ndarray]], initial: np.ndarray
) -> optimize.OptimizeResult:
    """Run a few L-BFGS-B iterations. They need not converge, because the outer iteration resumes from the result."""
    return optimize.minimize(
        compute_loss,
        initial.ravel().astype(float),
        jac=True,
        bounds=_BOUNDS * len(initial),
        options={"maxiter": 15, "gtol": 1e-4, "ftol": 1e-6},
    )


def update_dropout_parameters(
    entries: EntrySample, cells: Parameters, genes: Parameters, dropout_parameters: np.ndarray
) -> np.ndarray:
    """Return dropout parameters with a higher likelihood, starting from `dropout_parameters`.

    All dropout groups get the same parameters unless they clearly differ. Sampling error in separate parameters would
    shift every imputed value of a population, and so create false markers.
    """
    objective = _DropoutObjective(entries, cells, genes, dropout_parameters)
    n_groups = len(dropout_parameters)
    initial = dropout_parameters[:, :2]

    def compute_pooled_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective.compute_loss(np.tile(coefficients, n_groups))
        return loss, gradient.reshape(-1, 2).sum(axis=0)

    best_fit = _minimize_loss(compute_pooled_loss, initial.mean(axis=0, keepdims=True))
    if n_groups > 1:
        per_group_fit = _minimize_loss(objective.compute_loss, initial)
        if per_group_fit.fun < best_fit.fun - _MIN_INCREASE_PER_ENTRY * n_groups:
            best_fit = per_group_fit
    return np.column_stack([np.resize(best_fit.x, (n_groups, 2)), dropout_parameters[:, 2]])
