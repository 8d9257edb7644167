"""Plots of genes before and after imputation, side by side and on a common scale."""

import numpy as np
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from truecounts._io import ColumnKeys, check_adata, read_embedding
from truecounts._utils import Seed, check_integer, fill_docstring

from ._colors import BLUE, GRAY
from ._expression import ExpressionPair, GeneNames
from ._figure import (
    LINE_HEIGHT,
    AxesLike,
    PanelGrid,
    PlotResult,
    choose_scatter_style,
    escape_mathtext,
    estimate_text_width,
    format_cell_count,
    remove_frame,
)
from ._groups import MAX_LEGEND_ROWS, CellGroups

_MAX_INTERVAL_CELLS = 60


def _make_gray_to_red_colormap() -> ListedColormap:
    """Return "Reds", blended from a light gray, so that cells without expression remain visible on white."""
    reds = colormaps["Reds"](np.linspace(0.1, 1, 256))
    light_gray = np.array([0.86, 0.86, 0.86, 1])
    red_weights = np.linspace(0, 6, 256).clip(max=1)[:, None]
    return ListedColormap(reds * red_weights + light_gray * (1 - red_weights))


def _read_coordinates(adata: AnnData, basis: str) -> np.ndarray:
    """Return the two dimensions of the embedding `basis` that are drawn."""
    obsm_key = basis if basis in check_adata(adata).obsm else f"X_{basis.removeprefix('X_')}"
    embedding = read_embedding(adata, obsm_key, "basis")
    if embedding.shape[1] < 2:
        raise ValueError(f"basis={basis!r} has one dimension. Pass an embedding with at least two.")
    if basis.endswith("diffmap") and embedding.shape[1] > 2:
        return embedding[:, 1:3]  # The first diffusion component is constant.
    return embedding[:, :2]


def _shuffle_cells(n_cells: int) -> np.ndarray:
    """Return a fixed random drawing order. Drawing the highest values last would overstate a gene's frequency."""
    return np.random.default_rng(0).permutation(n_cells)


@fill_docstring()
def imputed_embedding(
    adata: AnnData,
    genes: GeneNames,
    *,
    basis: str = "umap",
    key: str = "pblr",
    cmap: str | None = None,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot genes on an embedding, observed in the top row and imputed in the bottom row, on the same color scale.

    Parameters
    ----------
    {imputed}
    genes
        Names in `var_names`.
    basis
        An entry of `obsm`, with or without its `"X_"`.
    cmap
        A matplotlib colormap. The default runs from gray to red.
    {figure}

    Examples
    --------
    >>> import scanpy as sc, truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> adata.obsm["X_pca"] = sc.pp.pca(adata.layers["pblr"].log1p().toarray(), n_comps=2)
    >>> axes = tc.pl.imputed_embedding(adata, ["gene0", "gene1"], basis="pca", show=False)
    """
    coordinates = _read_coordinates(adata, basis)
    expression = ExpressionPair.from_imputation(adata, genes, key)
    colormap = _make_gray_to_red_colormap() if cmap is None else colormaps[cmap]
    n_genes = len(expression.gene_names)
    grid = PanelGrid.create(ax, 2 * n_genes, (2.3, 2.45), max_columns=n_genes, extra_width=0.3)
    order = _shuffle_cells(adata.n_obs)
    x, y = coordinates[order].T
    style = choose_scatter_style(2 * adata.n_obs)
    for column, (gene, limit) in enumerate(zip(expression.gene_names, expression.compute_color_limits(), strict=True)):
        panels = grid.axes[column::n_genes]
        for panel, (title, matrix) in zip(panels, expression.matrices_by_title.items(), strict=True):
            points = panel.scatter(x, y, c=matrix[order, column], cmap=colormap, vmin=0, vmax=limit, **style)
            panel.set(xticks=[], yticks=[], ylabel=title if column == 0 else "")
            panel.spines[:].set(visible=True, color=GRAY, linewidth=0.5)
        panels[0].set_title(escape_mathtext(gene), style="italic")
        grid.add_colorbar(points, expression.unit, axes=panels, location="bottom", aspect=14)
    return grid.show_or_return(show, return_fig)


def _draw_intervals(ax: Axes, expression: ExpressionPair, cells: np.ndarray) -> None:
    """Draw the intervals of two genes as a cross through each of `cells`."""
    lower_bounds, upper_bounds = expression.bounds
    x, y = expression.estimated[cells].T
    ax.hlines(y, lower_bounds[cells, 0], upper_bounds[cells, 0], color=GRAY, linewidth=0.6, zorder=0)
    ax.vlines(x, lower_bounds[cells, 1], upper_bounds[cells, 1], color=GRAY, linewidth=0.6, zorder=0)


@fill_docstring()
def imputed_scatter(
    adata: AnnData,
    x: str,
    y: str,
    *,
    color: str | None = None,
    interval: float | None = None,
    key: str = "pblr",
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot one gene against another, as observed and as imputed.

    No correlation is printed, since imputed values would overstate it: see :func:`truecounts.tl.coexpression`.

    Parameters
    ----------
    {imputed}
    x, y
        Names in `var_names`.
    color
        Labels in `obs` to color the cells by.
    interval
        Draw the bounds of :func:`truecounts.get.imputed` at this probability, as crosses for up to 60 random cells.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> before, after = tc.pl.imputed_scatter(adata, "gene0", "gene1", color="group", show=False)
    """
    expression = ExpressionPair.from_imputation(adata, [x, y], key, interval)
    groups = None if color is None else CellGroups.from_obs(adata, color, "color")
    grid = PanelGrid.create(ax, 2, (3.1, 3.2), extra_width=groups.legend_width if groups else 0)
    observed_panel, estimated_panel = grid.axes
    order = _shuffle_cells(adata.n_obs)
    cell_colors = groups.colors[groups.codes[order]] if groups else BLUE
    gene_maxima = np.max([expression.observed, expression.estimated, *expression.bounds], axis=(0, 1))
    xlim, ylim = np.outer(gene_maxima.clip(min=0.1), [-0.04, 1.04])
    for panel, (title, matrix) in zip(grid.axes, expression.matrices_by_title.items(), strict=True):
        panel.scatter(matrix[order, 0], matrix[order, 1], c=cell_colors, alpha=0.7, **choose_scatter_style(adata.n_obs))
        panel.set(title=title, xlabel=f"{escape_mathtext(x)}, {expression.unit}", xlim=xlim, ylim=ylim)
    if expression.bounds:
        _draw_intervals(estimated_panel, expression, order[:_MAX_INTERVAL_CELLS])
    observed_panel.set_ylabel(f"{escape_mathtext(y)}, {expression.unit}")
    if groups:
        groups.add_legend(estimated_panel)
    return grid.show_or_return(show, return_fig)


@fill_docstring()
def imputed_heatmap(
    adata: AnnData,
    genes: GeneNames,
    *,
    groupby: ColumnKeys,
    key: str = "pblr",
    max_cells: int = 600,
    cmap: str = "viridis",
    rng: Seed = 0,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot heatmaps of the same genes and cells, as observed and as imputed. Each gene has one scale for both.

    Parameters
    ----------
    {imputed}
    genes
        Names in `var_names`, or a mapping to such names.
    groupby
        Labels in `obs` to order the cells by.
    max_cells, rng
        Larger datasets are subsampled to about `max_cells` cells, with rare groups oversampled.
    cmap
        A matplotlib colormap.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> markers = tc.get.true_markers(adata).groupby("group", observed=True).head(5)["gene"]
    >>> before, after = tc.pl.imputed_heatmap(adata, markers, groupby="group", show=False)
    """
    expression = ExpressionPair.from_imputation(adata, genes, key)
    groups = CellGroups.from_obs(adata, groupby)
    cells = groups.sample_cells(check_integer(max_cells, "max_cells"), rng)
    color_limits = expression.compute_color_limits()
    n_genes = len(expression.gene_names)
    height = max(LINE_HEIGHT * n_genes, LINE_HEIGHT * min(len(groups.names), MAX_LEGEND_ROWS), 1.4)
    extra_width = estimate_text_width(expression.gene_names) + groups.legend_width
    grid = PanelGrid.create(ax, 2, (3.4, height + 1.3), extra_width=extra_width)
    observed_panel, estimated_panel = grid.axes
    for panel, (title, matrix) in zip(grid.axes, expression.matrices_by_title.items(), strict=True):
        scaled_values = (matrix[cells] / color_limits).T
        # Any other interpolation would hide the zeros.
        image = panel.imshow(scaled_values, cmap, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        panel.vlines(groups.compute_edges(cells)[1:-1], -0.5, n_genes - 0.5, color="white", linewidth=0.5)
        panel.set(xticks=[], yticks=[], xlabel=format_cell_count(len(cells), adata.n_obs))
        panel.set_title(title, y=1 + 0.15 / height)
        groups.add_color_strip(panel, cells, (0, 1 + 0.03 / height, 1, 0.12 / height))
        remove_frame(panel)
    observed_panel.set_yticks(range(n_genes), map(escape_mathtext, expression.gene_names), style="italic")
    groups.add_legend(estimated_panel)
    grid.add_colorbar(image, f"{expression.unit}, scaled by gene", location="bottom", shrink=0.25)
    return grid.show_or_return(show, return_fig)
