"""Compare the time and peak memory of clustering, imputation and `sim.fit` with other tools, each in a new process."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from _peers import run_alra, run_leiden, run_magic
from _tools import build_parser, measure_seconds, print_table, read_dataset, run_in_subprocess
from scipy import sparse

import truecounts as tc


class Comparison(NamedTuple):
    n_cells: int | None  # None for the dataset's original cells.
    job: str
    peer_jobs: list[str]


JOBS = {
    "impute, labels given": lambda adata: tc.pp.impute_pblr(adata, groupby="label"),
    "cluster and impute": tc.pp.impute_pblr,
    "cluster": tc.tl.consensus_cluster,
    "sim.fit": lambda adata: tc.sim.fit(adata, groupby="label"),
    "ALRA": lambda adata: run_alra(adata.X),
    "MAGIC": lambda adata: run_magic(adata.X),
    "Leiden": lambda adata: run_leiden(adata.X),
}
COMPARISONS = [
    Comparison(None, "impute, labels given", ["ALRA", "MAGIC"]),
    Comparison(None, "cluster", ["Leiden"]),
    Comparison(10_000, "sim.fit", ["ALRA"]),
    Comparison(27_000, "cluster and impute", ["ALRA"]),
    Comparison(100_000, "cluster", ["Leiden"]),
]


def upsample_cells(counts: sparse.csr_matrix, labels: np.ndarray, n_cells: int) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return `n_cells` new cells and their labels. Each has half of the pooled molecules of two cells of one type."""
    rng = np.random.default_rng(0)
    first_cells = np.sort(rng.integers(len(labels), size=n_cells))
    first_cells = first_cells[np.argsort(labels[first_cells], kind="stable")]
    second_cells = first_cells[np.lexsort((rng.random(n_cells), labels[first_cells]))]
    pooled = counts[first_cells] + counts[second_cells]
    pooled.data[:] = rng.binomial(pooled.data.astype(int), 0.5)
    pooled.eliminate_zeros()
    return pooled, labels[first_cells]


def time_job(job: str, path: Path) -> float:
    adata = ad.read_h5ad(path)
    repeats = 3 if adata.n_obs < 10_000 else 1 if job == "ALRA" else 2  # ALRA compiles nothing.
    return measure_seconds(lambda: JOBS[job](ad.AnnData(adata.X, obs=adata.obs[["label"]])), repeats)


def main() -> None:
    data_directory = build_parser(__doc__, data=True).parse_args().data
    pbmc = read_dataset(data_directory, "real/pbmc_facs", min_cells=10)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cells.h5ad"
        for n_cells, job, peer_jobs in COMPARISONS:
            counts = pbmc.X
            labels = pbmc.obs["label"].cat.codes.to_numpy()
            if n_cells is not None:
                counts, labels = upsample_cells(counts, labels, n_cells)
            ad.AnnData(counts, obs={"label": labels}).write_h5ad(path)
            duration, peak_gb = run_in_subprocess(time_job, job, path)
            columns = {"cells": f"{len(labels):,}", "job": job, "seconds": duration, "GB": peak_gb}
            for peer_job in peer_jobs:
                peer_duration, peer_peak_gb = run_in_subprocess(time_job, peer_job, path)
                peer_columns = {"peer": peer_job, "its seconds": peer_duration, "its GB": peer_peak_gb}
                rows.append(columns | peer_columns | {"ratio": peer_duration / duration})
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
