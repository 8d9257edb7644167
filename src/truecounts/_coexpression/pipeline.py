"""The steps of `tl.coexpression`, `tl.gene_modules` and `tl.differential_coexpression`, in one function each."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from truecounts._io import BlockMatrix, ColumnKeys, Labels, read_batches, read_counts, to_name_list
from truecounts._io.source import match_names
from truecounts._utils import Seed, require_memory

from .blocks import subset_block
from .depth import Depth
from .differential import Comparison, compare_conditions
from .inputs import CoexpressionInput, read_input
from .latent import LatentSums, compute_latent_sums
from .modules import assign_modules, compute_member_strengths, compute_module_scores
from .observed import compute_cosine, compute_pearson
from .pairwise import Correlations
from .ranks import compute_kendall, compute_spearman
from .replicate_estimates import Hypotheses, ModuleHypotheses, PairHypotheses
from .replicates import Replicates, make_replicates
from .selection import select_genes
from .shrinkage import estimate_latent_correlations
from .stored_result import StoredCoexpression

_OBSERVED_ESTIMATORS = {
    "pearson": compute_pearson,
    "spearman": compute_spearman,
    "kendall": compute_kendall,
    "cosine": compute_cosine,
}
# Peak memory for each entry of a genes x genes matrix.
_ESTIMATION_BYTES_PER_PAIR = 56  # The running sum and that of a batch, then the dense results and their sparse copies.
_COMPARISON_BYTES_PER_PAIR = 120
_REPLICATE_BYTES_PER_PAIR = 8


class GeneModules(NamedTuple):
    """The result of `find_gene_modules`."""

    labels: np.ndarray  # For each gene of `adata.var`, its module or -1.
    strengths: np.ndarray  # For each gene of `adata.var`, its mean correlation within its module or NaN.
    scores: np.ndarray  # Cells x modules.
    batch_key: ColumnKeys | None  # The batches that were removed.


class DifferentialResult(NamedTuple):
    """The result of `compare_coexpression`."""

    table: pd.DataFrame
    n_genes: int
    replicates: Replicates


def estimate_coexpression(data: CoexpressionInput) -> tuple[np.ndarray, Correlations]:
    """Select genes and correlate them. Return their indices into `adata.var` and their correlations."""
    genes, columns = select_genes(data)
    require_memory(
        len(genes) ** 2 * _ESTIMATION_BYTES_PER_PAIR,
        f"Correlating {len(genes):,} genes",
        "Pass fewer genes in `mask_var`, or lower `n_top_genes`.",
    )
    if data.options.method == "latent":
        sums = compute_latent_sums(data.matrix, columns, data.groups, data.depth)
        correlations = estimate_latent_correlations(sums)
    else:
        correlations = _OBSERVED_ESTIMATORS[data.options.method](data.matrix, columns, data.groups)

    n_variable = correlations.is_variable.sum()
    if n_variable < 2:
        raise ValueError(
            f"A correlation needs two genes that vary among comparable cells, but {n_variable} of the {len(genes):,} "
            f"selected genes ({data.gene_rule}) do. Pass other genes in `mask_var`, or more cells."
        )
    return genes, correlations if data.supports_pvalues else correlations._replace(zscores=None)


def find_gene_modules(
    stored: StoredCoexpression, *, batch_key: ColumnKeys | None, min_genes: int, rng: np.random.Generator
) -> GeneModules:
    """Group the tested genes into modules, and score each cell for each module.

    Parameters
    ----------
    stored
        A result with z-scores. Its counts are read only to test the pairs again and to score the cells.
    batch_key
        The batches to remove, or None for those of `stored`. If they differ, the pairs are tested again.
    min_genes
        The minimum size of a module.
    rng
        Seeds the community detection.
    """
    adata = stored.adata
    genes = stored.tested_genes
    options = stored.get_options()
    batch_key = options.batch_key if batch_key is None else batch_key
    # Only the latent test accounts for depth, and only its result has an effective number of cells.
    if stored.n_effective_cells is not None and to_name_list(batch_key) == to_name_list(options.batch_key):
        correlations = stored.read_correlations(genes)
        zscores = stored.read_zscores(genes)
        n_effective_cells = stored.n_effective_cells
    else:
        options = replace(options, method="latent", batch_key=batch_key)
        is_tested = np.isin(np.arange(adata.n_vars), genes)
        data = read_input(adata, options, mask_var=is_tested, group_mask=stored.record.cell_arrays["used"])
        sums = compute_latent_sums(data.matrix, select_genes(data).columns, data.groups, data.depth)
        estimated = estimate_latent_correlations(sums)
        assert estimated.zscores is not None  # The latent estimator always has a test.
        assert estimated.n_effective_cells is not None
        correlations = estimated.estimates
        zscores = estimated.zscores
        n_effective_cells = estimated.n_effective_cells

    tested_labels = assign_modules(zscores, n_effective_cells, min_genes, rng)
    member_genes = genes[tested_labels >= 0]
    labels = np.full(adata.n_vars, -1)
    labels[genes] = tested_labels
    strengths = np.full(adata.n_vars, np.nan, np.float32)
    strengths[member_genes] = compute_member_strengths(correlations, tested_labels)

    scores = np.empty((adata.n_obs, 0), np.float32)
    if len(member_genes):
        counts = read_counts(adata, options.layer, options.use_raw, options.input_scale)
        member_columns = match_names(adata.var_names, counts.var_names)[member_genes]
        batches = read_batches(adata, options.batch_key).codes
        scores = compute_module_scores(counts, member_columns, labels[member_genes], batches)
    return GeneModules(labels, strengths, scores, options.batch_key)


def _make_comparison_table(hypotheses: Hypotheses, comparison: Comparison, condition_names: list[str]) -> pd.DataFrame:
    """Return the table of `tl.differential_coexpression`. The FDR covers the hypotheses that could be tested."""
    is_tested = np.isfinite(comparison.pvalues)
    fdr = np.full(len(is_tested), np.nan)
    if is_tested.any():
        fdr[is_tested] = stats.false_discovery_control(comparison.pvalues[is_tested])
    first_name, second_name = condition_names
    columns = {
        **hypotheses.label_columns,
        f"correlation_{first_name}": comparison.first_correlations,
        f"correlation_{second_name}": comparison.second_correlations,
        "difference": comparison.second_correlations - comparison.first_correlations,
        "pvalue": comparison.pvalues,
        "fdr": fdr,
    }
    return pd.DataFrame(columns).sort_values("pvalue", ignore_index=True)


def compare_coexpression(
    data: CoexpressionInput,
    conditions: Labels,
    *,
    samples: np.ndarray | None,
    gene_modules: pd.Series | None,
    rng: Seed,
) -> DifferentialResult:
    """Test each pair of genes, or each module, for a latent correlation that differs between two conditions.

    Parameters
    ----------
    data
        The input of the latent method.
    conditions
        Each cell's condition: 0, 1, or -1 for an excluded cell.
    samples
        Each cell's sample, of shape `(n_obs,)`, or None to treat the cells as independent.
    gene_modules
        The module of each gene of `adata.var`, or None to test pairs. Every candidate gene must have a module.
    rng
        Seeds the folds that replace the samples in a test of modules.
    """
    genes, columns = select_genes(data)
    depth = data.depth
    # The errors of a module's pairs are correlated, which only the variance between replicates captures.
    replicates = make_replicates(conditions, samples, use_folds=gene_modules is not None, rng=rng)
    n_replicates = len(replicates.first) + len(replicates.second)
    require_memory(
        len(genes) ** 2 * (_COMPARISON_BYTES_PER_PAIR + _REPLICATE_BYTES_PER_PAIR * n_replicates),
        f"Comparing {len(genes):,} genes",
        "Pass fewer genes in `mask_var`, or lower `n_top_genes`.",
    )

    # The selected genes are loaded once, so that each replicate needs no passes over the entire matrix.
    cell_mask = conditions.codes >= 0
    counts = data.matrix.stack(partial(subset_block, columns), cell_mask)
    cell_rows = np.cumsum(cell_mask) - 1
    gene_weights = None if depth.gene_weights is None else depth.gene_weights[columns]

    def sum_replicate(cells: np.ndarray) -> LatentSums:
        return compute_latent_sums(
            BlockMatrix(counts[cell_rows[cells]]),
            np.arange(len(genes)),
            data.groups[cells],
            Depth(depth.cell_depths[cells], gene_weights),
            sandwich=len(replicates.first) == 1,
        )

    hypotheses: Hypotheses
    if gene_modules is None:
        hypotheses = PairHypotheses(data.source.adata.var_names[genes])
    else:
        hypotheses = ModuleHypotheses(gene_modules.iloc[genes])
    comparison = compare_conditions(
        [sum_replicate(cells) for cells in replicates.first],
        [sum_replicate(cells) for cells in replicates.second],
        hypotheses,
        is_paired=replicates.is_paired,
    )
    return DifferentialResult(_make_comparison_table(hypotheses, comparison, conditions.names), len(genes), replicates)
