"""Measure the time and peak memory of every public function, in every container, on a small and a large simulation."""

import multiprocessing
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import pandas as pd
import zarr
from _tools import build_parser, measure_seconds, print_table, run_in_subprocess

import truecounts as tc

CONTAINERS = ("CSR", "CSC", "dense", "backed", "dask")
GENES = [f"gene{index}" for index in range(5)]
DESIGN = {"sample_key": "sample", "groupby": "group"}
SIMULATION_OPTIONS = {"n_genes": 2000, "n_samples": 4, "rng": 0}


class Fixtures(NamedTuple):
    """The precomputed inputs that are not part of the analyzed AnnData."""

    twin: tc.sim.Twin
    power_table: pd.DataFrame
    benchmark_table: pd.DataFrame
    expression_table: pd.DataFrame
    abundance_table: pd.DataFrame
    reference: ad.AnnData
    lineage: ad.AnnData


Job = Callable[[ad.AnnData, Fixtures], object]


def render_plot(plot: Callable, *arguments: object, **options: object) -> None:
    plot(*arguments, **options, return_fig=True).canvas.draw()


COUNT_JOBS: dict[str, Job] = {
    "pp.impute_pblr": lambda adata, _: tc.pp.impute_pblr(adata, groupby="group", lazy=False),
    "pp.denoise": lambda adata, _: tc.pp.denoise(adata, groupby="group", lazy=False),
    "tl.consensus_cluster": lambda adata, _: tc.tl.consensus_cluster(adata),
    "tl.test_clusters": lambda adata, _: tc.tl.test_clusters(adata, "group"),
    "tl.markers": lambda adata, _: tc.tl.markers(adata, "group"),
    "tl.ingest": lambda adata, fixtures: tc.tl.ingest(adata, fixtures.reference, lazy=False),
    "tl.coexpression": lambda adata, _: tc.tl.coexpression(adata, groupby="group"),
    "tl.gene_modules": lambda adata, _: tc.tl.gene_modules(adata),
    "tl.differential_coexpression": lambda adata, _: tc.tl.differential_coexpression(
        adata, "condition", groupby="group"
    ),
    "tl.compare_expression": lambda adata, _: tc.tl.compare_expression(adata, "condition", **DESIGN),
    "tl.benchmark": lambda adata, _: tc.tl.benchmark(adata),
    "sim.estimate": lambda adata, _: tc.sim.estimate(adata, groupby="group"),
    "sim.fit": lambda adata, _: tc.sim.fit(adata, groupby="group", sample_key="sample"),
    "sim.like": lambda adata, _: tc.sim.like(adata, groupby="group", rng=0),
    "sim.observe": lambda adata, _: tc.sim.observe(adata, noise=tc.sim.Dropout(), rng=0),
    "get.imputed": lambda adata, _: tc.get.imputed(adata, GENES, interval=0.9),
    "get.true_dropout": lambda adata, _: tc.get.true_dropout(adata, genes=GENES),
    "metrics.squared_error": lambda adata, _: tc.metrics.squared_error(adata),
    "metrics.cell_correlation": lambda adata, _: tc.metrics.cell_correlation(adata),
    "metrics.gene_correlation": lambda adata, _: tc.metrics.gene_correlation(adata, method="spearman"),
    "metrics.coexpression_error": lambda adata, _: tc.metrics.coexpression_error(adata),
    "metrics.realism": lambda adata, _: tc.metrics.realism(adata, adata),
    "metrics.realism_summaries": lambda adata, _: tc.metrics.realism_summaries(adata),
    "pl.zeros": lambda adata, _: render_plot(tc.pl.zeros, adata),
    "pl.imputed_embedding": lambda adata, _: render_plot(tc.pl.imputed_embedding, adata, GENES[:2]),
    "pl.imputed_scatter": lambda adata, _: render_plot(tc.pl.imputed_scatter, adata, *GENES[:2]),
    "pl.imputed_heatmap": lambda adata, _: render_plot(tc.pl.imputed_heatmap, adata, GENES, groupby="group"),
    "pl.dotplot": lambda adata, _: render_plot(tc.pl.dotplot, adata, GENES, groupby="group"),
    "pl.realism": lambda adata, _: render_plot(tc.pl.realism, adata, adata),
}
# These functions do not read the counts, so they are timed on one container only.
ANNOTATION_JOBS: dict[str, Job] = {
    "sim.single": lambda adata, _: tc.sim.single(n_cells=adata.n_obs, **SIMULATION_OPTIONS),
    "sim.groups": lambda adata, _: tc.sim.groups(n_cells=adata.n_obs, **SIMULATION_OPTIONS),
    "sim.tree": lambda adata, _: tc.sim.tree(n_cells=adata.n_obs, **SIMULATION_OPTIONS),
    "sim.trajectory": lambda adata, _: tc.sim.trajectory(n_cells=adata.n_obs, **SIMULATION_OPTIONS),
    "sim.redraw": lambda adata, _: tc.sim.redraw(adata, rng=1),
    "Twin.sample": lambda adata, fixtures: fixtures.twin.sample(n_cells=adata.n_obs, rng=0),
    "sim.power": lambda _, fixtures: tc.sim.power(fixtures.twin, n_samples=[3, 6], rng=0),
    "tl.compare_abundance": lambda adata, _: tc.tl.compare_abundance(adata, "condition", **DESIGN),
    "tl.cut_clusters": lambda adata, _: tc.tl.cut_clusters(adata, n_clusters=2),
    "get.cluster_tree": lambda adata, _: tc.get.cluster_tree(adata),
    "get.markers": lambda adata, _: tc.get.markers(adata),
    "get.coexpression": lambda adata, _: tc.get.coexpression(adata),
    "get.true_means": lambda adata, _: tc.get.true_means(adata, groupby="group"),
    "get.true_markers": lambda adata, _: tc.get.true_markers(adata),
    "get.true_abundance": lambda adata, _: tc.get.true_abundance(adata),
    "get.true_coexpression": lambda adata, _: tc.get.true_coexpression(adata),
    "metrics.ari": lambda adata, _: tc.metrics.ari(adata),
    "metrics.nmi": lambda adata, _: tc.metrics.nmi(adata),
    "metrics.kendall_tau": lambda adata, _: tc.metrics.kendall_tau(
        adata, pseudotime="component_1", truth="component_2"
    ),
    "metrics.pos": lambda adata, _: tc.metrics.pos(adata, pseudotime="component_1", truth="component_2"),
    "metrics.lisi": lambda adata, _: tc.metrics.lisi(adata, groupby="sample", use_rep="X_consensus"),
    "metrics.manifold_preservation": lambda adata, _: tc.metrics.manifold_preservation(
        adata, use_rep="X_umap", truth="X_consensus"
    ),
    "pl.cluster_tree": lambda adata, _: render_plot(tc.pl.cluster_tree, adata),
    "pl.cluster_evidence": lambda adata, _: render_plot(tc.pl.cluster_evidence, adata),
    "pl.consensus": lambda adata, _: render_plot(tc.pl.consensus, adata),
    "pl.coexpression": lambda adata, _: render_plot(tc.pl.coexpression, adata),
    "pl.lineage": lambda _, fixtures: render_plot(tc.pl.lineage, fixtures.lineage),
    "pl.benchmark": lambda _, fixtures: render_plot(tc.pl.benchmark, fixtures.benchmark_table),
    "pl.volcano": lambda _, fixtures: render_plot(tc.pl.volcano, fixtures.expression_table),
    "pl.abundance": lambda _, fixtures: render_plot(tc.pl.abundance, fixtures.abundance_table),
    "pl.power": lambda _, fixtures: render_plot(tc.pl.power, fixtures.power_table),
}
JOBS = COUNT_JOBS | ANNOTATION_JOBS
TRUE_COUNT_JOBS = {
    "sim.observe",
    "get.true_dropout",
    "metrics.squared_error",
    "metrics.cell_correlation",
    "metrics.gene_correlation",
    "metrics.coexpression_error",
}


def write_inputs(n_cells: int, directory: Path) -> None:
    """Simulate and analyze `n_cells` cells, and write the inputs of all jobs to `directory`."""
    adata = tc.sim.groups(n_cells=n_cells, conditions=[tc.sim.Condition(n_genes=100)], **SIMULATION_OPTIONS)
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="group", lazy=True)
    tc.tl.coexpression(adata, groupby="group")
    tc.tl.markers(adata, "group")
    adata.obsm["X_umap"] = adata.obsm["X_consensus"][:, :2].copy()
    adata.obs["component_1"] = adata.obsm["X_umap"][:, 0]
    adata.obs["component_2"] = adata.obsm["X_umap"][:, 1]
    store = zarr.open_group(directory / "counts.zarr", mode="w")
    ad.io.write_elem(store, "X", adata.X)
    ad.io.write_elem(store, "true_counts", adata.layers["true_counts"])
    adata.layers.clear()
    adata.write_h5ad(directory / "cells.h5ad")

    twin = tc.sim.fit(adata, groupby="group", sample_key="sample")
    fixtures = Fixtures(
        twin=twin,
        power_table=tc.sim.power(twin, n_samples=[3, 6], rng=0),
        benchmark_table=tc.tl.benchmark(adata),
        expression_table=tc.tl.compare_expression(adata, "condition", **DESIGN),
        abundance_table=tc.tl.compare_abundance(adata, "condition", **DESIGN),
        reference=adata[:0].copy(),
        lineage=tc.sim.tree(n_cells=n_cells, n_genes=100, rng=0),
    )
    (directory / "fixtures.pickle").write_bytes(pickle.dumps(fixtures))


def load_adata(directory: Path, container: str, *, include_true_counts: bool) -> ad.AnnData:
    def read_matrix(name: str) -> object:
        element = zarr.open_group(directory / "counts.zarr", mode="r")[name]
        if container == "dask":
            return ad.experimental.read_elem_lazy(element)
        # anndata backs only X, so the layers of a backed object are CSR.
        return ad.io.read_elem(element).asformat({"dense": "array", "CSC": "csc"}.get(container, "csr"))

    adata = ad.read_h5ad(directory / "cells.h5ad", backed="r")
    if container != "backed":
        annotations = {slot: getattr(adata, slot) for slot in ("obs", "var", "obsm", "varm", "varp", "uns")}
        adata = ad.AnnData(read_matrix("X"), **annotations)
    if include_true_counts:
        adata.layers["true_counts"] = read_matrix("true_counts")
    return adata


def time_job(job: str, directory: Path, container: str) -> list[float]:
    """Return the seconds of the first call, which loads the compiled kernels, and for small data of a second call."""
    warnings.simplefilter("ignore", FutureWarning)
    adata = load_adata(directory, container, include_true_counts=job in TRUE_COUNT_JOBS)
    fixtures = pickle.loads((directory / "fixtures.pickle").read_bytes())
    n_calls = 2 if adata.n_obs < 10_000 else 1
    return [measure_seconds(lambda: JOBS[job](adata, fixtures), repeats=1) for _ in range(n_calls)]


def measure_job(job: str, directory: Path, container: str) -> str:
    """Run `job` in a new process, and return its table entry: "seconds (peak GB)"."""
    durations, peak_gb = run_in_subprocess(time_job, job, directory, container)
    formatted_durations = [f"{duration:.2f}" if duration < 1 else f"{duration:.1f}" for duration in durations]
    entry = f"{', '.join(formatted_durations)} ({peak_gb:.1f})"
    print(job, container, entry, file=sys.stderr, flush=True)
    return entry


def main() -> None:
    argument_parser = build_parser(__doc__)
    argument_parser.add_argument("--cells", type=int, nargs="+", default=[500, 200_000])
    argument_parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS, metavar="FUNCTION")
    argument_parser.add_argument("--containers", nargs="+", default=CONTAINERS, choices=CONTAINERS)
    arguments = argument_parser.parse_args()
    # A user's session has already imported these modules.
    multiprocessing.set_forkserver_preload(["scanpy", "dask.array", "matplotlib.pyplot"])
    count_jobs = [job for job in arguments.jobs if job in COUNT_JOBS]
    annotation_rows = {job: {"Function": job} for job in arguments.jobs if job in ANNOTATION_JOBS}
    for n_cells in arguments.cells:
        heading = f"{n_cells:,} cells"
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            run_in_subprocess(write_inputs, n_cells, directory)
            count_rows = [
                {heading: job}
                | {container: measure_job(job, directory, container) for container in arguments.containers}
                for job in count_jobs
            ]
            print_table(pd.DataFrame(count_rows))
            for job, row in annotation_rows.items():
                row[heading] = measure_job(job, directory, "backed")
    print_table(pd.DataFrame(annotation_rows.values()))


if __name__ == "__main__":
    main()
