"""Time `tl.coexpression` relative to `numpy.corrcoef`, and `tl.benchmark` on PBMCs."""

from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from _tools import build_parser, measure_seconds, print_table, read_dataset
from scipy import sparse

import truecounts as tc


def time_coexpression(n_cells: int, n_genes: int, n_kendall_genes: int) -> None:
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.6, n_cells), rng.lognormal(-0.3, 0.7, n_genes))
    counts = rng.poisson(means * rng.gamma(3, 1 / 3, means.shape)).astype(np.float32)
    adata = ad.AnnData(sparse.csr_matrix(counts))
    adata.obs["type"] = rng.integers(10, size=n_cells)
    options_by_method = {
        "latent": {},
        "latent, in 10 groups": {"groupby": "type"},
        "pearson": {"method": "pearson"},
        "spearman": {"method": "spearman"},
        f"kendall, {n_kendall_genes} genes": {"method": "kendall", "n_top_genes": n_kendall_genes},
    }
    durations = {"numpy.corrcoef": measure_seconds(partial(np.corrcoef, counts, rowvar=False))}
    for method, options in options_by_method.items():
        durations[method] = measure_seconds(partial(tc.tl.coexpression, adata, **{"n_top_genes": n_genes} | options))
    durations["get.coexpression"] = measure_seconds(partial(tc.get.coexpression, tc.tl.coexpression(adata, copy=True)))
    table = pd.DataFrame(durations.items(), columns=[f"{n_cells:,} cells x {n_genes:,} genes", "Seconds"])
    table["Over numpy.corrcoef"] = table["Seconds"] / durations["numpy.corrcoef"]
    print_table(table)


def time_benchmark(data_directory: Path, dataset: str) -> None:
    adata = read_dataset(data_directory, f"real/{dataset}")
    duration = measure_seconds(partial(tc.tl.benchmark, adata), repeats=2)
    print_table(pd.DataFrame({"tl.benchmark": [dataset], "Seconds": [duration]}))


def main() -> None:
    argument_parser = build_parser(__doc__, data=True)
    argument_parser.add_argument("--cells", type=int, default=20_000)
    argument_parser.add_argument("--genes", type=int, default=2000)
    argument_parser.add_argument(
        "--kendall-genes", type=int, default=200, help="the time grows with genes x nonzero values"
    )
    argument_parser.add_argument("--dataset", default="pbmc_facs", help="the dataset for tl.benchmark")
    arguments = argument_parser.parse_args()
    time_coexpression(arguments.cells, arguments.genes, arguments.kendall_genes)
    time_benchmark(arguments.data, arguments.dataset)


if __name__ == "__main__":
    main()
