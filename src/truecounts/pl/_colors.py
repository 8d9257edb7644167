"""The colors of the plots, and the palettes of categorical columns."""

import matplotlib as mpl
import numpy as np
from matplotlib.colors import is_color_like, to_rgba
from matplotlib.typing import ColorType

# From the palette of Okabe and Ito, which is distinguishable with color vision deficiency.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PURPLE = "#CC79A7"

GRAY = "#A6A6A6"
DARK_GRAY = "#333333"

_R_SHADE_FACTORS = 1, 0.932, 0.804, 0.548  # The brightness of R's color names with the suffixes 1 to 4.


def get_default_palette(n_colors: int) -> list[ColorType]:
    """Return the palette that scanpy assigns to `n_colors` categories.

    scanpy's palettes are public, but its choice among them is only made while it draws a plot and writes to `uns`.
    """
    color_cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if len(color_cycle) >= n_colors:
        return color_cycle
    from scanpy.plotting import palettes

    for palette in palettes.default_20, palettes.default_28:
        if len(palette) >= n_colors:
            return palette
    return palettes.default_102


def parse_color(color: ColorType) -> tuple[float, float, float, float] | None:
    """Return a matplotlib or R color as RGBA, or None if it is neither.

    Objects that were converted from Seurat contain R's color names, such as "grey80" and "gold2".
    """
    if is_color_like(color):
        return to_rgba(color)
    name = str(color).replace(" ", "").lower()
    base_name = name.rstrip("0123456789")
    suffix = int(name.removeprefix(base_name) or 0)
    if base_name in ("grey", "gray") and suffix <= 100:
        return to_rgba(str(suffix / 100))
    if not (is_color_like(base_name) and 1 <= suffix <= len(_R_SHADE_FACTORS)):
        return None
    rgb = np.array(to_rgba(base_name)[:3])
    red, green, blue = rgb / max(rgb.max(), 1e-9) * _R_SHADE_FACTORS[suffix - 1]
    return red, green, blue, 1.0
