"""Reading and validation of the reference data that `fit` and `estimate` take from an AnnData."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._io import ColumnKeys, CountMatrix, Labels, read_column, read_counts, read_labels, to_name_list
from truecounts._io.source import describe_alternatives


def read_reference_counts(adata: AnnData, *, layer: str | None, use_raw: bool | None, input_scale: str) -> CountMatrix:
    """Return the selected matrix, and raise ValueError unless counts can be recovered from it."""
    counts = read_counts(adata, layer, use_raw, input_scale)
    if counts.scale.content == "continuous":
        raise ValueError(
            f"No counts can be recovered from {counts.source.name} with `input_scale`={input_scale!r}, as with RPKM or "
            f"TPM, but UMI or read counts are needed. {describe_alternatives(adata, exclude=counts.source)} "
            "To round estimated counts, pass `input_scale='counts'`."
        )
    return counts


def read_optional_labels(adata: AnnData, keys: ColumnKeys | None, parameter: str) -> Labels | None:
    """Return the labels in the `obs` columns `keys`, or None if `keys` is None."""
    return None if keys is None else read_labels(adata, keys, parameter)


def read_covariates(adata: AnnData, keys: ColumnKeys | None) -> dict[str, np.ndarray]:
    """Return each of the `obs` columns `keys` as floats if it is numeric, and otherwise as strings."""
    covariates = {}
    for key in to_name_list(keys):
        column = read_column(adata, "obs", key, "covariates")
        if not pd.api.types.is_numeric_dtype(column):
            codes, names = read_labels(adata, key, "covariates")
            covariates[key] = np.array(names, object)[codes]
        elif np.isfinite(column.to_numpy(float)).all():
            covariates[key] = column.to_numpy(float)
        else:
            raise ValueError(f"`covariates`: obs[{key!r}] contains infinite values. Remove those cells.")
    return covariates
