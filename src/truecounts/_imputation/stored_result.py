"""The record of an imputed or denoised layer: writing it, and reading it after the AnnData has been modified."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts._io.annotations import GeneSelector, Labels, find_genes, to_dataframe, to_name_list
from truecounts._io.block_matrix import BlockMatrix, is_in_memory
from truecounts._io.count_matrix import CountMatrix, read_counts
from truecounts._io.records import Record, check_writable, find_record_keys, read_record, write_record
from truecounts._io.scales import Scale
from truecounts._io.source import MatrixSource
from truecounts._io.verification import (
    VerificationBlock,
    get_input_columns,
    locate_input_columns,
    select_verification_block,
    values_match,
)
from truecounts._stats import broadcast_to_data, mask_columns, replace_data, select_top_k
from truecounts._utils import logger
from truecounts._utils.validation import OPEN_UNIT_INTERVAL

from .count_model_imputer import CountModelImputer, RateQuantilePredictor
from .layer_writer import (
    CellArrays,
    Imputer,
    Layer,
    LayerSpec,
    Predictor,
    compute_filled_fraction,
    compute_layer_block,
)

_N_VERIFICATION_GENES = 8  # The genes that are read in addition to the requested ones, to identify a matrix.
_MAX_VALUE_MARGIN = 1.001  # Allows for rounding when values are compared with the stored maximum.


class ImputationResult(NamedTuple):
    """Everything that an imputation adds to an AnnData."""

    record: Record
    layer: Layer
    obs_columns: Mapping[str, np.ndarray | pd.Categorical]
    var_columns: Mapping[str, np.ndarray]  # See `Imputer.get_var_columns`.

    def write(self, adata: AnnData, *, copy: bool) -> AnnData | None:
        """Store the result in `adata`, or in a copy that is returned."""
        key = self.record.key
        columns = self.record.gene_arrays["column"]
        var_columns = {f"{key}_{suffix}": values[columns] for suffix, values in self.var_columns.items()}
        return write_record(
            adata, self.record, copy=copy, layers={key: self.layer}, obs=self.obs_columns, var=var_columns
        )


def check_output_key(adata: AnnData, key: str, input_layer: str | None, *, copy: bool) -> None:
    """Raise an error if a result cannot be stored under `key`, or if it would overwrite `input_layer`."""
    check_writable(adata, key, "imputation", copy=copy)
    if key == input_layer:
        raise ValueError(
            f"`key_added={key!r}` would overwrite the input, `layer={input_layer!r}`. Choose another name."
        )


def make_record(
    key: str,
    params: Mapping[str, Any],
    counts: CountMatrix,
    spec: LayerSpec,
    imputer: Imputer,
    cell_arrays: CellArrays,
    groups: Labels,
    layer: Layer,
) -> Record:
    """Return the record of a layer. Its keys and their order are part of the file format.

    Parameters
    ----------
    key, params
        The name of the layer, and the user's arguments.
    counts, spec, imputer, cell_arrays
        The arguments of `write_layer`.
    groups
        The cell labels of the fit.
    layer
        The result of `write_layer`, which is summarized and not included.
    """
    # Without a mask, the model also provides the genes that only `.raw` contains.
    is_estimated = counts.source.is_gene.copy()
    if (spec.is_estimated != is_estimated[spec.columns]).any():
        is_estimated = np.isin(np.arange(len(is_estimated)), spec.estimated_columns)
    verification_block, verification_rows = _make_verification_block(counts, spec, imputer, cell_arrays, is_estimated)

    values = imputer.to_dict()
    if spec.keep_observed and not spec.lazy:
        values["share_filled"] = compute_filled_fraction(layer, counts)
    values["populations"] = np.array(groups.names, object)
    values["fills_zeros"] = spec.keep_observed
    values["expression_cutoff"] = float(spec.scale.transform(np.median(counts.scale_factors) / 2))
    values["input"] = {
        "var_names": counts.var_names.to_numpy(object),
        "estimated": is_estimated,
        "scale": {"name": spec.scale.name, "content": spec.scale.content},
        "largest": spec.max_value,
    }
    values["witnesses"] = verification_block

    stored_cell_arrays = dict(cell_arrays) if imputer.stores_cell_arrays else {}
    stored_cell_arrays["population"] = groups.codes
    stored_cell_arrays["unit"] = counts.scale_factors
    stored_cell_arrays["witness"] = verification_rows
    return Record("imputation", key, {**params, **counts.params}, values, stored_cell_arrays, {"column": spec.columns})


def _make_verification_block(
    counts: CountMatrix, spec: LayerSpec, imputer: Imputer, cell_arrays: CellArrays, is_estimated: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return a small block of the input and of the layer, and each cell's row in that block or -1."""
    rows, columns = select_verification_block(counts.probe_indices, counts.gene_totals, np.flatnonzero(is_estimated))
    cell_indices = counts.probe_indices[rows]
    observed = counts.probe_rows[rows]
    block_spec = replace(spec, columns=columns, is_estimated=is_estimated[columns], is_sparse=False)
    estimated = compute_layer_block(
        block_spec,
        imputer.select_genes(block_spec.estimated_columns),
        observed,
        counts.scale_factors[cell_indices],
        *(values[cell_indices] for values in cell_arrays.values()),
    )
    block_rows = np.full(counts.shape[0], -1, np.int32)
    block_rows[cell_indices] = np.arange(len(cell_indices))
    return {"columns": columns, "observed": observed[:, columns].toarray(), "estimated": estimated}, block_rows


def log_result(record: Record, counts: CountMatrix, spec: LayerSpec, fit_summary: str) -> None:
    """Log the input's scale and the outcome of the fit in one line."""
    parts = [str(counts), f"populations: {len(record.values['populations'])}", fit_summary]
    if "share_filled" in record.values:
        parts.append(f"{record.values['share_filled']:.1%} of zeros filled")
    logger.info(f"layers[{record.key!r}]{' (lazy)' if spec.lazy else ''}: {'; '.join(parts)}")


class _GeneLocations(NamedTuple):
    """The requested genes of a `StoredImputation`."""

    var: pd.DataFrame
    input_columns: np.ndarray  # In the matrix that was imputed, or -1.
    layer_columns: np.ndarray  # In `adata`, or -1 for a gene that only `.raw` contains.


class StoredImputation:
    """A reader of the imputation under `key`, and of its input wherever that now is in `adata`.

    A record of format 1 has no description of its input, no verification block and no readable model.
    """

    def __init__(self, adata: AnnData, key: str) -> None:
        self.adata = adata
        self.key = key
        self.record = read_record(adata, key, "imputation", check_genes=False)
        self.fills_zeros = bool(self.record.values["fills_zeros"])
        self._input = self.record.values.get("input", {})
        self._is_format1 = not self._input
        if self._is_format1:
            self.scale = Scale(str(self.record.params["input_scale"]))
        else:
            self.scale = Scale(name=self._input["scale"]["name"], content=self._input["scale"]["content"])

        # The matrices that may contain the input, starting with the one that was read at the time.
        imputed_layers = find_record_keys(adata, "imputation")
        recorded_location = (self.record.params.get("layer"), bool(self.record.params["use_raw"]))
        self._recorded_source: MatrixSource | None = None
        self._sources: list[MatrixSource] = []
        for source in MatrixSource.list_all(adata):
            if source.layer in imputed_layers:
                continue
            if (source.layer, source.use_raw) == recorded_location:
                self._recorded_source = source
                self._sources.insert(0, source)
            else:
                self._sources.append(source)

    def read_genes(self, genes: GeneSelector, interval: float | None = None) -> tuple[pd.DataFrame, list[np.ndarray]]:
        """Read a few genes, without computing a lazy layer.

        Returns
        -------
        The genes' rows of `var`, and dense arrays of shape `(n_cells, n_genes)` on the layer's scale: the observed
        values, the estimates and, if `interval` is given, the lower and the upper bounds.
        """
        if interval is not None:
            interval = OPEN_UNIT_INTERVAL.check(interval, "interval")
            self.record.require_current("`interval`")
            if "model" not in self.record.values:
                raise ValueError(
                    f"`interval={interval}` needs a count model, but uns[{self.key!r}] contains none. "
                    "Run `tc.pp.impute_pblr` with method='count_model', or omit `interval`."
                )
        var, input_columns, layer_columns = self._locate_genes(genes)
        if self._is_format1:
            return var, list(self._read_format1(layer_columns))
        if input_columns.min() < 0:
            raise KeyError(
                f"`genes` contains {list(var.index[input_columns < 0][:10])}, which were not in the input of "
                f"{self.key!r}. Remove them from `genes`, or impute again."
            )

        observed = self._read_observed(input_columns)
        is_layer_usable = (
            is_in_memory(self.adata.layers.get(self.key)) and layer_columns.min() >= 0 and self._is_layer_unchanged()
        )
        if is_layer_usable or "model" not in self.record.values:
            estimates = self._read_layer(layer_columns)
        else:
            estimates = self._predict_estimates(observed, input_columns)
        probabilities = [] if interval is None else [(1 - interval) / 2, (1 + interval) / 2]
        bounds = [self._predict_quantiles(observed, input_columns, probability) for probability in probabilities]
        return var, [observed.toarray(), estimates, *bounds]

    def read_counts(self) -> tuple[CountMatrix, np.ndarray]:
        """Return the counts that were imputed, on whatever scale they now are, and their genes' input columns."""
        if not self._is_format1:
            counts = self._find_counts(self._sources)
            return counts, get_input_columns(self.record, counts.source)
        source = self._recorded_source
        if source is None:
            raise self._make_missing_input_error()
        input_scale = self.scale.name if self.scale.is_normalized else "auto"
        return read_counts(self.adata, source.layer, source.use_raw, input_scale), np.full(len(source.is_gene), -1)

    def get_scale_factors(self) -> np.ndarray:
        """Return each cell's linear value of one count in the layer, or 1 for continuous values such as RPKM."""
        if not self._is_layer_unchanged():
            raise ValueError(f"layers[{self.key!r}] has been transformed since it was computed. Impute again.")
        if not self.scale.is_normalized:
            return np.ones(self.adata.n_obs)
        if self._is_format1:
            counts, _ = self.read_counts()
            # Reading some genes raises an error if the input no longer matches the layer.
            self._read_format1(select_top_k(counts.gene_totals[counts.source.columns], _N_VERIFICATION_GENES))
            scale = counts.scale
            scale_factors = counts.scale_factors
        else:
            scale = self.scale
            scale_factors = self._scale_factors
        return np.ones(self.adata.n_obs) if scale.content == "continuous" else scale_factors

    @property
    def _scale_factors(self) -> np.ndarray:
        return self.record.cell_arrays["unit"]

    def _make_missing_input_error(self) -> ValueError:
        return ValueError(
            f"The input of {self.key!r} is no longer in `X`, `.raw` or a layer. Copy it to one of these before you "
            "scale or overwrite `X`, or impute again."
        )

    def _is_layer_unchanged(self) -> bool:
        """Return whether the layer exists and matches the verification block, if there is one."""
        if self.key not in self.adata.layers:
            return False
        if self._is_format1:
            return True
        layer = MatrixSource(self.adata, self.key)
        block = VerificationBlock.from_record(self.record, layer, _N_VERIFICATION_GENES)
        return values_match(block.read(layer), block.estimated)

    def _locate_genes(self, genes: GeneSelector) -> _GeneLocations:
        """Find `genes` in `adata.var`, or otherwise in `adata.raw.var`."""
        var = to_dataframe(self.adata.var)
        input_columns = np.arange(self.adata.n_vars)
        if not self._is_format1:
            sources = MatrixSource.list_all(self.adata)
            input_columns = get_input_columns(self.record, next(source for source in sources if not source.use_raw))
            # `genes` may also be a boolean mask over `adata.var`.
            has_all_genes = pd.Index(to_name_list(genes)).isin([*var.index, True, False]).all()
            if self.adata.raw is not None and not has_all_genes:
                raw = MatrixSource(self.adata, use_raw=True)
                is_raw_only = ~raw.owner.var_names.isin(var.index)
                var = pd.concat([var, to_dataframe(raw.owner.var)[is_raw_only]], join="inner")
                input_columns = np.append(input_columns, get_input_columns(self.record, raw)[is_raw_only])
        indices = find_genes(var.index, genes)
        if not len(indices):
            raise ValueError("`genes` is empty. Pass at least one gene name.")
        layer_columns = np.where(indices < self.adata.n_vars, indices, -1)
        return _GeneLocations(var.iloc[indices].copy(), input_columns[indices], layer_columns)

    def _find_counts(self, sources: list[MatrixSource]) -> CountMatrix:
        """Return the first of `sources` whose counts match the verification block, even if they were rescaled."""
        for source in sources:
            block = VerificationBlock.from_record(self.record, source)
            values = block.read(source)
            is_unchanged = block.observed.any() and values_match(values, block.observed)
            with suppress(ValueError):  # The source does not contain counts.
                input_scale = self.scale.name if is_unchanged else "auto"
                counts = read_counts(self.adata, source.layer, source.use_raw, input_scale)
                if is_unchanged:
                    return counts
                expected = self.scale.inverse_transform(block.observed) / self._scale_factors[block.cells, None]
                actual = counts.scale.inverse_transform(values) / counts.scale_factors[block.cells, None]
                # A block of zeros matches any matrix, so it is accepted only for the preferred source.
                if values_match(np.rint(actual), np.rint(expected)) and (expected.any() or source is sources[0]):
                    return counts
        raise self._make_missing_input_error()

    def _is_plausible_input(self, values: sparse.csr_array) -> bool:
        """Return whether `values` are in the range of the input and, if that was discrete, are counts on its scale."""
        max_value = _MAX_VALUE_MARGIN * self._input["largest"]
        if not 0 <= values.data.min(initial=0) <= values.data.max(initial=0) <= max_value:
            return False
        return not self.scale.is_discrete or self.scale.contains_counts(values, self._scale_factors)

    def _read_observed(self, input_columns: np.ndarray) -> sparse.csr_array:
        """Return these columns of the input, on the layer's scale."""
        sources_with_genes = []
        for source in self._sources:
            columns = locate_input_columns(self.record, source, input_columns)
            if columns.min() < 0:
                continue
            sources_with_genes.append(source)
            # One pass over the source reads both the requested genes and the verification genes.
            block = VerificationBlock.from_record(self.record, source, _N_VERIFICATION_GENES)
            combined = source.open_matrix().take(columns=np.append(columns, block.columns))
            values = combined[:, : len(columns)]
            block_values = combined[block.cells, len(columns) :].toarray()
            if not values_match(block_values, block.observed):
                continue
            if block_values.any():
                return values
            # A block of zeros matches any matrix, so it is accepted only for the preferred source.
            if source is self._sources[0] and self._is_plausible_input(mask_columns(values, source.is_gene[columns])):
                return values

        # No source is unchanged, so recover the counts from one that was rescaled.
        counts = self._find_counts(sources_with_genes)
        columns = locate_input_columns(self.record, counts.source, input_columns)
        if not counts.source.is_gene[columns].all():
            raise self._make_missing_input_error()
        values = counts.scale.to_counts(counts.source.open_matrix().take(columns=columns), counts.scale_factors)
        scale_factors = broadcast_to_data(values, self._scale_factors)
        return replace_data(values, self.scale.from_counts(values.data, scale_factors))

    def _read_layer(self, layer_columns: np.ndarray) -> np.ndarray:
        if layer_columns.min() < 0 or not self._is_layer_unchanged():
            raise ValueError(
                f"layers[{self.key!r}] is missing, has been transformed or lacks the requested genes, and "
                f"uns[{self.key!r}] contains no count model from which to recompute it. Impute again."
            )
        return MatrixSource(self.adata, self.key).open_matrix().take(columns=layer_columns).toarray()

    def _read_format1(self, layer_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the observed values and the estimates, after checking that they are consistent with each other."""
        estimates = self._read_layer(layer_columns)
        source = self._recorded_source
        if source is None:
            raise self._make_missing_input_error()
        observed = source.open_matrix().take(columns=source.columns[layer_columns]).toarray()
        is_consistent = values_match(observed, estimates * (observed != 0)) if self.fills_zeros else observed.min() >= 0
        if not is_consistent:
            raise self._make_missing_input_error()
        return observed, estimates

    def _predict_estimates(self, observed: sparse.csr_array, input_columns: np.ndarray) -> np.ndarray:
        """Recompute these columns of the layer from the stored model."""
        is_estimated = self._input["estimated"][input_columns]
        columns = np.arange(len(input_columns))
        spec = LayerSpec(self.scale, self._input["largest"], columns, is_estimated, keep_observed=self.fills_zeros)
        imputer, cell_arrays = CountModelImputer.from_record(self.record)
        return self._apply_predictor(observed, spec, imputer.select_genes(input_columns[is_estimated]), cell_arrays)

    def _predict_quantiles(
        self, observed: sparse.csr_array, input_columns: np.ndarray, probability: float
    ) -> np.ndarray:
        """Return the `probability` quantile of the rates in these columns, on the layer's scale."""
        is_estimated = self._input["estimated"][input_columns]
        spec = LayerSpec(self.scale, np.inf, np.arange(len(input_columns)), is_estimated, keep_observed=False)
        predictor, cell_arrays = RateQuantilePredictor.from_record(
            self.record, input_columns[is_estimated], probability
        )
        return self._apply_predictor(observed, spec, predictor, cell_arrays)

    def _apply_predictor(
        self, observed: sparse.csr_array, spec: LayerSpec, predictor: Predictor, cell_arrays: CellArrays
    ) -> np.ndarray:
        process_block = partial(compute_layer_block, spec, predictor)
        return BlockMatrix(observed).stack(process_block, self._scale_factors, *cell_arrays.values())
