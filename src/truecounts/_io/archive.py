"""A codec that stores objects as JSON plus arrays, so that `uns` and .npz files need no pickle.

A dataclass can be stored once it is registered with `register_kind`. The registration defines its file format, so
the class and its fields can be renamed without changing any file. Only registered classes are ever constructed
from a file.
"""

import dataclasses
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from .migration import migrate_fields
from .records import FORMAT_VERSION, check_version

Instance = TypeVar("Instance")
Class = TypeVar("Class", bound=type)

# A decoded value. Its type depends on the stored data, like that of `json.loads`.
Decoded = Any


class _StoredKind(NamedTuple):
    """The file format of a registered dataclass."""

    name: str
    cls: type
    field_names: dict[str, str]  # From stored key to field name, in stored order.

    def to_dict(self, instance: object) -> dict[str, object]:
        """Return the fields of `instance` under their stored keys."""
        return {key: getattr(instance, field_name) for key, field_name in self.field_names.items()}

    def from_dict(self, values: Mapping[str, object]) -> object:
        """Construct an instance. Keys that an older file lacks take their field's default."""
        return self.cls(**{self.field_names[key]: value for key, value in values.items()})


_KINDS_BY_NAME: dict[str, _StoredKind] = {}
_KINDS_BY_CLASS: dict[type, _StoredKind] = {}


def register_kind(
    name: str, *, keys: Sequence[str], field_names: Mapping[str, str] | None = None
) -> Callable[[Class], Class]:
    """Return a decorator that registers the file format of a dataclass.

    Parameters
    ----------
    name
        The kind name in files. It must never change.
    keys
        The stored keys, in stored order. They must never change, and must cover every field.
    field_names
        The field name for each key that is not itself the name of its field.
    """
    fields_by_key = {key: (field_names or {}).get(key, key) for key in keys}

    def register(cls: Class) -> Class:
        mismatched = {field.name for field in dataclasses.fields(cls)} ^ set(fields_by_key.values())
        if mismatched:
            raise TypeError(
                f"The stored keys of kind {name!r} do not match the fields of {cls.__name__}: {sorted(mismatched)}. "
                "Update `keys` or `field_names`."
            )
        kind = _StoredKind(name, cls, fields_by_key)
        _KINDS_BY_NAME[name] = kind
        _KINDS_BY_CLASS[cls] = kind
        return cls

    return register


def encode(value: object) -> dict[str, Any]:
    """Return a mapping with the JSON text of `value` under "json", and the numeric arrays that the text refers to."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_encode_item(value, arrays))
    return {"json": text, **arrays}


def _encode_item(item: object, arrays: dict[str, np.ndarray]) -> object:
    """Convert `item` to JSON types, and add copies of its numeric arrays to `arrays`."""
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, sparse.sparray | sparse.spmatrix):
        item = item.toarray()
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        name = f"array{len(arrays)}"
        arrays[name] = item.copy()
        return {"array": name}
    if isinstance(item, pd.DataFrame):
        return {"frame": _encode_item([item.to_numpy(float), list(item.index), list(item.columns)], arrays)}
    if isinstance(item, Mapping | pd.Series):
        return {"mapping": [[str(key), _encode_item(entry, arrays)] for key, entry in item.items()]}
    if isinstance(item, list | tuple | pd.Index | np.ndarray):
        return [_encode_item(entry, arrays) for entry in item]
    if type(item) in _KINDS_BY_CLASS:
        kind = _KINDS_BY_CLASS[type(item)]
        return {kind.name: {key: _encode_item(entry, arrays) for key, entry in kind.to_dict(item).items()}}
    return item


def decode(record: Mapping[str, Any]) -> Decoded:
    """Reconstruct the value that was passed to `encode`. Sequences are returned as lists."""
    return _decode_item(json.loads(str(record["json"])), record)


def _decode_item(item: object, record: Mapping[str, Any]) -> Decoded:
    """Invert `_encode_item`, reading arrays from `record`."""
    if isinstance(item, list):
        return [_decode_item(entry, record) for entry in item]
    if not isinstance(item, dict):
        return item
    ((kind_name, content),) = item.items()
    if kind_name == "array":
        return np.array(record[content])
    if kind_name == "frame":
        return pd.DataFrame(*_decode_item(content, record))
    if kind_name == "mapping":
        return dict(_decode_item(content, record))
    if kind_name not in _KINDS_BY_NAME:
        raise ValueError(
            f"Cannot decode the stored kind {kind_name!r}: the registered kinds are {sorted(_KINDS_BY_NAME)}. "
            "If a later release of truecounts wrote it, upgrade truecounts."
        )
    values = {key: _decode_item(entry, record) for key, entry in content.items()}
    return _KINDS_BY_NAME[kind_name].from_dict(migrate_fields(kind_name, values))


def save_archive(value: object, path: str | PathLike) -> None:
    """Write `value` in .npz format to `path`, without appending a suffix."""
    record = encode(value)
    with Path(path).open("wb") as file:
        np.savez_compressed(file, format_version=FORMAT_VERSION, **record)


def load_archive(path: str | PathLike, expected_type: type[Instance]) -> Instance:
    """Read a file that `save_archive` wrote, and raise ValueError unless it contains an `expected_type`."""
    type_name = expected_type.__name__
    message = f"`path`={str(path)!r} is not a saved {type_name}. Pass a file that `{type_name}.save` wrote."
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            record = dict(archive)
        version = record["format_version"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(message) from error
    check_version(version, str(path))
    value = decode(record)
    if not isinstance(value, expected_type):
        raise ValueError(message)
    return value
