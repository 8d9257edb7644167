"""Direct sampling of a twin's pseudobulks, using that a sum over cells is nearly negative binomial."""

import copy
from typing import Self

import numpy as np

from truecounts._simulation.samples import DonorModel
from truecounts._stats import select_evenly_spaced

from .reference_data import compute_pooled_median
from .twin_model import TwinModel

_N_MOMENT_CELLS = 100  # The reference cells of each group from which the moments are computed.


class PseudobulkSampler:
    """A sampler of pseudobulks that pool the cells of selected groups.

    Parameters
    ----------
    twin
        The fitted parameters.
    donor_model
        The variation between samples.
    group_sizes
        Array of shape `(n_groups,)`: the number of reference cells in each of the twin's groups.
    groups
        The indices of the groups to pool.

    Attributes
    ----------
    median_depth
        The median library size over all of the twin's groups.
    group_means
        Array of shape `(len(groups), n_genes)`: the mean count per cell.
    gene_means
        Array of shape `(n_genes,)`: the mean count per cell over the pooled groups.
    """

    def __init__(self, twin: TwinModel, donor_model: DonorModel, group_sizes: np.ndarray, groups: np.ndarray) -> None:
        self._donor_model = donor_model
        self._proportions = group_sizes / group_sizes.sum()
        self._groups = groups
        library_sizes = [
            np.exp(twin.compute_log_library_sizes(group, log_depths))
            for group, log_depths in enumerate(twin.log_depths)
        ]
        self.median_depth = float(compute_pooled_median(library_sizes, group_sizes))

        means, mean_squares = np.stack([_compute_mean_moments(twin, group) for group in groups], axis=1)
        self.group_means = means.astype(np.float32)
        self.gene_means = self._proportions[groups] @ self.group_means / self._proportions[groups].sum()
        # The dispersion of a sum of n cells is this value divided by n.
        self._dispersions = (twin.dispersions[groups] * mean_squares / (means**2 + 1e-60)).astype(np.float32)

    def replace_donor_model(self, donor_model: DonorModel) -> Self:
        """Return a sampler with another variation between samples, without computing the moments again."""
        sampler = copy.copy(self)
        sampler._donor_model = donor_model
        return sampler

    def compute_fano_factors(self, depth: float) -> np.ndarray:
        """Return each gene's variance over its mean among cells of this `depth`, averaged over the pooled groups."""
        totals = self._proportions[self._groups, None] * self.group_means + 1e-30
        excess = self._dispersions * self.group_means * depth / self.median_depth
        return 1 + np.average(excess, axis=0, weights=totals)

    def draw_counts(
        self, donor_codes: np.ndarray, fold_changes: np.ndarray, n_cells: int, depth: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the pseudobulks of one study, with shape `(n_samples, n_genes)`.

        Parameters
        ----------
        donor_codes
            Array of shape `(n_samples,)`: each sample's donor.
        fold_changes
            Array of shape `(n_samples, n_genes)`: the factors on the means.
        n_cells
            The number of cells per sample, over all of the twin's groups.
        depth
            The median library size of a cell.
        rng
            The generator for the sample effects and the counts.
        """
        abundances = self._proportions * self._donor_model.draw_abundances(donor_codes, rng)
        cell_counts = rng.multinomial(n_cells, abundances / abundances.sum(axis=1, keepdims=True))
        cell_counts = cell_counts[:, self._groups, None].astype(np.float32)
        sample_effects = self._donor_model.draw_effects(donor_codes, rng, self._groups)
        group_totals = cell_counts * self.group_means * np.exp(sample_effects)  # Samples x groups x genes.

        means = group_totals.sum(axis=1) + np.float32(1e-20)
        group_dispersions = (group_totals / means[:, None]) ** 2 * self._dispersions / np.maximum(cell_counts, 1)
        dispersions = group_dispersions.sum(axis=1) + np.float32(1e-6)
        depth_factors = depth / self.median_depth * rng.lognormal(0, self._donor_model.depth_std, (len(donor_codes), 1))
        means *= fold_changes * depth_factors.astype(np.float32)
        return rng.poisson(means * dispersions * rng.standard_gamma(1 / dispersions, dtype=np.float32))


def _compute_mean_moments(twin: TwinModel, group: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the average over a group's cells of each gene's expected count, and of its square."""
    log_depths = twin.log_depths[group]
    cells = select_evenly_spaced(np.argsort(log_depths), _N_MOMENT_CELLS)
    slope_terms = np.outer(log_depths[cells] - log_depths.mean(), twin.slopes[group])
    trend_terms = sum(trend.bases[group][cells] @ trend.effects[group] for trend in twin.trends)
    means = np.exp(twin.intercepts[group] + log_depths[cells, None] + slope_terms + trend_terms)
    return means.mean(axis=0), (means**2).mean(axis=0)
