"""Assign new cells to the populations of a fitted count model."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special

from truecounts._count_model.likelihood import (
    Offsets,
    compute_cell_log_likelihoods,
    compute_derivatives,
    make_cell_parameters,
    make_row_blocks,
)
from truecounts._count_model.model import CountModel
from truecounts._count_model.tables import DISPERSIONS
from truecounts._stats import (
    make_indicator_matrix,
    multiply_sparse_dense,
    select_top_k,
    sum_rows,
    take_columns,
)
from truecounts._utils import thread_imap

_N_GENES = 2000
_MIN_OFFSET_RANGE = 0.1  # A flat gene is informative if its offsets differ by more than this between populations.
# Each cell is fitted under its best few populations, unless their prescreen log-likelihood is this much lower.
_N_CANDIDATES = 3
_MAX_LOG_LIKELIHOOD_DEFICIT = 60.0


class Assignment(NamedTuple):
    """The most likely population of each cell."""

    populations: np.ndarray
    coordinates: np.ndarray  # Fitted under that population.
    confidence: np.ndarray  # The probability of the population's group.


def compute_population_profiles(model: CountModel) -> np.ndarray:
    """Return each population's expected fraction of each gene, at the mean of the factors and continuous covariates."""
    regressors = np.pad(model.population_axes, ((0, 0), (model.n_continuous_covariates, model.rank)))
    log_profiles = model.genes.intercepts + regressors @ model.genes.loadings.T + model.offsets[: len(regressors)]
    return np.exp(np.minimum(log_profiles, model.genes.upper_bounds)) + 1e-12


class PopulationClassifier(NamedTuple):
    """A maximum a posteriori classifier for the cells of one batch, which measured some of a model's genes."""

    model: CountModel  # Of the informative genes, with the batch's effects.
    columns: np.ndarray  # Of the informative genes, among the shared ones.
    profiles: np.ndarray  # Each population's expected fractions among the informative genes.
    coverage: np.ndarray  # The expected fraction of each population's counts that the shared genes contain.

    def select_informative_genes(self, shared_counts: sparse.csr_array) -> sparse.csr_array:
        """Return the columns by which cells are classified."""
        return take_columns(shared_counts, self.columns)

    def prescreen_populations(self, shared_counts: sparse.csr_array) -> np.ndarray:
        """Return a multinomial log posterior of shape `(n_cells, n_populations)` that downweights overdispersion."""
        model = self.model
        max_means = (self.profiles * np.exp(model.median_log_depth)).max(axis=0)
        weights = 1 / (1 + (0.2 + DISPERSIONS[model.genes.lookup_indices]) * max_means)
        log_probabilities = np.log(self.profiles / (self.profiles @ weights)[:, None])
        counts = self.select_informative_genes(shared_counts)
        return multiply_sparse_dense(counts, (weights * log_probabilities).T) + np.log(model.population_sizes)

    def assign_cells(self, shared_counts: sparse.csr_array) -> Assignment:
        """Assign each cell to a population, given its counts of the shared genes."""
        model = self.model
        counts = self.select_informative_genes(shared_counts)
        totals = sum_rows(shared_counts)
        prescreen_scores = self.prescreen_populations(shared_counts)
        candidates = np.argsort(-prescreen_scores, axis=1)[:, :_N_CANDIDATES]
        min_scores = prescreen_scores.max(axis=1, keepdims=True) - _MAX_LOG_LIKELIHOOD_DEFICIT

        # Fit each remaining pair of a cell and a candidate population.
        pair_cells, pair_ranks = np.nonzero(np.take_along_axis(prescreen_scores, candidates, 1) > min_scores)
        pair_populations = candidates[pair_cells, pair_ranks]
        pair_counts = counts[pair_cells]
        depth = totals[pair_cells] / self.coverage[pair_populations]
        # The continuous covariates of new cells are unknown, and are set to their mean of 0.
        covariates = np.zeros((len(pair_cells), model.n_continuous_covariates), np.float32)
        coordinates = model.transform(pair_counts, depth, pair_populations, covariates, use_offsets=True)
        cells = make_cell_parameters(coordinates, model.population_dropout_indices[pair_populations])
        offsets = Offsets(model.offsets, pair_populations[:, None])
        factors = coordinates[:, coordinates.shape[1] - model.rank :]
        log_posteriors = np.full(candidates.shape, -np.inf)
        log_posteriors[pair_cells, pair_ranks] = (
            compute_cell_log_likelihoods(pair_counts, cells, model.genes, model.encoder.likelihood, offsets)
            + np.log(model.population_sizes[pair_populations])
            - (factors**2).sum(axis=1) / 2
        )

        best_pairs = np.flatnonzero(pair_ranks == log_posteriors.argmax(axis=1)[pair_cells])
        populations = pair_populations[best_pairs]
        is_same_group = model.population_groups[candidates] == model.population_groups[populations, None]
        # The posterior is tempered, because genes are less independent than the likelihood assumes.
        temperatures = 1 + np.sqrt(np.diff(shared_counts.indptr))[:, None] / 4
        confidence = np.vecdot(special.softmax(log_posteriors / temperatures, axis=1), is_same_group)
        return Assignment(populations, coordinates[best_pairs], confidence * (totals > 0))

    def predict_counts(self, informative_counts: sparse.csr_array, assignment: Assignment) -> np.ndarray:
        """Return the fitted means of the informative genes under `assignment`, scaled to each cell's total."""
        model = self.model
        log_means = assignment.coordinates @ model.genes.coordinates.T + model.offsets[assignment.populations]
        means = np.exp(np.minimum(log_means - assignment.coordinates[:, :1], model.genes.upper_bounds))
        return means * (sum_rows(informative_counts) / (means.sum(axis=1) + 1e-30))[:, None]


class SharedModel(NamedTuple):
    """A reference's model of the genes that a batch measured, with the offsets of the populations only."""

    model: CountModel
    profiles: np.ndarray  # The result of `compute_population_profiles` for these genes.
    profile_totals: np.ndarray  # Over all genes of the reference.
    informative_columns: np.ndarray

    @classmethod
    def from_model(cls, model: CountModel, profiles: np.ndarray, genes: np.ndarray) -> Self:
        """Select `genes` from the reference's `model` and its `profiles`."""
        model = replace(model, offsets=model.offsets[: len(profiles)], batch_effects=None).select_genes(genes)
        # The informative genes are the most highly expressed ones, preferring those that vary.
        is_variable = ~model.is_flat | (np.ptp(model.offsets, axis=0) > _MIN_OFFSET_RANGE)
        priorities = profiles.max(axis=0)[genes] * (is_variable + 1e-6)
        return cls(model, profiles[:, genes], profiles.sum(axis=1), select_top_k(priorities, _N_GENES))

    def _add_log_effects(self, log_effects: np.ndarray) -> CountModel:
        genes = self.model.genes._replace(upper_bounds=self.model.genes.upper_bounds + log_effects)
        return replace(self.model, genes=genes, offsets=self.model.offsets + log_effects)

    def make_classifier(self, log_effects: np.ndarray) -> PopulationClassifier:
        """Return the classifier for a batch with these effects on the genes, relative to the reference."""
        profiles = self.profiles * np.exp(log_effects)
        informative_profiles = profiles[:, self.informative_columns]
        return PopulationClassifier(
            self._add_log_effects(log_effects).select_genes(self.informative_columns),
            self.informative_columns,
            informative_profiles / informative_profiles.sum(axis=1, keepdims=True),
            profiles.sum(axis=1) / self.profile_totals,
        )

    def compute_population_totals(self, counts: sparse.csr_array, log_effects: np.ndarray) -> np.ndarray:
        """Assign the cells, and return the observed and the expected totals, with shape `(2, n_populations, n_genes)`.

        Counts are weighted by their information, which allows for overdispersion and dropout.
        """
        populations, coordinates, _ = self.make_classifier(log_effects).assign_cells(counts)
        model = self._add_log_effects(log_effects)
        likelihood = model.encoder.likelihood
        cells = make_cell_parameters(coordinates, model.population_dropout_indices[populations])
        offsets = Offsets(model.offsets, populations[:, None])

        def process_block(rows: slice) -> np.ndarray:
            scores, weights = compute_derivatives(counts, rows, cells, model.genes, likelihood, offsets, damped=False)
            indicators = make_indicator_matrix(populations[rows], np.array([len(model.offsets)])).T
            return np.array([indicators @ (scores + weights), indicators @ weights])

        return np.maximum(sum(thread_imap(process_block, make_row_blocks(*counts.shape))), 0)
