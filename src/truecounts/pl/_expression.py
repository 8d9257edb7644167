"""The expression of a few genes before and after imputation, on a common scale."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from truecounts._imputation.stored_result import StoredImputation
from truecounts._io import to_name_list

GeneNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_COLOR_LIMIT_PERCENTILE = 99  # Of the positive values, so that one outlier does not compress the color scale.


class ExpressionPair(NamedTuple):
    """The observed and estimated expression, cells x genes, on a log scale."""

    gene_names: list[str]
    observed: np.ndarray
    estimated: np.ndarray
    bounds: list[np.ndarray]  # The lower and upper bounds of the interval, or empty if none was requested.
    estimate_title: str
    unit: str

    @classmethod
    def from_imputation(
        cls, adata: AnnData, genes: GeneNames, key: str, interval: float | None = None
    ) -> "ExpressionPair":
        """Read `genes` from the result under `key`, as `get.imputed` does. A lazy layer is not computed."""
        gene_sets = genes.values() if isinstance(genes, Mapping) else [genes]
        stored = StoredImputation(adata, key)
        gene_names = [gene for gene_set in gene_sets for gene in to_name_list(gene_set)]
        var, matrices = stored.read_genes(gene_names, interval)
        if stored.scale.log_base:
            unit = "log expression"
        else:
            unit = "log(1 + expression)" if stored.scale.is_normalized else "log(1 + count)"
            matrices = [np.log1p(stored.scale.inverse_transform(matrix)).astype(matrix.dtype) for matrix in matrices]
        observed, estimated, *bounds = matrices
        return cls(list(var.index), observed, estimated, bounds, "Imputed" if stored.fills_zeros else "Denoised", unit)

    @property
    def matrices_by_title(self) -> dict[str, np.ndarray]:
        """The observed and the estimated values, under the titles of their panels."""
        return {"Observed": self.observed, self.estimate_title: self.estimated}

    def compute_color_limits(self) -> np.ndarray:
        """Return each gene's upper color limit, which the observed and the estimated values have in common."""
        limits = [
            np.percentile(values[values > 0], _COLOR_LIMIT_PERCENTILE) if values.any() else 1
            for values in np.maximum(self.observed, self.estimated).T
        ]
        return np.array(limits)
