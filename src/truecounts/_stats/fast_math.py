"""Branch-free random numbers and float32 elementary functions, which let the loops of kernels vectorize.

numba would call the C library's scalar `exp` and `log`. The approximations here have a relative error of a few 1e-7.
"""

import math

import numpy as np

from truecounts._utils import inline, kernel

float32 = np.float32
ZERO = float32(0)
HALF = float32(0.5)
ONE = float32(1)
TWO = float32(2)

# Taylor coefficients, highest power first. numba knows the length of a tuple at compile time, and unrolls its loop.
_EXP_COEFFICIENTS = tuple(float32(1 / math.factorial(power)) for power in range(7, -1, -1))
_ATANH_COEFFICIENTS = tuple(float32(1 / power) for power in range(9, 0, -2))
_SINE_COEFFICIENTS = tuple(float32((-1) ** (power // 2) / math.factorial(power)) for power in range(11, 0, -2))
# The tail of the normal distribution, from Abramowitz and Stegun 26.2.17.
_TAIL_COEFFICIENTS = tuple(map(float32, [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0]))
_TAIL_SCALE = float32(0.2316419)
# log(2) in two parts. Integer multiples of the high part are exact in float32.
_LOG_2_HIGH = float32(355 / 512)
_LOG_2_LOW = float32(math.log(2) - 355 / 512)
_MAX_EXP_ARGUMENT = float32(80)  # Within this bound, `exp` returns a normal (not subnormal or infinite) float32.
_SQRT_HALF_BITS = 0x3F3504F3  # The float32 representation of sqrt(1/2).
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def draw_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw `count` keys for `generate_bits`."""
    return rng.integers(2**64, size=count, dtype=np.uint64)


@inline
def generate_bits(key: np.uint64, counter: int) -> np.uint64:
    """Return element `counter` of the SplitMix64 sequence with seed `key`."""
    bits = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def to_uniform(bits: np.uint64, shift: int) -> float32:
    """Convert the 24 bits above the `shift` lowest to a uniform number in [0, 1)."""
    return float32(np.int32((bits >> np.uint64(shift)) & np.uint64(0xFFFFFF))) * float32(2.0**-24)


@inline
def _evaluate_polynomial(x: float32, coefficients: tuple[float32, ...]) -> float32:
    """Evaluate a polynomial by Horner's method."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@inline
def exp(x: float32) -> float32:
    """Return the exponential of `x`, which is first clipped to [-80, 80]."""
    x = min(max(x, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    # exp(x) = 2**exponent * exp(remainder)
    exponent = np.floor(x * float32(1 / math.log(2)) + HALF)
    remainder = x - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    exp_remainder = _evaluate_polynomial(remainder, _EXP_COEFFICIENTS)
    power_of_two = np.int32((np.int32(exponent) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(float32)
    return exp_remainder * power_of_two


@inline
def log(x: float32) -> float32:
    """Return the natural logarithm of a positive `x`."""
    # x = 2**exponent * mantissa, with the mantissa in [sqrt(1/2), sqrt(2))
    bits = float32(x).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(float32)
    # log(mantissa) = 2 * atanh(ratio)
    ratio = (mantissa - ONE) / (mantissa + ONE)
    log_mantissa = TWO * ratio * _evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    return log_mantissa + float32(np.int32(exponent)) * float32(math.log(2))


@inline
def log1p_ratio(x: float32) -> float32:
    """Return log(1 + x) / x, accurately also near and at zero."""
    ratio = x / (TWO + x)
    series = (ONE - ratio) * _evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    direct = log(ONE + x) / x
    return series if x < HALF else direct


@inline
def _to_radial_uniform(bits: np.uint64) -> float32:
    """Convert the upper 40 bits to a positive uniform number, with which the radius covers 7.5 standard deviations."""
    low_bits = float32(np.int32((bits >> np.uint64(24)) & np.uint64(0xFFFF))) + HALF
    return to_uniform(bits, 40) + low_bits * float32(2.0**-40)


@inline
def _apply_box_muller(radial_uniform: float32, angular_uniform: float32) -> float32:
    radius = np.sqrt(abs(TWO * log(radial_uniform)))
    angle = (angular_uniform - HALF) * float32(math.pi)
    return radius * angle * _evaluate_polynomial(angle * angle, _SINE_COEFFICIENTS)


@inline
def to_normal(bits: np.uint64) -> float32:
    """Convert 64 random bits to a standard normal number by the Box-Muller transform."""
    return _apply_box_muller(_to_radial_uniform(bits), to_uniform(bits, 0))


@inline
def normal_cdf(z_score: float32) -> float32:
    """Return the cumulative distribution function of the standard normal distribution."""
    density = exp(-HALF * z_score * z_score) * float32(1 / math.sqrt(2 * math.pi))
    tail = density * _evaluate_polynomial(ONE / (ONE + _TAIL_SCALE * abs(z_score)), _TAIL_COEFFICIENTS)
    return ONE - tail if z_score > ZERO else tail


@kernel
def _fill_normals(
    out: np.ndarray, keys: np.ndarray, first_counter: int, stds: np.ndarray, std_rows: np.ndarray, scratch: np.ndarray
) -> None:
    """Apply `to_normal` in two loops, since 64-bit integers would halve the vector width of the float32 part."""
    for row in range(len(out)):
        row_values = out[row]
        row_stds = stds[std_rows[row]]
        key = keys[row]
        for column in range(len(row_values)):
            bits = generate_bits(key, first_counter + column)
            row_values[column] = _to_radial_uniform(bits)
            scratch[column] = to_uniform(bits, 0)
        for column in range(len(row_values)):
            row_values[column] = _apply_box_muller(row_values[column], scratch[column]) * row_stds[column]


def draw_normals(
    keys: np.ndarray,
    n_columns: int,
    first_counter: int = 0,
    *,
    stds: np.ndarray | None = None,
    std_rows: np.ndarray | int = 0,
) -> np.ndarray:
    """Return normal numbers with a mean of zero, of shape `(len(keys), n_columns)`.

    Row `i` uses the sequence of `keys[i]`, starting at its element `first_counter`. Its standard deviations are
    `stds[std_rows[i] % len(stds)]`, by default 1.
    """
    out = np.empty((len(keys), n_columns), float32)
    stds = np.ones((1, n_columns), float32) if stds is None else stds
    std_rows = np.full(len(keys), std_rows, np.intp) % len(stds)
    _fill_normals(out, keys, first_counter, stds, std_rows, np.empty(n_columns, float32))
    return out
