"""The fit of one batch of a query to a reference: its unmeasured genes, its novel cells and its batch effects."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from truecounts._count_model.model import CountModel
from truecounts._integration import estimate_log_effects, match_centroids
from truecounts._stats import make_indicator_matrix, select_top_k, take_columns

from .label_transfer import PopulationClassifier, SharedModel, compute_population_profiles
from .novelty import NeighborIndex, compute_marker_contrasts, detect_novel_cells, select_markers

# Zeros are padding if this fraction of the genes that all populations express most, and that the batch is deep enough
# to detect, have no count.
_MIN_PADDED_FRACTION = 0.03
_N_UBIQUITOUS_GENES = 500
_MIN_EXPECTED_TOTAL = 10
_N_ITERATIONS = 5


def _find_measured_genes(gene_totals: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Return the indices of all genes, or only of the detected ones if an outer join evidently padded with zeros."""
    min_fractions = (profiles / profiles.sum(axis=1, keepdims=True)).min(axis=0)
    ubiquitous = select_top_k(min_fractions, _N_UBIQUITOUS_GENES)
    ubiquitous = ubiquitous[gene_totals.sum() * min_fractions[ubiquitous] > _MIN_EXPECTED_TOTAL]
    is_padded = np.sum(gene_totals[ubiquitous] == 0) > max(_MIN_PADDED_FRACTION * len(ubiquitous), 2)
    return np.flatnonzero(gene_totals) if is_padded else np.arange(len(gene_totals))


def _sum_by_population(counts: sparse.csr_array, populations: np.ndarray, n_populations: int) -> np.ndarray:
    return (make_indicator_matrix(populations, np.array([n_populations])).T @ counts).toarray()


def _shares_cell_types(
    counts: sparse.csr_array, populations: np.ndarray, profiles: np.ndarray, markers: np.ndarray
) -> bool:
    """Return whether the cells' populations lie as they do in the reference, up to a shift."""
    sizes = np.bincount(populations, minlength=len(profiles))
    totals = _sum_by_population(counts, populations, len(profiles))[sizes > 0]
    depths = totals.sum(axis=1)
    expected = profiles[sizes > 0] * depths[:, None]
    centroids, reference = compute_marker_contrasts(
        totals[:, markers], expected[:, markers], depths, profiles[:, markers]
    )
    largest = np.argsort(-sizes[sizes > 0])[:16]  # The cost of matching is quartic in their number.
    return match_centroids(centroids[largest], sizes[sizes > 0][largest], reference[largest]) is not None


def _estimate_batch_effects(shared: SharedModel, counts: sparse.csr_array) -> np.ndarray:
    """Alternate between assigning the cells and estimating the effects from the populations' profiles."""
    log_effects = np.zeros(counts.shape[1], np.float32)
    for _ in range(_N_ITERATIONS):
        populations = shared.make_classifier(log_effects).prescreen_populations(counts).argmax(axis=1)
        observed = _sum_by_population(counts, populations, len(shared.profiles))
        expected = shared.profiles * (observed.sum(axis=1) / shared.profiles.sum(axis=1))[:, None]
        log_effects = estimate_log_effects(observed, expected)
    return log_effects


class QueryBatch(NamedTuple):
    """A classifier for the cells of one batch."""

    columns: np.ndarray  # The query's columns that the model has and the batch measured.
    log_effects: np.ndarray  # For each of those columns.
    classifier: PopulationClassifier
    is_aligned: bool
    neighbor_index: NeighborIndex
    is_novel: np.ndarray  # For each cell of `neighbor_index`.

    @classmethod
    def fit(
        cls,
        model: CountModel,
        model_genes: np.ndarray,
        sample: sparse.csr_array,
        gene_totals: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Fit it to a sample of the batch's cells.

        Parameters
        ----------
        model, model_genes
            The reference's model, and its index of each column of the query or -1.
        sample
            The counts of the sampled cells.
        gene_totals
            Each column's total over all cells of the batch.
        rng
            Initializes the PCA.
        """
        columns = np.flatnonzero(model_genes >= 0)
        profiles = compute_population_profiles(model)
        columns = columns[_find_measured_genes(gene_totals[columns], profiles[:, model_genes[columns]])]
        shared = SharedModel.from_model(model, profiles, model_genes[columns])
        log_effects = np.zeros(len(columns), np.float32)
        classifier = shared.make_classifier(log_effects)
        counts = take_columns(sample, columns)

        # Novelty is judged before the alignment, which depends on the other types in the batch.
        assignment = classifier.assign_cells(counts)
        informative_counts = classifier.select_informative_genes(counts)
        markers = select_markers(classifier.profiles, np.exp(model.median_log_depth))
        index = NeighborIndex(informative_counts, rng)
        expected = classifier.predict_counts(informative_counts, assignment)
        is_novel = detect_novel_cells(informative_counts, expected, classifier.profiles, markers, index)

        is_known = ~is_novel
        is_aligned = is_known.any() and _shares_cell_types(
            informative_counts[is_known], assignment.populations[is_known], classifier.profiles, markers
        )
        if is_aligned:
            log_effects = _estimate_batch_effects(shared, counts[is_known])
            classifier = shared.make_classifier(log_effects)
            # The profiles ignore factors and dropout, so the effects for the layer are refined by the full model.
            log_effects += estimate_log_effects(*shared.compute_population_totals(counts[is_known], log_effects))
        return cls(columns, log_effects, classifier, bool(is_aligned), index, is_novel)

    def classify_cells(self, block: sparse.csr_array) -> np.ndarray:
        """Return the columns `[population, confidence, is_novel, *coordinates]` for any cells of the batch."""
        counts = take_columns(block, self.columns)
        assignment = self.classifier.assign_cells(counts)
        nearest = self.neighbor_index.find_neighbors(self.classifier.select_informative_genes(counts), 1)[:, 0]
        is_novel = self.is_novel[nearest] & (assignment.confidence > 0)
        return np.column_stack([assignment.populations, assignment.confidence, is_novel, assignment.coordinates])
