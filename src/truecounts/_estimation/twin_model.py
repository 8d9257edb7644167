"""The fitted parameters of a twin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from truecounts._io.archive import register_kind
from truecounts._simulation.copula import CopulaComponent
from truecounts._simulation.samples import DonorModel

from .batch_fit import BatchModel
from .sample_design import SampleCovariate
from .trend_fit import Trend

_N_DEPTH_GRID_POINTS = 17


@register_kind(
    "TwinModel",
    keys=[
        "intercepts",
        "slopes",
        "dispersions",
        "log_depths",
        "components",
        "planted",
        "changes",
        "adjustments",
        "donors",
        "conditions",
        "trends",
        "condition_fractions",
        "batches",
        "sample_covariates",
        "sample_conditions",
        "sample_donors",
        "log_library_factors",
    ],
    field_names={
        "planted": "injected_marker_groups",
        "changes": "injected_log_fold_changes",
        "adjustments": "mean_adjustments",
        "donors": "donor_model",
        "conditions": "condition_effects",
        "batches": "batch_model",
    },
)
@dataclass(frozen=True)
class TwinModel:
    """The marginals, reference depths and copula of each group, with any study and trend terms."""

    # The parameters of `Marginals`, each with shape groups x genes.
    intercepts: np.ndarray
    slopes: np.ndarray
    dispersions: np.ndarray
    log_depths: list[np.ndarray]  # For each group, those of its reference cells.
    components: list[CopulaComponent]
    injected_marker_groups: np.ndarray  # For each gene, the group of its last injected increase, or -1.
    injected_log_fold_changes: np.ndarray | None = None  # Groups x genes: the sum of the changes injected by group.
    mean_adjustments: np.ndarray | None = None  # As in `ExpressionModel`.
    donor_model: DonorModel | None = None
    condition_effects: Mapping[str, np.ndarray] = field(default_factory=dict)  # Groups x genes of log fold changes.
    trends: Sequence[Trend] = ()
    # For each condition, the groups' fractions of its cells. Empty if all conditions have the same composition.
    condition_fractions: Mapping[str, np.ndarray] = field(default_factory=dict)
    batch_model: BatchModel | None = None
    sample_covariates: Sequence[SampleCovariate] = ()
    # With `sample_covariates`: each reference sample's index into `condition_effects`, and its donor code.
    sample_conditions: np.ndarray | None = None
    sample_donors: np.ndarray | None = None
    # For each group, the log factor by which each reference cell's trends and batch change its library size.
    log_library_factors: list[np.ndarray] | None = None

    def compute_log_library_sizes(self, group: int, log_depths: np.ndarray) -> np.ndarray:
        """Return the log of the expected total count for cells of `group` with these `log_depths`."""
        grid = np.linspace(log_depths.min(), log_depths.max(), _N_DEPTH_GRID_POINTS)
        log_rates = self.intercepts[group] + np.outer(grid - self.log_depths[group].mean(), self.slopes[group])
        return log_depths + np.interp(log_depths, grid, special.logsumexp(log_rates, axis=1))
