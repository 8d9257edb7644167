"""The estimated parameter set that `sim.estimate` returns and the simulators accept."""

from dataclasses import dataclass, replace
from os import PathLike

import numpy as np

from truecounts._io.archive import load_archive, register_kind, save_archive
from truecounts._utils.validation import broadcast_to_groups

from .coexpression import HOUSEKEEPING, LowRankCorrelation
from .dropout import Dropout
from .params import Params

_PER_GROUP_FIELDS = ("library_loc", "library_scale", "marker_ranks", "marker_factors")


@register_kind("Estimate", keys=["params", "noise", "proportions", "coexpression", "n_cells", "n_genes"])
@dataclass(frozen=True, repr=False)
class Estimate:
    """The result of :func:`estimate`. Pass it to any simulator as `params`.

    Attributes
    ----------
    params
        The means, library sizes, variation and markers.
    noise
        The dropout, or None if the counts have no more zeros than their variation explains.
    proportions
        Each group's fraction of the cells, or None without labels.
    coexpression
        The correlations among each group's markers and among the housekeeping genes, as loadings.
    n_cells, n_genes
        The size of the data.
    """

    params: Params
    noise: Dropout | None
    proportions: dict[str, float] | None
    coexpression: dict[str, LowRankCorrelation]
    n_cells: int
    n_genes: int

    def __repr__(self) -> str:
        groups = f" in {len(self.proportions)} groups" if self.proportions else ""
        return f"<Estimate from {self.n_cells:,} cells{groups} x {self.n_genes:,} genes, with noise={self.noise}>"

    def for_groups(self, names: list[str]) -> tuple[Params, dict[str, LowRankCorrelation]]:
        """Return the parameters and co-expression for these groups, which are pooled unless all were estimated."""
        proportions = self.proportions or {}
        if set(names) <= set(proportions):
            params = _select_groups(self.params, [list(proportions).index(name) for name in names])
            keys = [*names, HOUSEKEEPING]
        else:
            params = _pool_groups(self.params, proportions)
            keys = [HOUSEKEEPING]
        return params, {key: correlation for key, correlation in self.coexpression.items() if key in keys}

    def save(self, path: str | PathLike) -> None:
        """Write an .npz file, without pickle."""
        save_archive(self, path)

    @classmethod
    def load(cls, path: str | PathLike) -> "Estimate":
        """Read a file that :meth:`save` wrote."""
        return load_archive(path, cls)


def _select_groups(params: Params, group_indices: list[int]) -> Params:
    """Restrict the per-group parameters to these groups, and scale `de_prob` to their number of markers."""
    per_group_values = {name: getattr(params, name) for name in _PER_GROUP_FIELDS}
    for name, values in per_group_values.items():
        if isinstance(values, tuple):
            per_group_values[name] = [values[index] for index in group_indices]
    selected = replace(params, **per_group_values)
    n_markers = sum(len(ranks) for ranks in params.marker_ranks or ())
    if not n_markers:
        return selected
    n_selected_markers = sum(len(ranks) for ranks in selected.marker_ranks or ())
    return replace(selected, de_prob=params.de_prob * n_selected_markers / n_markers)


def _pool_groups(params: Params, proportions: dict[str, float]) -> Params:
    """Remove the per-group markers, and match the library size distribution to the moments of the groups' mixture."""
    params = replace(params, marker_ranks=None, marker_factors=None)
    if not proportions:
        return params
    weights = np.array(list(proportions.values()))
    locations = broadcast_to_groups(params.library_loc, list(proportions), "library_loc")
    scales = broadcast_to_groups(params.library_scale, list(proportions), "library_scale")
    location = np.average(locations, weights=weights)
    variance = np.average(scales**2 + (locations - location) ** 2, weights=weights)
    return replace(params, library_loc=location, library_scale=np.sqrt(variance))
