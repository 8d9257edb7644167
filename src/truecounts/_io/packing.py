"""Pack named per-cell or per-gene arrays into one matrix for `obsm` or `varm`, and unpack them.

Column 0 of the matrix contains the fingerprint of the record to which the arrays belong.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

NamedArrays = Mapping[str, np.ndarray]
# For each array, its "dtype" and its "columns" in the matrix: an integer if it is one-dimensional, or else an array.
Layout = Mapping[str, Mapping[str, Any]]


def pack_arrays(arrays: NamedArrays, fingerprint: int) -> tuple[np.ndarray, Layout]:
    """Return one float32 matrix of `fingerprint` and `arrays`, which have equally many rows, and its layout."""
    n_rows = len(next(iter(arrays.values())))
    parts = [np.full((n_rows, 1), fingerprint)]
    layout = {}
    start = 1
    for name, array in arrays.items():
        columns = start + np.arange(array.shape[1]) if array.ndim > 1 else start
        layout[name] = {"columns": columns, "dtype": array.dtype.name}
        parts.append(array.reshape(n_rows, -1))
        start += np.size(columns)
    return np.concatenate(parts, axis=1, dtype=np.float32), layout


def unpack_arrays(packed: np.ndarray, layout: Layout, fingerprint: int | None) -> dict[str, np.ndarray] | None:
    """Return the arrays in `packed`, or None if it lacks columns or has a row with another fingerprint."""
    # Concatenating objects may have dropped entries of the layout, but then the fingerprints differ.
    n_columns = 1 + sum(np.size(item.get("columns", 0)) for item in layout.values())
    if packed.shape[1] < n_columns or not (packed[:, 0] == fingerprint).all():
        return None
    return {name: packed.take(item["columns"], axis=1).astype(item["dtype"]) for name, item in layout.items()}
