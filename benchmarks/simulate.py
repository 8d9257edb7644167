"""Benchmark the simulators' time and memory, and compare with Supplementary Table 1 of the ESCO paper."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from _tools import build_parser, measure_seconds, print_table, run_in_subprocess

import truecounts as tc

SIZES = [(1000, 300), (5000, 500), (10_000, 1000), (15_000, 3000), (20_000, 5000)]  # (n_genes, n_cells)
# Seconds on the authors' machine for each of `SIZES`, by mode and by whether co-expression is simulated.
ESCO_SECONDS = {
    "single": {False: [2.5, 8.0, 10.4, 42.0, 94.2], True: [10.6, 17.2, 49.8, 343.5, 1102.8]},
    "groups": {False: [6.6, 12.5, 28.0, 91.7, 184.0], True: [15.8, 27.5, 89.7, 458.9, 1365.7]},
    "tree": {False: [7.4, 16.0, 34.1, 112.7, 212.6], True: [17.8, 31.2, 80.5, 454.6, 1328.2]},
    "trajectory": {False: [7.3, 12.9, 30.2, 101.7, 196.5], True: [16.3, 29.5, 99.1, 452.6, 1270.8]},
}


def run_simulator(mode: str, n_genes: int, n_cells: int, **options: object) -> float:
    """Run one simulation, and return the size of its counts in GB."""
    adata = getattr(tc.sim, mode)(n_cells, n_genes, rng=0, **options)
    return sum(counts.data.nbytes + counts.indices.nbytes for counts in (adata.X, adata.layers["true_counts"])) / 1e9


def compare_with_esco(sizes: list[tuple[int, int]]) -> pd.DataFrame:
    """Time each mode at each size, with the paper's time in parentheses."""
    rows = []
    for coexpression in (False, True):
        for mode, esco_seconds in ESCO_SECONDS.items():
            row = {"Mode": mode, "Co-expression": "yes" if coexpression else "no"}
            for (n_genes, n_cells), reported in zip(sizes, esco_seconds[coexpression], strict=False):
                measured = measure_seconds(partial(run_simulator, mode, n_genes, n_cells, coexpression=coexpression))
                row[f"{n_genes:,} x {n_cells:,}"] = f"{measured:.2g} ({reported:,})"
            rows.append(row)
    return pd.DataFrame(rows)


def compare_with_baselines(n_genes: int, n_cells: int) -> pd.DataFrame:
    """Measure time relative to NumPy's sampler and to a simulation without noise, and peak memory."""
    rng = np.random.default_rng(0)
    means = np.broadcast_to(rng.gamma(0.6, 0.7, n_genes) + 1e-6, (n_cells // 10, n_genes))
    numpy_seconds = 10 * measure_seconds(lambda: rng.negative_binomial(3, 3 / (3 + means)))
    noiseless_seconds = measure_seconds(partial(run_simulator, "groups", n_genes, n_cells, noise=None))

    cases = [(mode, "Dropout", tc.sim.Dropout()) for mode in ESCO_SECONDS]
    cases += [("groups", f"Sequencing, {output}", tc.sim.Sequencing(output=output)) for output in ("umis", "reads")]
    rows = []
    for mode, noise_name, noise in cases:
        job = partial(run_simulator, mode, n_genes, n_cells, noise=noise)
        elapsed = measure_seconds(job)
        result_gb, peak_gb = run_in_subprocess(job)
        rows.append(
            {
                "Mode": mode,
                "Noise": noise_name,
                "Seconds": elapsed,
                "Times as fast as NumPy's bare draws": numpy_seconds / elapsed,
                "Time over `groups` without noise": elapsed / noiseless_seconds,
                "Result, GB": result_gb,
                "Peak, GB": peak_gb,
                "Allowed, GB": 1.5 * result_gb + 0.4,
            }
        )
    return pd.DataFrame(rows)


def time_lazy_write(n_cells: int, file_name: str) -> float:
    """Return the seconds to simulate 10,000 genes at a typical UMI depth directly to a file."""
    with tempfile.TemporaryDirectory() as directory:

        def simulate_and_write() -> None:
            adata = tc.sim.groups(n_cells, 10_000, params=tc.sim.Params(library_loc=7.5), rng=0, lazy=True)
            write = adata.write_zarr if file_name.endswith(".zarr") else adata.write_h5ad
            write(Path(directory) / file_name)

        return measure_seconds(simulate_and_write, repeats=1)


def main() -> None:
    arguments = build_parser(__doc__)
    arguments.add_argument("--sizes", type=int, default=len(SIZES), help="how many of the paper's sizes to run")
    arguments.add_argument("--lazy", type=int, metavar="CELLS", help="only stream this many cells to disk (10 kB each)")
    options = arguments.parse_args()
    if options.lazy:
        file_names = ["counts.h5ad", "counts.zarr"]
        rows = [(name, *run_in_subprocess(time_lazy_write, options.lazy, name)) for name in file_names]
        print_table(pd.DataFrame(rows, columns=["File", "Seconds", "Peak, GB"]))
    else:
        print("Seconds for genes x cells, with dropout. The paper's, from another machine, are in parentheses.\n")
        print_table(compare_with_esco(SIZES[: options.sizes]))
        print_table(compare_with_baselines(*SIZES[options.sizes - 1]))


if __name__ == "__main__":
    main()
