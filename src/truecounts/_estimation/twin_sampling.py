"""Construction of an experiment from a twin, using its reference cells as templates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from truecounts._simulation.baseline import MAX_LIBRARY_SIZE
from truecounts._simulation.copula import Copula
from truecounts._simulation.design import DesignBuilder, compute_log_totals
from truecounts._simulation.experiment import Experiment, draw_group_codes, make_marker_columns, make_module_column
from truecounts._simulation.model import Cells, Columns, ExpressionModel
from truecounts._simulation.modes import find_fold_change_markers
from truecounts._simulation.params import Params
from truecounts._simulation.samples import make_sample_design
from truecounts._simulation.study import CONTROL, Study, assign_study
from truecounts._stats import split_indices_by_label
from truecounts._stats.fast_math import draw_keys, float32
from truecounts._utils import derive_rng

from .sample_design import SampleCovariate
from .trend_fit import Trend
from .twin_model import TwinModel

_DEPTH_JITTER = 0.1  # Relative to the standard deviation of the group's log depths.
_MIN_MARKER_MEAN = 0.1  # For rarer genes, a twofold difference in the reference cells is mostly sampling noise.


class _Templates(NamedTuple):
    """The template of each new cell, and the depth that the cell derives from it."""

    indices: np.ndarray  # Into the reference cells of the cell's group.
    log_depths: np.ndarray
    centered_log_depths: np.ndarray
    log_library_sizes: np.ndarray


def build_twin_experiment(
    twin: TwinModel,
    *,
    group_names: list[str],
    group_sizes: np.ndarray,
    var_names: pd.Index,
    depth: float | None,
    study: Study,
    seed: int,
) -> Experiment:
    """Draw everything that determines the distribution of a twin's new counts.

    Parameters
    ----------
    twin
        The fitted parameters.
    group_names, group_sizes
        The twin's groups, and the number of cells to simulate for each.
    var_names
        The twin's genes.
    depth
        The median library size, or None for that of the reference data.
    study
        The conditions, batches and samples.
    seed
        The seed from which each step derives a separate generator.
    """
    n_groups = len(group_names)
    group_codes = draw_group_codes(group_sizes, seed)
    assignment = assign_study(study, group_names, group_codes, len(var_names), Params(), seed)
    batch_codes = None
    if twin.batch_model is not None and study.batch_effects is not None:
        batch_codes = pd.Categorical(assignment.obs["batch"], twin.batch_model.names).codes
    templates = _draw_templates(twin, group_codes, batch_codes, derive_rng(seed, "templates"))

    builder = DesignBuilder(len(var_names))
    builder.add_terms(twin.intercepts, group_codes)
    builder.add_terms(twin.slopes, group_codes, templates.centered_log_depths)
    n_marginal_terms = builder.n_terms
    covariates, positions = _add_trend_terms(builder, twin, group_codes, templates.indices)
    for block in assignment.terms:
        builder.add_terms(*block)
    sample_covariates = _add_sample_covariate_terms(
        builder, twin, study, assignment.obs, group_codes, derive_rng(seed, "covariates")
    )
    effects = builder.stack_effects()

    log_scales = templates.log_depths
    if builder.n_terms > n_marginal_terms:
        # Trend and study terms change a cell's composition, but its template determines its library size.
        log_totals = compute_log_totals(builder.build_design(log_scales), effects)
        log_scales = log_scales - (log_totals - templates.log_library_sizes)
    # Sequencing depth scales all genes equally, so it does not enter the slope terms.
    log_depth_factors = np.log(assignment.depth_factors)
    if depth is not None:
        log_depth_factors += np.log(depth) - np.median(templates.log_library_sizes + log_depth_factors)
    log_library_sizes = templates.log_library_sizes + log_depth_factors
    if log_library_sizes.max() > np.log(MAX_LIBRARY_SIZE):
        raise ValueError(
            f"`depth`={depth} and the twin's fold changes give library sizes above the limit of {MAX_LIBRARY_SIZE:g}. "
            "Lower `depth`."
        )
    library_sizes = np.exp(log_library_sizes)
    median_library_size = float(np.median(library_sizes))

    model = ExpressionModel(
        group_names=group_names,
        effects=effects,
        dispersion_factors=np.ascontiguousarray(twin.dispersions),
        bcv=np.array([1, 0], float32),  # Makes the dispersions equal to the factors.
        median_library_size=median_library_size,
        mean_adjustments=twin.mean_adjustments,
    )
    cells = Cells(
        design=builder.build_design(log_scales + log_depth_factors),
        group_codes=group_codes,
        library_sizes=library_sizes,
        # With the simulators' label, the twin of a simulation with the same seed would reproduce its cells.
        rng_keys=draw_keys(derive_rng(seed, "twin counts"), len(group_codes)),
        template_indices=templates.indices,
    )
    var_columns = _make_var_columns(twin, group_names, group_sizes / group_sizes.sum(), median_library_size)
    trends: list[Trend | SampleCovariate] = [*twin.trends, *twin.sample_covariates]
    return Experiment(
        model=model,
        copula=Copula(twin.components, n_groups, len(var_names)),
        cells=cells,
        obs={"library_size": library_sizes, **assignment.obs, **covariates, **sample_covariates},
        var=pd.DataFrame(var_columns, index=var_names),
        condition_truth=assignment.condition_truth,
        abundance_truth=assignment.abundance_truth,
        injected_log_fold_changes=twin.injected_log_fold_changes,
        trend_log_fold_changes={trend.name: trend.compute_log_fold_changes() for trend in trends},
        obsm=positions,
    )


def _draw_templates(
    twin: TwinModel, group_codes: np.ndarray, batch_codes: np.ndarray | None, rng: np.random.Generator
) -> _Templates:
    """Assign each new cell a template from its group and, if there are `batch_codes`, from that fitted batch."""
    n_cells = len(group_codes)
    templates = _Templates(np.empty(n_cells, int), np.empty(n_cells), np.empty(n_cells), np.empty(n_cells))
    for group, reference_log_depths in enumerate(twin.log_depths):
        cells = np.flatnonzero(group_codes == group)
        if not len(cells):
            continue
        if batch_codes is None or twin.batch_model is None:
            indices = _draw_evenly(np.arange(len(reference_log_depths)), len(cells), rng)
        else:
            indices = _draw_by_label(twin.batch_model.template_batches[group], batch_codes[cells], rng)
        jitter = rng.normal(0, _DEPTH_JITTER * reference_log_depths.std(), len(cells))
        log_depths = reference_log_depths[indices] + jitter
        templates.indices[cells] = indices
        templates.log_depths[cells] = log_depths
        templates.centered_log_depths[cells] = log_depths - reference_log_depths.mean()
        templates.log_library_sizes[cells] = twin.compute_log_library_sizes(group, log_depths)
        if twin.log_library_factors is not None:
            templates.log_library_sizes[cells] += twin.log_library_factors[group][indices]
    return templates


def _draw_evenly(candidates: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` of the `candidates` in random order, using every one once before reusing any."""
    return rng.permutation(np.resize(rng.permutation(candidates), count))


def _draw_by_label(reference_labels: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index into `reference_labels` for each of `labels`: one with that label, or any if there is none."""
    indices = np.empty(len(labels), int)
    for label, positions in enumerate(split_indices_by_label(labels)):
        has_label = reference_labels == label
        indices[positions] = _draw_evenly(np.flatnonzero(has_label | ~has_label.any()), len(positions), rng)
    return indices


def _add_sample_covariate_terms(
    builder: DesignBuilder,
    twin: TwinModel,
    study: Study,
    obs: Columns,
    group_codes: np.ndarray,
    rng: np.random.Generator,
) -> Columns:
    """Give each new sample the covariates of a reference sample, add their terms, and return their values for `obs`."""
    if not twin.sample_covariates:
        return {}
    reference_samples = _draw_reference_samples(twin, study, rng)[pd.Categorical(obs["sample"]).codes]
    columns: Columns = {}
    for covariate in twin.sample_covariates:
        n_groups, n_columns, n_genes = covariate.effects.shape
        rows = n_columns * group_codes[:, None] + np.arange(n_columns)
        builder.add_terms(
            covariate.effects.reshape(n_groups * n_columns, n_genes), rows, covariate.basis[reference_samples]
        )
        values = np.array(covariate.values)
        columns[covariate.name] = (values if values.dtype.kind == "f" else pd.Categorical(values))[reference_samples]
    return columns


def _draw_reference_samples(twin: TwinModel, study: Study, rng: np.random.Generator) -> np.ndarray:
    """Return a reference sample of the same condition for each new sample.

    In a paired design, a new donor takes the samples of one reference donor, and its first for any other condition.
    """
    assert study.n_samples is not None
    assert twin.sample_conditions is not None
    assert twin.sample_donors is not None
    # An injected condition modifies the first baseline.
    names = study.baseline_names + study.baseline_names[:1] * len(study.conditions)
    fitted_codes = pd.Index(list(twin.condition_effects) or [CONTROL]).get_indexer(names)
    condition_codes, donor_codes = make_sample_design(study.n_samples, len(names), paired=study.paired)
    conditions = fitted_codes[condition_codes]
    if not study.paired:
        return _draw_by_label(twin.sample_conditions, conditions, rng)
    donors = _draw_evenly(np.unique(twin.sample_donors), study.n_samples, rng)[donor_codes]
    has_donor = twin.sample_donors == donors[:, None]
    has_condition = twin.sample_conditions == conditions[:, None]
    return np.argmax(has_donor * (1 + has_condition), axis=1)


def _add_trend_terms(
    builder: DesignBuilder, twin: TwinModel, group_codes: np.ndarray, template_indices: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Add the twin's trends to `builder`, and return the templates' values for `obs` and for `obsm`."""
    group_starts = np.cumsum([0, *map(len, twin.log_depths)])
    reference_rows = group_starts[group_codes] + template_indices
    covariates = {}
    positions = {}
    for trend in twin.trends:
        # All groups are padded to the same number of basis functions.
        n_functions = max(basis.shape[1] for basis in trend.bases)
        effects = np.concatenate([np.pad(block, ((0, n_functions - len(block)), (0, 0))) for block in trend.effects])
        bases = np.concatenate([np.pad(basis, ((0, 0), (0, n_functions - basis.shape[1]))) for basis in trend.bases])
        builder.add_terms(effects, n_functions * group_codes[:, None] + np.arange(n_functions), bases[reference_rows])
        values = np.concatenate(trend.values)[reference_rows]
        if values.shape[1] == 1:
            covariates[trend.name] = values[:, 0]
        else:
            positions[trend.name] = values
    return covariates, positions


def _make_var_columns(
    twin: TwinModel, group_names: list[str], proportions: np.ndarray, median_library_size: float
) -> Columns:
    """Return the `var` columns of a twin's sample, for a cell of median library size."""
    n_genes = twin.intercepts.shape[1]
    log_depth = np.log(median_library_size) - special.logsumexp(twin.intercepts, b=proportions[:, None])
    means = np.exp(twin.intercepts + log_depth, dtype=float)
    max_means = means.max(axis=0)

    injected_groups = twin.injected_marker_groups
    markers = find_fold_change_markers(twin.intercepts, (max_means >= _MIN_MARKER_MEAN) & (injected_groups < 0))
    if len(group_names) > 1:
        is_highest = injected_groups == twin.intercepts.argmax(axis=0)
        for group, genes in enumerate(markers):
            markers[group] = np.union1d(genes, np.flatnonzero(is_highest & (injected_groups == group)))

    module_codes = np.full(n_genes, -1)
    for component in twin.components:
        if component.n_factors:
            module_codes[component.gene_indices] = 0
    return {
        "base_mean": proportions @ means,
        "is_outlier": np.zeros(n_genes, bool),
        "is_de": (np.ptp(twin.intercepts, axis=0) > 0) & (max_means > 1e-12),
        **make_marker_columns(markers, twin.intercepts, group_names),
        "module": make_module_column(module_codes),
    }
