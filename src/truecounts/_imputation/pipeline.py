"""The steps of imputation and denoising, from a count matrix to the result that is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from truecounts._cluster.pipeline import cluster_counts
from truecounts._io.annotations import Labels
from truecounts._io.count_matrix import CountMatrix

from .admm_imputer import ADMMImputer, ADMMOptions
from .count_model_imputer import CountModelImputer, CountModelOptions
from .layer_writer import Imputer, LayerSpec, write_layer
from .stored_result import ImputationResult, log_result, make_record


def run_imputation(
    counts: CountMatrix,
    spec: LayerSpec,
    options: CountModelOptions | ADMMOptions,
    *,
    groups: Labels | None,
    key: str,
    params: Mapping[str, Any],
    rng: np.random.Generator,
) -> ImputationResult:
    """Impute or denoise `counts`, without modifying any AnnData.

    Parameters
    ----------
    counts
        The validated input.
    spec
        The entries to estimate, and the scale and container of the layer.
    options
        The options of the method, whose type selects the imputer.
    groups
        The user's cell labels, or `None` to cluster the cells.
    key
        The name of the layer and of the record.
    params
        The user's arguments, to be stored.
    rng
        The generator for the clustering and the fit.
    """
    # 1. Assign the cells to populations.
    obs_columns = {}
    if groups is None:
        groups = _cluster_cells(counts, None if isinstance(options, ADMMOptions) else options.batches, rng)
        obs_columns[f"{key}_population"] = pd.Categorical.from_codes(groups.codes, groups.names)

    # 2. Fit the imputer.
    imputer: Imputer
    if isinstance(options, ADMMOptions):
        imputer, cell_arrays = ADMMImputer.fit(counts, groups.codes, options, rng)
    else:
        imputer, cell_arrays = CountModelImputer.fit(counts, groups.codes, options, rng)

    # 3. Predict each block of cells, and assemble the layer on the input's scale.
    layer = write_layer(counts, spec, imputer, cell_arrays)

    # 4. Record the fit, so that it can be read, verified and applied to new cells later.
    record = make_record(key, params, counts, spec, imputer, cell_arrays, groups, layer)
    log_result(record, counts, spec, imputer.describe_fit())
    return ImputationResult(record, layer, obs_columns, imputer.get_var_columns())


def _cluster_cells(counts: CountMatrix, batches: Labels | None, rng: np.random.Generator) -> Labels:
    """Return the consensus clusters, named by their numbers."""
    codes = cluster_counts(counts, rng, batches=batches, default_level_only=True).get_labels()
    return Labels(codes, [str(code) for code in range(codes.max() + 1)])
