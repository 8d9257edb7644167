"""Simulate cells and see imputation approach their truth; then cluster and impute real cells, and draw them."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import scanpy as sc
from anndata import AnnData

import truecounts as tc


def run_on_simulation() -> None:
    """Cluster and impute simulated cells, and compare the results with their truth."""
    print("Simulated cells: three groups, with dropout", flush=True)
    adata = tc.sim.groups(n_cells=1000, n_genes=2000, rng=0)
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="consensus")
    print(f"Agreement of clusters with the true groups (ARI): {tc.metrics.ari(adata):.2f}")
    before, after = (tc.metrics.squared_error(adata, layer=layer) for layer in (None, "pblr"))
    print(f"Squared log error against the true counts: {before:,.0f} before imputing, {after:,.0f} after\n")


def run_on_real_cells(path: Path | None) -> AnnData:
    """Cluster and impute, in the middle of a scanpy pipeline."""
    print(
        f"Real cells: {path or '700 PBMCs that come with scanpy, too small a slice to judge accuracy by'}", flush=True
    )
    adata = sc.read_h5ad(path) if path else sc.datasets.pbmc68k_reduced()
    if adata.raw is not None and adata.X.min() < 0:  # Scaled, as at the end of scanpy's tutorial.
        adata = adata.raw.to_adata()
    adata.raw = None  # scanpy would otherwise test and plot it instead of X.
    adata.var_names_make_unique()
    tc.tl.consensus_cluster(adata)
    if adata.uns["consensus"]["params"]["input_scale"] in ("counts", "linear"):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    tc.pp.impute_pblr(adata, groupby="consensus")
    clusters = adata.obs.groupby("consensus", observed=True)["consensus_confidence"]
    print(clusters.agg(cells="size", confidence="mean").round(2).rename_axis("cluster").to_string())
    return adata


def draw_figure(adata: AnnData, path: Path) -> None:
    """Draw the clusters, and a marker of each of the three largest before and after imputation."""
    # Genes are tested on what was observed, never on imputed values.
    sizes = adata.obs["consensus"].value_counts()
    if groups := list(sizes.index[(sizes > 1) & (sizes < adata.n_obs - 1)][:3]):
        sc.tl.rank_genes_groups(adata, "consensus", groups=groups, n_genes=10)
        markers = adata.uns["rank_genes_groups"]["names"]
        # Of each cluster's best markers, the one that is missed most often has the most to gain.
        genes = [min(markers[group], key=lambda gene: (adata[:, gene].X > 0).sum()) for group in groups]
    else:
        genes = list(sc.pp.highly_variable_genes(adata, inplace=False)["dispersions_norm"].nlargest(3).index)
    embedding = AnnData(adata.obsm["X_consensus"])
    sc.pp.neighbors(embedding, n_pcs=0)
    sc.tl.umap(embedding)
    adata.obsm.update(embedding.obsm)

    figure, axes = plt.subplots(2, 1 + len(genes), figsize=(3.4 * (1 + len(genes)), 6), layout="constrained")
    style = {"show": False, "frameon": False, "size": min(40_000 / adata.n_obs, 60)}
    sc.pl.umap(adata, color="consensus", title="clusters", legend_loc="on data", ax=axes[0, 0], **style)
    sc.pl.umap(adata, color="consensus_confidence", title="confidence", vmin=0, vmax=1, ax=axes[1, 0], **style)
    for gene, column in zip(genes, axes.T[1:], strict=True):
        colors = {"vmin": 0, "vmax": adata[:, gene].X.max(), "cmap": "magma_r", "sort_order": False}
        for layer, title, ax in zip((None, "pblr"), ("observed", "imputed"), column, strict=True):
            sc.pl.umap(adata, color=gene, layer=layer, ax=ax, **colors, **style)
            ax.set_title(f"{gene}, {title}", parse_math=False)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="?", type=Path, help="an .h5ad file of counts, normalized or not")
    parser.add_argument("--figure", type=Path, default=Path("quickstart.png"))
    arguments = parser.parse_args()
    if arguments.cells and not arguments.cells.is_file():
        parser.error(f"there is no file {arguments.cells}")
    run_on_simulation()
    draw_figure(run_on_real_cells(arguments.cells), arguments.figure)
