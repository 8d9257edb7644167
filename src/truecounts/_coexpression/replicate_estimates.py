"""Each replicate's unshrunk latent correlations, for pairs of genes and for modules."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from truecounts._stats import make_indicator_matrix

from .latent import LatentSums, pool_dispersions

# A replicate with this many degrees of freedom has half the weight of a large one.
_HALF_WEIGHT_DEGREES_OF_FREEDOM = 100
# A lower bound on the sandwich variance, as a fraction of the permutation variance. Without it, two rare genes that
# are never detected together would have almost no variance.
_MIN_SANDWICH_FRACTION = 0.8
_MIN_SLOPE = 1e-6  # A replicate with a smaller slope has no information on a correlation.
_ALL_GENES = slice(None)


class ReplicateEstimate(NamedTuple):
    """One replicate's estimate for each hypothesis."""

    values: np.ndarray
    weights: np.ndarray  # Zero where the replicate has no information.
    variances: np.ndarray  # From the sampling of cells.


class ConditionEstimates(NamedTuple):
    """The estimates of one condition's replicates. The arrays have an element for each hypothesis."""

    replicates: Iterable[ReplicateEstimate]  # It can be iterated only once.
    relative_variances: np.ndarray  # What the errors of the dispersions add to the variance between replicates.
    cumulants: tuple[np.ndarray, np.ndarray] | None = None  # The third and fourth, if there is a single replicate.


def _compute_replicate_weight(replicate: LatentSums) -> np.float32:
    degrees_of_freedom = replicate.degrees_of_freedom
    return np.float32(degrees_of_freedom / (degrees_of_freedom + _HALF_WEIGHT_DEGREES_OF_FREEDOM))


def _compute_slopes(replicate: LatentSums, dispersions: np.ndarray) -> np.ndarray:
    """Return the sums of residual products, genes x genes, that are expected at a correlation of 1."""
    slope_factors = replicate.compute_slope_factors(dispersions)
    return slope_factors.T @ slope_factors


def _compute_model_slopes(replicates: Sequence[LatentSums], dispersions: np.ndarray) -> np.ndarray:
    """Return the total of the replicates' slopes, if the counts are negative binomial with these dispersions."""
    slope_factors = np.vstack([replicate.compute_model_slope_factors(dispersions) for replicate in replicates])
    return slope_factors.T @ slope_factors


def _invert_slopes(slopes: np.ndarray) -> np.ndarray:
    return np.divide(1, slopes, out=np.zeros_like(slopes), where=slopes > _MIN_SLOPE)


class PairHypotheses:
    """One hypothesis for each pair of genes."""

    def __init__(self, gene_names: pd.Index) -> None:
        n_genes = len(gene_names)
        first_genes, second_genes = np.triu_indices(n_genes, 1)
        self._flat_indices = first_genes * n_genes + second_genes
        names = pd.Categorical(gene_names)
        self.label_columns = {"gene1": names[first_genes], "gene2": names[second_genes]}

    def _take_pairs(self, matrix: np.ndarray) -> np.ndarray:
        """Return the entries above the diagonal of a genes x genes matrix."""
        return np.take(matrix, self._flat_indices)

    def _estimate_replicate(self, replicate: LatentSums, dispersions: np.ndarray) -> ReplicateEstimate:
        products = replicate.products
        variances = products.compute_variances(_ALL_GENES, _ALL_GENES)
        if products.squared_product_sums is not None:
            sandwich_variances = products.squared_product_sums - products.sums**2 / replicate.degrees_of_freedom
            variances = np.maximum(_MIN_SANDWICH_FRACTION * variances, sandwich_variances)
        inverse_slopes = _invert_slopes(self._take_pairs(_compute_slopes(replicate, dispersions)))
        return ReplicateEstimate(
            values=self._take_pairs(replicate.compute_corrected_sums(_ALL_GENES, _ALL_GENES)) * inverse_slopes,
            weights=(inverse_slopes > 0) * _compute_replicate_weight(replicate),
            variances=self._take_pairs(variances) * inverse_slopes**2,
        )

    def _compute_cumulants(self, replicate: LatentSums, dispersions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the third and fourth cumulants of the estimates under permutation."""
        slopes = self._take_pairs(_compute_slopes(replicate, dispersions)).astype(float)
        _, third, fourth = replicate.products.cumulant_factors
        return self._take_pairs(third.T @ third) / slopes**3, self._take_pairs(fourth.T @ fourth) / slopes**4

    def _estimate_condition(self, replicates: Sequence[LatentSums]) -> ConditionEstimates:
        """Return the estimates with the condition's pooled dispersions, because each replicate's are too imprecise."""
        dispersions, errors = pool_dispersions(replicates)
        # The error of a dispersion is correlated with the errors of the covariances. They cancel increasingly as the
        # reliability, the fraction of the gene's variance beyond Poisson noise, grows.
        information = sum((replicate.attenuations**2).sum(axis=0) for replicate in replicates)
        reliabilities = dispersions * information / sum(replicate.degrees_of_freedom for replicate in replicates)
        gene_variances = ((errors / dispersions) ** 2 / 4).clip(max=1) * (1 - 4 * reliabilities).clip(min=0)
        gene_variances = gene_variances.astype(np.float32)
        return ConditionEstimates(
            replicates=(self._estimate_replicate(replicate, dispersions) for replicate in replicates),
            relative_variances=self._take_pairs(gene_variances[:, None] + gene_variances),
            cumulants=self._compute_cumulants(replicates[0], dispersions) if len(replicates) == 1 else None,
        )

    def estimate_conditions(self, conditions: Sequence[Sequence[LatentSums]]) -> list[ConditionEstimates]:
        """Return the estimates of each condition, given the sums of its replicates."""
        return [self._estimate_condition(replicates) for replicates in conditions]


class ModuleHypotheses:
    """One hypothesis for each module, given each gene's module.

    A module's correlation is the weighted sum of its pairs' covariances, over that of the products of their standard
    deviations. Two things would make that ratio depend on depth: weights that follow each condition's precision, and
    square roots of imprecise dispersions. So both conditions use the same weights, and the denominator is linearized
    around the dispersions of the other replicates. The expectations of both sums are then unchanged by thinning.
    """

    def __init__(self, gene_modules: pd.Series) -> None:
        modules = pd.Categorical(gene_modules).remove_unused_categories()
        self._indicators = make_indicator_matrix(modules.codes).toarray()
        self.label_columns = {"module": modules.categories, "n_genes": np.bincount(modules.codes)}

    def _sum_pairs(self, matrix: np.ndarray) -> np.ndarray:
        """Return the sums of a genes x genes matrix over the pairs within each module, in both orders."""
        block_sums = np.vecdot(self._indicators.T, self._indicators.T @ matrix)
        return block_sums - np.diag(matrix) @ self._indicators

    def _sum_replicate(self, replicate: LatentSums, dispersions: np.ndarray, pair_weights: np.ndarray) -> np.ndarray:
        """Return each module's numerator, its denominator, and the variance of the numerator under permutation."""
        inverse_slopes = _invert_slopes(_compute_slopes(replicate, dispersions))
        pair_weights = pair_weights * (inverse_slopes > 0)
        sum_weights = pair_weights * inverse_slopes
        sums = [
            self._sum_pairs(sum_weights * replicate.compute_corrected_sums(_ALL_GENES, _ALL_GENES)),
            # To first order, √(a b) = (a + b) / 2 for a pair's two relative dispersions.
            self._sum_pairs(pair_weights * (replicate.dispersions / dispersions)),
            2 * self._sum_pairs(sum_weights**2 * replicate.products.compute_variances(_ALL_GENES, _ALL_GENES)),
        ]
        return np.array(sums)

    def _sum_conditions(self, conditions: Sequence[Sequence[LatentSums]]) -> list[np.ndarray]:
        """Return for each condition the results of `_sum_replicate`, with shape `(3, n_replicates, n_modules)`."""
        sums: list[list[np.ndarray]] = [[] for _ in conditions]
        for index in range(max(map(len, conditions))):
            # Both conditions omit one replicate, so that its weights are independent of it and equally precise.
            others = [other for replicates in conditions for other in (*replicates[:index], *replicates[index + 1 :])]
            dispersions, _ = pool_dispersions(others)
            # A slope is proportional to a precision, and the variances of the two conditions add.
            slopes = np.array([_compute_model_slopes(replicates, dispersions) for replicates in conditions])
            pair_weights = 1 / (1 / slopes).sum(axis=0)
            for condition_sums, replicates in zip(sums, conditions, strict=True):
                if index < len(replicates):
                    condition_sums.append(self._sum_replicate(replicates[index], dispersions, pair_weights))
        return [np.stack(condition_sums, axis=1) for condition_sums in sums]

    def estimate_conditions(self, conditions: Sequence[Sequence[LatentSums]]) -> list[ConditionEstimates]:
        """Return the estimates of each condition, given the sums of its replicates.

        They are the ratio estimator, linearized at the null hypothesis as in Fieller's test, so that their variance
        includes that of the denominator.
        """
        sums = self._sum_conditions(conditions)
        all_numerators, all_denominators, all_variances = np.concatenate(sums, axis=1)
        precisions = np.divide(1, all_variances, out=np.zeros_like(all_variances), where=all_variances > 0)
        null_ratios = (precisions * all_numerators).sum(axis=0) / (precisions * all_denominators).sum(axis=0)
        estimates = []
        for replicates, (numerators, denominators, variances) in zip(conditions, sums, strict=True):
            weights = (variances > 0) * np.array([[_compute_replicate_weight(replicate)] for replicate in replicates])
            mean_denominators = (weights * denominators).sum(axis=0) / weights.sum(axis=0)
            mean_denominators[mean_denominators <= 0] = np.nan  # There is no variance beyond Poisson noise.
            values = null_ratios + (numerators - null_ratios * denominators) / mean_denominators
            replicate_estimates = map(ReplicateEstimate, values, weights, variances / mean_denominators**2)
            estimates.append(ConditionEstimates(replicate_estimates, np.zeros(len(null_ratios))))
        return estimates


Hypotheses = PairHypotheses | ModuleHypotheses
