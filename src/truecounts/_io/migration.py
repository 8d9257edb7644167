"""Convert what earlier releases stored to the current format."""

from collections.abc import Mapping
from typing import Any, TypeVar

Value = TypeVar("Value")

# Format 1 did not store a record's kind. It is identified by the first of these keys in the record or its parameters.
_KIND_BY_KEY = {
    "expression_cutoff": "imputation",
    "bcv": "simulation",
    "seed": "observation",
    "genes": "coexpression",
    "method": "clustering",
}
# The fields that format 1 wrote for each kind and slot, as suffixes of the record's key.
_FIELD_SUFFIXES = {
    "imputation": {"obs": ["_population"], "var": ["_selected"], "obsm": ["_model"], "varm": ["_model"]},
    "clustering": {"var": ["_selected"]},
    "coexpression": {"varp": ["_zscores"]},
}
_RENAMED_FIELDS = {"TwinModel": {"tilts": "slopes"}}


def _infer_kind(entry: Mapping[str, Any]) -> str | None:
    for key, kind in _KIND_BY_KEY.items():
        if key in entry or key in entry.get("params", ()):
            return kind
    return None


def migrate_record(entry: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return `entry`, the value of `uns[key]`, in the current format, or an empty mapping if its kind is unknown.

    A record of format 1 has no fingerprint, and its count model is dropped.
    """
    if entry["format_version"] != 1:
        return entry
    kind = _infer_kind(entry)
    if kind is None:
        return {}
    migrated = {name: value for name, value in entry.items() if name != "model"}
    if kind == "imputation":
        migrated["fills_zeros"] = "method" in entry["params"]
    if kind == "simulation":
        migrated["label"] = {"single": None, "trajectory": "branch"}.get(entry["mode"], "group")
    suffixes_by_slot = _FIELD_SUFFIXES.get(kind, {})
    fields = {slot: [key + suffix for suffix in suffixes] for slot, suffixes in suffixes_by_slot.items()}
    return migrated | {"kind": kind, "record": {"fields": fields}}


def migrate_fields(class_name: str, fields: Mapping[str, Value]) -> dict[str, Value]:
    """Return the `fields` of a saved dataclass under their current stored names."""
    new_names = _RENAMED_FIELDS.get(class_name, {})
    return {new_names.get(name, name): value for name, value in fields.items()}
