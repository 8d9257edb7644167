"""Label and impute the cells of a query with the stored count model of a reference."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts._count_model.likelihood import LOG_ZERO
from truecounts._count_model.model import CellEmbedding, CountModel
from truecounts._io.annotations import Labels, get_current_names, to_name_list
from truecounts._io.count_matrix import CountMatrix
from truecounts._io.records import Record, read_gene_arrays, read_record
from truecounts._io.source import MatrixSource, match_names
from truecounts._stats import make_indicator_matrix, sample_capped, split_indices_by_label
from truecounts._utils import limit_blas_threads

from .count_model_imputer import CountModelImputer
from .layer_writer import LayerSpec, write_layer
from .query_batch import QueryBatch
from .stored_result import ImputationResult, log_result, make_record

_MIN_SHARED_GENES = 50
_MIN_SHARED_FRACTION = 0.05
_MAX_SAMPLE_CELLS = 10_000  # For the alignment and novelty, unless that leaves too few for each batch.
_BATCH_SAMPLE_LIMITS = (200, 2000)


class StoredReference(NamedTuple):
    """The record of a reference, with the current names of its labels."""

    record: Record
    label_key: str  # The column of `obs` to which the labels are transferred.
    label_names: list[str]


def read_reference(reference: AnnData, key: str) -> StoredReference:
    """Read the record under `key`, and raise an error if it has no count model that can assign new cells."""
    record = read_record(reference, key, "imputation", check_genes=False)
    record.require_current("`tl.ingest`")
    if "reference" not in record.values:
        raise ValueError(
            f"`reference` has no count model that was fitted to it under `key={key!r}`. Run `tc.pp.impute_pblr` with "
            "method='count_model', or `tc.pp.denoise`, on it."
        )
    label_key = "_".join(to_name_list(record.params.get("groupby"))) or f"{key}_population"
    stored_names = list(record.values["populations"])
    label_names = get_current_names(reference, label_key, record.cell_arrays["population"], stored_names)
    return StoredReference(record, label_key, label_names)


def match_model_genes(source: MatrixSource, reference: AnnData, record: Record) -> np.ndarray:
    """Return the model's index of each gene of the query `source`, or -1.

    A gene is matched by its current name in `reference`, or otherwise by its name at the time of the fit.
    """
    query_names = source.owner.var_names
    stored_names = pd.Index(record.values["input"]["var_names"])
    indices = match_names(query_names, stored_names)
    gene_arrays = read_gene_arrays(reference, reference, record.key)
    if gene_arrays is not None:
        current_indices = np.append(gene_arrays["column"], -1)[match_names(query_names, reference.var_names)]
        indices = np.where(np.isin(indices, current_indices), -1, indices)
        indices = np.where(current_indices >= 0, current_indices, indices)
    is_detected = CountModel.from_dict(record.values, predict_only=True).genes.intercepts > LOG_ZERO
    indices[~(is_detected[indices] & source.is_gene) | query_names.duplicated(keep=False)] = -1

    n_shared = (indices >= 0).sum()
    n_detected = is_detected.sum()
    min_shared = max(_MIN_SHARED_GENES, _MIN_SHARED_FRACTION * min(len(query_names), n_detected))
    min_shared = int(np.ceil(min(min_shared, n_detected)))
    if n_shared < min_shared:
        raise ValueError(
            f"`query` shares only {n_shared} genes with `reference`, but at least {min_shared} are required. Use the "
            f"same kind of unique `var_names` in both: `query` has {list(query_names[:3])}, and `reference` has "
            f"{list(stored_names[:3])}."
        )
    return indices


def run_ingest(
    counts: CountMatrix,
    spec: LayerSpec,
    reference: StoredReference,
    model_genes: np.ndarray,
    *,
    batches: Labels,
    params: Mapping[str, Any],
    rng: np.random.Generator,
) -> ImputationResult:
    """Label and impute the query `counts`, without modifying any AnnData.

    Parameters
    ----------
    counts, spec, params
        As in `run_imputation`.
    reference
        The result of `read_reference`.
    model_genes
        The result of `match_model_genes`.
    batches
        The query's batches, each of which is aligned to the reference.
    rng
        Samples the cells.
    """
    # 1. Align each batch, and assign its cells to the reference's populations.
    model = CountModel.from_dict(reference.record.values)
    query_batches = _fit_query_batches(counts, batches.codes, model, model_genes, rng)
    with limit_blas_threads():
        results = counts.enlarge_blocks().stack(
            partial(_classify_block, query_batches), batches.codes, description="Assigning cells"
        )
    populations = results[:, 0].astype(np.intp)
    is_novel = results[:, 2] > 0
    groups = Labels(model.population_groups[populations], reference.label_names)

    # 2. Restrict the model to the query's genes, with the query's batches in place of the reference's covariates.
    n_populations = len(model.population_sizes)
    batch_offsets = np.full((len(query_batches), len(model_genes)), LOG_ZERO, np.float32)
    for offsets, query_batch in zip(batch_offsets, query_batches, strict=True):
        offsets[query_batch.columns] = query_batch.log_effects
    query_model = CountModel.from_dict(reference.record.values, predict_only=True)
    query_model = replace(query_model, offsets=model.offsets[:n_populations], batch_effects=None)
    imputer = CountModelImputer.from_model(
        query_model.select_genes(model_genes), reference.record.params.get("min_value")
    )
    var_columns = imputer.get_var_columns()
    imputer = replace(imputer, model=replace(imputer.model, offsets=np.vstack([imputer.model.offsets, batch_offsets])))
    offset_rows = np.column_stack([populations, n_populations + batches.codes])
    cells = CellEmbedding(results[:, 3:], model.population_dropout_indices[populations], offset_rows)
    cell_arrays = imputer.make_cell_arrays(cells, counts.depth)

    # 3. Compute the layer and its record.
    layer = write_layer(counts, spec, imputer, cell_arrays)
    record = make_record(reference.record.key, params, counts, spec, imputer, cell_arrays, groups, layer)
    n_genes = min(len(query_batch.columns) for query_batch in query_batches)
    summary = f"assigned by {n_genes:,} shared genes, {is_novel.mean():.1%} novel"
    unaligned = [name for name, batch in zip(batches.names, query_batches, strict=True) if not batch.is_aligned]
    if unaligned:
        summary += f"; too few shared cell types to align {unaligned if len(query_batches) > 1 else 'the query'}"
    log_result(record, counts, spec, summary)
    obs_columns = {
        reference.label_key: pd.Categorical.from_codes(groups.codes, groups.names),
        f"{reference.label_key}_confidence": results[:, 1],
        f"{reference.label_key}_novel": is_novel,
    }
    return ImputationResult(record, layer, obs_columns, var_columns)


@limit_blas_threads()
def _fit_query_batches(
    counts: CountMatrix, batches: np.ndarray, model: CountModel, model_genes: np.ndarray, rng: np.random.Generator
) -> list[QueryBatch]:
    n_batches = batches.max() + 1
    gene_totals = counts.gene_totals[None]
    if n_batches > 1:
        gene_totals = counts.sum(partial(_sum_batch_totals, n_batches), batches).toarray()
    # A batch of empty cells alone is represented by them.
    is_eligible = (counts.depth > 0) | (gene_totals.sum(axis=1) == 0)[batches]
    size = int(np.clip(_MAX_SAMPLE_CELLS // n_batches, *_BATCH_SAMPLE_LIMITS))
    sample = sample_capped(np.where(is_eligible, batches, -1), size, rng)
    sample_counts = counts.take(sample)
    return [
        QueryBatch.fit(model, model_genes, sample_counts[rows], totals, rng)
        for rows, totals in zip(split_indices_by_label(batches[sample]), gene_totals, strict=True)
    ]


def _sum_batch_totals(n_batches: int, block: sparse.csr_array, batches: np.ndarray) -> sparse.csr_array:
    return make_indicator_matrix(batches, np.array([n_batches])).T @ block


def _classify_block(query_batches: list[QueryBatch], block: sparse.csr_array, batches: np.ndarray) -> np.ndarray:
    """Return the result of `QueryBatch.classify_cells` for a block of cells of any batches."""
    groups = zip(query_batches, split_indices_by_label(batches), strict=False)
    results = np.vstack([query_batch.classify_cells(block[rows]) for query_batch, rows in groups if len(rows)])
    return results[np.argsort(np.argsort(batches, kind="stable"))].astype(np.float32)
