"""Technical noise that tracks each molecule from capture to sequencing, after SymSim (Zhang et al. 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from truecounts._io.archive import register_kind
from truecounts._stats.fast_math import ONE, draw_normals, exp, float32, generate_bits, to_normal, to_uniform
from truecounts._utils import check_choice, inline, kernel
from truecounts._utils.validation import (
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    POSITIVE,
    POSITIVE_INTEGER,
    check_fields,
)

from .model import Cells

_MAX_MOLECULES = 1e8  # Per cell. Each molecule is simulated individually, which takes time and memory.
_MAX_FRAGMENTS = 1e18  # Per cell, so that the total fits a 64-bit integer.
_N_TABULATED_COPIES = 256  # From this copy number, a skewed normal is within 0.0002 of the exact fragment CDF.
_N_GUIDE_SLOTS = 64
_MAX_BINOMIAL_CYCLES = 4  # Each cycle doubles the width of the CDF table.

# Each stage reads a separate range of counters from a cell's random sequence.
_COUNTER_STRIDE = 1 << 40
_CAPTURE_COUNTER = 1 * _COUNTER_STRIDE
_FRAGMENT_COUNTER = 2 * _COUNTER_STRIDE
_READ_COUNTER = 3 * _COUNTER_STRIDE
_AMPLIFY_COUNTER = 4 * _COUNTER_STRIDE


@register_kind(
    "Sequencing",
    keys=[
        "capture_mean",
        "capture_sd",
        "capture_min",
        "amplification",
        "pcr_cycles",
        "pcr_rate",
        "linear_fold",
        "length_slope",
        "length_bins",
        "bias_limit",
        "gene_lengths",
        "length_loc",
        "length_scale",
        "length_min",
        "fragment_lengths",
        "fragment_probs",
        "second_pcr_cycles",
        "second_pcr_rate",
        "binomial_cycles",
        "depth_mean",
        "depth_sd",
        "depth_min",
        "output",
    ],
)
@dataclass(frozen=True, kw_only=True)
class Sequencing:
    """Capture, amplify, fragment, amplify again and sequence every molecule.

    Parameters
    ----------
    capture_mean, capture_sd, capture_min
        The normal distribution of each cell's capture probability, and its minimum.
    amplification
        `"pcr"`, or `"linear"` for `linear_fold` copies of each molecule.
    pcr_cycles, pcr_rate
        The first amplification. A gene's rate is `pcr_rate` plus its bias.
    linear_fold
        The number of copies from linear amplification.
    length_slope, length_bins, bias_limit
        A gene's bias decreases by `length_slope` per length bin. Random noise is added to it, scaled so that
        the total stays within `bias_limit`.
    gene_lengths
        Each gene's length in bases. By default they are drawn.
    length_loc, length_scale, length_min
        The log-normal distribution of drawn lengths, and their minimum.
    fragment_lengths, fragment_probs
        The minimum lengths at which a copy yields a fragment with these probabilities. Shorter genes yield none.
    second_pcr_cycles, second_pcr_rate, binomial_cycles
        Fragments go through `binomial_cycles` random cycles, and are then multiplied
        by (1 + rate)^(`second_pcr_cycles` - 1).
    depth_mean, depth_sd, depth_min
        The normal distribution of each cell's reads, and its minimum.
    output
        `"umis"` counts the molecules with a read, and `"reads"` the reads.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=50, n_genes=500, noise=tc.sim.Sequencing(capture_mean=0.1), rng=0)
    >>> round(float(adata.X.sum() / adata.layers["true_counts"].sum()), 2)
    0.1
    """

    capture_mean: float = 0.3
    capture_sd: float = 0.002
    capture_min: float = 0.0005
    amplification: Literal["pcr", "linear"] = "pcr"
    pcr_cycles: int = 16
    pcr_rate: float = 0.8
    linear_fold: int = 2000
    length_slope: float = 0.02
    length_bins: int = 20
    bias_limit: float = 0.2
    gene_lengths: Sequence[float] | None = None
    length_loc: float = 7.0
    length_scale: float = 1.2
    length_min: float = 100.0
    fragment_lengths: Sequence[float] = (100, 1000)
    fragment_probs: Sequence[float] = (0.78, 0.7)
    second_pcr_cycles: int = 10
    second_pcr_rate: float = 0.8
    binomial_cycles: int = 2
    depth_mean: float = 100_000.0
    depth_sd: float = 1500.0
    depth_min: float = 200.0
    output: Literal["umis", "reads"] = "umis"

    def __post_init__(self) -> None:
        check_fields(self, FRACTION, "capture_mean capture_min pcr_rate second_pcr_rate bias_limit")
        check_fields(self, NON_NEGATIVE, "capture_sd length_slope length_scale length_min depth_sd depth_min")
        check_fields(self, POSITIVE_INTEGER, "linear_fold length_bins second_pcr_cycles")
        check_fields(self, NON_NEGATIVE_INTEGER, "pcr_cycles binomial_cycles")
        check_fields(self, POSITIVE, "depth_mean")
        check_fields(self, FINITE, "length_loc")
        if self.gene_lengths is not None:
            object.__setattr__(self, "gene_lengths", np.ravel(self.gene_lengths))
        check_fields(self, POSITIVE, "gene_lengths fragment_lengths", allow_collections=True)
        check_fields(self, FRACTION, "fragment_probs", allow_collections=True)
        check_choice(self.amplification, ["pcr", "linear"], "amplification")
        check_choice(self.output, ["umis", "reads"], "output")
        check_choice(self.binomial_cycles, range(_MAX_BINOMIAL_CYCLES + 1), "binomial_cycles")
        lengths = np.atleast_1d(self.fragment_lengths)
        if len(lengths) != np.size(self.fragment_probs) or (np.diff(lengths) <= 0).any():
            raise ValueError(
                f"`fragment_lengths`={self.fragment_lengths} must be increasing, and "
                f"`fragment_probs`={self.fragment_probs} must have one value for each length."
            )
        max_bias = self.length_slope * (self.length_bins - 1) / 2
        if max_bias > self.bias_limit + 1e-12:
            raise ValueError(
                f"`length_slope`={self.length_slope} and `length_bins`={self.length_bins} give a bias of {max_bias:g}, "
                f"which exceeds `bias_limit`={self.bias_limit}. Lower `length_slope`."
            )


def draw_gene_lengths(noise: Sequencing, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    """Draw log-normal gene lengths, or return `noise.gene_lengths` if it is set."""
    if noise.gene_lengths is None:
        return np.maximum(np.rint(rng.lognormal(noise.length_loc, noise.length_scale, n_genes)), noise.length_min)
    if len(noise.gene_lengths) != n_genes:
        raise ValueError(
            f"`gene_lengths` has {len(noise.gene_lengths)} values for {n_genes} genes. Pass one length per gene."
        )
    return np.array(noise.gene_lengths, float)


def draw_amplification_rates(noise: Sequencing, gene_lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each gene's rate in the first PCR, which decreases with gene length."""
    n_genes = len(gene_lengths)
    bins = np.argsort(np.argsort(gene_lengths, kind="stable")) * noise.length_bins // n_genes
    center_bin = (noise.length_bins - 1) / 2
    noise_scale = max(noise.bias_limit - noise.length_slope * center_bin, 0)
    bias = noise.length_slope * (center_bin - bins) + noise_scale * np.clip(rng.normal(size=n_genes), -1, 1)
    return np.clip(noise.pcr_rate + bias, 0, 1).astype(float32)


class FragmentTables(NamedTuple):
    """The distribution of the number of fragments after the binomial cycles, for each gene length class."""

    cdfs: np.ndarray  # Length classes x copy numbers x fragment counts.
    guides: np.ndarray  # Length classes x copy numbers x slots: the index at which to start searching a CDF.
    cumulants: np.ndarray  # Length classes x 3: the mean, standard deviation and skewness term for one copy.


def build_fragment_tables(noise: Sequencing) -> FragmentTables:
    """Tabulate the fragment distribution from the probability generating function of the PCR branching process."""
    rate = noise.second_pcr_rate
    generating_function = np.polynomial.Polynomial([0, 1])
    for _ in range(noise.binomial_cycles):
        generating_function = (1 - rate) * generating_function + rate * generating_function**2

    probabilities = np.append(0, noise.fragment_probs)
    max_fragments = _N_TABULATED_COPIES * generating_function.degree()
    cdfs = np.ones((len(probabilities), _N_TABULATED_COPIES, max_fragments + 1), float32)
    cumulants = np.zeros((len(probabilities), 3), float32)
    for length_class, probability in enumerate(probabilities):
        single_copy_pmf = (1 - probability + probability * generating_function).coef
        pmf = np.ones(1)
        for n_copies in range(_N_TABULATED_COPIES):
            cdfs[length_class, n_copies, : len(pmf) - 1] = np.cumsum(pmf)[:-1]
            pmf = np.convolve(pmf, single_copy_pmf)
        support = np.arange(len(single_copy_pmf))
        mean = single_copy_pmf @ support
        deviations = support - mean
        variance = single_copy_pmf @ deviations**2
        skewness_term = single_copy_pmf @ deviations**3 / (6 * variance or 1)
        cumulants[length_class] = [mean, np.sqrt(variance), skewness_term]

    slots = np.arange(_N_GUIDE_SLOTS) / _N_GUIDE_SLOTS
    guides = np.array([[np.searchsorted(cdf, slots, "right") for cdf in table] for table in cdfs], np.uint16)
    return FragmentTables(cdfs, guides, cumulants)


class _LibraryProtocol(NamedTuple):
    """The library preparation parameters, in the form that the kernels take."""

    gene_rates: np.ndarray  # The rate of each gene in the first PCR.
    gene_length_classes: np.ndarray
    fragment_tables: FragmentTables
    initial_copies: int
    n_pcr_cycles: int
    second_pcr_fold: float
    counts_umis: bool


@kernel
def _capture_molecules(counts: np.ndarray, probability: float32, rng_key: np.uint64) -> np.ndarray:
    """Return the index into `counts` of each captured molecule of one cell."""
    n_molecules = 0
    for count in counts:
        n_molecules += int(count)
    # Marking where each gene's molecules end avoids an inner loop of unpredictable length.
    gene_ends = np.zeros(n_molecules + 1, np.uint32)
    end = 0
    for count in counts:
        end += int(count)
        gene_ends[end] += 1
    entries = np.empty(n_molecules, np.uint32)
    entry = np.uint64(0)
    n_captured = np.uint64(0)
    for molecule in range(n_molecules):
        entry += gene_ends[molecule]
        entries[n_captured] = entry
        n_captured += np.uint64(to_uniform(generate_bits(rng_key, _CAPTURE_COUNTER + molecule), 40) < probability)
    return entries[:n_captured]


@kernel
def _amplify_molecules(copy_counts: np.ndarray, rates: np.ndarray, n_cycles: int, rng_key: np.uint64) -> None:
    """Apply `n_cycles` of PCR to each molecule's `copy_counts`, in place."""
    for cycle in range(n_cycles):
        for molecule in range(len(copy_counts)):
            bits = generate_bits(rng_key, _AMPLIFY_COUNTER + cycle * _COUNTER_STRIDE + molecule)
            efficiency = rates[molecule] * (to_uniform(bits, 40) if cycle else ONE)
            copy_counts[molecule] += np.floor(copy_counts[molecule] * efficiency + to_uniform(bits, 0))


@kernel
def _draw_fragment_counts(
    copy_counts: np.ndarray, length_classes: np.ndarray, tables: FragmentTables, rng_key: np.uint64
) -> np.ndarray:
    """Draw each molecule's number of fragments after the binomial cycles."""
    cdfs, guides, cumulants = tables
    fragment_counts = np.empty_like(copy_counts)
    # The output first stores the normal scores, which are computed in a separate loop so that it vectorizes.
    for molecule in range(len(copy_counts)):
        fragment_counts[molecule] = to_normal(generate_bits(rng_key, _FRAGMENT_COUNTER + molecule))
    for molecule in range(len(copy_counts)):
        n_copies = copy_counts[molecule]
        length_class = length_classes[molecule]
        score = fragment_counts[molecule]
        if n_copies < _N_TABULATED_COPIES:
            uniform = to_uniform(generate_bits(rng_key, _FRAGMENT_COUNTER + molecule), 40)
            row = np.uint32(n_copies)
            quantile = np.uint64(guides[length_class, row, np.uint32(uniform * _N_GUIDE_SLOTS)])
            while cdfs[length_class, row, quantile] <= uniform:
                quantile += np.uint64(1)
            fragment_counts[molecule] = quantile
        else:  # The Cornish-Fisher expansion.
            normal_term = np.sqrt(n_copies) * cumulants[length_class, 1] * score
            deviation = normal_term + cumulants[length_class, 2] * (score * score - ONE)
            fragment_counts[molecule] = max(np.rint(n_copies * cumulants[length_class, 0] + deviation), float32(0))
    return fragment_counts


@inline
def _has_read(n_fragments: float32, log_miss_probability: float32, bits: np.uint64) -> float32:
    """Return 1 if at least one of a molecule's fragments is read, and 0 otherwise."""
    return float32((n_fragments > 0) & (to_uniform(bits, 40) >= exp(n_fragments * log_miss_probability)))


@kernel
def _sequence_cells(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    rng_keys: np.ndarray,
    capture_probabilities: np.ndarray,
    read_depths: np.ndarray,
    protocol: _LibraryProtocol,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the UMIs (or fragments) of each stored count, and each cell's probability that a fragment is read."""
    gene_rates = protocol.gene_rates
    gene_length_classes = protocol.gene_length_classes
    totals = np.zeros(len(data))
    read_probabilities = np.zeros(len(rng_keys))
    for cell in range(len(rng_keys)):
        start = indptr[cell]
        rng_key = rng_keys[cell]
        entries = _capture_molecules(data[start : indptr[cell + 1]], capture_probabilities[cell], rng_key)
        cell_genes = indices[start:]
        cell_totals = totals[start:]

        rates = np.empty(len(entries), float32)
        length_classes = np.empty(len(entries), np.uint8)
        for molecule in range(len(entries)):
            gene = np.uint32(cell_genes[entries[molecule]])
            rates[molecule] = gene_rates[gene]
            length_classes[molecule] = gene_length_classes[gene]
        copy_counts = np.full(len(entries), protocol.initial_copies, float32)
        _amplify_molecules(copy_counts, rates, protocol.n_pcr_cycles, rng_key)

        values = _draw_fragment_counts(copy_counts, length_classes, protocol.fragment_tables, rng_key)
        n_fragments = 0.0
        for molecule in range(len(values)):
            values[molecule] = np.rint(values[molecule] * float32(protocol.second_pcr_fold))
            n_fragments += values[molecule]
        read_probabilities[cell] = read_depths[cell] / max(n_fragments, read_depths[cell], 1.0)

        if protocol.counts_umis:
            log_miss_probability = float32(math.log1p(-min(read_probabilities[cell], 1 - 1e-15)))
            for molecule in range(len(values)):
                bits = generate_bits(rng_key, _READ_COUNTER + molecule)
                values[molecule] = _has_read(values[molecule], log_miss_probability, bits)
        for molecule in range(len(values)):
            cell_totals[entries[molecule]] += values[molecule]
    return totals, read_probabilities


class SequencingSampler:
    """A sampler that applies `Sequencing` noise to one set of genes."""

    def __init__(self, noise: Sequencing, cells: Cells, gene_lengths: np.ndarray, rng: np.random.Generator) -> None:
        max_library_size = cells.library_sizes.max()
        if max_library_size > _MAX_MOLECULES:
            raise ValueError(
                f"`Sequencing` supports at most {_MAX_MOLECULES:g} molecules per cell, but the largest library size is "
                f"{max_library_size:.3g}. Lower `library_loc`."
            )
        is_pcr = noise.amplification == "pcr"
        initial_copies = 1 if is_pcr else noise.linear_fold
        n_pcr_cycles = noise.pcr_cycles if is_pcr else 0
        log_fold = (noise.second_pcr_cycles - 1) * math.log1p(noise.second_pcr_rate)
        log_copies = math.log(initial_copies) + n_pcr_cycles * math.log(1.5) + noise.binomial_cycles * math.log(2)
        if math.log(max(max_library_size, 1)) + log_copies + log_fold > math.log(_MAX_FRAGMENTS):
            raise ValueError(
                f"`pcr_cycles`={noise.pcr_cycles}, `linear_fold`={noise.linear_fold} and "
                f"`second_pcr_cycles`={noise.second_pcr_cycles} give more than {_MAX_FRAGMENTS:g} fragments per cell. "
                "Lower one of them."
            )
        length_classes = np.searchsorted(np.atleast_1d(noise.fragment_lengths), gene_lengths, "right")
        self.noise = noise
        self._protocol = _LibraryProtocol(
            gene_rates=draw_amplification_rates(noise, gene_lengths, rng),
            gene_length_classes=length_classes.astype(np.uint8),
            fragment_tables=build_fragment_tables(noise),
            initial_copies=initial_copies,
            n_pcr_cycles=n_pcr_cycles,
            second_pcr_fold=math.exp(log_fold),
            counts_umis=noise.output == "umis",
        )

    def apply(self, counts: sparse.csr_array, cells: Cells, rng_keys: np.ndarray) -> sparse.csr_array:
        """Return the UMI or read counts of a block of cells."""
        noise = self.noise
        capture_scores, depth_scores = draw_normals(rng_keys, 2).T.astype(float)
        capture_probabilities = np.maximum(noise.capture_mean + noise.capture_sd * capture_scores, noise.capture_min)
        read_depths = np.maximum(noise.depth_mean + noise.depth_sd * depth_scores, noise.depth_min)
        totals, read_probabilities = _sequence_cells(
            counts.data,
            counts.indices,
            counts.indptr,
            rng_keys,
            capture_probabilities.astype(float32),
            read_depths,
            self._protocol,
        )
        if noise.output == "reads":
            # A sum of binomials with the same probability is binomial, so one draw per gene suffices.
            cell_views = np.split(totals, counts.indptr[1:-1])
            for rng_key, probability, fragments in zip(rng_keys, read_probabilities, cell_views, strict=True):
                fragments[:] = np.random.default_rng(rng_key).binomial(fragments.astype(np.int64), probability)
        observed = sparse.csr_array((totals.astype(float32), counts.indices.copy(), counts.indptr.copy()), counts.shape)
        observed.eliminate_zeros()
        return observed.copy()
