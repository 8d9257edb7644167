"""Convert the `rng` parameter to seeds, to generators and to a storable description."""

import zlib
from typing import TypeGuard

import numpy as np

Seed = int | np.random.Generator | np.random.RandomState | None

_SEED_UPPER_BOUND = 2**63  # Smaller seeds can be stored as int64.


def _is_integer_seed(rng: object) -> TypeGuard[int | np.integer]:
    return isinstance(rng, int | np.integer) and not isinstance(rng, bool) and int(rng) >= 0


def resolve_seed(rng: Seed) -> int:
    """Return `rng` if it is an integer, a seed drawn from it if it is a generator, and a new seed if it is None."""
    if _is_integer_seed(rng):
        return int(rng)
    entropy_types = np.random.Generator | np.random.RandomState | np.random.SeedSequence | np.random.BitGenerator
    if rng is None or isinstance(rng, entropy_types):
        return int(np.random.default_rng(rng).integers(_SEED_UPPER_BOUND))
    raise ValueError(f"`rng` must be None, an integer of at least 0 or a NumPy Generator, not {rng!r}.")


def make_rng(rng: Seed) -> np.random.Generator:
    """Return a new generator that supports `spawn`, which one that wraps a `RandomState` does not."""
    return np.random.default_rng(resolve_seed(rng))


def describe_rng(rng: Seed) -> int | str:
    """Return a value for `uns` that describes `rng`: the seed, or the name of its type."""
    if not _is_integer_seed(rng):
        return type(rng).__name__
    return int(rng) if rng < _SEED_UPPER_BOUND else str(rng)


def derive_rng(seed: int, label: str) -> np.random.Generator:
    """Return an independent generator for the step `label`, so that changing one step leaves the others' draws alone.

    `label` is hashed into the seed: changing it changes the results.
    """
    return np.random.default_rng([zlib.crc32(label.encode()), seed])
