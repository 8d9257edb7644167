"""The layout, text and return value that all plots have in common."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure, SubFigure

AxesLike = Axes | Sequence[Axes] | np.ndarray | None
PlotResult = Figure | SubFigure | Axes | list[Axes] | None

# In inches, for text of size "small".
LINE_HEIGHT = 0.17
_CHARACTER_WIDTH = 0.075
_REFERENCE_FONT_SIZE = 10  # Figure sizes are given for this font size, and scale up with a larger one, as scanpy sets.
_MAX_VECTOR_POINTS = 2000  # More points are rasterized, which keeps a PDF small.


class PanelGrid(NamedTuple):
    """A figure and its panels, in row-major order."""

    figure: Figure | SubFigure
    axes: list[Axes]
    owns_figure: bool  # False if the user passed the axes.

    @classmethod
    def create(
        cls,
        ax: AxesLike,
        n_panels: int,
        panel_size: tuple[float, float],
        *,
        max_columns: int = 4,
        extra_width: float = 0,
    ) -> "PanelGrid":
        """Validate the user's axes or create a figure, and apply the common style to the panels.

        Parameters
        ----------
        ax
            The user's `n_panels` axes, or None to create a figure.
        n_panels
            The number of panels that the plot draws.
        panel_size
            The width and height of each panel of a new figure, in inches.
        max_columns
            The maximum number of panels in a row of a new figure.
        extra_width
            Additional width of a new figure for labels and legends, in inches.
        """
        figure: Figure | SubFigure
        if ax is None:
            n_columns = min(max_columns, n_panels)
            n_rows = math.ceil(n_panels / n_columns)
            panel_width, panel_height = panel_size
            font_scale = max(plt.rcParams["font.size"] / _REFERENCE_FONT_SIZE, 1)
            width = font_scale * (panel_width * n_columns + extra_width)
            height = font_scale * (panel_height * n_rows)
            figure = plt.figure(figsize=(width, height), layout="constrained")
            axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]
        else:
            items = list(np.ravel(np.asarray(ax, object)))
            axes = [item for item in items if isinstance(item, Axes)]
            if not len(axes) == len(items) == n_panels:
                raise ValueError(
                    f"This plot has {n_panels} panel(s), but `ax` has {len(items)} item(s), of which {len(axes)} are "
                    "matplotlib Axes. Pass one Axes for each panel, or None."
                )
            figure = axes[0].figure
        for panel in axes:
            panel.grid(False)
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelsize="small")
        return cls(figure, axes, owns_figure=ax is None)

    def add_colorbar(
        self,
        mappable: ScalarMappable,
        label: str,
        *,
        axes: list[Axes] | None = None,
        location: Literal["right", "bottom"] = "right",
        shrink: float = 0.6,
        aspect: float = 16,
        fraction: float = 0.15,
        ticks: Sequence[float] | None = None,
    ) -> None:
        """Add one colorbar beside `axes`, by default all panels. The other options are those of `Figure.colorbar`."""
        colorbar = self.figure.colorbar(
            mappable,
            ax=axes or self.axes,
            location=location,
            shrink=shrink,
            aspect=aspect,
            fraction=fraction,
            ticks=ticks,
            pad=0.02,
        )
        colorbar.set_label(label, size="small")
        colorbar.ax.tick_params(labelsize="small")
        colorbar.ax.spines["outline"].set_visible(False)

    def show_or_return(self, show: bool | None, return_fig: bool) -> PlotResult:
        """Return the figure if `return_fig`, None if the figure is shown, and otherwise the axes, as scanpy does."""
        if show is None:
            autoshow = sys.modules["scanpy"].settings.autoshow if "scanpy" in sys.modules else True
            show = autoshow and self.owns_figure and not return_fig
        if show:
            plt.show()
        if return_fig:
            return self.figure
        if show:
            return None
        return self.axes[0] if len(self.axes) == 1 else self.axes


class ScatterStyle(TypedDict):
    """Keyword arguments of `Axes.scatter`."""

    s: float
    linewidths: float
    rasterized: bool


def choose_scatter_style(n_points: int) -> ScatterStyle:
    """Return a marker size that suits `n_points` points, and whether to rasterize them."""
    marker_area = float(np.clip(9000 / max(n_points, 1), 1, 30))
    return ScatterStyle(s=marker_area, linewidths=0, rasterized=n_points > _MAX_VECTOR_POINTS)


def escape_mathtext(text: object) -> str:
    """Escape the dollar signs in `text`, which matplotlib would parse as mathtext."""
    return str(text).replace("$", r"\$")


def estimate_text_width(labels: Iterable[object]) -> float:
    """Estimate the width in inches of the longest label, at the font size "small"."""
    return _CHARACTER_WIDTH * max(len(str(label)) for label in labels)


def format_cell_count(n_drawn: int, n_total: int) -> str:
    """Return an axis label with the number of drawn cells, and the total if they are a sample."""
    return f"{n_drawn:,} of {n_total:,} cells" if n_drawn < n_total else f"{n_drawn:,} cells"


def add_legend(
    ax: Axes,
    handles: Sequence[Artist],
    labels: Sequence[object],
    *,
    loc: Literal["upper left", "center left"],
    **options: object,
) -> None:
    """Add a frameless legend whose `labels` are drawn literally. The options are passed to `Axes.legend`."""
    # The labels are set afterward, because older versions of matplotlib drop those that start with an underscore.
    legend = ax.legend(
        handles, [""] * len(handles), loc=loc, frameon=False, fontsize="small", title_fontsize="small", **options
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(escape_mathtext(label))


def remove_frame(ax: Axes) -> None:
    """Hide the spines and tick marks of `ax`, and keep its labels."""
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
