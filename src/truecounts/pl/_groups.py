"""Groups of cells, with the colors that scanpy assigns to them."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from truecounts._io import ColumnKeys, read_column, read_labels, to_name_list
from truecounts._stats import sample_stratified
from truecounts._utils import Seed, make_rng

from ._colors import get_default_palette, parse_color
from ._figure import add_legend, escape_mathtext, estimate_text_width

MAX_LEGEND_ROWS = 16


def _read_palette(adata: AnnData, key: str, n_categories: int) -> list[ColorType]:
    """Return `uns[key + "_colors"]` if it is valid and long enough, and otherwise the default palette."""
    stored_colors = [parse_color(color) for color in adata.uns.get(f"{key}_colors", [])]
    if len(stored_colors) < n_categories or None in stored_colors:
        return get_default_palette(n_categories)
    return [color for color in stored_colors if color is not None]


class CellGroups(NamedTuple):
    """The labels in one or several columns of `obs`."""

    key: str  # The column names, joined by "_".
    codes: np.ndarray  # Each cell's index into `names` and `colors`.
    names: list[str]
    colors: np.ndarray  # Groups x RGBA.

    @classmethod
    def from_obs(cls, adata: AnnData, keys: ColumnKeys, parameter: str = "groupby") -> "CellGroups":
        """Read the labels and their colors without changing `adata`. Error messages refer to `keys` as `parameter`."""
        column_names = to_name_list(keys)
        codes, names = read_labels(adata, column_names, parameter)
        key = "_".join(column_names)
        first_column = read_column(adata, "obs", column_names[0], parameter)
        categories = pd.Index(names)
        if len(column_names) == 1 and first_column.dtype == "category":
            # Unused categories have entries in the palette too.
            categories = pd.Index(map(str, first_column.cat.categories))
        palette = _read_palette(adata, key, len(categories))
        colors = to_rgba_array([palette[index % len(palette)] for index in categories.get_indexer(names)])
        return cls(key, codes, names, colors)

    def sample_cells(self, max_cells: int, rng: Seed) -> np.ndarray:
        """Return the indices of about `max_cells` cells, sorted by group. Rare groups are oversampled."""
        cells = sample_stratified(self.codes, max_cells, make_rng(rng))
        return cells[np.argsort(self.codes[cells], kind="stable")]

    def compute_edges(self, cells: np.ndarray) -> np.ndarray:
        """Return the `n_groups + 1` edges of the groups in an image with one pixel per cell, sorted by group."""
        group_sizes = np.bincount(self.codes[cells], minlength=len(self.names))
        return np.append(0, np.cumsum(group_sizes)) - 0.5

    def add_color_strip(self, ax: Axes, cells: np.ndarray, bounds: tuple[float, float, float, float]) -> None:
        """Draw the colors of `cells` along the longer side of `bounds`: x, y, width and height in axes coordinates."""
        _, _, width, height = bounds
        cell_colors = self.colors[self.codes[cells]]
        strip = ax.inset_axes(bounds)
        image = cell_colors[None] if width > height else cell_colors[:, None]
        strip.imshow(image, aspect="auto", interpolation="nearest")
        strip.set_axis_off()

    @property
    def legend_width(self) -> float:
        """The approximate width of the legend in inches."""
        return self._n_legend_columns * (0.55 + estimate_text_width([*self.names, self.key]))

    @property
    def _n_legend_columns(self) -> int:
        return math.ceil(len(self.names) / MAX_LEGEND_ROWS)

    def add_legend(self, ax: Axes) -> None:
        """Add the legend to the right of `ax`."""
        add_legend(
            ax,
            [Patch(color=color) for color in self.colors],
            self.names,
            title=escape_mathtext(self.key),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=self._n_legend_columns,
            alignment="left",
            handlelength=0.8,
            labelspacing=0.25,
        )
