"""Differential expression between conditions in all groups, which share what they show about each gene's dispersion."""

from collections.abc import Iterator

import numpy as np

from truecounts._io.sample_table import SampleTable
from truecounts._stats import make_indicator_matrix, select_top_k
from truecounts._utils import track_progress

from .design import Study, UntestableError
from .dispersion import DispersionProfile, apply_priors, estimate_priors
from .inference import Estimates, run_tests
from .sample_model import SampleModel

_MIN_TOTAL = 10  # Fewer molecules can hardly be significant, and would only add to the multiple testing burden.
_MIN_DONORS = 2
_MIN_GENES = 2  # A gene is measured against the others.
_N_CORRELATION_GENES = 500


def make_gene_model(table: SampleTable, group: int, study: Study, index: int) -> SampleModel:
    """Return the model of the comparison `index` for the testable genes of `group`, or raise `UntestableError`."""
    totals = table.totals[group]
    comparison = study.make_comparison(index, totals.any(axis=1))
    samples = comparison.arm_samples
    donor_totals = make_indicator_matrix(study.donors.codes[samples]).T @ totals[samples]
    is_tested = (np.count_nonzero(donor_totals, axis=0) >= _MIN_DONORS) & (donor_totals.sum(axis=0) >= _MIN_TOTAL)
    if is_tested.sum() < _MIN_GENES:
        raise UntestableError(
            f"fewer than {_MIN_GENES} genes have {_MIN_TOTAL} counts in total, from at least {_MIN_DONORS} donors"
        )
    return SampleModel.fit(totals, table.fano_factors[group], np.flatnonzero(is_tested), comparison)


def _score_dispersions(model: SampleModel, profile: DispersionProfile) -> np.ndarray:
    """Return by how much each gene's log dispersion exceeds that of similar genes, or 0 if it is not tested."""
    log_likelihoods = profile.interpolate(model.grid).log_likelihoods
    priors = estimate_priors(log_likelihoods, model.grid, model.means)
    scores = np.zeros(model.totals.shape[1])
    scores[model.features] = (apply_priors(log_likelihoods, priors) - priors) @ model.grid
    return scores


def _compute_unit_residuals(model: SampleModel, genes: np.ndarray) -> np.ndarray:
    """Return the residuals of log expression for all of the study's samples, with a norm of at most 1 for each gene."""
    samples = model.comparison.samples
    totals = model.totals[np.ix_(samples, genes)]
    size_factors = model.size_factors.exclude_features(totals, genes)
    residuals = np.zeros((len(model.totals), len(genes)))
    log_expression = np.log1p(totals * size_factors.mean(axis=0) / size_factors)
    residuals[samples] = model.comparison.design.compute_residuals(log_expression)
    return residuals / (np.linalg.norm(residuals, axis=0) + 1e-3)


def _estimate_redundancies(models: list[SampleModel]) -> list[float]:
    """Return the squared correlation of each group's residuals with the sum of those of the other groups.

    A donor's deviation is partly the same in all groups. To that extent, a low dispersion in the other groups is the
    same chance event and no further evidence.
    """
    expression = sum(np.bincount(model.features, np.log1p(model.means), model.totals.shape[1]) for model in models)
    genes = select_top_k(np.asarray(expression), _N_CORRELATION_GENES)
    residual_sum = sum(_compute_unit_residuals(model, genes) for model in models)
    redundancies = []
    for model in models:
        residuals = _compute_unit_residuals(model, genes)[model.comparison.samples]
        others = np.asarray(residual_sum)[model.comparison.samples] - residuals
        product = np.vdot(residuals, residuals) * np.vdot(others, others)
        redundancies.append(float(np.vdot(residuals, others) ** 2 / product) if product > 0 else 1.0)
    return redundancies


def run_gene_tests(models: list[SampleModel], *, with_bounds: bool = True) -> Iterator[Estimates]:
    """Yield the estimates of each model. The models are different groups of one comparison."""
    profiles = [model.fit_profile() for model in track_progress(models, "Fitting dispersions")]
    has_others = len(models) > 1
    if has_others:
        scores = np.array([_score_dispersions(*pair) for pair in zip(models, profiles, strict=True)])
        redundancies = _estimate_redundancies(models)
    for index, model in enumerate(track_progress(models, "Testing genes")):
        log_likelihoods = profiles[index].interpolate(model.grid).log_likelihoods
        priors = estimate_priors(log_likelihoods, model.grid, model.means)
        if has_others:
            other_scores = np.delete(scores, index, axis=0).sum(axis=0)[model.features]
            conditional_priors = estimate_priors(log_likelihoods, model.grid, model.means, other_scores)
            priors = redundancies[index] * priors + (1 - redundancies[index]) * conditional_priors
        yield run_tests(model, profiles[index], priors, with_bounds=with_bounds)
