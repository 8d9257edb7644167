"""The comparison of simulated counts with reference counts: summary distributions, correlations and a classifier."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from truecounts._io import CountMatrix
from truecounts._stats import (
    compute_column_sums,
    compute_pca,
    compute_size_factors,
    correlate_columns,
    count_detections,
    log_normalize,
    sample_indices,
    select_top_k,
    sum_rows,
    take_columns,
)
from truecounts._utils import Seed, limit_blas_threads, make_rng

_MAX_SAMPLED_CELLS = 3000  # For the correlations and the classifier.
# Each gives tens of thousands of pairs.
_N_CORRELATED_GENES = 200
_N_CORRELATED_CELLS = 300
_CONSTANT_TOLERANCE = 1e-9
_N_TOP_GENES = 1000  # For the principal components and the strongest pairs.

_N_CELL_TYPE_COMPONENTS = 5
_N_STRONGEST_PAIRS = 20
_MIN_REFERENCE_CORRELATION = 0.3  # Bounds the denominator of the correlation deficit.

_N_CLASSIFIER_COMPONENTS = 30
_N_FOLDS = 3
_MIN_LEAF_CELLS = 5


class DatasetSummary(NamedTuple):
    """The summary statistics of one dataset, and a sample of its cells."""

    var_names: pd.Index
    sample: sparse.csr_array  # The counts of at most `_MAX_SAMPLED_CELLS` cells, in random order.
    statistics: dict[str, np.ndarray]


def compare_summaries(reference: DatasetSummary, simulated: DatasetSummary, rng: Seed) -> dict[str, float]:
    """Return the scores of `truecounts.metrics.realism`. Each step creates its generator from `rng`."""
    scores = {
        name: _compute_ks_distance(values, simulated.statistics[name]) for name, values in reference.statistics.items()
    }
    stacked_counts = _stack_samples(reference, simulated)
    with limit_blas_threads():  # The forest amplifies rounding errors, which depend on the number of BLAS threads.
        scores["strongest_pairs"] = _compute_correlation_deficit(stacked_counts[:, :_N_TOP_GENES], rng)
        scores["auc"] = _compute_classifier_auc(stacked_counts, rng)
    return scores


def summarize_counts(counts: CountMatrix, rng: Seed) -> DatasetSummary:
    """Return the statistics of `truecounts.metrics.realism_summaries`, with the sample of cells that they use."""
    generator = make_rng(rng)
    n_cells = counts.shape[0]
    genes = np.flatnonzero(counts.source.is_gene)
    sample = take_columns(counts.take(sample_indices(n_cells, _MAX_SAMPLED_CELLS, generator)), genes)
    sample = sample[generator.permutation(sample.shape[0])]
    log_expression = _log_normalize_by_depth(sample)

    sums_of_squares, n_detections = np.array(counts.sum(_sum_block_statistics))[:, genes]
    means = counts.gene_totals[genes] / n_cells
    correlated_genes = _rank_genes_by_mean(means)[:_N_CORRELATED_GENES]
    statistics = {
        "gene_mean": means,
        "gene_variance": np.maximum(sums_of_squares - n_cells * means**2, 0) / max(n_cells - 1, 1),
        "gene_detection": n_detections / n_cells,
        "gene_correlation": _correlate_row_pairs(log_expression[:, correlated_genes].T.toarray()),
        "cell_depth": counts.depth,
        "cell_detection": counts.n_detected / len(genes),
        "cell_correlation": _correlate_row_pairs(log_expression[:_N_CORRELATED_CELLS].toarray()),
    }
    return DatasetSummary(counts.var_names[genes], sample, statistics)


def _sum_block_statistics(block: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's sum of squares and number of detections."""
    return compute_column_sums(block)[2, 0], count_detections(block)


def _log_normalize_by_depth(counts: sparse.csr_array) -> sparse.csr_array:
    return log_normalize(counts, compute_size_factors(sum_rows(counts)))


def _rank_genes_by_mean(means: np.ndarray) -> np.ndarray:
    """Return the gene indices in order of decreasing mean."""
    return np.argsort(-means, kind="stable")


def _correlate_row_pairs(values: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of every pair of non-constant rows."""
    values = values[np.ptp(values, axis=1) > _CONSTANT_TOLERANCE]
    if len(values) < 2:
        return np.empty(0)
    return np.corrcoef(values)[np.triu_indices(len(values), 1)]


def _compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov statistic, or NaN if either sample is empty."""
    if len(first) == 0 or len(second) == 0:
        return np.nan
    with np.errstate(divide="ignore"):  # The unused p-value divides by zero for samples of one value.
        return stats.ks_2samp(first, second, method="asymp").statistic


def _match_genes(reference: DatasetSummary, simulated: DatasetSummary) -> tuple[np.ndarray, np.ndarray]:
    """Return matching columns by decreasing expression: by name if most top genes are shared, else by rank."""
    n_genes = min(len(reference.var_names), len(simulated.var_names))
    reference_genes = _rank_genes_by_mean(reference.statistics["gene_mean"])
    if reference.var_names.equals(simulated.var_names):
        return reference_genes, reference_genes
    if simulated.var_names.is_unique:
        names = reference.var_names[reference_genes]
        is_shared = names.isin(simulated.var_names)
        if is_shared[: min(n_genes, _N_TOP_GENES)].mean() > 0.5:
            return reference_genes[is_shared], simulated.var_names.get_indexer(names[is_shared])
    return reference_genes[:n_genes], _rank_genes_by_mean(simulated.statistics["gene_mean"])[:n_genes]


def _stack_samples(reference: DatasetSummary, simulated: DatasetSummary) -> sparse.csr_array:
    """Return the counts of matched genes: reference cells in the first half, and simulated cells in the second."""
    n_cells = min(reference.sample.shape[0], simulated.sample.shape[0])
    reference_genes, simulated_genes = _match_genes(reference, simulated)
    halves = [reference.sample[:n_cells][:, reference_genes], simulated.sample[:n_cells][:, simulated_genes]]
    return sparse.vstack(halves, format="csr")


def _compute_correlation_deficit(stacked_counts: sparse.csr_array, rng: Seed) -> float:
    """Return the fraction of the strongest residual gene correlations that the simulated cells lack.

    The leading principal components are removed first. To avoid selection bias, the pairs are selected on one half of
    the reference cells and measured on the other half.
    """
    n_reference_cells = stacked_counts.shape[0] // 2
    n_genes = stacked_counts.shape[1]
    if n_reference_cells < 4 * _N_CELL_TYPE_COMPONENTS or n_genes < 2 * _N_CELL_TYPE_COMPONENTS:
        return np.nan
    log_expression = _log_normalize_by_depth(stacked_counts).toarray()
    pca = compute_pca(log_expression, _N_CELL_TYPE_COMPONENTS, make_rng(rng))
    residuals = log_expression - pca.scores @ pca.loadings.T
    selection, held_out, simulated = np.split(residuals, [n_reference_cells // 2, n_reference_cells])

    upper_triangle = np.triu_indices(n_genes, 1)
    strongest_pairs = select_top_k(correlate_columns(selection)[upper_triangle], _N_STRONGEST_PAIRS)
    reference_mean = correlate_columns(held_out)[upper_triangle][strongest_pairs].mean()
    simulated_mean = correlate_columns(simulated)[upper_triangle][strongest_pairs].mean()
    deficit = (reference_mean - simulated_mean) / max(reference_mean, _MIN_REFERENCE_CORRELATION)
    return float(np.clip(deficit, 0, 1))


def _compute_classifier_auc(stacked_counts: sparse.csr_array, rng: Seed) -> float:
    """Return the cross-validated AUROC of a random forest that distinguishes simulated from reference cells."""
    # These imports are slow, so `import truecounts` defers them.
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import cross_val_predict

    n_reference_cells = stacked_counts.shape[0] // 2
    if n_reference_cells < _N_FOLDS:
        return np.nan
    seed = int(make_rng(rng).integers(2**31))
    top_counts = stacked_counts[:, :_N_TOP_GENES]
    log_expression = _log_normalize_by_depth(top_counts).toarray()
    features = [sum_rows(top_counts), top_counts.count_nonzero(axis=1)]
    if stacked_counts.shape[1] > _N_TOP_GENES:
        features += [sum_rows(stacked_counts), stacked_counts.count_nonzero(axis=1)]
    if np.ptp(log_expression, axis=0).max() > _CONSTANT_TOLERANCE:
        features.append(compute_pca(log_expression, _N_CLASSIFIER_COMPONENTS, make_rng(seed), n_iter=7).scores)
    is_simulated = np.repeat([0, 1], n_reference_cells)
    classifier = RandomForestClassifier(min_samples_leaf=_MIN_LEAF_CELLS, random_state=seed)
    probabilities = cross_val_predict(
        classifier, np.column_stack(features), is_simulated, cv=_N_FOLDS, method="predict_proba"
    )
    return float(roc_auc_score(is_simulated, probabilities[:, 1]))
