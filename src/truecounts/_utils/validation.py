"""Validate and normalize user-supplied parameters. Every error message names the parameter and its value."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import cast

import numpy as np
import pandas as pd

PerGroup = float | Sequence[float] | Mapping[str, float]

_SUM_TOLERANCE = 1e-3  # Accepts three proportions of 0.3333.


@dataclass(frozen=True)
class Range:
    """The set of valid values of a numeric parameter."""

    description: str  # Completes the message "`name` must be ...".
    is_valid: Callable[[float], bool]  # Returns whether a number is valid.

    def check(self, value: object, parameter: str) -> float:
        """Validate `value`, and return it as a Python `int` if it is integral and otherwise as a `float`."""
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        number = cast(float, value)  # mypy does not relate `numbers.Real` to `float`.
        if not (is_number and self.is_valid(number)):
            raise ValueError(f"`{parameter}` must be {self.description}, not {value!r}.")
        return int(number) if isinstance(value, Integral) else float(number)

    def check_each(self, values: object, parameter: str) -> PerGroup:
        """Validate a number, a sequence or a mapping of numbers, and return it as a number, a tuple or a dictionary."""
        if isinstance(values, Mapping | pd.Series):
            return {str(key): self.check(value, parameter) for key, value in values.items()}
        if isinstance(values, list | tuple | np.ndarray):
            return tuple(self.check(value, parameter) for value in values)
        return self.check(values, parameter)


def _make_integer_range(minimum: int) -> Range:
    return Range(f"an integer of at least {minimum}", lambda value: isinstance(value, Integral) and value >= minimum)


FINITE = Range("a finite number", math.isfinite)
POSITIVE = Range("a positive number", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Range("a number of at least 0", lambda value: 0 <= value < math.inf)
FRACTION = Range("a number from 0 to 1", lambda value: 0 <= value <= 1)
OPEN_UNIT_INTERVAL = Range("a number between 0 and 1", lambda value: 0 < value < 1)
NON_NEGATIVE_INTEGER = _make_integer_range(0)
POSITIVE_INTEGER = _make_integer_range(1)


def check_fields(instance: object, valid_range: Range, field_names: str, *, allow_collections: bool = False) -> None:
    """Validate fields of a frozen dataclass, and replace their values by Python numbers.

    Parameters
    ----------
    instance
        The dataclass instance. A field may be None if that is its default.
    valid_range
        The valid values of the fields.
    field_names
        The names of the fields, separated by spaces.
    allow_collections
        Whether a field may also be a sequence or a mapping of numbers.
    """
    check = valid_range.check_each if allow_collections else valid_range.check
    for name in field_names.split():
        value = getattr(instance, name)
        is_optional = getattr(type(instance), name, False) is None
        if not (value is None and is_optional):
            object.__setattr__(instance, name, check(value, name))


def get_group_index(group: object, groups: Sequence[str], parameter: str) -> int:
    """Return the index of `str(group)` in `groups`."""
    if str(group) not in groups:
        raise ValueError(f"`{parameter}` names the group {group!r}, but the groups are {list(groups)}.")
    return groups.index(str(group))


def broadcast_to_groups(values: PerGroup | np.ndarray, groups: Sequence[str], parameter: str) -> np.ndarray:
    """Return one value for each group, from a scalar, a sequence in the order of `groups` or a mapping by name."""
    if isinstance(values, Mapping):
        if set(values) != set(groups):
            raise ValueError(f"`{parameter}` must name the groups {list(groups)}, not {list(values)}.")
        values = [values[group] for group in groups]
    array = np.asarray(values)
    if array.ndim and len(array) != len(groups):
        raise ValueError(f"`{parameter}` has {len(array)} values for the {len(groups)} groups {list(groups)}.")
    return np.broadcast_to(array, len(groups))


def check_proportions(proportions: np.ndarray, parameter: str) -> np.ndarray:
    """Validate that `proportions` sum to about 1, and return them divided by their sum."""
    total = proportions.sum()
    if abs(total - 1) > _SUM_TOLERANCE:
        raise ValueError(f"`{parameter}` must add up to 1, not {total:g}. Divide the values by their sum.")
    return proportions / total


def apportion_counts(total: int, weights: np.ndarray) -> np.ndarray:
    """Return integers that are proportional to `weights` and sum to `total`, by the largest remainder method."""
    quotas = total * weights / weights.sum()
    counts = np.floor(quotas).astype(int)
    remainder_order = np.argsort(counts - quotas, kind="stable")
    counts[remainder_order[: total - counts.sum()]] += 1
    return counts


def check_choice(value: object, choices: Collection[object], parameter: str) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"`{parameter}` must be one of {list(choices)}, not {value!r}.")


def check_integer(value: object, parameter: str, *, minimum: int = 1) -> int:
    """Validate that `value` is an integer of at least `minimum`, and return it as a Python `int`."""
    return int(_make_integer_range(minimum).check(value, parameter))


def reject_unused_options(method: str, **is_set: bool) -> None:
    """Raise `ValueError` if an option that `method` would ignore is set. The keywords are the options' names."""
    unused = [f"`{name}`" for name in is_set if is_set[name]]
    if unused:
        raise ValueError(
            f"method={method!r} does not use {' or '.join(unused)}. Remove the argument, or change `method`."
        )
