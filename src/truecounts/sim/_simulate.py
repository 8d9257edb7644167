"""ESCO's four simulators."""

from collections.abc import Mapping, Sequence
from typing import Any

from anndata import AnnData

from truecounts._simulation.coexpression import Coexpression
from truecounts._simulation.dropout import Dropout
from truecounts._simulation.estimate import Estimate
from truecounts._simulation.experiment import Mode, Population, build_experiment, draw_group_codes
from truecounts._simulation.modes import compute_leaf_correlation
from truecounts._simulation.noise import Noise
from truecounts._simulation.params import Branch, Condition, Params
from truecounts._simulation.pipeline import run_simulation
from truecounts._simulation.samples import Variation, draw_donor_model
from truecounts._simulation.study import fill_proportions
from truecounts._simulation.trajectory import order_branches
from truecounts._utils import Seed, fill_docstring, resolve_seed

from ._arguments import (
    STUDY_DOCS,
    Batches,
    Proportions,
    Sizes,
    check_variation,
    read_group_sizes,
    read_study,
    read_var_names,
)

_DEFAULT_N_CELLS = 1000
_DEFAULT_N_GENES = 2000
_DEFAULT_PROPORTIONS = (0.3, 0.3, 0.4)
_DEFAULT_TREE = "(a:1,(b:0.5,c:0.5):0.5);"
_DEFAULT_BRANCHES = (
    Branch("branch1", proportion=0.3),
    Branch("branch2", "branch1", proportion=0.3),
    Branch("branch3", "branch1", proportion=0.4),
)
# This is compared by identity: an estimate's noise replaces the default, but not a `Dropout()` that the user passed.
_DEFAULT_NOISE = Dropout()

_GROUP_KEYS = {"single": None, "groups": "group", "tree": "group", "trajectory": "branch"}  # The `obs` column.

_SHARED_DOCS = """\
n_cells, n_genes
    The size: 1,000 cells and 2,000 genes, or those of an estimate.
params
    :class:`Params`, or an :class:`Estimate`, which also supplies whatever else is left at its default.
coexpression
    True for generated modules, False for none, a list of :class:`Module`, or a correlation matrix: an array for
    the first genes, or a DataFrame by name. A mapping gives a matrix for each group's markers, which applies
    within that group, and one for `"housekeeping"`.
noise
    :class:`Dropout`, :class:`Sequencing`, :class:`Doublets`, :class:`Ambient`, a list of them, or None.
{study}
variation
    A :class:`Variation`, for the variation between samples.
conditions
    A list of :class:`Condition`.
var_names
    The genes' names, in place of `gene0`, `gene1` and so on.
{fresh_rng}
lazy
    Return dask arrays, which draw the same counts chunk by chunk when they are written or computed.

Returns
-------
A new AnnData with

`X`, `layers["true_counts"]`
    The counts after and before noise, as CSR.
`obs`
    `library_size` and, as they apply, `group`, `branch`, `step`, `pseudotime`, `condition`, `batch`, `sample`
    and `donor`.
`var`
    `base_mean`, `is_outlier`, `is_de`, `marker_of`, `marker_factor`, `module`, and with `Sequencing`, `gene_length`.
`obsm["true_design"]`, `varm["true_*"]`, `uns["simulation"]`
    The factors behind the `tc.get.true_*` functions, and the seed and parameters for :func:`redraw`."""


def _simulate(mode: Mode, user_arguments: Mapping[str, Any]) -> AnnData:
    """Validate a simulator's arguments, fill in their defaults, and run it.

    The arguments are stored under their parameter names for `redraw`. Defaults are written into them first, so that a
    later release's defaults cannot change what is redrawn.
    """
    arguments = dict(user_arguments)
    seed = resolve_seed(arguments.pop("rng"))
    lazy = arguments.pop("lazy")
    if arguments["params"] is None:
        arguments["params"] = Params()
    params = arguments["params"]
    if not isinstance(params, Params | Estimate):
        raise TypeError(f"`params` must be a `tc.sim.Params` or a `tc.sim.Estimate`, not {type(params).__name__}.")
    estimate = params if isinstance(params, Estimate) else None

    population = _read_population(mode, arguments, estimate, seed)
    n_groups = len(population.group_names)
    default_n_genes = _DEFAULT_N_GENES if estimate is None else estimate.n_genes
    var_names = read_var_names(
        arguments["var_names"], arguments["n_genes"], default_n_genes=default_n_genes, n_groups=n_groups
    )
    arguments["n_cells"] = len(population.group_codes)
    arguments["n_genes"] = len(var_names)
    if arguments["var_names"] is not None:
        arguments["var_names"] = var_names

    donor_model = None
    if arguments["n_samples"] is not None:
        if arguments["variation"] is None:
            arguments["variation"] = Variation()
        donor_model = draw_donor_model(check_variation(arguments["variation"]), n_groups, len(var_names), seed)
    study = read_study(
        conditions=arguments["conditions"],
        batches=arguments["batches"],
        n_samples=arguments["n_samples"],
        paired=arguments["paired"],
        variation=arguments["variation"],
        donor_model=donor_model,
        fitted_conditions={},
        group_names=population.group_names,
        shape=(arguments["n_cells"], arguments["n_genes"]),
    )

    coexpression = arguments["coexpression"]
    if isinstance(params, Estimate):
        if arguments["noise"] is _DEFAULT_NOISE:
            arguments["noise"] = params.noise
        params, estimated_coexpression = params.for_groups(population.group_names)
        if coexpression is True:
            coexpression = estimated_coexpression

    experiment = build_experiment(
        population, params=params, var_names=var_names, coexpression=coexpression, study=study, seed=seed
    )
    return run_simulation(
        experiment,
        noise=arguments["noise"],
        mode=mode,
        group_key=_GROUP_KEYS[mode],
        arguments=arguments,
        seed=seed,
        lazy=lazy,
    )


def _read_population(mode: Mode, arguments: Mapping[str, Any], estimate: Estimate | None, seed: int) -> Population:
    """Validate the arguments that define the groups, and assign the cells to them."""
    group_names = None
    leaf_correlation = None
    branches = arguments.get("branches", ())
    default_proportions: Proportions = _DEFAULT_PROPORTIONS
    if estimate is not None and estimate.proportions:
        default_proportions = estimate.proportions

    if mode == "single":
        group_names = ["all"]
        default_proportions = 1
    elif mode == "tree":
        group_names, leaf_correlation = compute_leaf_correlation(arguments["tree"])
        matches_estimate = isinstance(default_proportions, Mapping) and set(default_proportions) == set(group_names)
        if not matches_estimate:
            default_proportions = _DEFAULT_PROPORTIONS if arguments["tree"] == _DEFAULT_TREE else len(group_names)
    elif mode == "trajectory":
        order_branches(branches)  # Validates them.
        group_names = [branch.name for branch in branches]
        requested = [branch.proportion for branch in branches]
        default_proportions = fill_proportions(requested, "branches' proportions").tolist()

    group_names, group_sizes = read_group_sizes(
        arguments["n_cells"],
        arguments.get("proportions"),
        arguments.get("sizes"),
        default_n_cells=_DEFAULT_N_CELLS if estimate is None else estimate.n_cells,
        default_proportions=default_proportions,
        group_names=group_names,
    )
    return Population(mode, group_names, draw_group_codes(group_sizes, seed), leaf_correlation, branches)


@fill_docstring(shared=_SHARED_DOCS, study=STUDY_DOCS)
def single(
    n_cells: int | None = None,
    n_genes: int | None = None,
    *,
    params: Params | Estimate | None = None,
    coexpression: Coexpression = True,
    noise: Noise = _DEFAULT_NOISE,
    n_samples: int | None = None,
    paired: bool = False,
    variation: Variation | None = None,
    batches: Batches = 1,
    conditions: Sequence[Condition] | None = None,
    var_names: Sequence[str] | None = None,
    rng: Seed = None,
    lazy: bool = False,
) -> AnnData:
    """Simulate one population of cells.

    Parameters
    ----------
    {shared}

    Examples
    --------
    >>> import truecounts as tc
    >>> tc.sim.single(n_cells=100, n_genes=500, rng=0).shape
    (100, 500)
    """
    return _simulate("single", locals())


@fill_docstring(shared=_SHARED_DOCS, study=STUDY_DOCS)
def groups(
    n_cells: int | None = None,
    n_genes: int | None = None,
    *,
    proportions: Proportions | None = None,
    sizes: Sizes | None = None,
    params: Params | Estimate | None = None,
    coexpression: Coexpression = True,
    noise: Noise = _DEFAULT_NOISE,
    n_samples: int | None = None,
    paired: bool = False,
    variation: Variation | None = None,
    batches: Batches = 1,
    conditions: Sequence[Condition] | None = None,
    var_names: Sequence[str] | None = None,
    rng: Seed = None,
    lazy: bool = False,
) -> AnnData:
    """Simulate groups of cells, each with its own markers.

    Parameters
    ----------
    proportions
        The groups' fractions of the cells, in a sequence or by name, or a number of equal groups. They are exact
        up to rounding. The default is 0.3, 0.3 and 0.4.
    sizes
        The groups' numbers of cells, in place of `n_cells` and `proportions`.
    {shared}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(sizes={"T": 70, "B": 30}, n_genes=500, rng=0)
    >>> adata.obs["group"].value_counts().to_dict()
    {'T': 70, 'B': 30}
    """
    return _simulate("groups", locals())


@fill_docstring(shared=_SHARED_DOCS, study=STUDY_DOCS)
def tree(
    n_cells: int | None = None,
    n_genes: int | None = None,
    *,
    tree: str = _DEFAULT_TREE,
    proportions: Proportions | None = None,
    sizes: Sizes | None = None,
    params: Params | Estimate | None = None,
    coexpression: Coexpression = True,
    noise: Noise = _DEFAULT_NOISE,
    n_samples: int | None = None,
    paired: bool = False,
    variation: Variation | None = None,
    batches: Batches = 1,
    conditions: Sequence[Condition] | None = None,
    var_names: Sequence[str] | None = None,
    rng: Seed = None,
    lazy: bool = False,
) -> AnnData:
    """Simulate groups of cells that are related by a tree.

    Parameters
    ----------
    tree
        The tree in Newick format. Its leaves name the groups, and a missing length is 1.
    proportions
        The leaves' fractions of the cells, in the order written or by name: 0.3, 0.3 and 0.4 for the default tree,
        and equal for any other.
    sizes
        The leaves' numbers of cells, in place of `n_cells` and `proportions`.
    {shared}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.tree(n_cells=90, n_genes=500, tree="((CD4:1,CD8:1):2,B:3);", rng=0)
    >>> list(adata.obs["group"].cat.categories)
    ['CD4', 'CD8', 'B']
    """
    return _simulate("tree", locals())


@fill_docstring(shared=_SHARED_DOCS, study=STUDY_DOCS)
def trajectory(
    n_cells: int | None = None,
    n_genes: int | None = None,
    *,
    branches: Sequence[Branch] = _DEFAULT_BRANCHES,
    params: Params | Estimate | None = None,
    coexpression: Coexpression = True,
    noise: Noise = _DEFAULT_NOISE,
    n_samples: int | None = None,
    paired: bool = False,
    variation: Variation | None = None,
    batches: Batches = 1,
    conditions: Sequence[Condition] | None = None,
    var_names: Sequence[str] | None = None,
    rng: Seed = None,
    lazy: bool = False,
) -> AnnData:
    """Simulate cells along a branching path. `obs["pseudotime"]` counts the steps from the root.

    Parameters
    ----------
    branches
        A list of :class:`Branch`. By default one branch leads to two others.
    {shared}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.trajectory(n_cells=100, n_genes=500, rng=0)
    >>> list(adata.obs)
    ['branch', 'step', 'pseudotime', 'library_size']
    """
    return _simulate("trajectory", locals())
