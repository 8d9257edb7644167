"""Shared helpers of the benchmark scripts: argument parsing, datasets, timing and Markdown tables."""

import argparse
import logging
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

Result = TypeVar("Result")
Matrix = np.ndarray | sparse.sparray | sparse.spmatrix

logging.getLogger("truecounts").setLevel(logging.WARNING)


def build_parser(description: str | None, *, data: bool = False) -> argparse.ArgumentParser:
    """Return an argument parser, with a required `--data` option if `data` is true."""
    argument_parser = argparse.ArgumentParser(description=description)
    if data:
        argument_parser.add_argument(
            "--data", type=Path, required=True, help="the directory that docs/datasets.md describes"
        )
    return argument_parser


def read_dataset(data_directory: Path, name: str, *, min_cells: int = 3) -> ad.AnnData:
    """Read `real/NAME` or `splatter/NAME` on a linear scale, keeping the genes detected in at least `min_cells`."""
    adata = ad.read_h5ad(data_directory / f"{name}.h5ad")
    if adata.uns.get("units") == "log2":
        adata.X.data = np.exp2(adata.X.data) - 1
    return adata[:, adata.X.getnnz(axis=0) >= min_cells].copy()


def read_labeled_dataset(data_directory: Path, name: str) -> ad.AnnData:
    """Read `real/NAME` without the cells that have no published label."""
    adata = read_dataset(data_directory, f"real/{name}")
    return adata[~adata.obs["label"].astype(str).isin(["nan", "<NA>", "None", "?"])].copy()


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def measure_seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall time of `repeats` calls, which excludes compilation during the first call."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        job()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def get_peak_gb() -> float:
    """Return the peak memory of this process so far (on Linux)."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _measure_peak_memory(job: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    result = job(*arguments)
    return result, get_peak_gb()


def run_in_subprocess(job: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    """Run a top-level function in a new process, and return its result and the peak memory in GB (on Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure_peak_memory, job, *arguments).result()


def _format_value(value: object) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def print_table(table: pd.DataFrame) -> None:
    """Print `table` as Markdown, for pasting into the manual."""
    for row in [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]:
        print("|", " | ".join(map(_format_value, row)), "|")
    print(flush=True)
