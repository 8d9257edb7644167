"""Train/test splits of a count matrix, with noise genes as negative controls."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from truecounts._stats import compute_size_factors, count_detections, select_top_k, sum_rows
from truecounts._stats.negative_binomial import estimate_moment_dispersions

_MASKED_FRACTION = 0.1  # Enough entries to score, and too few to change an imputer's fit.
_MIN_DETECTIONS = 3  # Some imputers fail on genes that are detected in fewer cells.
_MIN_CELLS = 30
_MIN_GENES = 20
# Within these limits there is one noise gene per ten scored genes, so that they barely affect the fit.
_MIN_NOISE_GENES = 30
_MAX_NOISE_GENES = 300
_MIN_NOISE_DISPERSION = 0.1
_MAX_NOISE_DISPERSION = 3.0
_MIN_TEMPLATE_DETECTION_RATE = 0.05
_MAX_COUNTS_PER_MOLECULE = 3.0  # The ratio is about 1 for UMI counts, and far above 3 for amplified reads.


@dataclass(frozen=True)
class Split:
    """The input of every imputer, and the target that its result is scored against."""

    training: sparse.csr_array  # Shape `(n_cells, n_genes + n_noise_genes)`. The noise genes are the last columns.
    target: sparse.csr_array  # Shape `(n_cells, n_genes)`.
    cells: np.ndarray  # The indices of the retained rows.
    genes: np.ndarray  # The indices of the retained columns, in increasing order.

    @property
    def n_noise_genes(self) -> int:
        """The number of appended noise genes."""
        return self.training.shape[1] - len(self.genes)

    @cached_property
    def training_without_noise(self) -> sparse.csr_array:
        """The training counts without the noise genes."""
        return self.training[:, : len(self.genes)]

    @cached_property
    def size_factors(self) -> np.ndarray:
        """Each cell's total training count, divided by the median."""
        return compute_size_factors(sum_rows(self.training))


def _select_scored_genes(counts: sparse.csr_array, max_genes: int) -> np.ndarray:
    n_detections = count_detections(counts)
    return np.intersect1d(select_top_k(n_detections, max_genes), np.flatnonzero(n_detections >= _MIN_DETECTIONS))


def is_umi_data(counts: sparse.csr_array, max_genes: int) -> bool:
    """Return whether the mean counts of the rarest scored genes match the number of molecules that is detected."""
    counts = counts[:, _select_scored_genes(counts, max_genes)]
    detection_rates = counts.count_nonzero(axis=0) / counts.shape[0]
    is_informative = (detection_rates > 0) & (detection_rates < 1)
    if not is_informative.any():
        return False
    is_rare = is_informative & (detection_rates <= np.quantile(detection_rates[is_informative], 0.25))
    mean_molecules = -np.log1p(-detection_rates[is_rare])  # The Poisson mean that gives this detection rate.
    return bool(np.median(counts.mean(axis=0)[is_rare] / mean_molecules) <= _MAX_COUNTS_PER_MOLECULE)


def _replace_values(counts: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a float32 copy of `counts` that stores `values`, without explicit zeros."""
    result = sparse.csr_array((values, counts.indices, counts.indptr), counts.shape, np.float32, copy=True)
    result.eliminate_zeros()
    return result


def split_molecules(counts: sparse.csr_array, rng: np.random.Generator) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return training and target counts by binomial thinning, which splits a Poisson count into independent halves."""
    training = _replace_values(counts, rng.binomial(counts.data.astype(np.int64), 0.5))
    return training, counts - training


def mask_entries(counts: sparse.csr_array, rng: np.random.Generator) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return training counts in which random nonzero entries are set to zero, and `counts` as the target."""
    is_retained = rng.random(counts.nnz) >= _MASKED_FRACTION
    return _replace_values(counts, counts.data * is_retained), counts


def build_split(
    training: sparse.csr_array, target: sparse.csr_array, max_genes: int, rng: np.random.Generator
) -> Split:
    """Keep the most frequently detected genes and the nonempty cells, and append noise genes.

    Parameters
    ----------
    training, target
        The imputers' input and the values to predict, both of shape `(n_cells, n_genes)`.
    max_genes
        The maximum number of genes to keep.
    rng
        Draws the noise genes.
    """
    genes = _select_scored_genes(training, max_genes)
    training = training[:, genes]
    cells = np.flatnonzero(training.count_nonzero(axis=1))
    if len(cells) < _MIN_CELLS or len(genes) < _MIN_GENES:
        raise ValueError(
            f"The benchmark needs at least {_MIN_CELLS} nonempty cells, and {_MIN_GENES} genes that are detected in "
            f"{_MIN_DETECTIONS} or more cells, but its training counts have {len(cells)} cells and {len(genes)} genes. "
            "Pass a larger `adata`, or raise `max_cells` or `max_genes`."
        )
    training = training[cells]
    n_noise_genes = int(np.clip(len(genes) // 10, _MIN_NOISE_GENES, _MAX_NOISE_GENES))
    noise_counts = sparse.csr_array(simulate_noise_genes(training, n_noise_genes, rng))
    training = sparse.hstack([training, noise_counts], "csr", np.float32)
    return Split(training, target[cells][:, genes], cells, genes)


def simulate_noise_genes(counts: sparse.csr_array, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    """Return negative binomial counts of shape `(n_cells, n_genes)` whose means depend only on each cell's depth.

    Each gene has the mean of a random template gene of `counts`, and all have the templates' median dispersion.
    """
    detection_rates = counts.count_nonzero(axis=0) / counts.shape[0]
    min_detection_rate = min(_MIN_TEMPLATE_DETECTION_RATE, np.quantile(detection_rates, 0.9))
    template_genes = rng.choice(np.flatnonzero(detection_rates >= min_detection_rate), n_genes)
    templates = counts[:, template_genes].toarray().astype(np.float64)
    depth = counts.sum(axis=1).astype(np.float64)
    means = np.outer(depth / depth.sum(), templates.sum(axis=0))
    dispersions, _ = estimate_moment_dispersions((templates - means) ** 2 - means, means, 1, n_iter=1)
    dispersion = np.clip(np.median(dispersions), _MIN_NOISE_DISPERSION, _MAX_NOISE_DISPERSION)
    return rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape))
