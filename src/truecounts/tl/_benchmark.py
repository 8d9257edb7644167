"""The benchmark of imputation methods on the user's data."""

from typing import Literal

import pandas as pd
from anndata import AnnData

from truecounts._evaluation import EVIDENCE_LABELS, BenchmarkResult, run_benchmark
from truecounts._io import ColumnKeys, CountMatrix, check_adata, describe_columns, read_counts, read_labels
from truecounts._simulation.ground_truth import TRUE_COUNTS
from truecounts._utils import Seed, check_choice, check_integer, fill_docstring, logger, make_rng

from ._benchmark_methods import Methods, read_methods
from ._benchmark_truth import has_ground_truth, read_ground_truth


@fill_docstring()
def benchmark(
    adata: AnnData,
    *,
    methods: Methods | None = None,
    evidence: Literal["auto", "molecules", "entries", "truth"] = "auto",
    groupby: ColumnKeys | None = None,
    max_cells: int = 4000,
    max_genes: int = 10_000,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
) -> pd.DataFrame:
    """Test whether imputation improves this dataset, and measure the false positives that it introduces.

    Every method receives the same training counts, and is scored on held-out data. Noise genes, whose means depend only
    on each cell's depth, are appended as negative controls: any correlation or marker among them is a false positive.
    Each method's verdict is logged. `adata` is not modified.

    Parameters
    ----------
    adata
        Raw, normalized or log-transformed counts, values such as RPKM, or a simulation.
    methods
        The methods to compare with no imputation (`"none"`), as a list or as a dict from names to methods. `"pblr"` and
        `"denoise"` are :func:`truecounts.pp.impute_pblr` and :func:`truecounts.pp.denoise` with their defaults, and
        `"admm"` is PBLR as published. The key of a result in `adata` refits that result with its options and labels.
        The default is all such results, or else `"pblr"` and `"denoise"`. A method can also be any function that takes
        a dense cells x genes array of counts and returns a matrix of the same shape and scale. A method that raises an
        exception is reported as failed.
    evidence
        `"molecules"` holds out half of the molecules, which is valid for UMI counts. `"entries"` masks a tenth of the
        nonzero entries, for read counts and RPKM. `"truth"` requires `layers["true_counts"]`. By default it is inferred
        from the data.
    groupby
        A column of `obs` with the cell types whose markers are scored. The default is a simulation's groups, or else
        clusters of the training counts. Only a refitted result receives any labels.
    max_cells, max_genes
        A larger dataset is reduced to a random sample of cells, and to the most frequently detected genes.
    {source}
    rng
        A seed or generator. With the default, every column except `seconds` is reproducible.

    Returns
    -------
    A table with one row per method and metric.

    `method`, `evidence`, `metric`
        What was measured. The manual's page on benchmarking defines the metrics.
    `value`, `low`, `high`
        The metric's value and its 95% confidence interval.
    `change`, `change_low`, `change_high`
        The difference from no imputation, and its 95% confidence interval.
    `outcome`
        `"better"` or `"worse"` if the change is significant and exceeds the metric's minimum effect size, and otherwise
        `"same"` or `"failed"`.
    `seconds`
        The method's run time, including any compilation on first use.
    `verdict`, `reason`
        The method's overall result, with its explanation: `"helps"`, `"mixed"`, `"no effect"`, `"harms"`, `"failed"` or
        `"baseline"`. An improvement counts only if the method also outperforms filling the zeros from each gene's mean
        and each cell's depth.
    `helps_for`
        The analyses that improve: predicting and displaying values, clusters, markers, or ordering cells.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=300, rng=0)
    >>> table = tc.tl.benchmark(adata, methods={"unchanged": lambda counts: counts, "all ones": lambda x: x * 0 + 1})
    >>> table.groupby("method", sort=False)["verdict"].first().to_dict()
    {'none': 'baseline', 'unchanged': 'no effect', 'all ones': 'harms'}
    """
    check_choice(evidence, ["auto", *EVIDENCE_LABELS], "evidence")
    max_cells = check_integer(max_cells, "max_cells")
    max_genes = check_integer(max_genes, "max_genes")
    groupby = describe_columns(groupby)
    generator = make_rng(rng)
    seed = int(generator.integers(2**31))  # Every built-in method and every clustering uses this one seed.

    imputers = read_methods(methods, check_adata(adata), seed)
    counts = read_counts(adata, layer=layer, use_raw=use_raw, input_scale=input_scale)
    groups = None if groupby is None else read_labels(adata, groupby).codes
    _check_evidence(evidence, adata, counts)
    uses_truth = evidence in ("auto", "truth") and has_ground_truth(adata, counts)

    result = run_benchmark(
        counts,
        imputers,
        evidence=evidence,
        ground_truth=read_ground_truth(adata, groupby) if uses_truth else None,
        groups=groups,
        seed=seed,
        max_cells=max_cells,
        max_genes=max_genes,
        rng=generator,
    )
    _log_verdicts(result, adata.n_obs)
    return result.table


def _check_evidence(evidence: str, adata: AnnData, counts: CountMatrix) -> None:
    """Raise `ValueError` if the data does not support the requested `evidence`."""
    if evidence == "truth" and not has_ground_truth(adata, counts):
        raise ValueError(
            f"`evidence='truth'` requires layers[{TRUE_COUNTS!r}], as a separate matrix with the same genes as the "
            f"observed counts in {counts.source.name}. Pass a simulation, or set `evidence='auto'`."
        )
    if evidence == "molecules" and counts.scale.content == "continuous":
        raise ValueError(
            f"`evidence='molecules'` requires counts, but {counts.source.name} contains continuous values, so there "
            "are no molecules to split. Set `evidence='entries'`."
        )


def _log_verdicts(result: BenchmarkResult, n_input_cells: int) -> None:
    header = (
        f"benchmark: {result.evidence_label}, in {result.n_cells:,} of {n_input_cells:,} cells and "
        f"{result.n_genes:,} genes, with {result.n_noise_genes} noise genes"
    )
    verdicts = result.table.drop_duplicates("method")
    lines = [f"  {row.method}: {row.verdict}. {row.reason}" for row in verdicts.itertuples()]
    logger.info("\n".join([header, *lines]))
