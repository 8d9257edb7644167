"""Biological replicates: the variation between samples, and the assignment of cells to them."""

import math
from dataclasses import dataclass

import numpy as np

from truecounts._io.archive import register_kind
from truecounts._stats import normalize_rows
from truecounts._utils import derive_rng
from truecounts._utils.validation import FRACTION, Range, apportion_counts, check_fields

_N_SHARED_AXES = 3
_N_SCALING_ITERATIONS = 30


@register_kind("Variation", keys=["genes", "shared", "across_groups", "depth", "composition", "donor"])
@dataclass(frozen=True)
class Variation:
    """The variation between samples, for when it is not estimated. The defaults suit a well-run study of human blood.

    Parameters
    ----------
    genes
        The median gene's standard deviation between samples, in natural logarithms. It varies from gene to gene.
    shared
        The fraction of that variance which lies along three axes that all genes share.
    across_groups
        The fraction of the remainder that all cell types of a sample have in common.
    depth, composition
        The standard deviations of a sample's log depth, and of the log abundance of each cell type.
    donor
        The fraction of the genes' and the composition's variance that a donor's samples have in common, in a paired
        design.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=60, n_genes=100, n_samples=3, variation=tc.sim.Variation(genes=0.4), rng=0)
    >>> adata.obs["sample"].value_counts().tolist()
    [20, 20, 20]
    """

    genes: float = 0.25
    shared: float = 0.2
    across_groups: float = 0.5
    depth: float = 0.2
    composition: float = 0.3
    donor: float = 0.5

    def __post_init__(self) -> None:
        check_fields(self, Range("a number from 0 to 5", lambda value: 0 <= value <= 5), "genes depth composition")
        check_fields(self, FRACTION, "shared across_groups donor")

    def donors(self, n_groups: int, n_genes: int, rng: np.random.Generator) -> "DonorModel":
        """Return a per-gene model of this variation, with a random standard deviation and loadings for each gene."""
        gene_stds = self.genes * rng.lognormal(0, 0.3, n_genes)
        directions = normalize_rows(rng.normal(size=(n_genes, _N_SHARED_AXES))).T
        return DonorModel(
            gene_stds=np.tile(gene_stds, (n_groups, 1)),
            loadings=np.tile(math.sqrt(self.shared) * directions[:, None], (1, n_groups, 1)),
            group_correlations=np.full(n_genes, self.across_groups),
            depth_std=self.depth,
            composition_std=self.composition,
            donor_correlation=self.donor,
        )


@register_kind(
    "Donors",
    keys=["spreads", "loadings", "across_groups", "depth", "composition", "donor"],
    field_names={
        "spreads": "gene_stds",
        "across_groups": "group_correlations",
        "depth": "depth_std",
        "composition": "composition_std",
        "donor": "donor_correlation",
    },
)
@dataclass(frozen=True)
class DonorModel:
    """The per-gene form of `Variation`, from which the effects of new samples are drawn."""

    gene_stds: np.ndarray  # Groups x genes: the standard deviation of the log mean between samples.
    loadings: np.ndarray  # Shared axes x groups x genes, for effects standardized to unit variance.
    group_correlations: np.ndarray  # For each gene, the correlation between groups of the part outside those axes.
    depth_std: float
    composition_std: float
    donor_correlation: float  # Between the samples of one donor.

    def _draw_normals(self, donor_codes: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Draw standard normals of shape `(n_samples, *shape)` that are correlated within each donor."""
        n_donors = donor_codes.max() + 1
        sample_scores = rng.standard_normal((len(donor_codes), *shape), np.float32)
        if n_donors == len(donor_codes):
            return sample_scores
        donor_scores = rng.standard_normal((n_donors, *shape), np.float32)[donor_codes]
        return math.sqrt(1 - self.donor_correlation) * sample_scores + math.sqrt(self.donor_correlation) * donor_scores

    def draw_effects(
        self, donor_codes: np.ndarray, rng: np.random.Generator, groups: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Draw log fold changes of shape `(n_samples, n_groups, n_genes)` whose exponentials have mean 1.

        `donor_codes` contains each sample's donor, and `groups` selects the groups to draw.
        """
        stds = np.asarray(self.gene_stds[groups], np.float32)
        loadings = np.asarray(self.loadings[:, groups], np.float32)
        correlations = np.asarray(self.group_correlations, np.float32)
        n_groups, n_genes = stds.shape

        gene_scores = self._draw_normals(donor_codes, (1, n_genes), rng)
        if n_groups > 1:
            group_scores = self._draw_normals(donor_codes, (n_groups, n_genes), rng)
            gene_scores = np.sqrt(correlations) * gene_scores + np.sqrt(1 - correlations) * group_scores
        shared_scores = np.tensordot(self._draw_normals(donor_codes, (len(loadings),), rng), loadings, 1)
        residual_stds = np.sqrt(np.maximum(1 - (loadings**2).sum(axis=0), 0))
        return stds * (shared_scores + gene_scores * residual_stds - stds / 2)

    def draw_abundances(self, donor_codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw factors on the group proportions, with shape `(n_samples, n_groups)`."""
        scores = self._draw_normals(donor_codes, (len(self.gene_stds),), rng)
        return np.exp(self.composition_std * scores.astype(float))


def draw_donor_model(variation: Variation, n_groups: int, n_genes: int, seed: int) -> DonorModel:
    """Return the per-gene model of a user-specified `variation` for this `seed`."""
    return variation.donors(n_groups, n_genes, derive_rng(seed, "variation"))


def make_sample_design(n_samples: int, n_conditions: int, *, paired: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's condition code and donor code, for `n_samples` samples per condition."""
    samples = np.arange(n_samples * n_conditions)
    condition_codes = samples // n_samples
    donor_codes = samples % n_samples if paired else samples
    return condition_codes, donor_codes


def scale_to_margins(table: np.ndarray, row_sums: np.ndarray, column_sums: np.ndarray, *, n_iter: int) -> np.ndarray:
    """Scale the rows and columns of `table` by iterative proportional fitting, which preserves its odds ratios.

    The result has exactly `column_sums`. Its row sums are proportional to `row_sums` as far as its zeros allow.
    """
    for _ in range(n_iter):
        table = table * (row_sums / (table.sum(axis=1) + 1e-30))[:, None]
        table = table * column_sums / (table.sum(axis=0) + 1e-30)
    return table


def assign_cells(
    weights: np.ndarray, target_sizes: np.ndarray, group_codes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Assign each cell to a sample (or batch), by iterative proportional fitting of the samples x groups table.

    Parameters
    ----------
    weights
        Array of shape `(n_samples, n_groups)`: the initial table.
    target_sizes
        Array of shape `(n_samples,)`: the relative sizes of the samples.
    group_codes
        Array of shape `(n_cells,)`: each cell's group.
    rng
        The generator that shuffles the assignments within each group.
    """
    group_sizes = np.bincount(group_codes, minlength=weights.shape[1])
    unassigned_groups = np.flatnonzero((weights.sum(axis=0) == 0) & (group_sizes > 0))
    if len(unassigned_groups):
        raise ValueError(
            f"`batches` has a weight of 0 in every batch for the groups at indices {unassigned_groups.tolist()}. "
            "Give each group a positive weight in at least one batch."
        )
    weights = scale_to_margins(weights, target_sizes, group_sizes, n_iter=_N_SCALING_ITERATIONS)

    sample_codes = np.empty(len(group_codes), int)
    remainders = np.zeros(len(weights))  # Rounding errors carry over to the next group.
    for group in np.flatnonzero(group_sizes):
        expected_counts = np.maximum(weights[:, group] + remainders, 0) * (weights[:, group] > 0) + 1e-12
        cell_counts = apportion_counts(group_sizes[group], expected_counts)
        remainders += weights[:, group] - cell_counts
        sample_codes[group_codes == group] = rng.permutation(np.repeat(np.arange(len(weights)), cell_counts))
    return sample_codes
