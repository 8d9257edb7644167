"""Comparisons of conditions with samples as the replicates: of expression, and of the abundance of cell types."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from truecounts._differential.abundance import make_abundance_model, run_abundance_tests
from truecounts._differential.design import Study, UntestableError, read_study
from truecounts._differential.expression import make_gene_model, run_gene_tests
from truecounts._differential.inference import Estimates
from truecounts._differential.sample_model import SampleModel
from truecounts._io import ColumnKeys, Labels, describe_columns, read_counts, read_labels, read_mask
from truecounts._io.annotations import check_label_count
from truecounts._io.sample_table import count_cells, read_sample_table
from truecounts._io.size_factors import read_unsubsetted_counts
from truecounts._utils import fill_docstring, logger

_MIN_REFERENCE_GENES = 100  # With fewer, the genes were probably selected for their changes.

_DESIGN_PARAMETERS = """\
condition_key
    The column of `obs` to compare. Each of its labels is compared with `reference`. For a numeric column, such as dose
    or age, the fold change is that for an increase of 1.
sample_key
    The column of `obs` with the biological replicates, such as donors, or several. A sample is one of its values under
    one condition. If the same values occur under several conditions, the design is paired.
covariates
    Columns of `obs` to adjust for, each with one value in a sample, such as site, sex or age. A numeric column is
    fitted as a slope, so convert numbered batches to categories.
reference
    The baseline condition. By default the first category. With it, a numeric `condition_key` is read as labels."""


@fill_docstring(design=_DESIGN_PARAMETERS)
def compare_expression(
    adata: AnnData,
    condition_key: str,
    *,
    sample_key: ColumnKeys,
    groupby: ColumnKeys | None = None,
    covariates: ColumnKeys | None = (),
    reference: str | float | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    mask_var: np.ndarray | str | None = None,
) -> pd.DataFrame:
    """Find the genes that differ between conditions in each cell type, with samples as the replicates.

    The test is a negative binomial regression of each sample's total counts. It measures sampling noise on the cells
    within samples, and learns the variation between donors from similar genes and from the same gene in other groups.
    The rows of `adata` may also be samples already. See :doc:`/conditions`.

    Parameters
    ----------
    {counts}
    groupby
        The column of `obs` with the cell types, or several. By default all cells are one group, `"all"`. A group with
        fewer than two samples in an arm is left out, and named in the log.
    {design}
    {source}
    mask_var
        Report these genes only: booleans, or the name of such a column of `var`. The model is still fitted to all.

    Returns
    -------
    A table with a row for each `group`, `gene` and `condition`, sorted by `pvalue` within each group and condition. A
    gene has a row if it has 10 counts in the group, from at least two donors.

    `log2_fold_change`, `ci_lower`, `ci_upper`
        The change from `reference`, and its 95% confidence interval.
    `mean_count`
        The gene's total count in the group's cells of a sample, averaged over the samples.
    `pvalue`, `fdr`
        The two-sided p-value, and its Benjamini-Hochberg adjustment within the group and condition.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=1200, n_genes=500, conditions=[tc.sim.Condition("treated")], n_samples=4, rng=0)
    >>> table = tc.tl.compare_expression(adata, "condition", sample_key="donor", groupby="group")
    >>> changed = table[table["fdr"] < 0.05]
    """
    study, cell_samples = read_study(adata, condition_key, describe_columns(sample_key), covariates, reference)
    groups = Labels(np.zeros(adata.n_obs, np.intp), ["all"]) if groupby is None else read_labels(adata, groupby)
    check_label_count(len(groups.names), "groupby")
    gene_mask = read_mask(adata, mask_var)
    counts = read_counts(adata, layer, use_raw, input_scale)
    requested = np.arange(counts.shape[1]) if gene_mask is None else counts.source.columns[gene_mask]
    # If `.raw` has more genes, it provides the reference that a subset of variable genes cannot.
    all_counts, columns = read_unsubsetted_counts(counts)
    is_requested = np.isin(np.arange(all_counts.shape[1]), columns[requested])
    n_genes = np.count_nonzero(all_counts.gene_totals)
    if n_genes < _MIN_REFERENCE_GENES:
        logger.warning(
            f"compare_expression: {counts.source.name} has only {n_genes} detected genes, and changes are relative to "
            "most of them. Pass all genes, and select some with `mask_var`."
        )

    sample_table = read_sample_table(all_counts, groups, cell_samples)
    model_factories = {
        f"{name!r}": partial(make_gene_model, sample_table, group) for group, name in enumerate(groups.names)
    }
    tables = []
    for condition, models in _make_models("compare_expression", study, model_factories):
        for (group, model), estimates in zip(models.items(), run_gene_tests(list(models.values())), strict=True):
            genes = all_counts.var_names[model.features]
            table = pd.DataFrame({"group": groups.names[group], "gene": genes, "condition": condition})
            table = table.assign(**_convert_effects(model, estimates), mean_count=model.means, pvalue=estimates.pvalues)
            tables.append(_adjust_pvalues(table[is_requested[model.features]]))
    logger.info(f"compare_expression: {counts}; {_describe_study(study)}")
    return _concatenate_tables(tables, groups, study)


@fill_docstring(design=_DESIGN_PARAMETERS)
def compare_abundance(
    adata: AnnData,
    condition_key: str,
    *,
    sample_key: ColumnKeys,
    groupby: ColumnKeys,
    covariates: ColumnKeys | None = (),
    reference: str | float | None = None,
) -> pd.DataFrame:
    """Find the cell types whose abundance differs between conditions, with samples as the replicates.

    When one type expands, the fractions of all others fall. Each type is therefore measured against the other types
    that keep their ratios to each other, which assumes that those are the largest set of types with a common change.
    The test is that of :func:`compare_expression`, on the numbers of cells. See :doc:`/conditions`.

    Parameters
    ----------
    adata
        Cells with their annotations. The matrix is not read.
    groupby
        The column of `obs` with the cell types, or several.
    {design}

    Returns
    -------
    A table with a row for each `group` and `condition`, sorted by `pvalue` within each condition. Its `attrs` contain
    the fractions in each sample, for :func:`truecounts.pl.abundance`.

    `fraction_reference`, `fraction_condition`
        The group's fraction of a sample's cells, averaged over each arm. For a numeric condition, the arms are the
        samples up to and above its mean.
    `log2_fold_change`, `ci_lower`, `ci_upper`
        The change relative to the unchanged types, and its 95% confidence interval.
    `pvalue`, `fdr`
        The two-sided p-value, and its Benjamini-Hochberg adjustment within the condition.

    Examples
    --------
    >>> import truecounts as tc
    >>> treated = tc.sim.Condition("treated", abundance={"B": 5})
    >>> sizes = {"T": 900, "NK": 600, "Mono": 600, "B": 300}
    >>> adata = tc.sim.groups(sizes=sizes, n_genes=200, conditions=[treated], n_samples=6, rng=0)
    >>> table = tc.tl.compare_abundance(adata, "condition", sample_key="donor", groupby="group")
    >>> table.loc[table["fdr"] < 0.05, "group"].tolist()
    ['B']
    """
    study, cell_samples = read_study(adata, condition_key, describe_columns(sample_key), covariates, reference)
    groups = read_labels(adata, groupby)
    check_label_count(len(groups.names), "groupby")
    if len(groups.names) < 2:
        raise ValueError(f"`groupby={groupby!r}` has one label, whose fraction cannot change. Pass the cell types.")
    cell_counts = count_cells(groups, cell_samples).T
    fractions = cell_counts / cell_counts.sum(axis=1, keepdims=True)

    tables = []
    model_factories = {"all groups": partial(make_abundance_model, cell_counts)}
    for condition, models in _make_models("compare_abundance", study, model_factories):
        model = models[0]
        estimates = run_abundance_tests(model)
        table = pd.DataFrame({"group": np.array(groups.names, object)[model.features], "condition": condition})
        for column, in_arm in zip(
            ["fraction_reference", "fraction_condition"], _find_arms(study, condition), strict=True
        ):
            table[column] = fractions[in_arm].mean(axis=0)[model.features]
        tables.append(_adjust_pvalues(table.assign(**_convert_effects(model, estimates), pvalue=estimates.pvalues)))
    logger.info(f"compare_abundance: {_describe_study(study)}")

    result = _concatenate_tables(tables, groups, study)
    # Only built-in types, because pandas compares `attrs` when it concatenates, and writes them to Parquet as JSON.
    result.attrs["samples"] = {
        "condition_key": condition_key,
        "levels": study.levels,
        "conditions": study.conditions.tolist(),
        "donors": [study.donors.names[code] for code in study.donors.codes],
        "groups": groups.names,
        "fractions": fractions.T.tolist(),
    }
    return result


def _make_models(
    function_name: str, study: Study, model_factories: Mapping[str, Callable[[Study, int], SampleModel]]
) -> Iterator[tuple[str, dict[int, SampleModel]]]:
    """Yield each testable comparison's name, and its models by their index in `model_factories`. Log all others."""
    causes = []
    for index, condition in enumerate(study.tested_names):
        models = {}
        for model_index, (description, make_model) in enumerate(model_factories.items()):
            try:
                models[model_index] = make_model(study, index)
            except UntestableError as error:
                causes.append(f"{condition!r} is not tested in {description}, because {error}")
                logger.warning(f"{function_name}: {causes[-1]}")
        if models:
            yield condition, models
    if len(causes) == len(study.tested_names) * len(model_factories):
        raise ValueError(
            f"Nothing can be tested: {causes[0]}. Pass a `groupby` whose groups have cells under several conditions."
        )


def _find_arms(study: Study, condition: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the reference samples and of those of `condition`."""
    if study.levels:
        return study.conditions == 0, study.conditions == study.levels.index(condition)
    is_high = study.conditions > study.conditions.mean()
    return ~is_high, is_high


def _convert_effects(model: SampleModel, estimates: Estimates) -> dict[str, np.ndarray]:
    divisor = math.log(2) * model.comparison.unit
    return {
        "log2_fold_change": estimates.effects / divisor,
        "ci_lower": estimates.lower_bounds / divisor,
        "ci_upper": estimates.upper_bounds / divisor,
    }


def _adjust_pvalues(table: pd.DataFrame) -> pd.DataFrame:
    table = table.sort_values("pvalue", kind="stable")
    return table.assign(fdr=stats.false_discovery_control(table["pvalue"]))


def _concatenate_tables(tables: list[pd.DataFrame], groups: Labels, study: Study) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True)
    for column, names in ("group", groups.names), ("condition", study.tested_names):
        table[column] = pd.Categorical(table[column], names).remove_unused_categories()
    return table


def _describe_study(study: Study) -> str:
    baseline = f"against {study.levels[0]!r}" if study.levels else "as a slope"
    n_donors = len(study.donors.names)
    return f"{study.condition_key!r} {baseline}, in {len(study.conditions)} samples of {n_donors} donors"
