"""Power analysis by simulation: draw studies from a twin, and test each one."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from truecounts._io import Labels
from truecounts._simulation.samples import make_sample_design
from truecounts._simulation.study import CONTROL
from truecounts._utils import derive_rng, thread_imap, track_progress

from .design import Study, UntestableError
from .simulated_studies import AbundanceSimulator, ExpressionSimulator, SimulatedStudy, StudyDesign

PseudobulkTest = Callable[[pd.DataFrame, pd.DataFrame], ArrayLike]
Simulator = ExpressionSimulator | AbundanceSimulator


def estimate_power(
    make_simulator: Callable[[int], Simulator],
    designs: Sequence[StudyDesign],
    *,
    feature_names: Sequence[str],
    paired: bool,
    fdr: float,
    test: PseudobulkTest | None,
    n_repeats: int,
    seed: int,
) -> pd.DataFrame:
    """Return a row for each design, with its power, the 95% confidence interval, and the realized and nominal FDR.

    Parameters
    ----------
    make_simulator
        A function from the index of a repeat to its source of studies. The repeats must be independent for the interval
        to cover the variation between seeds.
    designs
        The designs to evaluate.
    feature_names
        The names of the genes or groups.
    paired, fdr, test, n_repeats
        As in `sim.power`.
    seed
        The seed from which each repeat derives a generator. All designs use the same generators.
    """

    def run_study(job: tuple[StudyDesign, int]) -> tuple[int, int, float]:
        """Return the numbers of recovered and of changed features, and the false discovery proportion."""
        design, repeat = job
        study = _make_study(design.n_samples, paired=paired)
        simulated = make_simulator(repeat).draw_study(design, study, derive_rng(seed, f"study {repeat}"))
        try:
            features, pvalues = _run_user_test(test, simulated, study, feature_names) if test else simulated.run_test()
        except UntestableError:
            return 0, len(simulated.changed_features), 0
        significant = features[stats.false_discovery_control(pvalues) < fdr]
        n_recovered = int(np.isin(significant, simulated.changed_features).sum())
        n_false = len(significant) - (0 if design.fold_change == 1 else n_recovered)
        return n_recovered, len(simulated.changed_features), n_false / max(len(significant), 1)

    jobs = list(product(designs, range(n_repeats)))
    map_jobs = thread_imap if test is None else map  # A user-supplied test may not be thread-safe.
    results = list(track_progress(map_jobs(run_study, jobs), "Drawing studies", len(jobs)))
    n_recovered, n_changed, false_proportions = np.reshape(results, (len(designs), n_repeats, 3)).transpose(2, 0, 1)

    table = pd.DataFrame(designs, columns=StudyDesign._fields)
    table[["power", "power_low", "power_high"]] = list(map(_summarize_recalls, n_recovered, n_changed))
    return table.assign(fdr=false_proportions.mean(axis=1), nominal_fdr=fdr)


def compute_costs(table: pd.DataFrame, *, sample: float = 0, cell: float = 0, molecule: float = 0) -> pd.Series:
    """Return the cost of each design in `table`, for both conditions, from the price of each item."""
    cost_per_cell = cell + table["depth"] * molecule
    return 2 * table["n_samples"] * (sample + table["cells_per_sample"] * cost_per_cell)


def _make_study(n_samples: int, *, paired: bool) -> Study:
    condition_codes, donor_codes = make_sample_design(n_samples, 2, paired=paired)
    donor_names = [f"donor{code + 1}" for code in range(donor_codes.max() + 1)]
    return Study(Labels(donor_codes, donor_names), condition_codes, [CONTROL, "treated"])


def _summarize_recalls(n_recovered: np.ndarray, n_changed: np.ndarray) -> tuple[float, float, float]:
    """Return the mean recall of the repeats, and the union of its t interval and Wilson's binomial interval.

    The first covers the variation between studies, and the second stays valid if nearly none or all are recovered.
    """
    recalls = n_recovered / n_changed
    power = recalls.mean()
    half_width = stats.t.ppf(0.975, len(recalls) - 1) * recalls.std(ddof=1) / math.sqrt(len(recalls))
    wilson = stats.binomtest(int(n_recovered.sum()), int(n_changed.sum())).proportion_ci(method="wilson")
    return power, max(min(power - half_width, wilson.low), 0), min(max(power + half_width, wilson.high), 1)


def _run_user_test(
    test: PseudobulkTest, simulated: SimulatedStudy, study: Study, feature_names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Call `test` on labeled tables, and return the detected features and their validated p-values."""
    samples = pd.DataFrame(
        {
            "condition": np.array(study.levels)[study.conditions],
            "donor": np.array(study.donors.names)[study.donors.codes],
        },
        index=[f"sample{row + 1}" for row in range(len(study.conditions))],
    )
    pvalues = np.asarray(test(pd.DataFrame(simulated.counts, samples.index, feature_names), samples), float)
    if pvalues.shape != (len(feature_names),):
        raise ValueError(
            f"`test` must return a p-value for each of the {len(feature_names)} columns, not the shape {pvalues.shape}."
        )
    is_invalid = (pvalues < 0) | (pvalues > 1)
    if is_invalid.any():
        raise ValueError(f"`test` must return p-values from 0 to 1, or NaN, not {pvalues[is_invalid][0]:g}.")
    detected = np.flatnonzero(simulated.counts.any(axis=0))
    return detected, np.nan_to_num(pvalues[detected], nan=1)
