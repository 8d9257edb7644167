"""Convert between counts and the scale of the user's values: normalized, log-transformed or continuous."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import broadcast_to_data, replace_data

# The error of a recovered count after its stored value was rounded to three decimals or cast to float16.
COUNT_ATOL = 0.05
COUNT_RTOL = 0.004

_MIN_INTEGER_FRACTION = 0.95  # The fraction of values that `Scale.contains_counts` requires to be integers.
_MIN_FRACTIONAL_COUNT = 1e-20  # Keeps a stored value from underflowing to zero in float32.
_LOG_SCALE_PATTERN = re.compile(r"log1p|log(?P<base>\d+(?:\.\d+)?)p1")


class _Transform(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]


_TRANSFORMS = {
    "counts": _Transform(np.asarray, np.asarray),
    "linear": _Transform(np.asarray, np.asarray),
    "sqrt": _Transform(np.sqrt, np.square),
    "arcsinh": _Transform(np.arcsinh, np.sinh),
}


def get_log_scale_name(base: float) -> str:
    """Return the value of `input_scale` for log(1 + x) in this `base`."""
    return "log1p" if base == math.e else f"log{base:g}p1"


def _parse_log_base(name: str) -> float | None:
    """Return the base in a name such as "log2p1", or None if `name` does not denote a logarithm."""
    match = _LOG_SCALE_PATTERN.fullmatch(name)
    return float(match["base"] or math.e) if match else None


def check_input_scale(name: str) -> None:
    """Raise `ValueError` unless `name` is a valid value of `input_scale`."""
    fixed_names = ["auto", *_TRANSFORMS, "log1p"]
    base = _parse_log_base(name) if isinstance(name, str) else None
    if name not in fixed_names and (base is None or base <= 1):
        raise ValueError(
            f"`input_scale` must be one of {fixed_names}, or a name such as 'log2p1' for another base, not {name!r}."
        )


@dataclass(frozen=True)
class Scale:
    """The relation between counts and stored values: `value = transform(count * scale_factor)`.

    Each cell has its own scale factor, which is the linear value of one count.

    Parameters
    ----------
    name
        The transform, as a value of `input_scale`.
    content
        What the untransformed values are: "whole" for integer counts, "fractional" for counts that a correction (as for
        ambient RNA) made non-integer, or "continuous" for values such as RPKM. These strings are stored in files.
    """

    name: str = "counts"
    content: Literal["whole", "fractional", "continuous"] = "whole"

    def __str__(self) -> str:
        if not self.is_normalized:
            return self.name if self.is_discrete else "fractional counts"
        return f"{self.name} ({'counts recovered' if self.is_discrete else self.content})"

    def to_dict(self) -> dict[str, str]:
        """Return the stored form of the scale."""
        return {"name": self.name, "content": self.content}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Scale":
        """Return the scale that `to_dict` stored."""
        return cls(name=stored["name"], content=stored["content"])

    @property
    def is_discrete(self) -> bool:
        """Whether the underlying counts are integers."""
        return self.content == "whole"

    @property
    def is_normalized(self) -> bool:
        """Whether the values differ from the counts, so that scale factors apply."""
        return self.name != "counts"

    @property
    def log_base(self) -> float:
        """The natural logarithm of the base of a log scale, and 0 for any other scale."""
        base = _parse_log_base(self.name)
        return 0.0 if base is None else math.log(base)

    @property
    def is_logarithmic(self) -> bool:
        """Whether the transform is asymptotically logarithmic."""
        return bool(self.log_base) or self.name == "arcsinh"

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Convert linear values to stored values."""
        if self.log_base:
            return np.log1p(values) / self.log_base
        return _TRANSFORMS[self.name].forward(values)

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Convert stored values to linear values in float64."""
        values = np.asarray(values, np.float64)
        if self.log_base:
            return np.expm1(values * self.log_base)
        return _TRANSFORMS[self.name].inverse(values)

    def contains_counts(self, block: sparse.csr_array, scale_factors: np.ndarray) -> bool:
        """Return whether nearly all stored values of `block` are positive integer counts on this scale."""
        counts = self.compute_unrounded_counts(block, scale_factors)
        is_integer = np.abs(counts - np.rint(counts).clip(1)) <= COUNT_ATOL + COUNT_RTOL * counts
        return bool(is_integer.sum() >= _MIN_INTEGER_FRACTION * len(counts))

    def to_counts(self, block: sparse.csr_array, scale_factors: np.ndarray) -> sparse.csr_array:
        """Convert stored values to float32 counts with the same sparsity pattern."""
        if not self.is_normalized:
            return block if block.dtype == np.float32 else replace_data(block, block.data)
        counts = self.compute_unrounded_counts(block, scale_factors)
        if self.is_discrete:
            return replace_data(block, np.maximum(np.rint(counts), 1))
        return replace_data(block, np.maximum(counts, _MIN_FRACTIONAL_COUNT))

    def from_counts(self, counts: np.ndarray, scale_factors: np.ndarray) -> np.ndarray:
        """Convert counts to stored values. `scale_factors` must broadcast against `counts`."""
        return self.transform(counts * scale_factors) if self.is_normalized else counts

    def compute_unrounded_counts(self, block: sparse.csr_array, scale_factors: np.ndarray) -> np.ndarray:
        """Return the float64 count of each stored value of `block`."""
        return self.inverse_transform(block.data) / broadcast_to_data(block, scale_factors)
