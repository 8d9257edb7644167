"""The imputer for PBLR's bounded low-rank matrix completion by ADMM (Zhang and Zhang, 2021)."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from truecounts._io.count_matrix import CountMatrix
from truecounts._pblr.imputation import MAX_GRAM_ORDER, compute_boundary_errors, estimate_peak_bytes, impute_blocks
from truecounts._pblr.input import PBLRInput, to_counts
from truecounts._utils import require_memory

from .layer_writer import CellArrays, LayerSpec

_SIZE_ADVICE = "Remove rarely detected genes first, or use method='count_model'."


class ADMMOptions(NamedTuple):
    """The validated options of `impute_pblr(method="admm")`."""

    is_variable: np.ndarray  # Whether each column of the input is completed within each population.
    boundary: str | None
    normalize_depth: bool
    delta: float
    tol: float
    max_iter: int


def check_admm_size(spec: LayerSpec, shape: tuple[int, int]) -> None:
    """Raise an error if an input of `shape` is too large for the solver, or its layer too large for memory."""
    n_cells, n_genes = shape
    if min(shape) > MAX_GRAM_ORDER:
        raise ValueError(
            f"method='admm' requires at most {MAX_GRAM_ORDER:,} cells or at most {MAX_GRAM_ORDER:,} genes, but the "
            f"input has {n_cells:,} cells and {n_genes:,} genes. {_SIZE_ADVICE}"
        )
    # Nearly every zero is filled, so a sparse layer stores an index and a value for each entry.
    require_memory(n_cells * (4 * n_genes + 8 * len(spec.estimated_columns)), "method='admm'", _SIZE_ADVICE)


@dataclass(frozen=True)
class ADMMImputer:
    """An imputer that looks up a completed matrix, which is one of its cell arrays."""

    stores_cell_arrays: ClassVar[bool] = False

    columns: np.ndarray  # The columns of the completed matrix that `predict` returns.
    is_variable: np.ndarray
    boundary: str | None
    boundary_errors: dict[str, float] | None  # The validation error of each boundary, for `boundary="auto"`.
    # These two have a value for each population's submatrix, and then one for the submatrix of the other genes.
    n_iter: np.ndarray
    converged: np.ndarray

    @classmethod
    def fit(
        cls, counts: CountMatrix, populations: np.ndarray, options: ADMMOptions, rng: np.random.Generator
    ) -> tuple["ADMMImputer", CellArrays]:
        """Complete the submatrix of each population and that of the other genes, in memory."""
        is_variable = options.is_variable
        require_memory(estimate_peak_bytes(populations, is_variable), "method='admm'", _SIZE_ADVICE)
        pblr_input = PBLRInput.from_counts(counts, normalize_depth=options.normalize_depth)
        log_expression = pblr_input.read_log_expression()
        boundary = options.boundary
        errors = None
        if boundary == "auto":
            errors = compute_boundary_errors(log_expression, populations, is_variable, rng)
            boundary = min(errors, key=errors.__getitem__)
        n_iter, converged = impute_blocks(
            log_expression,
            populations,
            is_variable,
            boundary,
            delta=options.delta,
            tol=options.tol,
            max_iter=options.max_iter,
        )
        if not converged.all():
            warnings.warn(
                f"ADMM did not converge in {(~converged).sum()} of {len(converged)} blocks with "
                f"max_iter={options.max_iter} and tol={options.tol:g}. Increase `max_iter` or `tol`.",
                ConvergenceWarning,
                stacklevel=4,  # This method, `run_imputation`, the public function, and its caller.
            )
        imputer = cls(np.arange(counts.shape[1]), is_variable, boundary, errors, n_iter, converged)
        return imputer, {"log_expression": log_expression, "scale_factors": pblr_input.factors}

    def select_genes(self, columns: np.ndarray) -> "ADMMImputer":
        """Return an imputer for blocks that contain only these columns of the input."""
        return replace(self, columns=self.columns[columns])

    def find_fillable_genes(self, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return a mask of all genes, since any zero may be filled."""
        return np.ones(len(self.columns), bool)

    def predict(self, block: sparse.csr_array, /, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return the block's rows of the completed matrix, as counts."""
        log_expression, scale_factors = cell_arrays
        return to_counts(log_expression.take(self.columns, axis=1), scale_factors)

    def to_dict(self) -> dict[str, Any]:
        """Return the imputer's entries of `uns[key]`. Their keys and their order are part of the file format."""
        return {
            "boundary": self.boundary or "none",
            "boundary_errors": self.boundary_errors,
            "n_iter": self.n_iter,
            "converged": self.converged,
            "selected": self.is_variable,
        }

    def get_var_columns(self) -> dict[str, np.ndarray]:
        """Return the mask of the variable genes."""
        return {"selected": self.is_variable}

    def describe_fit(self) -> str:
        """Return a summary for the log."""
        return f"boundary: {self.boundary or 'none'}; ADMM iterations: up to {self.n_iter.max()}"
