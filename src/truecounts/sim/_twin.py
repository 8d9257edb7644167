"""The fitted twin of real data, which can be modified, saved and sampled."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import cast

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._estimation import twin_editing
from truecounts._estimation.twin_model import TwinModel
from truecounts._estimation.twin_sampling import build_twin_experiment
from truecounts._io import GeneSelector, find_genes, to_name_list
from truecounts._io.archive import load_archive, register_kind, save_archive
from truecounts._simulation.noise import Noise
from truecounts._simulation.params import Condition
from truecounts._simulation.pipeline import run_simulation
from truecounts._simulation.samples import DonorModel, Variation, draw_donor_model
from truecounts._simulation.study import Study, compute_abundance_weights
from truecounts._utils import Seed, check_choice, fill_docstring, resolve_seed
from truecounts._utils.validation import POSITIVE, apportion_counts, get_group_index

from ._arguments import STUDY_DOCS, Batches, Proportions, Sizes, check_variation, read_group_sizes, read_study


@register_kind("Twin", keys=["sizes", "var_names", "groupby", "model", "n_samples", "paired"])
@dataclass(frozen=True, repr=False, eq=False)
class Twin:
    """A model of real data, from :func:`fit`. The methods that modify it return a new twin.

    Attributes
    ----------
    sizes
        The number of real cells in each group.
    var_names
        The genes.
    groupby
        The column that the groups came from.
    model
        The fitted parameters.
    n_samples, paired
        The real data's samples per condition, if their variation was fitted, and whether donors had several.

    Examples
    --------
    >>> import truecounts as tc
    >>> twin = tc.sim.fit(tc.sim.groups(n_cells=200, n_genes=100, noise=None, rng=0), groupby="group")
    >>> control = twin.without_differences().with_fold_change("gene7", 3, group="group2")
    >>> tc.get.true_markers(control.sample(500, rng=0)).iloc[:, :3].round(2)
        group   gene  fold_change
    0  group2  gene7          3.0
    """

    sizes: dict[str, int]
    var_names: Sequence[str]
    groupby: str | None
    model: TwinModel
    n_samples: int | None = None
    paired: bool = False

    def __repr__(self) -> str:
        return f"<Twin of {sum(self.sizes.values()):,} cells x {len(self.var_names):,} genes, in {list(self.sizes)}>"

    def with_fold_change(
        self,
        genes: GeneSelector,
        fold_change: float | Sequence[float],
        *,
        group: str | None = None,
        condition: str | None = None,
        along: str | None = None,
    ) -> "Twin":
        """Multiply the means of `genes`, by one factor or by one each, in one group or in all.

        The change may instead apply under one fitted `condition`, or increase log-linearly over the range of a
        covariate or of the first spatial axis, named by `along`.
        To make it the only difference, call :meth:`without_differences` first.
        """
        gene_indices = find_genes(pd.Index(self.var_names), genes)
        fold_changes = POSITIVE.check_each(fold_change, "fold_change")
        if isinstance(fold_changes, dict) or (
            isinstance(fold_changes, tuple) and len(fold_changes) != len(gene_indices)
        ):
            raise ValueError(
                f"`fold_change` must be a number, or a sequence with one for each of the {len(gene_indices)} genes, "
                f"not {reprlib.repr(fold_change)}."
            )
        if condition is not None and along is not None:
            raise ValueError(f"`condition`={condition!r} and `along`={along!r} are mutually exclusive. Pass only one.")
        check_choice(condition, [None, *list(self.model.condition_effects)[1:]], "condition")
        check_choice(along, [None, *(trend.name for trend in self.model.trends)], "along")
        groups = slice(None) if group is None else get_group_index(group, list(self.sizes), "group")
        log_fold_changes = np.zeros(self.model.intercepts.shape, np.float32)
        log_fold_changes[groups, gene_indices] = np.log(np.asarray(fold_changes))

        if condition is not None:
            model = twin_editing.inject_condition_effects(self.model, log_fold_changes, condition)
        elif along is not None:
            model = twin_editing.inject_trend_effects(self.model, log_fold_changes, along)
        else:
            is_group_specific = group is not None and len(self.sizes) > 1
            model = twin_editing.inject_group_effects(self.model, log_fold_changes, record_as_markers=is_group_specific)
        return replace(self, model=model)

    def without_differences(self, genes: GeneSelector = None, *, keep_depths: bool = False) -> "Twin":
        """Give `genes` (by default all) the same distribution in every group and condition, and no trend.

        They are also removed from the copula, whose factors differ between the groups. If they are all the genes, all
        conditions and batches get the same composition. The groups' depths are then equalized too, since rank tests
        mistake depth for a difference. `keep_depths` retains that confounder.
        """
        gene_indices = np.unique(find_genes(pd.Index(self.var_names), genes))
        group_sizes = np.array(list(self.sizes.values()))
        model = twin_editing.remove_differences(self.model, gene_indices, group_sizes / group_sizes.sum())
        if len(gene_indices) == len(self.var_names):
            model = twin_editing.equalize_compositions(model)
            if not keep_depths:
                model = twin_editing.equalize_depths(model)
        return replace(self, model=model)

    def without_coexpression(self, genes: GeneSelector = None) -> "Twin":
        """Make `genes` (by default all) independent of every other gene, given a cell's group and depth."""
        gene_indices = find_genes(pd.Index(self.var_names), genes)
        return replace(self, model=twin_editing.remove_coexpression(self.model, gene_indices))

    @fill_docstring(study=STUDY_DOCS)
    def sample(
        self,
        n_cells: int | None = None,
        *,
        proportions: Proportions | None = None,
        sizes: Sizes | None = None,
        depth: float | None = None,
        conditions: Sequence[Condition | str] | None = None,
        n_samples: int | None = None,
        paired: bool = False,
        variation: Variation | None = None,
        batches: Batches | None = None,
        noise: Noise = None,
        rng: Seed = None,
        lazy: bool = False,
    ) -> AnnData:
        """Draw new cells.

        Parameters
        ----------
        n_cells
            By default as many as the real data has.
        proportions, sizes
            The groups' fractions of `n_cells`, or their numbers of cells, in their order or by name. They are totals
            over the conditions. By default each fitted condition has its real proportions.
        depth
            The median library size, if not the real one.
        conditions
            Names of fitted conditions, and :class:`Condition` objects, which change the first of them. By default all
            the fitted ones; without a name among them, only the first.
        {study}
            By default a twin draws its fitted batches, if it has any, with their real compositions. A mapping by their
            names changes those proportions. Any other value replaces them by batches with random effects.
        variation
            A :class:`Variation`, in place of the fitted one. A twin without one needs it for `n_samples`.
            A twin with one draws new donors, in the real design unless `n_samples` is given.
        noise
            As in :func:`groups`, in addition to the noise of the real data.
        {fresh_rng}
        lazy
            Return dask arrays.

        Returns
        -------
        A simulation with the fields of :func:`groups`, under the real gene and group names. The groups are in
        `obs["group"]`, and in a column named as in the real data. Covariates and positions have their real names.
        """
        seed = resolve_seed(rng)
        reference_sizes = np.array(list(self.sizes.values()))
        group_names, group_sizes = read_group_sizes(
            n_cells,
            proportions,
            sizes,
            default_n_cells=int(reference_sizes.sum()),
            default_proportions=(reference_sizes / reference_sizes.sum()).tolist(),
            group_names=list(self.sizes),
        )
        depth = None if depth is None else POSITIVE.check(depth, "depth")
        fitted_conditions, injected_conditions = self._split_conditions(conditions)
        fitted_batches = self._select_fitted_batches(batches)
        if n_samples is None and self.n_samples:
            n_samples = self.n_samples
            paired = paired or self.paired
        study = read_study(
            conditions=injected_conditions,
            batches=fitted_batches or batches,
            n_samples=n_samples,
            paired=paired,
            variation=variation,
            donor_model=None if n_samples is None else resolve_donor_model(self, variation, seed),
            fitted_conditions=fitted_conditions,
            group_names=group_names,
            shape=(int(group_sizes.sum()), len(self.var_names)),
        )
        study = self._add_fitted_design(study, has_fitted_batches=bool(fitted_batches))
        if proportions is None and sizes is None:
            weights = compute_abundance_weights(study, group_names)
            compositions = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
            group_sizes = apportion_counts(int(group_sizes.sum()), study.condition_proportions @ compositions)

        experiment = build_twin_experiment(
            self.model,
            group_names=group_names,
            group_sizes=group_sizes,
            var_names=pd.Index(self.var_names),
            depth=depth,
            study=study,
            seed=seed,
        )
        arguments = {
            "n_samples": n_samples,
            "paired": paired,
            "variation": variation,
            "batches": batches,
            "twin": self,
            "sizes": group_sizes,
            "depth": depth,
            "noise": noise,
            "conditions": conditions,
        }
        group_key = None if self.groupby is None else "group"
        adata = run_simulation(
            experiment, noise=noise, mode="twin", group_key=group_key, arguments=arguments, seed=seed, lazy=lazy
        )
        if self.groupby is not None and self.groupby not in adata.obs:
            adata.obs[self.groupby] = adata.obs["group"]
        return adata

    def _split_conditions(
        self, conditions: Sequence[Condition | str] | None
    ) -> tuple[dict[str, np.ndarray], list[Condition]]:
        """Return the effects of the fitted conditions to simulate, and the conditions to inject."""
        fitted_effects = self.model.condition_effects
        if conditions is None:
            return dict(fitted_effects), []
        items = to_name_list(conditions)
        names = [item for item in items if isinstance(item, str)]
        for name in names:
            check_choice(name, fitted_effects, "conditions")
        selected_effects = {name: fitted_effects[name] for name in names or list(fitted_effects)[:1]}
        return selected_effects, [cast("Condition", item) for item in items if not isinstance(item, str)]

    def _select_fitted_batches(self, batches: Batches | None) -> Batches | None:
        """Return the weights of the fitted batches to simulate, or None if `batches` does not refer to them."""
        batch_model = self.model.batch_model
        if batch_model is None:
            return None
        if batches is None:
            weights = batch_model.cell_counts / batch_model.cell_counts.sum(axis=0)
            return dict(zip(batch_model.names, weights, strict=True))
        if not isinstance(batches, Mapping) or set(map(str, batches)).isdisjoint(batch_model.names):
            return None
        for name in batches:
            check_choice(str(name), batch_model.names, "batches")
        return batches

    def _add_fitted_design(self, study: Study, *, has_fitted_batches: bool) -> Study:
        """Return `study` with the compositions of its fitted conditions, and the effects of its fitted batches."""
        group_sizes = np.array(list(self.sizes.values()))
        fractions = self.model.condition_fractions
        abundances = [fractions.get(name, group_sizes / group_sizes.sum()) for name in study.baseline_names]
        study = replace(study, baseline_abundances=np.array(abundances))
        batch_model = self.model.batch_model
        if batch_model is None or not has_fitted_batches:
            return study
        batch_effects = batch_model.effects[[batch_model.names.index(name) for name in study.batches]]
        return replace(study, batch_effects=batch_effects, splits_samples=batch_model.splits_samples)

    def save(self, path: str | PathLike) -> None:
        """Write an .npz file, without pickle. It contains the real cells' depths and factor scores, but no counts."""
        save_archive(self, path)

    @classmethod
    def load(cls, path: str | PathLike) -> "Twin":
        """Read a file that :meth:`save` wrote."""
        return load_archive(path, cls)


def resolve_donor_model(twin: Twin, variation: Variation | None, seed: int) -> DonorModel:
    """Return the variation between samples: the user's `variation` if given, and otherwise the fitted one."""
    if variation is not None:
        return draw_donor_model(check_variation(variation), len(twin.sizes), len(twin.var_names), seed)
    if twin.model.donor_model is None:
        raise ValueError(
            "`variation` is None, and this twin has no estimate of the variation between samples. Assuming none would "
            "greatly overstate the power. Fit the twin with `sample_key`, or pass `variation=tc.sim.Variation(...)`."
        )
    return twin.model.donor_model
