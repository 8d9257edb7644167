"""The benchmark pipeline: split the counts, run each imputer on the training counts, and score its result."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._io import CountMatrix
from truecounts._stats import sample_stratified, to_dense
from truecounts._utils import require_memory, track_progress

from .downstream import cluster_cells
from .ground_truth import GroundTruth, GroundTruthScorer
from .report import BASELINE, MethodRun, build_table
from .scorer import Scorer
from .splits import Split, build_split, is_umi_data, mask_entries, split_molecules

# Takes the training counts and the index of each of their rows in the full matrix. Returns a dense or sparse matrix.
Imputer = Callable[[sparse.csr_array, np.ndarray], object]

# From each value of the `evidence` parameter to its text in the `evidence` column.
EVIDENCE_LABELS = {"molecules": "held-out molecules", "entries": "hidden entries", "truth": "simulated truth"}

_BYTES_PER_ENTRY = 40  # An imputer's input and result, the target, and float64 log expression.


class BenchmarkResult(NamedTuple):
    """The result table, and a description of the data that it was computed on."""

    table: pd.DataFrame
    evidence_label: str
    n_cells: int
    n_genes: int  # Excludes the noise genes.
    n_noise_genes: int


def run_benchmark(
    counts: CountMatrix,
    imputers: Mapping[str, Imputer],
    *,
    evidence: str,
    ground_truth: GroundTruth | None,
    groups: np.ndarray | None,
    seed: int,
    max_cells: int,
    max_genes: int,
    rng: np.random.Generator,
) -> BenchmarkResult:
    """Score each imputer against no imputation, on data that it does not receive.

    Parameters
    ----------
    counts
        The observed counts, of shape `(n_cells, n_genes)`.
    imputers
        The imputers by name. The baseline is added under the name `BASELINE`.
    evidence
        `"molecules"`, `"entries"`, or `"auto"` to infer which one is valid. It is ignored if `ground_truth` is given.
    ground_truth
        A simulation's ground truth to score against, or None to hold out part of `counts`.
    groups
        Integer array of shape `(n_cells,)`: the cell types whose markers are scored. By default they are the groups of
        `ground_truth`, or else clusters of the training counts.
    seed
        The seed of each clustering.
    max_cells, max_genes
        The maximum size of the sampled submatrix.
    rng
        Draws the sample of cells, the split and the noise genes.
    """
    # Sample the nonempty cells.
    cells = sample_stratified(np.where(counts.depth > 0, 0, -1), max_cells, rng)
    require_memory(
        len(cells) * min(counts.shape[1], max_genes) * _BYTES_PER_ENTRY,
        f"A benchmark with `max_cells={max_cells}` and `max_genes={max_genes}`",
        "Lower `max_cells` or `max_genes`.",
    )
    sample = counts.take_integer_counts(cells, rng) if counts.scale.content == "fractional" else counts.take(cells)

    # Split the sample into training counts and a target, and append noise genes to the training counts.
    if ground_truth is not None:
        evidence = "truth"
        training = sample
        target = ground_truth.counts.take(cells)
    else:
        if evidence == "auto":
            has_molecules = counts.scale.content != "continuous" and is_umi_data(sample, max_genes)
            evidence = "molecules" if has_molecules else "entries"
        training, target = split_molecules(sample, rng) if evidence == "molecules" else mask_entries(sample, rng)
    split = build_split(training, target, max_genes, rng)
    cells = cells[split.cells]

    # Fix the groups before any imputer runs, and without the noise genes.
    truth_scorer = None if ground_truth is None else GroundTruthScorer(ground_truth, cells, split, seed)
    if groups is not None:
        groups = groups[cells]
    elif truth_scorer is not None and truth_scorer.groups is not None:
        groups = truth_scorer.groups
    else:
        groups = cluster_cells(split.training_without_noise, seed)
    scorer = Scorer.from_split(split, groups, truth_scorer, is_masked=evidence == "entries")

    # Run and score the baseline, the imputers, and the trivial fills that an imputer must outperform.
    imputers = {BASELINE: _skip_imputation, **imputers}
    runs = {
        name: _run_imputer(imputer, split, cells, scorer)
        for name, imputer in track_progress(imputers.items(), "Benchmarking", len(imputers))
    }
    table = build_table(runs, scorer.score_trivial_fills(), EVIDENCE_LABELS[evidence])
    return BenchmarkResult(table, EVIDENCE_LABELS[evidence], len(cells), len(split.genes), split.n_noise_genes)


def _skip_imputation(training: sparse.csr_array, cells: np.ndarray) -> sparse.csr_array:
    return training


def _run_imputer(imputer: Imputer, split: Split, cells: np.ndarray, scorer: Scorer) -> MethodRun:
    start_time = time.perf_counter()
    try:
        result = imputer(split.training, cells)
        seconds = time.perf_counter() - start_time
        result = _validate_result(result, split.training.shape)
    except Exception as error:  # One imputer's failure must not discard the results of the others.
        return MethodRun({}, {}, time.perf_counter() - start_time, failure=f"{type(error).__name__}: {error}")
    return MethodRun(scorer.score(result), scorer.score_information(result), seconds)


def _validate_result(result: object, expected_shape: tuple[int, int]) -> np.ndarray:
    """Return an imputer's result as a new dense float32 array. The error messages become the table's `reason`."""
    if result is None:
        raise ValueError("The method returned None. It must return the imputed counts.")
    values = np.asarray(to_dense(result), np.float32)
    if values.shape != expected_shape:
        raise ValueError(
            f"The method returned the shape {values.shape}. It must keep all cells and genes: {expected_shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("The method returned NaN or infinite values.")
    return np.maximum(values, 0)  # Low-rank methods can predict negative counts.
