"""The scorer, which computes every applicable metric of the benchmark for one imputed matrix."""

import math
from dataclasses import dataclass

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._io import read_counts
from truecounts._io.size_factors import estimate_size_factors
from truecounts._stats import to_dense
from truecounts._utils import limit_blas_threads

from .downstream import bisect_cells
from .ground_truth import GroundTruthScorer
from .scores import (
    Scores,
    calibrate_predictions,
    compute_fold_change_errors,
    compute_log_errors,
    compute_log_expression,
    compute_log_fold_changes,
    compute_masked_aurocs,
    score_false_markers,
    score_false_pairs,
)
from .splits import Split

_MAX_CALIBRATION_CELLS = 1000


@dataclass(frozen=True)
class Scorer:
    """The reference values that every imputed matrix of one split is compared with."""

    split: Split
    target: np.ndarray | sparse.csr_array  # Shape `(n_cells, n_genes)`.
    groups: np.ndarray  # Shape `(n_cells,)`.
    target_fold_changes: np.ndarray | None  # None if `groups` is an artificial bisection.
    truth_scorer: GroundTruthScorer | None
    is_masked: bool

    @classmethod
    @limit_blas_threads()
    def from_split(
        cls, split: Split, groups: np.ndarray, truth_scorer: GroundTruthScorer | None, *, is_masked: bool
    ) -> "Scorer":
        """Compute the reference values for `split`.

        Parameters
        ----------
        split
            The training counts and their target.
        groups
            Integer array of shape `(n_cells,)`: the cell types whose markers are scored.
        truth_scorer
            For a simulation, the scorer whose expected expression replaces the target of `split`.
        is_masked
            Whether the split masks entries, so that the target includes the training counts.
        """
        target = split.target if truth_scorer is None else truth_scorer.expression
        fold_changes = compute_log_fold_changes(target, groups)
        if len(fold_changes):
            return cls(split, target, groups, fold_changes, truth_scorer, is_masked)
        # Homogeneous cells have no fold changes to preserve, but overclustering them can still yield false markers.
        log_expression = compute_log_expression(split.training_without_noise.toarray(), split.size_factors)
        return cls(split, target, bisect_cells(log_expression), None, truth_scorer, is_masked)

    @limit_blas_threads()
    def score(self, result: np.ndarray) -> Scores:
        """Return all scores of an imputed matrix that has the shape of the training counts."""
        imputed, imputed_noise = np.hsplit(result, [len(self.split.genes)])
        scores = self._score_predictions(imputed)
        if self.target_fold_changes is not None:
            fold_changes = compute_log_fold_changes(imputed, self.groups)
            scores["fold_change_error"] = compute_fold_change_errors(fold_changes, self.target_fold_changes)
        if self.truth_scorer is not None:
            scores |= self.truth_scorer.score(imputed)
        log_noise = compute_log_expression(imputed_noise, self.split.size_factors)
        scores["false_pairs"] = score_false_pairs(log_noise)
        scores["false_markers"] = score_false_markers(log_noise, self.groups)
        scores["false_markers_matched"] = score_false_markers(log_noise, self.groups, self.split.size_factors)
        # A confidence interval needs at least two values.
        return {metric: values for metric, values in scores.items() if len(values) > 1}

    @limit_blas_threads()
    def score_information(self, result: np.ndarray) -> Scores:
        """Return the scores on which `result` must outperform the trivial fills. No rescaling of it improves them."""
        training = self.split.training_without_noise
        imputed = result[:, : len(self.split.genes)]
        if self.is_masked:
            return {"hidden_auroc": compute_masked_aurocs(imputed, training, self.split.target)}
        rows = slice(None, None, math.ceil(len(imputed) / _MAX_CALIBRATION_CELLS))
        target = to_dense(self.target[rows])
        is_zero = training[rows].toarray() == 0
        calibrated = np.zeros_like(target)
        calibrated[is_zero] = calibrate_predictions(imputed[rows][is_zero], target[is_zero])
        return {"error_at_zeros": compute_log_errors(calibrated, training[rows], target).at_zeros}

    def score_trivial_fills(self) -> list[Scores]:
        """Return the information scores of each gene's mean times each cell's total count, and its size factor."""
        training = self.split.training_without_noise
        size_factors = estimate_size_factors(read_counts(AnnData(training), input_scale="counts")).values
        return [
            self.score_information(np.outer(depth / depth.sum(), training.sum(axis=0)))
            for depth in (training.sum(axis=1), size_factors)
        ]

    def _score_predictions(self, imputed: np.ndarray) -> Scores:
        """Return the scores of the predicted values, for an imputed matrix without the noise genes."""
        training = self.split.training_without_noise
        errors = compute_log_errors(imputed, training, self.target, only_detected=self.is_masked)
        if not self.is_masked:
            return {"error_at_zeros": errors.at_zeros, "error": errors.overall}
        # The unmasked entries are their own target, so the overall error would penalize any change to them.
        return {
            "error_at_hidden": errors.at_zeros,
            "hidden_auroc": compute_masked_aurocs(imputed, training, self.split.target),
        }
