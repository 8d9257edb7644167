"""The pipeline that fits a twin to reference counts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from truecounts._io import CountMatrix, Labels
from truecounts._simulation.copula import CopulaComponent
from truecounts._simulation.design import compute_log_totals
from truecounts._simulation.samples import Variation, draw_donor_model
from truecounts._stats import make_indicator_matrix
from truecounts._stats.fast_math import float32
from truecounts._utils import derive_rng, limit_blas_threads, logger, thread_map

from .batch_fit import BatchModel
from .complexity_fit import fit_complexity_factor
from .copula_fit import estimate_mean_adjustments, fit_copulas
from .donor_fit import SampleFit, fit_samples
from .marginal_fit import Marginals, Offsets, fit_marginals
from .reference_data import SampleTable, build_sample_table, load_reference_groups
from .sample_design import SampleCovariate, build_covariate_basis, check_confounding
from .trend_fit import Trend, fit_trends
from .twin_model import TwinModel

# The factor analysis covers the most frequently detected genes. No pair of rarer genes shows a correlation.
_MAX_COPULA_GENES = 4000
_MIN_DETECTION_RATE = 0.02
_N_DISCOUNTED_DETECTIONS = 3  # Subtracted first, so that a few cells of a small group do not qualify a gene.


class TwinFit(NamedTuple):
    """A fitted twin, with the labels and the design of its reference data."""

    model: TwinModel
    group_sizes: dict[str, int]
    var_names: list[str]
    n_samples: int | None  # Per condition, or None without donors.
    paired: bool


def fit_twin(
    counts: CountMatrix,
    *,
    groups: Labels | None,
    donors: Labels | None,
    conditions: Labels | None,
    batches: Labels | None,
    covariates: Mapping[str, np.ndarray],
    positions: Mapping[str, np.ndarray],
    variation: Variation | None,
    seed: int,
) -> TwinFit:
    """Fit the trends and the sample effects, then the marginals given those, and then the copulas.

    Parameters
    ----------
    counts
        The reference counts.
    groups, donors, conditions, batches
        Each cell's labels, or None if they were not given.
    covariates
        Arrays of shape `(n_cells,)` by name, of floats or of strings. One that is constant within each sample gets a
        linear term, and any other a smooth term.
    positions
        Arrays of shape `(n_cells, n_dimensions)` by name. Each gets a smooth term.
    variation
        The variation between samples, or None to estimate it.
    seed
        The seed for subsampling and calibration.
    """
    rng = derive_rng(seed, "fit")
    reference = load_reference_groups(counts, groups, rng, has_samples=donors is not None)
    reference = reference.apply_gene_weights(counts.gene_weights[counts.source.is_gene])
    n_groups = len(reference.names)
    n_genes = len(reference.var_names)
    donor_model = None if variation is None else draw_donor_model(variation, n_groups, n_genes, seed=0)
    has_donors = donors is not None
    samples = None
    if any(labels is not None for labels in (donors, conditions, batches)):
        samples = build_sample_table(reference, donors, conditions, batches)
    cell_covariates, sample_covariates = _split_covariates(covariates, samples, has_donors=has_donors)
    covariate_bases = {name: build_covariate_basis(values) for name, values in sample_covariates.items()}
    if samples is not None:
        check_confounding(samples, covariate_bases)

    with limit_blas_threads():
        trends = fit_trends(reference, {**cell_covariates, **positions}, rng)
        # A new cell inherits the first terms from its template, and gets new ones in place of the second.
        template_terms = [_make_trend_offsets(trends, group) for group in range(n_groups)]
        sample_terms: list[list[Offsets]] = [[] for _ in range(n_groups)]
        sample_fit = None
        if samples is not None:
            bases = list(covariate_bases.values())
            sample_fit = fit_samples(reference, samples, bases, has_donors=has_donors, donor_model=donor_model, rng=rng)
            for group in range(n_groups):
                sample_terms[group].append(
                    _make_label_offsets(samples.cell_samples[group], sample_fit.sample_effects[group])
                )
                if sample_fit.batch_effects is not None:
                    template_terms[group].append(
                        _make_label_offsets(samples.cell_batches[group], sample_fit.batch_effects[:, group])
                    )

        log_depths = [np.log(depths) for depths in reference.depths]
        offsets = [
            _stack_offsets(template_terms[group] + sample_terms[group], len(log_depths[group]), n_genes)
            for group in range(n_groups)
        ]
        marginals = fit_marginals(reference.counts, log_depths, offsets)
        components, mean_adjustments = _fit_components(reference.counts, marginals, rng)

    model = TwinModel(
        intercepts=np.stack([fit.intercepts for fit in marginals]),
        slopes=np.stack([fit.slopes for fit in marginals]),
        dispersions=np.stack([fit.dispersions for fit in marginals]),
        log_depths=log_depths,
        components=components,
        injected_marker_groups=np.full(n_genes, -1),
        mean_adjustments=mean_adjustments,
        donor_model=donor_model,
        trends=trends,
    )
    if any(template_terms):
        log_library_factors = list(map(_compute_log_library_factors, marginals, template_terms))
        model = replace(model, log_library_factors=log_library_factors)
    if samples is not None and sample_fit is not None:
        model = _add_study(model, samples, sample_fit, sample_covariates, covariate_bases)
    max_factors = max((component.n_factors for component in components), default=0)
    logger.info(f"Fitted {n_genes:,} genes in {n_groups} group(s), with up to {max_factors} factors.")
    group_sizes = dict(zip(reference.names, reference.sizes.tolist(), strict=True))
    if samples is None or donors is None:
        return TwinFit(model, group_sizes, list(reference.var_names), n_samples=None, paired=False)
    n_samples = round(samples.n_samples / max(len(samples.condition_names), 1))
    return TwinFit(model, group_sizes, list(reference.var_names), n_samples, samples.is_paired)


def _split_covariates(
    covariates: Mapping[str, np.ndarray], samples: SampleTable | None, *, has_donors: bool
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the cell-level covariates as cells x 1, and each sample's value of those that are constant within it."""
    cell_covariates = {}
    sample_covariates = {}
    for key, values in covariates.items():
        if samples is not None:
            by_sample = pd.Series(values).groupby(samples.sample_codes)
            if by_sample.nunique().loc[0:].max() == 1:
                if not has_donors:
                    raise ValueError(
                        f"`covariates`: obs[{key!r}] is constant within each condition and batch, so its effect is "
                        "confounded with theirs. Omit it, or pass `sample_key`."
                    )
                sample_covariates[key] = by_sample.first().loc[0:].to_numpy()
                continue
        if values.dtype.kind != "f":
            raise ValueError(
                f"`covariates`: obs[{key!r}] contains labels, which must be constant within each sample of "
                "`sample_key`. Pass labels that vary between a sample's cells as `batch_key` or `condition_key`."
            )
        cell_covariates[key] = values[:, None]
    return cell_covariates, sample_covariates


def _add_study(
    model: TwinModel,
    samples: SampleTable,
    sample_fit: SampleFit,
    covariate_values: Mapping[str, np.ndarray],
    covariate_bases: Mapping[str, np.ndarray],
) -> TwinModel:
    """Return `model` with the fitted donors, conditions, batches and sample-level covariates."""
    condition_counts = make_indicator_matrix(samples.condition_codes).T @ samples.cell_counts
    condition_fractions = condition_counts / condition_counts.sum(axis=1, keepdims=True)
    model = replace(
        model,
        donor_model=sample_fit.donor_model,
        condition_effects=dict(zip(samples.condition_names, sample_fit.condition_effects, strict=False)),
        condition_fractions=dict(zip(samples.condition_names, condition_fractions, strict=False)),
    )
    if sample_fit.donor_model is not None:  # Simulated samples get their own depth factors.
        log_depths = _remove_sample_depths(model.log_depths, samples, sample_fit.sample_log_depths)
        model = replace(model, log_depths=log_depths)
    if sample_fit.batch_effects is not None:
        batch_model = BatchModel(
            names=samples.batch_names,
            effects=sample_fit.batch_effects,
            cell_counts=samples.batch_cell_counts,
            template_batches=samples.cell_batches,
            splits_samples=bool(np.count_nonzero(samples.batch_sizes) > samples.n_samples),
        )
        model = replace(model, batch_model=batch_model)
    if covariate_bases:
        boundaries = np.cumsum([basis.shape[1] for basis in covariate_bases.values()])[:-1]
        covariates = [
            SampleCovariate(name, covariate_values[name].tolist(), covariate_bases[name], effects)
            for name, effects in zip(
                covariate_bases, np.split(sample_fit.covariate_effects, boundaries, axis=1), strict=True
            )
        ]
        model = replace(
            model,
            sample_covariates=covariates,
            sample_conditions=samples.condition_codes,
            sample_donors=samples.donor_codes,
        )
    return model


def _make_trend_offsets(trends: list[Trend], group: int) -> list[Offsets]:
    """Return the term of each trend in one group."""
    return [Offsets(sparse.csr_array(trend.bases[group]), trend.effects[group]) for trend in trends]


def _make_label_offsets(cell_labels: np.ndarray, effects: np.ndarray) -> Offsets:
    """Return the term that gives each cell the row of `effects` of its label."""
    return Offsets(make_indicator_matrix(cell_labels, np.array([len(effects)])), effects)


def _compute_log_library_factors(marginals: Marginals, terms: list[Offsets]) -> np.ndarray:
    """Return the logarithm of the factor by which `terms` change each cell's expected total."""
    n_cells = len(marginals.log_depths)
    log_fractions = special.log_softmax(marginals.intercepts)[None]
    baseline = _make_label_offsets(np.zeros(n_cells, int), log_fractions)
    return compute_log_totals(*_stack_offsets([baseline, *terms], n_cells, log_fractions.size))


def _stack_offsets(terms: list[Offsets], n_cells: int, n_genes: int) -> Offsets:
    """Combine any number of offset terms into one, in float32."""
    terms = [Offsets.make_empty(n_cells, n_genes), *terms]
    design = sparse.hstack([term.design for term in terms], "csr", float32)
    return Offsets(design, np.concatenate([term.effects for term in terms], dtype=float32))


def _remove_sample_depths(
    log_depths: list[np.ndarray], samples: SampleTable, sample_log_depths: np.ndarray
) -> list[np.ndarray]:
    """Subtract each sample's log depth from its cells, preserving the mean of each group."""
    corrected = []
    for group_log_depths, cell_samples in zip(log_depths, samples.cell_samples, strict=True):
        shifts = sample_log_depths[cell_samples]
        corrected.append(group_log_depths - shifts + shifts.mean())
    return corrected


def _fit_components(
    counts: list[sparse.csr_array], marginals: list[Marginals], rng: np.random.Generator
) -> tuple[list[CopulaComponent], np.ndarray]:
    """Return the copula components of the common and of the rare genes, and the mean adjustments."""
    common_genes = _select_copula_genes(counts)
    components = fit_copulas(counts, marginals, common_genes, rng)
    mean_adjustments = _estimate_all_mean_adjustments(components, marginals, rng)
    rare_genes = np.setdiff1d(np.arange(counts[0].shape[1]), common_genes)
    complexity_factors = thread_map(
        lambda group: fit_complexity_factor(group, counts[group], marginals[group], rare_genes), range(len(counts))
    )
    return components + [component for component in complexity_factors if component is not None], mean_adjustments


def _select_copula_genes(counts: list[sparse.csr_array]) -> np.ndarray:
    """Return the genes with the highest detection rate in any group, so that markers of rare groups are included."""
    group_rates = [
        np.maximum(block.count_nonzero(axis=0) - _N_DISCOUNTED_DETECTIONS, 0) / block.shape[0] for block in counts
    ]
    detection_rates = np.max(group_rates, axis=0)
    genes = np.argsort(-detection_rates, kind="stable")[:_MAX_COPULA_GENES]
    return np.sort(genes[detection_rates[genes] >= _MIN_DETECTION_RATE])


def _estimate_all_mean_adjustments(
    components: list[CopulaComponent], marginals: list[Marginals], rng: np.random.Generator
) -> np.ndarray:
    """Return the mean adjustments with shape `(n_groups, n_genes)`, which are 1 outside the copula."""
    adjustments = np.ones((len(marginals), len(marginals[0].intercepts)), float32)
    for component in components:
        values = estimate_mean_adjustments(component, marginals[component.group], rng)
        adjustments[component.group, component.gene_indices] = values
    return adjustments
