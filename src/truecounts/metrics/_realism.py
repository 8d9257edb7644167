"""Metrics for how closely simulated counts resemble real counts."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._evaluation.realism import DatasetSummary, compare_summaries, summarize_counts
from truecounts._io import read_counts
from truecounts._utils import Seed, fill_docstring


def _read_summary(
    adata: AnnData, layer: str | None, use_raw: bool | None, input_scale: str, rng: Seed
) -> DatasetSummary:
    return summarize_counts(read_counts(adata, layer, use_raw, input_scale, allow_imputed=True), rng)


@fill_docstring()
def realism_summaries(
    adata: AnnData, *, layer: str | None = None, use_raw: bool | None = False, input_scale: str = "auto", rng: Seed = 0
) -> dict[str, np.ndarray]:
    """Compute the statistics whose distributions :func:`realism` compares, for example to plot them.

    Parameters
    ----------
    adata
        Real or simulated counts.
    {source}
    rng
        A seed or generator for sampling the cells that the correlations use.

    Returns
    -------
    `gene_mean`, `gene_variance`, `gene_detection`
        Each gene's mean count, variance and detection rate.
    `cell_depth`, `cell_detection`
        Each cell's total count and fraction of detected genes.
    `gene_correlation`, `cell_correlation`
        The pairwise correlations of log-normalized values, among the 200 most highly expressed genes and 300 cells.

    Examples
    --------
    >>> import truecounts as tc
    >>> tc.metrics.realism_summaries(tc.sim.single(n_cells=50, n_genes=200, rng=0))["cell_depth"].shape
    (50,)
    """
    return _read_summary(adata, layer, use_raw, input_scale, rng).statistics


def realism(
    real: AnnData,
    simulated: AnnData,
    *,
    layer: str | None = None,
    simulated_layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
) -> pd.Series:
    """Compare simulated counts with real ones.

    For an unbiased comparison, `real` should contain cells that the simulator was not fitted on.

    Parameters
    ----------
    real, simulated
        The two datasets, whose shapes may differ. Genes are matched by name, or by expression rank if the names differ.
    layer, use_raw, input_scale
        The matrix of `real` to read, and its scale.
    simulated_layer
        The layer of `simulated` to read instead of `X`.
    rng
        A seed or generator for the sample of cells and the classifier.

    Returns
    -------
    The following scores. A score is NaN if there are too few cells to compute it.

    One score per key of :func:`realism_summaries`
        The Kolmogorov-Smirnov distance, from 0 for identical distributions to 1 for disjoint ones.
    `strongest_pairs`
        The fraction by which the 20 strongest gene correlations are weaker in `simulated`, after five principal
        components are removed to account for cell types.
    `auc`
        The cross-validated AUROC of a random forest that distinguishes simulated from real cells, where 0.5 means that
        it cannot. Its features are 30 principal components of the 1,000 most highly expressed genes, and each cell's
        total count and number of detected genes, both among those and among all matched genes.

    Examples
    --------
    >>> import truecounts as tc
    >>> real = tc.sim.single(n_cells=60, n_genes=100, noise=None, rng=0)
    >>> deeper = tc.sim.fit(real).sample(depth=100_000, rng=0)
    >>> tc.metrics.realism(real, deeper)[["cell_depth", "auc"]].round(1).tolist()
    [1.0, 1.0]
    """
    reference_summary = _read_summary(real, layer, use_raw, input_scale, rng)
    simulated_summary = _read_summary(simulated, simulated_layer, use_raw=False, input_scale="auto", rng=rng)
    return pd.Series(compare_summaries(reference_summary, simulated_summary, rng), name="realism")
