"""The simulation mode in which expression changes continuously along branches."""

import math
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from truecounts._stats.fast_math import float32
from truecounts._utils import require_memory

from .modes import GroupEffects, find_fold_change_markers, sample_genes
from .params import Branch, Params


def order_branches(branches: Sequence[Branch]) -> list[int]:
    """Validate `branches`, and return their indices in topological order, parents first."""
    if not isinstance(branches, Sequence) or not branches or not all(isinstance(item, Branch) for item in branches):
        raise ValueError(f"`branches` must be a list of one or more `Branch` objects, not {branches!r}.")
    names = [branch.name for branch in branches]
    if len(set(names)) < len(names):
        raise ValueError(f"`branches` must have unique names, not {names}.")
    unknown_parents = {branch.parent for branch in branches} - {None, *names}
    if unknown_parents:
        raise ValueError(
            f"`branches` has the parents {unknown_parents}, which are not among {names}. For a root, use `parent=None`."
        )
    parents = {branch.name: [] if branch.parent is None else [branch.parent] for branch in branches}
    try:
        return [names.index(name) for name in TopologicalSorter(parents).static_order()]
    except CycleError as error:
        raise ValueError(f"`branches` has the cycle {error.args[1]}. Set `parent=None` for one of them.") from None


def draw_trajectory_effects(
    params: Params, n_genes: int, branches: Sequence[Branch], branch_codes: np.ndarray, rng: np.random.Generator
) -> GroupEffects:
    """Draw each cell's step, and a bounded random walk of each moving gene's velocity.

    The cumulative velocity is the gene's log2 fold change. A branch's group effect is the mean over its steps, and
    the step effects are the deviations from that mean.

    Parameters
    ----------
    params, n_genes
        The parameters of the simulation, and its number of genes.
    branches
        The branches of the trajectory.
    branch_codes
        Array of shape `(n_cells,)`: each cell's index into `branches`.
    rng
        The generator for the moving genes, the steps and the velocities.
    """
    moving_genes = sample_genes(n_genes, params.moving_prob, rng)
    n_moving = len(moving_genes)
    n_cells = len(branch_codes)
    n_steps = sum(branch.steps for branch in branches)
    n_bytes = 16 * min(n_steps, n_cells) * n_genes + 8 * n_steps
    require_memory(n_bytes, f"A trajectory of {n_steps:,} steps", "Lower `steps` in `branches`.")

    steps = np.zeros(n_cells, int)
    pseudotime = np.zeros(n_cells, int)
    step_indices = np.zeros(n_cells, int)
    branch_means = np.zeros((len(branches), n_genes))
    # The pseudotime and the log fold changes at the end of each branch. None is the parent of a root.
    end_states: dict[str | None, tuple[int, np.ndarray]] = {None: (0, np.zeros(n_moving))}
    # The branch and the log fold changes of each step that contains a cell.
    step_states: list[tuple[int, np.ndarray]] = []
    for branch_index in order_branches(branches):
        branch = branches[branch_index]
        start_time, log_fold_changes = end_states[branch.parent]
        cells = np.flatnonzero(branch_codes == branch_index)
        steps[cells] = np.maximum(np.ceil(rng.beta(branch.alpha, branch.beta, len(cells)) * branch.steps), 1)
        occupied_steps, occupied_indices = np.unique(steps[cells], return_inverse=True)
        pseudotime[cells] = start_time + steps[cells]
        step_indices[cells] = len(step_states) + occupied_indices

        velocity = rng.normal(0, branch.velocity_scale, n_moving)
        max_velocity = params.velocity_limit / branch.steps
        total = np.zeros(n_moving)
        for is_occupied in np.isin(np.arange(1, branch.steps + 1), occupied_steps):
            acceleration = rng.normal(0, params.velocity_noise / branch.steps, n_moving)
            velocity = np.clip(velocity + acceleration, -max_velocity, max_velocity)
            log_fold_changes = log_fold_changes + velocity * math.log(2)
            total += log_fold_changes
            if is_occupied:
                step_states.append((branch_index, log_fold_changes))
        branch_means[branch_index, moving_genes] = total / branch.steps
        end_states[branch.name] = (start_time + branch.steps, log_fold_changes)

    step_log_fold_changes = np.zeros((len(step_states), n_genes), float32)
    for row, (branch_index, log_fold_changes) in enumerate(step_states):
        step_log_fold_changes[row, moving_genes] = log_fold_changes - branch_means[branch_index, moving_genes]
    is_de = np.isin(np.arange(n_genes), moving_genes)
    return GroupEffects(
        log_fold_changes=branch_means,
        is_de=is_de,
        markers=find_fold_change_markers(branch_means, is_de),
        coexpressed_genes=moving_genes,
        step_log_fold_changes=step_log_fold_changes,
        step_indices=step_indices,
        obs={"step": steps, "pseudotime": pseudotime.astype(float)},
    )
