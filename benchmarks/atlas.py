"""Simulate, cluster and impute an atlas on disk, and report the time, peak memory and recovery of a rare cell type."""

import tempfile
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import zarr
from _tools import build_parser, get_peak_gb, print_table, run_in_subprocess
from dask.distributed import Client, LocalCluster

import truecounts as tc

PROPORTIONS = (0.3, 0.25, 0.2, 0.15, 0.099, 0.001)
STEPS = ("simulate", "cluster", "fit", "fill and write")


def run_on_cluster(n_cells: int, output_directory: Path) -> dict[str, float | str]:
    """Call `run_pipeline` with a local cluster of one single-threaded worker process for each core."""
    with LocalCluster(threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster):
        return run_pipeline(n_cells, output_directory)


def run_pipeline(n_cells: int, output_directory: Path) -> dict[str, float | str]:
    """Run `STEPS` on `n_cells` cells, and return one row of the result table."""
    path = output_directory / "cells.zarr"
    timestamps = [time.perf_counter()]
    adata = tc.sim.groups(n_cells=n_cells, n_genes=10_000, proportions=PROPORTIONS, lazy=True, rng=0)
    del adata.layers["true_counts"]
    adata.write_zarr(path)
    timestamps.append(time.perf_counter())

    store = zarr.open_group(path, use_consolidated=False)
    adata = ad.AnnData(ad.experimental.read_elem_lazy(store["X"], chunks=(4000, -1)), obs=ad.io.read_elem(store["obs"]))
    tc.tl.consensus_cluster(adata)
    timestamps.append(time.perf_counter())
    clustering_gb = get_peak_gb()
    tc.pp.impute_pblr(adata, groupby="consensus")
    timestamps.append(time.perf_counter())
    ad.io.write_elem(store["layers"], "pblr", adata.layers["pblr"])
    timestamps.append(time.perf_counter())

    is_rare_type = adata.obs["group"] == adata.obs["group"].value_counts().idxmin()
    in_matching_cluster = adata.obs["consensus"] == adata.obs["consensus"][is_rare_type].mode()[0]
    return {
        "cells": f"{n_cells:,}",
        **dict(zip(STEPS, np.diff(timestamps), strict=True)),
        "all, seconds": timestamps[-1] - timestamps[0],
        "values in": f"{store['X/data'].shape[0]:,}",
        "values out": f"{store['layers/pblr/data'].shape[0]:,}",
        "ARI": tc.metrics.ari(adata),
        "rare type, Jaccard": (is_rare_type & in_matching_cluster).sum() / (is_rare_type | in_matching_cluster).sum(),
        "GB until clustered": clustering_gb,
    }


def main() -> None:
    argument_parser = build_parser(__doc__)
    argument_parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    argument_parser.add_argument("--distributed", action="store_true", help="use a local dask.distributed cluster")
    arguments = argument_parser.parse_args()
    job = run_on_cluster if arguments.distributed else run_pipeline
    rows = []
    for n_cells in arguments.cells:
        with tempfile.TemporaryDirectory() as output_directory:
            row, peak_gb = run_in_subprocess(job, n_cells, Path(output_directory))
        rows.append(row | {"GB": peak_gb})
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
