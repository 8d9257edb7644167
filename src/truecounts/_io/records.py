"""Write and read records, the one format in which every function stores its result.

`uns[key]` contains the kind, the format version, the parameters and the values that belong to no cell or gene. Arrays
with a row for each cell or gene are packed into one entry of `obsm` or `varm`, so that they follow any subsetting. Each
of their rows carries the record's fingerprint, which identifies rows that came from another object.

`uns[key]["record"]` is the manifest: the fingerprint, the layouts of the packed arrays and the names of the fields.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData, Raw
from numpy.typing import ArrayLike

from truecounts._stats import materialize, to_dense
from truecounts._utils import logger

from .annotations import AnnotationTable, ColumnKeys, check_adata, get_optional_column, to_name_list
from .migration import migrate_record
from .packing import NamedArrays, pack_arrays, unpack_arrays

FORMAT_VERSION = 2

_FINGERPRINT_BITS = 24  # float32 represents integers of this size exactly.
_HASHED_RANKING_ROWS = 10  # The top rows of a ranking are enough to identify it.


class _RecordKind(NamedTuple):
    """The names that belong to one kind of record."""

    description: str  # For error messages.
    producer: str  # The functions that write it, for error messages.
    packed_key_template: str = "{}_record"  # The key in `obsm` and `varm`, given the key in `uns`.


_RECORD_KINDS = {
    "imputation": _RecordKind("imputed result", "`tc.pp.impute_pblr` or `tc.pp.denoise`", "{}_model"),
    "clustering": _RecordKind("clustering", "`tc.tl.consensus_cluster`"),
    "markers": _RecordKind("markers", "`tc.tl.markers`"),
    "coexpression": _RecordKind("co-expression", "`tc.tl.coexpression`"),
    "modules": _RecordKind("gene modules", "`tc.tl.gene_modules`"),
    "simulation": _RecordKind("truth of a simulation", "a simulator of `tc.sim`", "true_record"),
    "observation": _RecordKind("observed layer", "`tc.sim.observe`"),
}


@dataclass(frozen=True)
class Record:
    """The stored result of a function.

    Parameters
    ----------
    kind
        A key of `_RECORD_KINDS`.
    key
        The key in `uns`.
    params
        The parameters of the call, including the location and scale of its input.
    values
        The results that belong to no cell or gene.
    cell_arrays, gene_arrays
        Arrays with a row for each cell, or for each gene. They are stored as float32.
    version
        The format in which the record was stored.
    """

    kind: str
    key: str
    params: Mapping[str, Any]
    values: Mapping[str, Any] = field(default_factory=dict)
    cell_arrays: NamedArrays = field(default_factory=dict)
    gene_arrays: NamedArrays = field(default_factory=dict)
    version: int = FORMAT_VERSION

    def require_current(self, feature: str) -> None:
        """Raise `ValueError` if the record has an older format, which lacks the data for `feature`."""
        if self.version < FORMAT_VERSION:
            raise ValueError(
                f"uns[{self.key!r}] was stored in format {self.version}, which lacks the data that {feature} needs. "
                f"Run {_RECORD_KINDS[self.kind].producer} again."
            )


def check_version(version: int | np.ndarray, name: str) -> None:
    """Raise `ValueError` if the record or file `name` has a newer format than this release reads."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format {version}, and this release of truecounts reads formats up to {FORMAT_VERSION}. "
            "Upgrade truecounts."
        )


def _get_packed_key(kind: str, key: str) -> str:
    return _RECORD_KINDS[kind].packed_key_template.format(key)


def _materialize_mapping(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return a nested mapping with its arrays in memory. `read_lazy` leaves even those of `uns` on disk."""
    return {
        key: _materialize_mapping(value) if isinstance(value, Mapping) else materialize(value)
        for key, value in mapping.items()
    }


def _load_entry(adata: AnnData, key: str) -> Mapping[str, Any]:
    """Return `uns[key]` in the current format, or an empty mapping if it is not a record."""
    entry = adata.uns.get(key) if isinstance(key, str) else None
    if not isinstance(entry, Mapping) or "format_version" not in entry:
        return {}
    return migrate_record(_materialize_mapping(entry), key)


def find_record_keys(adata: AnnData, kind: str) -> list[str]:
    """Return the keys of all records of this `kind`."""
    return [key for key in adata.uns if _load_entry(adata, key).get("kind") == kind]


def check_writable(adata: AnnData, key_added: str, kind: str, *, copy: bool = False) -> None:
    """Raise an error, before any computation, if a record of this `kind` cannot be written under `key_added`."""
    check_adata(adata)
    if not isinstance(key_added, str) or not key_added or "/" in key_added:
        raise ValueError(
            f"`key_added` must be a nonempty string without a slash, which h5ad and zarr reserve, not {key_added!r}."
        )
    existing_kind = _load_entry(adata, key_added).get("kind", kind)
    if existing_kind != kind:
        raise ValueError(
            f"`key_added={key_added!r}` would overwrite the {existing_kind} stored under that key. Choose another key."
        )
    if adata.isbacked and adata.is_view and not copy:
        raise ValueError(
            "`adata` is a view of a backed file, which cannot store results. Call `adata.to_memory()`, or pass "
            "`copy=True`."
        )


def _to_storable(value: object) -> object:
    """Return `value` without what `uns` cannot save: None entries are dropped, and tuples and indexes become lists."""
    if isinstance(value, Mapping):
        return {str(key): _to_storable(item) for key, item in value.items() if item is not None}
    return list(value) if isinstance(value, tuple | pd.Index) else value


def _encode_array(values: ArrayLike) -> object:
    """Return a JSON-serializable representation of an array: a checksum if it is numeric, or else its elements."""
    array = np.asarray(values)
    if array.dtype.names:  # A ranking, in scanpy's format.
        array = array[:_HASHED_RANKING_ROWS]
    if array.dtype.kind in "biuf":
        return zlib.crc32(np.ascontiguousarray(array).ravel().data)
    return array.tolist()


def _compute_fingerprint(entry: Mapping[str, Any], record: Record) -> int:
    text = json.dumps([_to_storable(entry), record.cell_arrays, record.gene_arrays], default=_encode_array)
    return zlib.crc32(text.encode()) >> (32 - _FINGERPRINT_BITS)


def _copy_to_memory(adata: AnnData) -> AnnData:
    return adata.to_memory(copy=True) if adata.isbacked else adata.copy()


def _remove_field(adata: AnnData, slot: str, name: str) -> None:
    table = getattr(adata, slot)
    if name not in table:
        return
    adata.uns.pop(f"{name}_colors", None)
    if hasattr(table, "to_memory"):  # The on-disk tables of `read_lazy` do not support deletion.
        setattr(adata, slot, table[[column for column in table.columns if column != name]])
    else:
        del table[name]


def _list_input_names(record: Record) -> list[str]:
    """Return the strings among the parameters, any of which may name a field that the call read."""
    return [name for value in record.params.values() if isinstance(value, str | list) for name in to_name_list(value)]


def _has_same_column(table: AnnotationTable, name: str, values: object) -> bool:
    existing = get_optional_column(table, name)
    return existing is not None and np.array_equal(existing.astype(str), pd.Series(values).astype(str))


def _back_up_field(adata: AnnData, slot: str, name: str) -> None:
    """Copy an entry that is about to be overwritten, and its colors, to an unused name."""
    table = getattr(adata, slot)
    candidates = chain([f"{name}_original"], (f"{name}_original_{number}" for number in count(2)))
    backup_name = next(candidate for candidate in candidates if candidate not in table)
    table[backup_name] = get_optional_column(table, name) if slot in ("obs", "var") else table[name]
    if slot == "obs" and f"{name}_colors" in adata.uns:
        adata.uns[f"{backup_name}_colors"] = adata.uns[f"{name}_colors"]
    logger.warning(f"{slot}[{name!r}] already existed, and is kept as {slot}[{backup_name!r}].")


def _write_fields(adata: AnnData, key: str, fields: Mapping[str, Mapping[str, object]]) -> None:
    """Set `adata.<slot>[name] = value`. Columns, layers and `uns` that the record `key` did not write are backed up."""
    if adata.is_view:
        adata.uns = dict(adata.uns)  # Converts the view to an actual AnnData, without a warning.
    previous = _load_entry(adata, key)
    manifest = previous.get("record", {})
    for slot, values in fields.items():
        table = getattr(adata, slot)
        own_names = {*manifest.get("fields", {}).get(slot, ()), *([key] if previous else [])}
        if slot == "obs":
            own_names.update(manifest.get("derived_columns", ()))
        for name, value in values.items():
            if slot in ("obs", "var"):
                would_lose_data = name in table and name not in own_names and not _has_same_column(table, name, value)
            else:
                would_lose_data = slot in ("layers", "uns") and name in table and name not in own_names
            if would_lose_data:
                _back_up_field(adata, slot, name)
            table[name] = value
            if isinstance(value, pd.Categorical):
                adata.uns.pop(f"{name}_colors", None)


def write_derived_columns(adata: AnnData, key: str, obs: Mapping[str, object], *, copy: bool) -> AnnData | None:
    """Write columns that were computed from the record `key` and outlive it, in place or on a copy that is returned."""
    if copy:
        adata = _copy_to_memory(adata)
    _write_fields(adata, key, {"obs": obs})
    entry = dict(adata.uns[key])  # A subset of an AnnData shares its nested dictionaries.
    names = {*_load_entry(adata, key)["record"].get("derived_columns", ()), *obs}
    adata.uns[key] = entry | {"record": {**entry["record"], "derived_columns": sorted(map(str, names))}}
    return adata if copy else None


def write_record(adata: AnnData, record: Record, *, copy: bool, **slots: Mapping[str, object]) -> AnnData | None:
    """Store a record and its fields.

    Call it once, after all computation, so that an error or an interrupt leaves `adata` unchanged. The fields of an
    earlier record under the same key are removed, unless `record.params` name them as inputs. Anything else
    of the user's that would be overwritten is kept under another name.

    Parameters
    ----------
    adata
        The annotated data matrix.
    record
        The result to store under `uns[record.key]`.
    copy
        Whether to write to a copy and return it, instead of writing in place and returning None.
    **slots
        The fields to set in each slot, as in `obs={"cluster": labels}`. Values of None are skipped.
    """
    entry = {"kind": record.kind, "format_version": FORMAT_VERSION, "params": record.params, **record.values}
    fingerprint = _compute_fingerprint(entry, record)
    manifest: dict[str, object] = {"fingerprint": fingerprint}
    fields = {
        slot: {name: value for name, value in values.items() if value is not None} for slot, values in slots.items()
    }
    for slot, arrays in ("obsm", record.cell_arrays), ("varm", record.gene_arrays):
        if arrays:
            packed, layout = pack_arrays(arrays, fingerprint)
            fields.setdefault(slot, {})[_get_packed_key(record.kind, record.key)] = packed
            manifest[slot] = layout
    manifest["fields"] = {slot: list(values) for slot, values in fields.items() if values}

    if copy:
        adata = _copy_to_memory(adata)
    previous_manifest = _load_entry(adata, record.key).get("record", {})
    manifest["derived_columns"] = previous_manifest.get("derived_columns")
    _write_fields(adata, record.key, fields | {"uns": {record.key: _to_storable(entry | {"record": manifest})}})
    input_names = _list_input_names(record)
    for slot, names in previous_manifest.get("fields", {}).items():
        for name in set(names) - {*input_names, *fields.get(slot, ())}:
            _remove_field(adata, slot, name)
    return adata if copy else None


def _read_packed_arrays(
    owner: AnnData | Raw, slot: str, packed_key: str, manifest: Mapping[str, Any]
) -> dict[str, np.ndarray] | None:
    """Return the arrays in `owner.<slot>[packed_key]`, or None if it is missing or has rows of another record."""
    matrices = getattr(owner, slot)
    if packed_key not in matrices:
        return None
    return unpack_arrays(to_dense(matrices[packed_key]), manifest[slot], manifest.get("fingerprint"))


def read_gene_arrays(owner: AnnData | Raw, adata: AnnData, key: str) -> dict[str, np.ndarray] | None:
    """Return the gene arrays of the record `key` from `owner`, which is `adata` or its `.raw`, or None if absent."""
    entry = _load_entry(adata, key)
    manifest = entry["record"]
    if "varm" not in manifest:
        return None
    return _read_packed_arrays(owner, "varm", _get_packed_key(entry["kind"], key), manifest)


def _make_missing_record_error(adata: AnnData, key: str, kind: str) -> ValueError | KeyError:
    record_kind = _RECORD_KINDS[kind]
    available_keys = find_record_keys(adata, kind)
    alternative = f", or pass one of {available_keys} as `key`" if available_keys else ""
    message = f"There is no {record_kind.description} under {key!r}. Run {record_kind.producer}{alternative}."
    # The key of a simulation is fixed, so the fault is in `adata` and not in a key that the user passed.
    return ValueError(message) if kind == "simulation" else KeyError(message)


def read_record(
    adata: AnnData, key: str, kind: str, *, check_genes: bool = True, **required_fields: ColumnKeys
) -> Record:
    """Read a record, and validate that it belongs to all cells and genes of `adata`.

    Parameters
    ----------
    adata
        The annotated data matrix.
    key
        The key in `uns`.
    kind
        The expected kind of the record.
    check_genes
        Whether to read and validate the gene arrays.
    **required_fields
        The fields that must exist in each slot, as in `obs="consensus"`.
    """
    entry = dict(_load_entry(check_adata(adata), key))
    version = int(entry.pop("format_version", 1))
    check_version(version, f"uns[{key!r}]")
    if entry.pop("kind", None) != kind:
        raise _make_missing_record_error(adata, key, kind)

    manifest = entry.pop("record", {})
    record_kind = _RECORD_KINDS[kind]
    packed_key = _get_packed_key(kind, key)
    packed_slots = [slot for slot in (["obsm", "varm"] if check_genes else ["obsm"]) if slot in manifest]
    required_names = [(slot, packed_key) for slot in packed_slots]
    required_names += [(slot, name) for slot, names in required_fields.items() for name in to_name_list(names)]
    missing_fields = [f"{slot}[{name!r}]" for slot, name in required_names if name not in getattr(adata, slot)]
    if missing_fields:
        raise ValueError(
            f"The {record_kind.description} under {key!r} is incomplete: `adata` has no {', '.join(missing_fields)}. "
            f"Use the object on which it was computed, with all its fields, or run {record_kind.producer} again."
        )
    cell_arrays = _read_packed_arrays(adata, "obsm", packed_key, manifest) if "obsm" in packed_slots else {}
    gene_arrays = _read_packed_arrays(adata, "varm", packed_key, manifest) if "varm" in packed_slots else {}
    if cell_arrays is None or gene_arrays is None or (version > 1 and "fingerprint" not in manifest):
        raise ValueError(
            f"The {record_kind.description} under {key!r} does not belong to all these cells and genes, as after "
            f"concatenating objects. Use the object on which it was computed, or run {record_kind.producer} again."
        )
    params = entry.pop("params")
    return Record(kind, key, params, entry, cell_arrays, gene_arrays, version)
