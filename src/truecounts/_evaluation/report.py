"""The benchmark's result table: confidence intervals, an outcome per metric, and a verdict per method."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from .scores import Scores

BASELINE = "none"

_CONFIDENCE_LEVEL = 0.95
_MIN_REPORTED_FALSE_MARKER_RATE = 0.1  # Above this rate, the baseline's `reason` warns of depth effects.
_MAX_FOLD_CHANGE_ERROR = 0.5  # A method with a larger error is harmful, regardless of its improvements.


class MethodRun(NamedTuple):
    """One method's scores and run time, or the message of the exception that it raised."""

    scores: Scores
    information_scores: Scores  # The result of `Scorer.score_information`.
    seconds: float
    failure: str | None = None


class _Metric(NamedTuple):
    """The rules for comparing one metric with the baseline, and its text in the `reason` column."""

    min_change: float  # A smaller change is negligible, even if it is significant.
    worse_template: str
    better_template: str | None = None  # None if an improvement does not count toward the verdict.
    higher_is_better: bool = False
    is_relative: bool = False  # Whether `min_change` is a fraction of the baseline's value.
    is_control: bool = False  # Whether it is measured on the noise genes.
    lower_bound: float = 0.0
    upper_bound: float = np.inf


class _Interval(NamedTuple):
    mean: float
    low: float
    high: float


class _Comparison(NamedTuple):
    value: _Interval
    change: _Interval
    outcome: str

    def to_dict(self) -> dict[str, float | str]:
        """Return the values by their column names in the result table."""
        return {
            "value": self.value.mean,
            "low": self.value.low,
            "high": self.value.high,
            "change": self.change.mean,
            "change_low": self.change.low,
            "change_high": self.change.high,
            "outcome": self.outcome,
        }


class _Verdict(NamedTuple):
    verdict: str
    reason: str
    helps_for: str = ""

    def to_dict(self) -> dict[str, str]:
        """Return the values by their column names in the result table."""
        return {"verdict": self.verdict, "reason": self.reason, "helps_for": self.helps_for}


def _define_error_metric(subject: str, *, credits_improvement: bool, min_change: float = 0.01) -> _Metric:
    return _Metric(
        min_change,
        worse_template=f"raises the error {subject} ({{value:.3g}}, from {{baseline:.3g}})",
        better_template=f"removes {{relative_change:.0%}} of the error {subject}" if credits_improvement else None,
        is_relative=True,
    )


def _define_recovery_metric(subject: str, statistic: str, *, min_change: float, lower_bound: float) -> _Metric:
    values_template = f"({statistic} {{value:.2f}}, from {{baseline:.2f}})"
    return _Metric(
        min_change,
        worse_template=f"blurs {subject} {values_template}",
        better_template=f"sharpens {subject} {values_template}",
        higher_is_better=True,
        lower_bound=lower_bound,
        upper_bound=1,
    )


def _define_control_metric(subject: str, denominator: str, *, min_change: float) -> _Metric:
    return _Metric(
        min_change,
        worse_template=f"invents {subject} ({{value:.0%}} of {denominator}, from {{baseline:.0%}})",
        is_control=True,
        upper_bound=1,
    )


_METRICS = {
    "error_at_zeros": _define_error_metric("at the zeros", credits_improvement=True),
    "error_at_hidden": _define_error_metric("at the hidden entries", credits_improvement=False),
    "hidden_auroc": _define_recovery_metric("which zeros hide a value", "AUROC", min_change=0.005, lower_bound=0),
    # Shrinking all values or correlations can lower these errors, so they count only against a method.
    "error": _define_error_metric("over all entries", credits_improvement=False),
    "coexpression_error": _define_error_metric("of the correlations", credits_improvement=False, min_change=0.1),
    "fold_change_error": _Metric(0.2, "distorts the markers' fold changes (by {value:.0%}, from {baseline:.0%})"),
    # Clustering and pseudotime vary by about 0.05 between seeds, which their confidence intervals do not include.
    "cluster_ari": _define_recovery_metric("the clusters", "ARI", min_change=0.05, lower_bound=-1),
    "pseudotime_tau": _define_recovery_metric("pseudotime", "tau", min_change=0.05, lower_bound=-1),
    "marker_auroc": _define_recovery_metric("the markers", "AUROC", min_change=0.02, lower_bound=0),
    "false_pairs": _define_control_metric("correlations", "noise gene pairs", min_change=0.01),
    "false_markers": _define_control_metric("markers", "noise genes", min_change=0.02),
    "false_markers_matched": _define_control_metric(
        "markers among cells of equal depth", "noise genes", min_change=0.02
    ),
}
# The `helps_for` text of each metric that can count toward the verdict.
_APPLICATIONS = {
    "error_at_zeros": "predicting and displaying values",
    "hidden_auroc": "predicting and displaying values",
    "cluster_ari": "clusters",
    "pseudotime_tau": "ordering cells",
    "marker_auroc": "markers",
}


def _estimate_mean(values: np.ndarray, lower_bound: float = -np.inf, upper_bound: float = np.inf) -> _Interval:
    """Return the mean of `values` and its t confidence interval, clipped to the bounds."""
    critical_value = stats.t.isf((1 - _CONFIDENCE_LEVEL) / 2, len(values) - 1)
    half_width = critical_value * values.std(ddof=1) / np.sqrt(len(values))
    estimates = values.mean() + np.array([0, -half_width, half_width])
    return _Interval(*estimates.clip(lower_bound, upper_bound))


def _compare_scores(name: str, scores: np.ndarray, reference: np.ndarray) -> _Comparison:
    """Compare two scores of the metric `name`. They are paired, so the change is more precise than either value."""
    metric = _METRICS[name]
    value = _estimate_mean(scores, metric.lower_bound, metric.upper_bound)
    change = _estimate_mean(scores - reference)
    min_change = metric.min_change * reference.mean() if metric.is_relative else metric.min_change
    is_significant = change.low * change.high > 0
    if not (is_significant and abs(change.mean) > min_change):
        return _Comparison(value, change, "same")
    is_better = (change.mean > 0) == metric.higher_is_better
    return _Comparison(value, change, "better" if is_better else "worse")


def _find_trivial_metrics(information_scores: Scores, trivial_scores: Sequence[Scores]) -> list[str]:
    """Return the metrics on which a method has no more information than one of the trivial fills."""
    return [
        name
        for name, values in information_scores.items()
        if len(values) < 2
        or any(_compare_scores(name, values, scores[name]).outcome != "better" for scores in trivial_scores)
    ]


def _format_change(template: str, comparison: _Comparison, baseline_value: float) -> str:
    relative_change = abs(comparison.change.mean) / (baseline_value or 1)
    return template.format(value=comparison.value.mean, baseline=baseline_value, relative_change=relative_change)


def _join_phrases(phrases: Sequence[str]) -> str:
    """Join the phrases as "a, b and c"."""
    if len(phrases) <= 1:
        return "".join(phrases)
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def _decide_verdict(
    comparisons: Mapping[str, _Comparison], baseline_scores: Scores, trivial_metrics: Collection[str]
) -> _Verdict:
    """Return a method's verdict. Improvements on `trivial_metrics` do not count in its favor."""
    worse_metrics = {name for name, comparison in comparisons.items() if comparison.outcome == "worse"}
    if "false_markers" in worse_metrics:
        worse_metrics.discard("false_markers_matched")  # The reason mentions false markers only once.
    improvements = []
    regressions = []
    applications = []
    for name, comparison in comparisons.items():
        metric = _METRICS[name]
        baseline_value = float(baseline_scores[name].mean())
        if comparison.outcome == "better" and metric.better_template and name not in trivial_metrics:
            improvements.append(_format_change(metric.better_template, comparison, baseline_value))
            applications.append(_APPLICATIONS[name])
        elif name in worse_metrics:
            regressions.append(_format_change(metric.worse_template, comparison, baseline_value))

    better_text = _join_phrases(improvements)
    worse_text = _join_phrases(regressions)
    helps_for = _join_phrases(applications)
    fails_control = any(_METRICS[name].is_control for name in worse_metrics)
    advice = " Do not test or correlate genes on its result." if fails_control else ""
    if improvements and regressions:
        loses_fold_changes = (
            "fold_change_error" in worse_metrics
            and comparisons["fold_change_error"].value.mean > _MAX_FOLD_CHANGE_ERROR
        )
        reason = f"It {better_text}, but {worse_text}.{advice}"
        return _Verdict("harms" if loses_fold_changes else "mixed", reason, helps_for)
    if improvements:
        reason = f"It {better_text}, and adds no false correlations or markers. Use it for {helps_for}."
        return _Verdict("helps", reason, helps_for)
    if regressions:
        return _Verdict("harms", f"It {worse_text}, for no gain over a trivial fill.{advice}")
    return _Verdict("no effect", "It gains nothing over gene means and cell depths, and does no measurable harm.")


def _describe_baseline(comparisons: Mapping[str, _Comparison]) -> _Verdict:
    """Return the baseline's verdict. Even without imputation, a rank test detects differences in depth."""
    reason = "The data as it is."
    rate = comparisons["false_markers"].value.mean if "false_markers" in comparisons else 0
    if rate > _MIN_REPORTED_FALSE_MARKER_RATE:
        reason += f" Depth alone makes {rate:.0%} of the noise genes markers in a Wilcoxon test: use `tc.tl.markers`."
    return _Verdict("baseline", reason)


def build_table(runs: Mapping[str, MethodRun], trivial_scores: Sequence[Scores], evidence_label: str) -> pd.DataFrame:
    """Return the result table, with one row per method and metric.

    Parameters
    ----------
    runs
        The runs by method name, including `BASELINE`.
    trivial_scores
        The information scores of the trivial fills, which a method must outperform for an improvement to count.
    evidence_label
        The `evidence` column's value for the metrics that are not measured on the noise genes.
    """
    baseline_scores = runs[BASELINE].scores
    rows = []
    for method, run in runs.items():
        comparisons = {
            name: _compare_scores(name, scores, baseline_scores[name]) for name, scores in run.scores.items()
        }
        columns_by_metric = {name: comparison.to_dict() for name, comparison in comparisons.items()}
        if run.failure is not None:
            columns_by_metric = {name: {"outcome": "failed"} for name in baseline_scores}
            verdict = _Verdict("failed", run.failure)
        elif method == BASELINE:
            verdict = _describe_baseline(comparisons)
        else:
            trivial_metrics = _find_trivial_metrics(run.information_scores, trivial_scores)
            verdict = _decide_verdict(comparisons, baseline_scores, trivial_metrics)
        for name, columns in columns_by_metric.items():
            evidence = "noise genes" if _METRICS[name].is_control else evidence_label
            keys = {"method": method, "evidence": evidence, "metric": name}
            rows.append({**keys, **columns, "seconds": run.seconds, **verdict.to_dict()})
    return pd.DataFrame(rows)
