"""Assembly of a simulation's model from its baseline, group effects, study design and co-expression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from truecounts._stats.fast_math import draw_keys, float32
from truecounts._utils import derive_rng

from .baseline import draw_base_means, draw_dispersion_factors, draw_library_sizes, select_housekeeping_genes
from .coexpression import CandidateGenes, Coexpression, build_components
from .copula import Copula
from .design import DesignBuilder
from .model import Cells, Columns, ExpressionModel
from .modes import GroupEffects, draw_group_effects, draw_single_effects, draw_tree_effects
from .params import Branch, Params
from .study import AbundanceTruth, ConditionTruth, Study, assign_study, make_numbered_labels
from .trajectory import draw_trajectory_effects

_MAX_LOG_EFFECT = 200  # A float32 sum of larger logarithms loses the leading digits of a mean.

Mode = Literal["single", "groups", "tree", "trajectory"]


@dataclass(frozen=True)
class Population:
    """The groups of cells to simulate, and the relation between them."""

    mode: Mode
    group_names: list[str]
    group_codes: np.ndarray  # Each cell's index into `group_names`.
    leaf_correlation: np.ndarray | None = None  # For a tree: groups x groups.
    branches: Sequence[Branch] = ()  # For a trajectory.


@dataclass(frozen=True)
class Experiment:
    """A complete description of a simulation, before any count is drawn."""

    model: ExpressionModel
    copula: Copula
    cells: Cells
    obs: Columns
    var: pd.DataFrame
    condition_truth: ConditionTruth | None = None
    abundance_truth: AbundanceTruth | None = None
    # The remaining fields apply only to twins. Their log fold changes have shape groups x genes.
    injected_log_fold_changes: np.ndarray | None = None
    trend_log_fold_changes: Mapping[str, np.ndarray] = field(default_factory=dict)
    obsm: Mapping[str, np.ndarray] = field(default_factory=dict)


def build_experiment(
    population: Population, *, params: Params, var_names: pd.Index, coexpression: Coexpression, study: Study, seed: int
) -> Experiment:
    """Draw everything that determines the distribution of the true counts.

    Parameters
    ----------
    population
        The simulation mode, and each cell's group.
    params, var_names, coexpression
        As in `sim.groups`.
    study
        The conditions, batches and samples.
    seed
        The seed from which each step derives a separate generator.
    """
    group_names = population.group_names
    group_codes = population.group_codes
    n_genes = len(var_names)
    base_means, is_outlier = draw_base_means(params, n_genes, derive_rng(seed, "means"))
    library_sizes = draw_library_sizes(params, group_names, group_codes, derive_rng(seed, "libraries"))
    group_effects = _draw_mode_effects(population, params, base_means, derive_rng(seed, "differences"))
    log_profiles = np.log(base_means) + group_effects.log_fold_changes

    builder = DesignBuilder(n_genes)
    builder.add_terms(log_profiles, group_codes)
    if group_effects.step_log_fold_changes is not None and group_effects.step_indices is not None:
        builder.add_terms(group_effects.step_log_fold_changes, group_effects.step_indices)
    assignment = assign_study(study, group_names, group_codes, n_genes, params, seed)
    for block in assignment.terms:
        builder.add_terms(*block)
    library_sizes = library_sizes * assignment.depth_factors
    effects = builder.stack_effects()
    _check_effect_range(effects, params)

    candidates = _select_candidate_genes(group_effects, base_means, params)
    components, module_codes = build_components(
        coexpression, candidates, group_names, var_names, derive_rng(seed, "modules")
    )
    model = ExpressionModel(
        group_names=group_names,
        effects=effects,
        dispersion_factors=draw_dispersion_factors(params, n_genes, derive_rng(seed, "bcv")),
        bcv=np.array([params.bcv_common, params.bcv_trend], float32),
        median_library_size=float(np.median(library_sizes)),
    )
    cells = Cells(
        design=builder.build_normalized_design(effects, library_sizes),
        group_codes=group_codes,
        library_sizes=library_sizes,
        rng_keys=draw_keys(derive_rng(seed, "counts"), len(group_codes)),
    )
    var_columns = {
        "base_mean": base_means,
        "is_outlier": is_outlier,
        "is_de": group_effects.is_de,
        **make_marker_columns(group_effects.markers, log_profiles, group_names),
        "module": make_module_column(module_codes),
    }
    return Experiment(
        model=model,
        copula=Copula(components, len(group_names), n_genes),
        cells=cells,
        obs={**group_effects.obs, "library_size": library_sizes, **assignment.obs},
        var=pd.DataFrame(var_columns, index=var_names),
        condition_truth=assignment.condition_truth,
        abundance_truth=assignment.abundance_truth,
    )


def _draw_mode_effects(
    population: Population, params: Params, base_means: np.ndarray, rng: np.random.Generator
) -> GroupEffects:
    """Draw the group effects of the population's mode."""
    n_genes = len(base_means)
    if population.mode == "single":
        return draw_single_effects(params, n_genes, rng)
    if population.mode == "groups":
        return draw_group_effects(params, base_means, population.group_names, rng)
    if population.mode == "tree":
        assert population.leaf_correlation is not None
        return draw_tree_effects(params, n_genes, population.group_names, population.leaf_correlation, rng)
    return draw_trajectory_effects(params, n_genes, population.branches, population.group_codes, rng)


def _check_effect_range(effects: np.ndarray, params: Params) -> None:
    """Raise ValueError if the effects are too large for float32."""
    max_effect = max(effects.max(), -effects.min())
    if max_effect > _MAX_LOG_EFFECT:
        raise ValueError(
            f"`params` gives log means or log fold changes of magnitude {max_effect:.0f}, above the limit of "
            f"{_MAX_LOG_EFFECT}. Check `mean_shape`={params.mean_shape}, and the log-scale parameters "
            f"`outlier_loc`={params.outlier_loc}, `de_loc`={params.de_loc}, `batch_loc`={params.batch_loc} and their "
            "scales."
        )


def _select_candidate_genes(group_effects: GroupEffects, base_means: np.ndarray, params: Params) -> CandidateGenes:
    """Return the genes that are available for co-expression."""
    housekeeping = select_housekeeping_genes(base_means, group_effects.is_de, params.housekeeping_prob)
    if group_effects.coexpressed_genes is None:
        return CandidateGenes(markers=group_effects.markers, shared=housekeeping, housekeeping=housekeeping)
    no_markers = [np.empty(0, int)] * len(group_effects.markers)
    return CandidateGenes(markers=no_markers, shared=group_effects.coexpressed_genes, housekeeping=housekeeping)


def draw_group_codes(group_sizes: np.ndarray, seed: int) -> np.ndarray:
    """Return each cell's group, in random order and with exactly these `group_sizes`."""
    return derive_rng(seed, "groups").permutation(np.repeat(np.arange(len(group_sizes)), group_sizes))


def make_marker_columns(markers: list[np.ndarray], log_profiles: np.ndarray, group_names: list[str]) -> Columns:
    """Return the `var` columns with each marker's group, and its fold change over the mean of the other groups.

    Parameters
    ----------
    markers
        The gene indices for each group.
    log_profiles
        Array of shape `(n_groups, n_genes)`: the log means, before scaling to the library size.
    group_names
        The categories of the group column.
    """
    n_groups, n_genes = log_profiles.shape
    marker_groups = np.full(n_genes, -1)
    fold_changes = np.full(n_genes, np.nan)
    for group, genes in enumerate(markers):
        if len(genes):
            other_profiles = np.delete(log_profiles[:, genes], group, axis=0)
            log_other_means = special.logsumexp(other_profiles, axis=0) - np.log(n_groups - 1)
            marker_groups[genes] = group
            fold_changes[genes] = np.exp(log_profiles[group, genes] - log_other_means)
    return {"marker_of": pd.Categorical.from_codes(marker_groups, group_names), "marker_factor": fold_changes}


def make_module_column(module_codes: np.ndarray) -> pd.Categorical:
    """Return `var["module"]` from each gene's module number, which is -1 for none."""
    return make_numbered_labels(module_codes, "module").remove_unused_categories()
