"""Read and validate the annotations of an AnnData: columns, labels, covariates, gene selections and embeddings."""

from collections.abc import Iterable, Set
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from numpy.typing import ArrayLike

from truecounts._stats import to_dense

ColumnKeys = str | Iterable[str]
GeneSelector = str | Iterable[str] | np.ndarray | None

# `obs` or `var`: a DataFrame, or the untyped on-disk table of `anndata.experimental.read_lazy`.
AnnotationTable: TypeAlias = Any

_MAX_NUMERIC_LABELS = 50  # A numeric column with more distinct values is continuous, not a batch number.
_MAX_LABELS = 1000
_MAX_NAMES_IN_MESSAGE = 10


class Labels(NamedTuple):
    """A categorical annotation of cells, without unused categories."""

    codes: np.ndarray  # Each cell's index into `names`.
    names: list[str]


class Covariates(NamedTuple):
    """The non-constant covariates, split by type."""

    categorical: np.ndarray  # Label codes, of shape `(n_cells, n_categorical)`.
    continuous: np.ndarray  # Z-scores, of shape `(n_cells, n_continuous)`.


def check_adata(adata: object) -> AnnData:
    """Return `adata`, or raise `TypeError` if it is not an AnnData."""
    if hasattr(adata, "mod"):
        raise TypeError(
            f"`adata` is a MuData. Pass the modality with the genes, one of {list(adata.mod)}, as `mdata[name]`."
        )
    if not isinstance(adata, AnnData):
        raise TypeError(
            f"`adata` must be an AnnData, not {type(adata).__name__}. Wrap a matrix with `anndata.AnnData(counts)`."
        )
    return adata


@overload
def to_name_list(names: ColumnKeys | None) -> list[str]: ...
@overload
def to_name_list(names: object) -> list[object]: ...
def to_name_list(names: object) -> list[str] | list[object]:
    """Convert None, one name or an iterable of names to a list. A set is sorted, so that results are reproducible."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [names]
    if isinstance(names, Set):
        return sorted(names, key=str)
    return np.fromiter(names, object).tolist()


@overload
def describe_columns(keys: ColumnKeys) -> str | list[str]: ...
@overload
def describe_columns(keys: None) -> None: ...
def describe_columns(keys: ColumnKeys | None) -> str | list[str] | None:
    """Return `keys` in a form that `uns` can store and that, unlike an iterator, can be read repeatedly."""
    if keys is None or isinstance(keys, str):
        return keys
    return [str(key) for key in to_name_list(keys)]


def read_batches(adata: AnnData, batch_key: ColumnKeys | None) -> Labels:
    """Return the batches. Without `batch_key`, all cells are in one."""
    if batch_key is None:
        return Labels(np.zeros(adata.n_obs, np.intp), ["all"])
    batches = read_labels(adata, batch_key, "batch_key")
    check_label_count(len(batches.names), "batch_key")
    return batches


def to_dataframe(table: AnnotationTable) -> pd.DataFrame:
    """Return an in-memory copy of `obs` or `var`."""
    return table.copy() if isinstance(table, pd.DataFrame) else table.to_memory()


def get_optional_column(table: AnnotationTable, key: str) -> pd.Series | None:
    """Return the column `key` of `obs` or `var` in memory, or None if it does not exist."""
    if not isinstance(key, str) or key not in table.columns:
        return None
    return table[key] if isinstance(table, pd.DataFrame) else to_dataframe(table[[key]])[key]


def read_column(adata: AnnData, slot: str, key: str, parameter: str) -> pd.Series:
    """Return a column that must exist and have no missing values.

    Parameters
    ----------
    adata
        The annotated data matrix.
    slot
        "obs" or "var".
    key
        The name of the column.
    parameter
        The public parameter that supplied `key`, for error messages.
    """
    table = getattr(check_adata(adata), slot)
    column = get_optional_column(table, key)
    if column is None:
        raise KeyError(
            f"`{parameter}`: there is no column {key!r} in `adata.{slot}`. Pass one of {list(table.columns)}."
        )
    n_missing = int(column.isna().sum())
    if n_missing:
        raise ValueError(
            f"`{parameter}`: {slot}[{key!r}] has {n_missing} missing values. Fill them in, or drop those rows."
        )
    return column


def _has_non_integers(column: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(column) and bool((column != column.round()).any())


def _read_categorical(adata: AnnData, key: str, parameter: str) -> pd.Categorical:
    """Return `obs[key]` with its own category order if it has one, and otherwise in natural order."""
    column = read_column(adata, "obs", key, parameter)
    if _has_non_integers(column) and column.nunique() > min(_MAX_NUMERIC_LABELS, len(column) // 2):
        raise ValueError(
            f"`{parameter}`: obs[{key!r}] contains continuous values, not labels ({column.nunique():,} distinct "
            "values). Bin it, or pass another column."
        )
    categorical = pd.Categorical(column).remove_unused_categories()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return categorical
    return categorical.reorder_categories(natsorted(categorical.categories))


def read_labels(adata: AnnData, keys: ColumnKeys, parameter: str = "groupby") -> Labels:
    """Return the groups that the columns `keys` of `obs` define, in scanpy's order.

    The groups of several columns are the combinations that occur, with their names joined by "_".
    """
    # An empty `keys` is reported as a missing column.
    columns = [_read_categorical(adata, key, parameter) for key in to_name_list(keys) or [""]]
    codes = np.zeros(adata.n_obs, np.intp)
    for column in columns:
        combined_codes = codes * len(column.categories) + column.codes
        _, first_cells, codes = np.unique(combined_codes, return_index=True, return_inverse=True)
    combinations = zip(*(column[first_cells] for column in columns), strict=True)
    names = ["_".join(map(str, combination)) for combination in combinations]
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise ValueError(
            f"`{parameter}`: different labels of {keys!r} have the same string form, {duplicate!r}. Rename them."
        )
    return Labels(codes, names)


def get_current_names(adata: AnnData, key: str | None, codes: np.ndarray, names: list[str]) -> list[str]:
    """Return the names of stored groups, updated for any renaming in `obs[key]`.

    Parameters
    ----------
    adata
        The annotated data matrix.
    key
        The column of `obs` from which the groups were stored, if there was one.
    codes
        Array of shape `(n_cells,)`: each cell's stored index into `names`.
    names
        The stored names. They are returned unchanged unless they map one-to-one to the current labels.
    """
    column = None if key is None else get_optional_column(adata.obs, key)
    if column is None or column.isna().any():
        return names
    pairs = pd.DataFrame({"code": codes, "name": column.array}).drop_duplicates()
    name_by_code = dict(zip(pairs["code"], map(str, pairs["name"]), strict=True))
    current_names = [name_by_code.get(code, name) for code, name in enumerate(names)]
    is_one_to_one = len(name_by_code) == len(pairs) and len(set(current_names)) == len(names)
    return current_names if is_one_to_one else names


def check_label_count(n_labels: int, parameter: str) -> None:
    """Raise `ValueError` if there are too many labels for the count model to fit offsets for each."""
    if n_labels > _MAX_LABELS:
        raise ValueError(
            f"`{parameter}` has {n_labels:,} labels, and at most {_MAX_LABELS:,} can be fitted. Merge some labels."
        )


def _standardize_covariate(column: pd.Series, key: str) -> np.ndarray:
    values = column.to_numpy(float)
    if not np.isfinite(values).all():
        raise ValueError(f"`covariates`: obs[{key!r}] has infinite values. Replace them, or drop those cells.")
    return ((values - values.mean()) / values.std()).astype(np.float32)


def read_covariates(adata: AnnData, keys: ColumnKeys | None) -> Covariates:
    """Return the columns `keys` of `obs` as categorical and continuous covariates, omitting constant ones."""
    categorical = [np.empty((adata.n_obs, 0), np.intp)]
    continuous = [np.empty((adata.n_obs, 0), np.float32)]
    for key in to_name_list(keys):
        column = read_column(adata, "obs", key, "covariates")
        n_distinct = column.nunique()
        if n_distinct == 1:
            continue
        if _has_non_integers(column) or (pd.api.types.is_numeric_dtype(column) and n_distinct > _MAX_NUMERIC_LABELS):
            continuous.append(_standardize_covariate(column, key)[:, None])
        else:
            check_label_count(n_distinct, "covariates")
            categorical.append(read_labels(adata, key, "covariates").codes[:, None])
    return Covariates(np.hstack(categorical), np.hstack(continuous))


def read_mask(adata: AnnData, mask: str | ArrayLike | None, parameter: str = "mask_var") -> np.ndarray | None:
    """Return a boolean array of shape `(n_vars,)`, from such an array or from the name of a column of `var`."""
    if mask is None:
        return None
    array_like = read_column(adata, "var", mask, parameter) if isinstance(mask, str) else mask
    # `tolist` converts pandas' nullable and categorical booleans.
    values = np.asarray(array_like.tolist() if isinstance(array_like, pd.Series) else array_like)
    if values.dtype != bool or values.shape != (adata.n_vars,):
        raise ValueError(
            f"`{parameter}` must be {adata.n_vars} booleans, one for each gene, or the name of such a column, but has "
            f"dtype {values.dtype} and shape {values.shape}. For a list of genes, pass `adata.var_names.isin(genes)`."
        )
    if not values.any():
        raise ValueError(f"`{parameter}` selects no gene. Select at least one, or pass None.")
    return values


def find_genes(var_names: pd.Index, genes: GeneSelector, parameter: str = "genes") -> np.ndarray:
    """Return the indices in `var_names` of `genes`, which are names, a boolean mask, or None for all genes."""
    if genes is None:
        return np.arange(len(var_names))
    requested = pd.Index(to_name_list(genes))
    if requested.dtype == bool and len(requested) == len(var_names):
        return np.flatnonzero(requested)
    unknown = requested[~requested.astype(object).isin(var_names)]
    if len(unknown):
        raise KeyError(
            f"`{parameter}`: {list(unknown[:_MAX_NAMES_IN_MESSAGE])} are not among the `var_names`. "
            "Check their spelling."
        )
    indices = var_names.get_indexer_for(requested)
    if len(indices) > len(requested):
        ambiguous = requested.intersection(var_names[var_names.duplicated()])
        raise ValueError(
            f"`{parameter}`: {list(ambiguous[:_MAX_NAMES_IN_MESSAGE])} each match several genes. "
            "Call `adata.var_names_make_unique()`."
        )
    return indices


def read_embedding(adata: AnnData, key: str, parameter: str = "use_rep") -> np.ndarray:
    """Return `obsm[key]` as a finite, dense float32 array of shape `(n_cells, n_dimensions)`."""
    if key not in check_adata(adata).obsm:
        raise KeyError(f"`{parameter}`: there is no {key!r} in `adata.obsm`. Pass one of {list(adata.obsm)}.")
    entry = adata.obsm[key]
    if hasattr(entry, "columns"):
        entry = to_dataframe(entry)
    embedding = np.asarray(to_dense(entry), np.float32).reshape(adata.n_obs, -1)
    if not np.isfinite(embedding).all():
        raise ValueError(f"`{parameter}`: obsm[{key!r}] contains NaN or infinite values. Compute it again.")
    return embedding
