"""The parameters of the simulators."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from truecounts._io.archive import register_kind
from truecounts._utils import check_choice
from truecounts._utils.validation import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    POSITIVE,
    POSITIVE_INTEGER,
    PerGroup,
    Range,
    check_fields,
)

# With fewer degrees of freedom, some genes' dispersions are unrealistically large.
_DEGREES_OF_FREEDOM = Range("a number of at least 1, or infinite", lambda value: 1 <= value <= math.inf)
_ABOVE_ONE = Range("a number above 1", lambda value: 1 < value < math.inf)


@register_kind(
    "Params",
    keys=[
        "mean_shape",
        "mean_rate",
        "mean_quantiles",
        "outlier_prob",
        "outlier_loc",
        "outlier_scale",
        "library_loc",
        "library_scale",
        "library_distribution",
        "library_quantiles",
        "bcv_common",
        "bcv_trend",
        "bcv_df",
        "de_prob",
        "de_loc",
        "de_scale",
        "marker_shares",
        "n_markers",
        "fold_change",
        "marker_ranks",
        "marker_factors",
        "tree_loc",
        "tree_marker_prob",
        "tree_marker_factor",
        "moving_prob",
        "velocity_noise",
        "velocity_limit",
        "coexpressed_prob",
        "housekeeping_prob",
        "batch_loc",
        "batch_scale",
    ],
)
@dataclass(frozen=True, kw_only=True)
class Params:
    """The parameters of the distributions of expected and true counts, with ESCO's defaults.

    A parameter marked "by group" is one number, a sequence in the groups' order or a mapping by name.
    Use :func:`dataclasses.replace` for a modified copy.

    Parameters
    ----------
    mean_shape, mean_rate
        The gamma distribution of the genes' base means.
    mean_quantiles
        Evenly spaced quantiles of the base means, outliers included, to use in place of the gamma distribution.
    outlier_prob, outlier_loc, outlier_scale
        The fraction of genes whose mean is the median mean times a log-normal factor, and that factor.
    library_loc, library_scale
        Location and scale of the library sizes, by group.
    library_distribution
        Whether those two describe the library sizes' logarithms or the sizes themselves.
    library_quantiles
        Evenly spaced quantiles of a standardized distribution, which the location and scale apply to in place
        of the normal one.
    bcv_common, bcv_trend, bcv_df
        The biological coefficient of variation is (common + trend / √mean) √(df / χ²), with one χ² for each gene.
    de_prob
        The fraction of genes that differ between groups or leaves.
    de_loc, de_scale
        Their log-normal factors, by group. A factor below 1 is inverted. Trees use only the scale.
    marker_shares
        How `groups` divides those genes among the groups: equally by default.
    n_markers
        The exact number of markers, by group.
    fold_change
        The exact factor of the markers over the other groups, by group.
    marker_ranks, marker_factors
        For each group, its markers' ranks in expression (0 to 1) and their factors, as from `sim.estimate`.
        `n_markers` and `fold_change` take precedence.
    tree_loc
        The mean of a gene's locations at the leaves.
    tree_marker_prob, tree_marker_factor
        The fraction of a leaf's genes that become its markers, and their additional factor there (m), by group.
    moving_prob
        The fraction of genes that move along a trajectory.
    velocity_noise, velocity_limit
        The standard deviation of a step's change of velocity and the maximum velocity, times the branch's steps.
    coexpressed_prob
        The fraction of genes that `single` puts into modules.
    housekeeping_prob
        The fraction of the non-differential genes, from the most highly expressed, that is co-expressed in all groups.
    batch_loc, batch_scale
        The log-normal factor of each gene in each batch. Half of the factors are inverted.

    Examples
    --------
    >>> import truecounts as tc
    >>> params = tc.sim.Params(n_markers=10, fold_change=4)
    >>> len(tc.get.true_markers(tc.sim.groups(n_cells=50, n_genes=200, params=params, rng=0)))
    30
    """

    mean_shape: float = 0.6
    mean_rate: float = 0.3
    mean_quantiles: Sequence[float] | None = None
    outlier_prob: float = 0.05
    outlier_loc: float = 4.0
    outlier_scale: float = 0.5
    library_loc: PerGroup = 9.0
    library_scale: PerGroup = 0.2
    library_distribution: Literal["lognormal", "normal"] = "lognormal"
    library_quantiles: Sequence[float] | None = None
    bcv_common: float = 0.1
    bcv_trend: float = 1.0
    bcv_df: float = 60.0
    de_prob: float = 0.3
    de_loc: PerGroup = 0.1
    de_scale: PerGroup = 0.7
    marker_shares: PerGroup | None = None
    n_markers: PerGroup | None = None
    fold_change: PerGroup | None = None
    marker_ranks: Sequence[Sequence[float]] | None = None
    marker_factors: Sequence[Sequence[float]] | None = None
    tree_loc: float = 0.0
    tree_marker_prob: float = 0.1
    tree_marker_factor: PerGroup = 2.0
    moving_prob: float = 0.2
    velocity_noise: float = 2.0
    velocity_limit: float = 6.0
    coexpressed_prob: float = 0.5
    housekeeping_prob: float = 0.1
    batch_loc: float = 0.1
    batch_scale: float = 0.1

    def __post_init__(self) -> None:
        check_fields(self, POSITIVE, "mean_shape mean_rate")
        check_fields(self, FINITE, "outlier_loc tree_loc batch_loc")
        check_fields(self, NON_NEGATIVE, "outlier_scale bcv_common bcv_trend velocity_noise velocity_limit batch_scale")
        check_fields(
            self, FRACTION, "outlier_prob de_prob tree_marker_prob moving_prob coexpressed_prob housekeeping_prob"
        )
        check_fields(self, _DEGREES_OF_FREEDOM, "bcv_df")
        check_fields(self, FINITE, "library_loc library_quantiles de_loc", allow_collections=True)
        check_fields(self, NON_NEGATIVE, "library_scale de_scale mean_quantiles", allow_collections=True)
        check_fields(self, FRACTION, "marker_shares", allow_collections=True)
        check_fields(self, NON_NEGATIVE_INTEGER, "n_markers", allow_collections=True)
        check_fields(self, _ABOVE_ONE, "fold_change tree_marker_factor", allow_collections=True)
        check_choice(self.library_distribution, ["lognormal", "normal"], "library_distribution")
        for name in ("mean_quantiles", "library_quantiles"):
            values = getattr(self, name)
            is_valid = isinstance(values, tuple) and any(values) and values == tuple(sorted(values))
            if values is not None and not is_valid:
                raise ValueError(
                    f"`{name}` must be a non-decreasing sequence that is not all zeros, not {reprlib.repr(values)}."
                )
        for name, allowed in (("marker_ranks", FRACTION), ("marker_factors", POSITIVE)):
            rows = getattr(self, name)
            if rows is not None:
                object.__setattr__(self, name, tuple(allowed.check_each(list(row), name) for row in rows))
        rank_counts = [len(row) for row in self.marker_ranks or ()]
        factor_counts = [len(row) for row in self.marker_factors or ()]
        if rank_counts != factor_counts:
            raise ValueError(
                f"`marker_ranks` has {rank_counts} values per group, but `marker_factors` has {factor_counts}. "
                "Pass one rank and one factor for every marker."
            )


@register_kind("Branch", keys=["name", "parent", "steps", "proportion", "alpha", "beta", "velocity_scale"])
@dataclass(frozen=True)
class Branch:
    """One branch of a trajectory.

    Parameters
    ----------
    name
        Its label in `obs["branch"]`.
    parent
        The branch at whose end it starts, or None for the root.
    steps
        Its length in steps.
    proportion
        Its fraction of the cells. Branches without one divide the remainder equally.
    alpha, beta
        The beta distribution of its cells' positions along the branch.
    velocity_scale
        The standard deviation of the genes' initial velocity.

    Examples
    --------
    >>> import truecounts as tc
    >>> branches = [tc.sim.Branch("stem"), tc.sim.Branch("red", parent="stem", steps=50)]
    >>> tc.sim.trajectory(n_cells=100, n_genes=50, branches=branches, rng=0).obs["branch"].value_counts().to_dict()
    {'stem': 50, 'red': 50}
    """

    name: str
    parent: str | None = None
    steps: int = 100
    proportion: float | None = None
    alpha: float = 1.0
    beta: float = 1.0
    velocity_scale: float = 0.02

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))
        object.__setattr__(self, "parent", None if self.parent is None else str(self.parent))
        check_fields(self, POSITIVE_INTEGER, "steps")
        check_fields(self, FRACTION, "proportion")
        check_fields(self, POSITIVE, "alpha beta")
        check_fields(self, NON_NEGATIVE, "velocity_scale")


@register_kind("Module", keys=["size", "strength", "negative_share", "group"])
@dataclass(frozen=True)
class Module:
    """A set of co-expressed genes. Modules are assigned consecutive genes, starting at the first.

    Parameters
    ----------
    size
        The number of genes.
    strength
        The copula's correlation between any two of them.
    negative_share
        The fraction of them, at the module's end, that is negatively correlated with the others.
    group
        The one group in which they are co-expressed, or None for all.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=10, n_genes=20, coexpression=[tc.sim.Module(5, 0.6)], rng=0)
    >>> round(float(tc.get.true_coexpression(adata).iloc[0, 1]), 3)
    0.6
    """

    size: int
    strength: float = 0.5
    negative_share: float = 0.0
    group: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, POSITIVE_INTEGER, "size")
        check_fields(self, FRACTION, "strength negative_share")


@register_kind("Condition", keys=["name", "n_genes", "fold_change", "down_share", "groups", "proportion", "abundance"])
@dataclass(frozen=True)
class Condition:
    """A treatment that changes known genes, and the abundance of known groups. Untreated cells are the `"control"`.

    Parameters
    ----------
    name
        Its label in `obs["condition"]`.
    n_genes
        The number of genes that it changes.
    fold_change
        Their factor.
    down_share
        The fraction of them that is divided by the factor instead.
    groups
        The groups or branches whose genes respond, or None for all.
    proportion
        Its fraction of the cells. Conditions without one, and the control, divide the remainder equally.
    abundance
        A fold change over the control for each named group, relative to the groups that are not named. The condition
        keeps its number of cells, so one group's expansion lowers the fractions of all others. `proportions` and
        `sizes` remain the totals over all conditions. Pass `n_genes=0` to change only the abundance.

    Examples
    --------
    >>> import truecounts as tc
    >>> treated = tc.sim.Condition("treated", n_genes=20, groups=["group1"])
    >>> adata = tc.sim.groups(n_cells=60, n_genes=200, conditions=[treated], rng=0)
    >>> len(tc.get.true_markers(adata, of="condition"))
    20
    >>> expanded = tc.sim.Condition(n_genes=0, abundance={"B": 3})
    >>> adata = tc.sim.groups(sizes={"T": 150, "B": 250}, n_genes=50, conditions=[expanded], rng=0)
    >>> adata.obs.query("group == 'B'")["condition"].value_counts().to_dict()
    {'treated': 150, 'control': 100}
    """

    name: str = "treated"
    n_genes: int = 100
    fold_change: float = 2.0
    down_share: float = 0.5
    groups: Sequence[str] | None = None
    proportion: float | None = None
    abundance: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))
        if self.groups is not None:
            groups = [self.groups] if isinstance(self.groups, str) else self.groups
            object.__setattr__(self, "groups", tuple(map(str, groups)))
        check_fields(self, NON_NEGATIVE_INTEGER, "n_genes")
        check_fields(self, _ABOVE_ONE, "fold_change")
        check_fields(self, FRACTION, "down_share proportion")
        check_fields(self, NON_NEGATIVE, "abundance", allow_collections=True)
        if not isinstance(self.abundance, dict | None):
            raise TypeError(
                f"`abundance` must map group names to fold changes, such as {{'B': 2}}, not {self.abundance!r}."
            )
