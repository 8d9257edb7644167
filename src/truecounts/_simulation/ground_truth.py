"""Storage of a simulation's ground truth, as factor matrices in `obsm` and `varm` that follow any subsetting."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._io.annotations import get_current_names, get_optional_column
from truecounts._io.records import Record, read_record, write_record
from truecounts._stats import materialize, to_csr, to_dense
from truecounts._stats.fast_math import float32

from .experiment import Experiment
from .model import Cells, ExpressionModel

SPARSE_TYPE = sparse.csr_matrix  # Simulated objects use the type that anndata reads from files.

# The stored keys in `uns`, `layers`, `obsm` and `varm`.
RECORD_KEY = "simulation"
TRUE_COUNTS = "true_counts"
DESIGN = "true_design"
EFFECTS = "true_effects"
DISPERSION_FACTORS = "true_spreads"
INJECTED_EFFECTS = "true_changes"
TREND_EFFECTS = "true_trends"
CONDITION_EFFECTS = "true_condition_effects"
LOADINGS = "true_loadings"


def write_truth(
    adata: AnnData, experiment: Experiment, *, arguments: Mapping[str, Any], provenance: Mapping[str, Any]
) -> None:
    """Store the ground truth of `experiment` in `adata`.

    Parameters
    ----------
    adata
        The simulated object, which is modified in place.
    experiment
        The experiment from which it was drawn.
    arguments
        The encoded arguments of the simulator, for `sim.redraw`.
    provenance
        Further entries of `uns["simulation"]`, such as the seed and the mode.
    """
    model = experiment.model
    varm = {EFFECTS: SPARSE_TYPE(to_csr(model.effects)).T, DISPERSION_FACTORS: model.dispersion_factors.T.copy()}
    values = {
        **provenance,
        "groups": np.array(model.group_names, object),
        "bcv": model.bcv,
        "median_library_size": model.median_library_size,
    }
    loadings, factor_groups = experiment.copula.stack_loadings()
    if len(factor_groups):
        varm[LOADINGS] = SPARSE_TYPE(loadings).T
        values["factor_groups"] = factor_groups
    conditions = experiment.condition_truth
    if conditions is not None:
        varm[CONDITION_EFFECTS] = conditions.log_fold_changes.T.copy()
        values["conditions"] = {"names": conditions.names, "responds": conditions.is_responding}
    abundance = experiment.abundance_truth
    if abundance is not None:
        values["abundance"] = {
            "names": abundance.names,
            "fractions": abundance.fractions,
            "fold_changes": abundance.fold_changes,
        }
    if experiment.injected_log_fold_changes is not None:
        varm[INJECTED_EFFECTS] = experiment.injected_log_fold_changes.T.copy()
    if experiment.trend_log_fold_changes:
        varm[TREND_EFFECTS] = np.vstack(list(experiment.trend_log_fold_changes.values())).T.copy()
        values["trends"] = list(experiment.trend_log_fold_changes)

    cell_arrays = {"group": experiment.cells.group_codes}
    gene_arrays = {"column": np.arange(model.n_genes)}
    record = Record("simulation", RECORD_KEY, arguments, values, cell_arrays, gene_arrays)
    write_record(adata, record, copy=False, obsm={DESIGN: SPARSE_TYPE(experiment.cells.design)}, varm=varm)


def read_simulation(adata: AnnData) -> Record:
    """Return the record of a simulation, and raise ValueError if `adata` has no valid ground truth."""
    return read_record(adata, RECORD_KEY, "simulation", obsm=DESIGN, varm=[EFFECTS, DISPERSION_FACTORS])


def read_model(adata: AnnData, gene_indices: np.ndarray | slice = slice(None)) -> tuple[ExpressionModel, Cells]:
    """Return the model of the selected genes, with the current group names, and the cells of `adata`."""
    values = read_simulation(adata).values
    design = sparse.csr_array(materialize(adata.obsm[DESIGN]), dtype=float32)
    stored_names = [str(name) for name in values["groups"]]
    n_groups = len(stored_names)
    group_codes = (design[:, 1 : n_groups + 1] @ np.arange(n_groups)).astype(int)
    effects = sparse.csr_array(materialize(adata.varm[EFFECTS]))[gene_indices].T.toarray()
    dispersion_factors = to_dense(adata.varm[DISPERSION_FACTORS])[gene_indices].T
    model = ExpressionModel(
        group_names=get_current_names(adata, values.get("label"), group_codes, stored_names),
        effects=np.array(effects, float32, order="C"),
        dispersion_factors=np.array(dispersion_factors, float32, order="C"),
        bcv=np.array(values["bcv"], float32),
        median_library_size=float(values["median_library_size"]),
    )
    library_sizes = get_optional_column(adata.obs, "library_size")
    if library_sizes is None:
        raise ValueError(
            "`adata.obs` has no column 'library_size', which is part of the truth. Run `tc.sim.redraw` to restore it."
        )
    return model, Cells(design, group_codes, library_sizes.to_numpy(float))


def get_group_names(adata: AnnData) -> dict[str, str]:
    """Return a mapping from each group's name at simulation time to its current name."""
    stored_names = read_simulation(adata).values["groups"]
    model, _ = read_model(adata, slice(0))
    return dict(zip(stored_names, model.group_names, strict=True))
