"""The imputation benchmark, and the computations behind `truecounts.metrics`.

`pipeline.run_benchmark` shows all steps of the benchmark.
"""

from .ground_truth import GroundTruth, TrueMeans
from .pipeline import EVIDENCE_LABELS, BenchmarkResult, Imputer, run_benchmark
from .report import BASELINE

__all__ = ["BASELINE", "EVIDENCE_LABELS", "BenchmarkResult", "GroundTruth", "Imputer", "TrueMeans", "run_benchmark"]
