"""The reader for the ground truth that `tl.benchmark` scores against."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._evaluation import GroundTruth, TrueMeans
from truecounts._io import ColumnKeys, CountMatrix, MatrixSource, find_record_keys, get_optional_column, read_labels
from truecounts._simulation.ground_truth import DESIGN, TRUE_COUNTS, get_group_names, read_model


def has_ground_truth(adata: AnnData, counts: CountMatrix) -> bool:
    """Return whether `adata` stores true counts, separate from the observed `counts` and for the same genes."""
    is_separate = TRUE_COUNTS in adata.layers and counts.source.layer != TRUE_COUNTS
    return is_separate and counts.var_names.equals(adata.var_names)


def read_ground_truth(adata: AnnData, groupby: ColumnKeys | None) -> GroundTruth:
    """Read the ground truth of a simulation. If another simulator produced it, the true groups are `groupby`."""
    has_model = bool(find_record_keys(adata, "simulation")) and DESIGN in adata.obsm
    means = None
    if has_model:
        model, cells = read_model(adata)
        means = TrueMeans(cells.design, model.effects)

    groups = None
    marker_groups = None
    group_key = "group" if has_model and "group" in adata.obs else groupby
    if group_key:
        groups, group_names = read_labels(adata, group_key)
        marker_groups = _read_marker_groups(adata, group_names, has_model=has_model)

    counts = MatrixSource(adata, TRUE_COUNTS).open_matrix()
    return GroundTruth(counts, means, groups, marker_groups, _read_pseudotime(adata))


def _read_marker_groups(adata: AnnData, group_names: list[str], *, has_model: bool) -> np.ndarray | None:
    """Return, for each gene, the index in `group_names` of the group that it marks, or -1."""
    marked_names = get_optional_column(adata.var, "marker_of")
    if marked_names is None:
        return None
    # The user may have renamed the groups since the simulation.
    current_names = get_group_names(adata) if has_model else {}
    return pd.Index(group_names).get_indexer([current_names.get(name, str(name)) for name in marked_names])


def _read_pseudotime(adata: AnnData) -> np.ndarray | None:
    column = get_optional_column(adata.obs, "pseudotime")
    if column is None or not pd.api.types.is_numeric_dtype(column):
        return None
    return column.to_numpy(float, na_value=np.nan)
