"""`CountModel`, which is fitted to a sample of cells and predicts the expression of any block of cells."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._io.annotations import Covariates
from truecounts._io.count_matrix import CountMatrix
from truecounts._stats import assign_stored_entries, log_normalize, sample_stratified, sum_rows, take_columns
from truecounts._utils import limit_blas_threads

from .corrections import apply_thresholds, fit_corrections
from .dispersion import INITIAL_DISPERSION_INDEX
from .dropout_test import detect_dropout, detect_mean_mechanism
from .factors import find_factors, find_population_axes
from .likelihood import (
    NO_OFFSETS,
    Likelihood,
    Offsets,
    Parameters,
    compute_finite_log,
    initialize_design,
    make_cell_parameters,
)
from .newton import TOLERANCE
from .optimizer import Encoder, Optimizer
from .posterior import estimate_nonzero_rates, fill_zero_estimates
from .tables import DISPERSIONS, LOG_MEANS, N_DISPERSIONS

SAMPLE_CELLS = 10_000
# A combination of a group and covariate labels is a population if it has this many cells, and 1/200 of all cells.
_MIN_POPULATION_SIZE = 20
_MAX_SPLIT_POPULATIONS = 200
_MAX_DROPOUT_GROUPS = 16  # The smallest populations have the last one in common.
_MIN_INFORMATIVE_GENES = 2000
_INFORMATIVE_ENTRIES = 8_000_000  # With few cells, more genes are both affordable and necessary.
_COARSE_TOLERANCE = 20 * TOLERANCE  # Sufficient for finding structure in the residuals.
_MAX_NUISANCE_SHIFT = 0.1  # On the log scale. A larger shift is a true difference in library composition.
_MAX_DEPTH_RATIO = 4  # In a cell that is deeper still, a zero is stronger evidence of low expression.


class CellEmbedding(NamedTuple):
    """The values of each cell that `CountModel.predict` needs."""

    coordinates: np.ndarray  # The design matrix. See `Parameters`.
    dropout_indices: np.ndarray  # Rows of `CountModel.dropout_parameters`.
    offset_rows: np.ndarray  # Rows of `CountModel.offsets`, of shape (n_cells, n_variables).

    @property
    def populations(self) -> np.ndarray:
        """Each cell's population, which is the first categorical variable."""
        return self.offset_rows[:, 0]

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys, in the order of the fields."""
        return {"terms": self.coordinates, "curve": self.dropout_indices, "labels": self.offset_rows}

    @classmethod
    def from_dict(cls, arrays: Mapping[str, np.ndarray]) -> "CellEmbedding":
        """Read the arrays that `to_dict` wrote."""
        return cls(coordinates=arrays["terms"], dropout_indices=arrays["curve"], offset_rows=arrays["labels"])


def _make_empty_array() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True)
class CountModel:
    """A fitted count model. It contains no array with a row for each cell, so it is cheap to send to dask workers.

    A population is one of the user's groups, or the part of one that has the same categorical covariates.

    Attributes
    ----------
    genes
        The genes' coefficients, upper bounds and dispersion indices.
    is_flat
        Whether each gene has no loadings.
    log_mean_variances
        The average posterior variance of each gene's log means.
    thresholds
        The value of log(mean / depth) below which each gene's log mean decreases faster.
    offsets
        Shape `(n_labels, n_genes)`: the effects of the populations, followed by those of the categorical covariates.
    dropout_parameters
        Shape `(n_dropout_groups, 3)`: the intercept, slope and mechanism of the dropout logit.
    has_dropout
        Whether dropout was detected, in which case depth is fitted instead of being the total count.
    median_log_depth
        The median over the sampled cells.
    rank
        The number of latent factors.
    batch_effects
        The log effects that denoising removes, with the shape of `offsets`, or None.
    n_iter, converged
        The outcome of the optimization.
    population_axes, population_dropout_indices, population_sizes, population_groups
        Each population's coordinates, row of `dropout_parameters`, number of cells and group.
    loading_variances
        The average posterior variance of the loadings on each factor.
    informative_genes, informative_encoder
        The genes on which the factors were fitted, and the encoder for them. They are not stored.
    """

    genes: Parameters
    is_flat: np.ndarray
    log_mean_variances: np.ndarray
    thresholds: np.ndarray
    offsets: np.ndarray
    dropout_parameters: np.ndarray
    has_dropout: bool
    median_log_depth: float
    rank: int
    batch_effects: np.ndarray | None = None
    # A model that can only predict lacks the remaining attributes.
    n_iter: int = 0
    converged: bool = True
    population_axes: np.ndarray = field(default_factory=_make_empty_array)
    population_dropout_indices: np.ndarray = field(default_factory=_make_empty_array)
    population_sizes: np.ndarray = field(default_factory=_make_empty_array)
    population_groups: np.ndarray = field(default_factory=_make_empty_array)
    loading_variances: np.ndarray = field(default_factory=_make_empty_array)
    informative_genes: np.ndarray | None = None
    informative_encoder: Encoder | None = None

    @classmethod
    @limit_blas_threads()
    def fit(
        cls, counts: CountMatrix, groups: np.ndarray, covariates: Covariates, rng: np.random.Generator
    ) -> tuple["CountModel", CellEmbedding]:
        """Fit the model to a stratified sample of at most `SAMPLE_CELLS` cells, and embed all cells.

        Parameters
        ----------
        counts
            Shape `(n_cells, n_genes)`.
        groups
            Each cell's integer label, such as its cell type.
        covariates
            The variables whose effects are modeled.
        rng
            The generator for all samples and permutations.

        Returns
        -------
        The model, and the embedding of all cells. The caller must check `converged`.
        """
        # Sample the cells, stratified so that rare populations are represented.
        is_nonempty = counts.depth > 0
        populations = _reindex_labels(_split_groups(groups, covariates.categorical), is_nonempty)
        sample = sample_stratified(np.where(is_nonempty, populations, -1), SAMPLE_CELLS, rng)
        covariate_labels = [_reindex_labels(codes, sample) for codes in covariates.categorical.T]
        labels = np.column_stack([populations, *covariate_labels])
        sample_counts = counts.take(sample)
        sample_populations = populations[sample]

        # Test for dropout.
        initial_dropout = detect_dropout(sample_counts, counts.depth[sample], rng)
        has_dropout = initial_dropout is not None
        dropout_indices = _assign_dropout_groups(sample_populations, has_dropout=has_dropout)

        # Fit the population axes, the latent factors and the dropout parameters on the most highly expressed genes.
        csc_counts = sample_counts.tocsc()
        informative_genes, remaining_genes = _split_informative_genes(csc_counts)
        design = initialize_design(counts.depth[sample], covariates.continuous[sample], 0)
        cells = make_cell_parameters(design, dropout_indices[sample_populations])
        optimizer = _make_optimizer(
            take_columns(sample_counts, informative_genes),
            csc_counts[:, informative_genes],
            cells,
            initial_dropout,
            rng,
        )
        axes = _fit_population_axes(optimizer, sample_populations, rng)
        converged = _fit_factors(optimizer, rng)
        mean_dropout = detect_mean_mechanism(optimizer, sample_populations, rng) if has_dropout else None
        if mean_dropout is not None:
            optimizer.reset_dropout_parameters(mean_dropout)
            converged = optimizer.run_until_converged(TOLERANCE)

        # Fit all genes given the cells, and then their offsets and thresholds.
        gene_fractions = counts.gene_totals / counts.depth.sum()
        gene_fit = _fit_genes(optimizer, csc_counts, informative_genes, remaining_genes, gene_fractions)
        corrections = fit_corrections(
            csc_counts,
            optimizer.cells,
            gene_fit.parameters,
            gene_fit.is_flat,
            optimizer.likelihood,
            labels[sample],
            distinctness=(axes.shape[1] + 1) / len(axes),
        )

        # A flat gene says nothing about a cell's factors, but it does about its depth.
        encoder_genes = np.flatnonzero(~optimizer.genes.is_flat | has_dropout)
        encoder = optimizer.make_encoder().select_genes(encoder_genes)
        _, first_cells = np.unique(sample_populations, return_index=True)
        model = cls(
            genes=gene_fit.parameters._replace(lookup_indices=corrections.dispersion_indices),
            is_flat=gene_fit.is_flat,
            log_mean_variances=(gene_fit.log_mean_variances + corrections.added_variances).astype(np.float32),
            thresholds=corrections.thresholds,
            offsets=corrections.offsets,
            dropout_parameters=optimizer.likelihood.dropout_parameters,
            has_dropout=has_dropout,
            median_log_depth=float(np.median(optimizer.cells.log_depth)),
            rank=optimizer.rank,
            n_iter=optimizer.n_iter,
            converged=converged and gene_fit.converged,
            population_axes=axes,
            population_dropout_indices=dropout_indices,
            population_sizes=np.bincount(populations[is_nonempty]),
            population_groups=groups[sample][first_cells],
            loading_variances=encoder.loading_variances,
            informative_genes=informative_genes[encoder_genes],
            informative_encoder=encoder,
        )

        # Embed the cells outside the sample.
        coordinates = optimizer.cells.coordinates
        if len(sample) < len(populations):
            cell_arrays = (counts.depth, populations, covariates.continuous)
            coordinates = counts.enlarge_blocks().stack(model.transform, *cell_arrays, description="Embedding cells")
            coordinates[sample] = optimizer.cells.coordinates
        if has_dropout:
            model._align_population_depths(coordinates, counts.depth, populations)
        return model, CellEmbedding(coordinates, dropout_indices[populations], _to_offset_rows(labels))

    @property
    def n_continuous_covariates(self) -> int:
        """The number of leading regressors that are continuous covariates."""
        return self.genes.loadings.shape[1] - self.rank - self.population_axes.shape[1]

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder for the informative genes if they are known, and otherwise for all genes."""
        if self.informative_encoder is not None:
            return self.informative_encoder
        likelihood = Likelihood.from_dropout_parameters(self.dropout_parameters)
        means = np.exp(self.genes.intercepts + np.float32(self.median_log_depth))
        gene_weights = (means / (1 + DISPERSIONS[self.genes.lookup_indices] * means)).astype(np.float32)
        return Encoder(self.genes, self.loading_variances, gene_weights, likelihood, self.has_dropout)

    def transform(
        self,
        counts: sparse.csr_array,
        depth: np.ndarray,
        populations: np.ndarray,
        continuous_covariates: np.ndarray,
        *,
        use_offsets: bool = False,
    ) -> np.ndarray:
        """Return the coordinates of cells outside the fitted sample.

        Parameters
        ----------
        counts
            Shape `(n_cells, n_genes)`, for the model's genes.
        depth
            Each cell's total count over all genes of the fit.
        populations
            Each cell's population.
        continuous_covariates
            Shape `(n_cells, n_covariates)`, standardized as in the fit.
        use_offsets
            Whether to include the populations' offsets. The sampled cells' coordinates were fitted without them.
        """
        if self.informative_genes is not None:
            counts = take_columns(counts, self.informative_genes)
        offsets = NO_OFFSETS
        if use_offsets:
            table = self.offsets if self.informative_genes is None else self.offsets[:, self.informative_genes]
            offsets = Offsets(table, populations[:, None])
        known_regressors = np.hstack([continuous_covariates, self.population_axes[populations]])
        dropout_indices = self.population_dropout_indices[populations]
        return self.encoder.encode(counts, depth, known_regressors, dropout_indices, offsets)

    def predict(
        self, counts: sparse.csr_array | None, cells: CellEmbedding, zero_table: np.ndarray, min_value: float = 0.0
    ) -> np.ndarray:
        """Return a dense block with the value of `zero_table` at the zeros, and the rate's posterior mean elsewhere.

        The values of a flat gene are made proportional to depth. Otherwise they would still rank the cells by depth
        after normalization, and the gene would be a false marker of the deeper population.

        Parameters
        ----------
        counts
            Shape `(n_cells, n_genes)`, for the model's genes, or `None` to treat every count as zero.
        cells
            The embedding of the same cells.
        zero_table
            A lookup table from `tables` for the model's `dropout_parameters`.
        min_value
            Values of `zero_table` below it become 0.
        """
        parameters = make_cell_parameters(np.ascontiguousarray(cells.coordinates), cells.dropout_indices)
        depth_ratios = np.exp(self._compute_log_depth_ratios(parameters.log_depth)).astype(np.float32)
        values = parameters.coordinates @ self.genes.coordinates.T
        Offsets(self.offsets, cells.offset_rows).add_to(values, slice(None))
        apply_thresholds(values, parameters.log_depth, self.thresholds)
        if counts is not None:
            rates = estimate_nonzero_rates(values, counts, parameters, self.genes, depth_ratios, self.is_flat)
        scratch = np.empty(values.shape[1], np.float32)
        fill_zero_estimates(
            values,
            parameters,
            self.genes,
            zero_table.ravel(),
            depth_ratios,
            self.is_flat,
            np.float32(min_value),
            scratch,
        )
        if counts is not None:
            assign_stored_entries(values, counts, rates)
        return values

    def _compute_log_depth_ratios(self, log_depth: np.ndarray) -> np.ndarray:
        """Return the log factor by which each cell's values of flat genes are scaled."""
        return np.clip(log_depth - self.median_log_depth, -10, np.log(_MAX_DEPTH_RATIO))

    def find_fillable_genes(self, cells: CellEmbedding, zero_table: np.ndarray, min_value: float) -> np.ndarray:
        """Return a mask that includes every gene for which `predict` fills a zero of `cells`."""
        # Interpolation can exceed `min_value` only after the bin before the first one that reaches it.
        first_bins = (zero_table.max(axis=0) >= min_value).argmax(axis=1)
        min_log_means = np.append(-np.inf, LOG_MEANS)[first_bins][self.genes.lookup_indices]
        log_depth = cells.coordinates[:, 0]
        max_log_means = self.genes.intercepts + (log_depth - self._compute_log_depth_ratios(log_depth)).max()
        for rows in cells.offset_rows.T:
            max_log_means += self.offsets[np.unique(rows)].max(axis=0)
        return ~self.is_flat | (max_log_means >= min_log_means)

    def remove_batch_effects(self, values: np.ndarray, cells: CellEmbedding) -> np.ndarray:
        """Return a block of predicted expression without the batch effects. `values` is overwritten."""
        if self.batch_effects is not None:
            values /= np.exp(sum(self.batch_effects[rows] for rows in cells.offset_rows[:, [0, -1]].T))
        return values

    def select_genes(self, indices: np.ndarray) -> "CountModel":
        """Return the model of the genes at `indices`."""
        return replace(
            self,
            genes=self.genes.take(indices),
            is_flat=self.is_flat[indices],
            log_mean_variances=self.log_mean_variances[indices],
            thresholds=self.thresholds[indices],
            offsets=self.offsets.take(indices, axis=1),
            batch_effects=None if self.batch_effects is None else self.batch_effects.take(indices, axis=1),
            informative_genes=None,
            informative_encoder=None,
        )

    def disable_depth_scaling(self) -> "CountModel":
        """Return a model whose `predict` evaluates flat genes at each cell's depth, like all other genes."""
        return replace(self, is_flat=np.zeros(len(self.is_flat), bool))

    def inflate_dispersions(self) -> "CountModel":
        """Return a model whose dispersions also include the posterior variance of the log means."""
        inflated = (1 + DISPERSIONS[self.genes.lookup_indices]) * np.exp(self.log_mean_variances) - 1
        nearest_indices = np.abs(np.log(inflated[:, None] / DISPERSIONS)).argmin(axis=1).astype(np.int32)
        return replace(self, genes=self.genes._replace(lookup_indices=nearest_indices))

    def _align_population_depths(self, coordinates: np.ndarray, totals: np.ndarray, populations: np.ndarray) -> None:
        """Remove small differences between populations in the ratio of fitted depth to total count, in place.

        Flat genes are proportional to the fitted depth, and users divide by the total, so a difference of 1% would
        make a third of them false markers. The offsets of the other genes compensate for the change.
        """
        ratios = _compute_log_depth_ratios(coordinates, totals, populations)
        shifts = (ratios.population_medians - ratios.population_targets).astype(np.float32)
        coordinates[:, 0] -= shifts[populations]
        self.offsets[: len(shifts), ~self.is_flat] += shifts[:, None]

    def to_dict(self) -> dict[str, Any]:
        """Return the model's entries of `uns`. Their keys and their order are part of the file format."""
        entries: dict[str, Any] = {"rank": self.rank, "dropout": self.has_dropout}
        if len(self.population_sizes):
            entries["n_iter"] = self.n_iter
            entries["converged"] = self.converged
            entries["reference"] = {
                "axes": self.population_axes,
                "curves": self.population_dropout_indices,
                "sizes": self.population_sizes,
                "groups": self.population_groups,
                "uncertainty": self.loading_variances,
                "dropout": self.has_dropout,
            }
        entries["model"] = {
            "genes": {
                "terms": self.genes.coordinates,
                "ceilings": self.genes.upper_bounds,
                "tables": self.genes.lookup_indices,
            },
            "flat": self.is_flat,
            "curves": self.dropout_parameters.copy(),  # `select_genes` would share this array between two records.
            "typical_log_depth": self.median_log_depth,
            "offsets": self.offsets,
            "mean_variances": self.log_mean_variances,
            "thresholds": self.thresholds,
        }
        if self.batch_effects is not None:
            entries["model"]["batch_effects"] = self.batch_effects
        return entries

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any], *, predict_only: bool = False) -> "CountModel":
        """Read the entries that `to_dict` wrote, with `predict_only` omitting those that only `transform` needs."""
        stored = entries["model"]
        model = cls(
            genes=Parameters(stored["genes"]["terms"], stored["genes"]["ceilings"], stored["genes"]["tables"]),
            is_flat=stored["flat"],
            log_mean_variances=stored["mean_variances"],
            thresholds=stored["thresholds"],
            offsets=stored["offsets"],
            dropout_parameters=stored["curves"],
            has_dropout=entries["dropout"],
            median_log_depth=stored["typical_log_depth"],
            rank=entries["rank"],
            batch_effects=stored.get("batch_effects"),
        )
        if predict_only or "reference" not in entries:
            return model
        reference = entries["reference"]
        return replace(
            model,
            n_iter=entries["n_iter"],
            converged=entries["converged"],
            population_axes=reference["axes"],
            population_dropout_indices=reference["curves"],
            population_sizes=reference["sizes"],
            population_groups=reference["groups"],
            loading_variances=reference["uncertainty"],
        )


def _split_groups(groups: np.ndarray, categorical_covariates: np.ndarray) -> np.ndarray:
    """Split each group by the covariates' labels, because each cell type responds to a condition differently.

    The parts of a group that are too small to have offsets remain together, with only the covariates' main effects.
    """
    keys = [groups, *range(categorical_covariates.shape[1])]
    parts = pd.DataFrame(categorical_covariates).groupby(keys).ngroup().to_numpy()
    min_size = max(_MIN_POPULATION_SIZE, len(parts) // _MAX_SPLIT_POPULATIONS)
    return np.where(np.bincount(parts)[parts] >= min_size, parts, -1 - groups)


def _reindex_labels(labels: np.ndarray, subset: np.ndarray) -> np.ndarray:
    """Number the labels that occur in `labels[subset]` consecutively from 0, and map all other labels to 0."""
    return pd.Index(np.unique(labels[subset])).get_indexer(labels).clip(min=0)


def _to_offset_rows(labels: np.ndarray) -> np.ndarray:
    """Convert the labels of each variable (columns) to rows of the stacked offsets."""
    n_labels = labels.max(axis=0) + 1
    return labels + (np.cumsum(n_labels) - n_labels)


def _assign_dropout_groups(populations: np.ndarray, *, has_dropout: bool) -> np.ndarray:
    """Return each population's row of the dropout parameters, in order of decreasing size."""
    size_ranks = np.argsort(np.argsort(-np.bincount(populations), kind="stable"))
    return np.minimum(size_ranks, _MAX_DROPOUT_GROUPS - 1 if has_dropout else 0)


def _split_informative_genes(counts: sparse.csc_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the most highly expressed genes, and those of the remaining detected genes."""
    n_cells, n_genes = counts.shape
    log_expression = sum_rows(log_normalize(counts.T, np.ones(n_genes)))
    ranked = np.argsort(-log_expression, kind="stable")[: np.count_nonzero(log_expression)]
    n_informative = max(_MIN_INFORMATIVE_GENES, _INFORMATIVE_ENTRIES // n_cells)
    return np.sort(ranked[:n_informative]), np.sort(ranked[n_informative:])


def _make_optimizer(
    counts: sparse.csr_array,
    csc_counts: sparse.csc_array,
    cells: Parameters,
    initial_dropout: np.ndarray | None,
    rng: np.random.Generator,
) -> Optimizer:
    """Return an optimizer in which every dropout group starts from the row `initial_dropout`."""
    n_dropout_groups = cells.lookup_indices.max() // N_DISPERSIONS + 1
    parameters = None if initial_dropout is None else np.repeat(initial_dropout, n_dropout_groups, axis=0)
    # Only dropout makes a cell's total count a biased estimate of its depth.
    return Optimizer(counts, cells, parameters, rng, free_depth=parameters is not None, csc_counts=csc_counts)


def _fit_population_axes(optimizer: Optimizer, populations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add the axes along which the populations differ to the fit, and return the populations' coordinates."""
    if optimizer.free_depth:
        optimizer.run_until_converged(_COARSE_TOLERANCE)
    axes = find_population_axes(optimizer.compute_residuals(), populations, rng)
    optimizer.append_regressors(axes[populations], are_factors=False)
    optimizer.run_until_converged(_COARSE_TOLERANCE)
    return axes


def _fit_factors(optimizer: Optimizer, rng: np.random.Generator) -> bool:
    """Add the significant latent factors to the fit, and return whether it converged."""
    optimizer.append_regressors(find_factors(optimizer.compute_residuals(), rng), are_factors=True)
    return optimizer.run_until_converged(TOLERANCE)


class _GeneFit(NamedTuple):
    """The fit of all genes, before offsets and thresholds."""

    parameters: Parameters
    is_flat: np.ndarray
    log_mean_variances: np.ndarray
    converged: bool


def _fit_genes(
    optimizer: Optimizer,
    counts: sparse.csc_array,
    informative_genes: np.ndarray,
    remaining_genes: np.ndarray,
    gene_fractions: np.ndarray,
) -> _GeneFit:
    """Fit each gene given the cells' parameters.

    Genes that are undetected in `counts` or fail the prescreen are flat. Their intercept is the log of
    `gene_fractions`, their fraction of the counts of all cells, sampled or not.
    """
    # The prescreen assumes that there is no dropout.
    if len(remaining_genes) and not optimizer.free_depth:
        remaining_genes = remaining_genes[optimizer.prescreen_genes(counts[:, remaining_genes])]
    states = [(informative_genes, optimizer.genes)]
    if len(remaining_genes):
        states.append((remaining_genes, optimizer.initialize_genes(counts[:, remaining_genes])))

    n_genes = len(gene_fractions)
    parameters = Parameters(
        coordinates=np.zeros((n_genes, optimizer.cells.coordinates.shape[1]), np.float32),
        upper_bounds=np.zeros(n_genes, np.float32),
        lookup_indices=np.full(n_genes, INITIAL_DISPERSION_INDEX, np.int32),
    )
    parameters.coordinates[:, 0] = 1
    parameters.intercepts[:] = compute_finite_log(gene_fractions)
    is_flat = np.ones(n_genes, bool)
    expected_totals = gene_fractions * np.exp(optimizer.cells.log_depth).sum()
    log_mean_variances = (1 / (1 + expected_totals)).astype(np.float32)

    n_unconverged = 0
    for indices, state in states:
        n_unconverged += optimizer.finalize_genes(state)
        parameters.coordinates[indices] = state.parameters.coordinates
        parameters.upper_bounds[indices] = state.parameters.upper_bounds
        parameters.lookup_indices[indices] = state.parameters.lookup_indices
        is_flat[indices] = state.is_flat
        log_mean_variances[indices] = state.compute_log_mean_variances(optimizer.prior_variances)
    return _GeneFit(parameters, is_flat, log_mean_variances, converged=n_unconverged == 0)


class _LogDepthRatios(NamedTuple):
    """The values of log(fitted depth / total count), which differ from 0 under dropout."""

    cells: np.ndarray  # NaN for an empty cell.
    population_medians: np.ndarray
    population_targets: np.ndarray  # The overall median, or the population's if it differs by a large shift.


def _compute_log_depth_ratios(coordinates: np.ndarray, totals: np.ndarray, populations: np.ndarray) -> _LogDepthRatios:
    ratios = pd.Series(coordinates[:, 0] - compute_finite_log(totals)).where(totals > 0)
    overall_median = ratios.median()
    medians = ratios.groupby(populations).median().reindex(range(populations.max() + 1))
    medians = medians.fillna(overall_median).to_numpy()
    targets = np.where(np.abs(medians - overall_median) > _MAX_NUISANCE_SHIFT, medians, overall_median)
    return _LogDepthRatios(ratios.to_numpy(), medians, targets)


def compute_depth_corrections(cells: CellEmbedding, totals: np.ndarray) -> np.ndarray:
    """Return the factors that give each denoised cell its population's ratio of fitted depth to total count.

    Without them, the variation of that ratio between cells would correlate all genes after dividing by the total.
    """
    ratios = _compute_log_depth_ratios(cells.coordinates, totals, cells.populations)
    return np.exp(np.nan_to_num(ratios.population_targets[cells.populations] - ratios.cells)).astype(np.float32)
