"""The ground truth of a simulation, and the scores of the downstream analyses that require it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from truecounts._io import BlockMatrix
from truecounts._stats import (
    compute_size_factors,
    correlate_columns,
    multiply_sparse_dense,
    normalize_counts,
    select_top_k,
)
from truecounts._utils import limit_blas_threads

from .downstream import cluster_cells, compute_diffusion_pseudotime, compute_marker_percentiles
from .measures import compute_kendall_tau
from .scores import Scores, compute_jackknife_pseudovalues, compute_log_expression
from .splits import Split

_N_CORRELATED_GENES = 500
_ROOT_FRACTION = 0.01  # The noise of a single root cell would enter every distance.


class TrueMeans(NamedTuple):
    """The expected true counts in factored form: `exp(design @ coefficients)`."""

    design: sparse.csr_array  # Shape `(n_cells, n_terms)`.
    coefficients: np.ndarray  # Shape `(n_terms, n_genes)`.

    def take(self, cells: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return the dense submatrix at these row and column indices."""
        log_means = multiply_sparse_dense(self.design[cells], self.coefficients[:, genes])
        return np.exp(log_means, out=log_means)


@dataclass(frozen=True)
class GroundTruth:
    """The ground truth for all cells and genes. A field is None if the simulator did not record it."""

    counts: BlockMatrix  # The counts before technical noise, of shape `(n_cells, n_genes)`.
    means: TrueMeans | None
    groups: np.ndarray | None  # Each cell's group code.
    marker_groups: np.ndarray | None  # For each gene, the code of the group that it marks, or -1.
    pseudotime: np.ndarray | None  # Shape `(n_cells,)`. It may contain NaN.


class GroundTruthScorer:
    """The scorer of co-expression, clustering, marker ranking and pseudotime against a ground truth.

    Parameters
    ----------
    truth
        The ground truth for all cells and genes.
    cells
        The index in `truth` of each row of `split`.
    split
        A split whose target is the true counts.
    seed
        The seed of the clustering whose agreement with the true groups is scored.

    Attributes
    ----------
    expression
        Float32 array of shape `(n_cells, n_genes)`: the true expression on the scale of the training counts.
    groups
        The true group of each row of `split`, or None unless there are at least two.
    """

    @limit_blas_threads()
    def __init__(self, truth: GroundTruth, cells: np.ndarray, split: Split, seed: int) -> None:
        self._seed = seed
        self._size_factors = split.size_factors

        expression = split.target.toarray() if truth.means is None else truth.means.take(cells, split.genes)
        self.expression = (expression * _compute_depth_ratios(split)[:, None]).astype(np.float32)

        self._correlated_genes = select_top_k(split.target.sum(axis=0), _N_CORRELATED_GENES)
        self._true_correlations = compute_expression_correlations(
            split.target[:, self._correlated_genes].toarray(), compute_size_factors(split.target.sum(axis=1))
        )

        self.groups = _take_if_variable(truth.groups, cells)
        self._marker_groups = None if truth.marker_groups is None else truth.marker_groups[split.genes]
        self._true_pseudotime = _take_if_variable(truth.pseudotime, cells)

    def score(self, imputed: np.ndarray) -> Scores:
        """Return the scores whose ground truth is known, for an imputed matrix without the noise genes."""
        scores = {"coexpression_error": self._compute_coexpression_errors(imputed)}
        log_expression = compute_log_expression(imputed, self._size_factors)
        if self.groups is not None:
            labels = cluster_cells(imputed, self._seed) if imputed.any() else np.zeros(len(imputed), int)
            scores["cluster_ari"] = compute_jackknife_pseudovalues(adjusted_rand_score, self.groups, labels)
            if self._marker_groups is not None:
                scores["marker_auroc"] = compute_marker_percentiles(log_expression, self.groups, self._marker_groups)
        if self._true_pseudotime is not None:
            is_root = self._true_pseudotime <= np.quantile(self._true_pseudotime, _ROOT_FRACTION)
            pseudotime = compute_diffusion_pseudotime(log_expression, is_root)
            scores["pseudotime_tau"] = compute_jackknife_pseudovalues(
                compute_kendall_tau, pseudotime, self._true_pseudotime
            )
        return scores

    def _compute_coexpression_errors(self, imputed: np.ndarray) -> np.ndarray:
        """Return each gene's mean squared error of its correlations."""
        expression = normalize_counts(imputed[:, self._correlated_genes], compute_size_factors(imputed.sum(axis=1)))
        errors = correlate_columns(expression) - self._true_correlations
        np.fill_diagonal(errors, 0)
        return np.square(errors).mean(axis=1)


def compute_expression_correlations(counts: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
    """Return the genes' correlations in the expression of which `counts`, cells x genes, are Poisson samples.

    Sampling adds the mean of `count / size_factor**2` to a gene's variance, and nothing to a covariance. So this is
    Spearman's correction for attenuation. The remaining variance is bounded below by its standard error.
    """
    expression = normalize_counts(counts, size_factors)
    variances = expression.var(axis=0)
    noise_variances = normalize_counts(expression, size_factors).mean(axis=0)
    reliabilities = np.maximum(1 - noise_variances / (variances + 1e-30), np.sqrt(2 / len(counts)))
    return np.clip(correlate_columns(expression) / np.sqrt(np.outer(reliabilities, reliabilities)), -1, 1)


def _compute_depth_ratios(split: Split) -> np.ndarray:
    """Return each cell's observed depth divided by its true depth, or 1 if the noise only set entries to zero."""
    training = split.training_without_noise
    n_changed_entries = (split.target.multiply(training > 0) != training).nnz
    if n_changed_entries == 0:
        return np.ones(training.shape[0])
    return training.sum(axis=1) / split.target.sum(axis=1).clip(1e-30)


def _take_if_variable(values: np.ndarray | None, cells: np.ndarray) -> np.ndarray | None:
    """Return `values[cells]` if they are finite and not all equal, and None otherwise."""
    if values is None:
        return None
    values = values[cells]
    return values if np.isfinite(values).all() and np.ptp(values) > 0 else None
