"""Conversion of the simulators' `coexpression` argument to the components of a copula."""

import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from truecounts._io.archive import register_kind
from truecounts._stats.fast_math import float32
from truecounts._utils.validation import get_group_index

from .copula import ALL_GROUPS, CopulaComponent
from .correlation import TOLERANCE, compute_symmetric_root, find_nearest_correlation
from .params import Module

HOUSEKEEPING = "housekeeping"

# A generated module has the size of a pathway, and is divided into more strongly correlated submodules.
# Two genes of a submodule have a correlation of 0.1 to 0.8.
_MODULE_SIZE_RANGE = (20, 200)
_SUBMODULE_SIZE_RANGE = (5, 40)
_STRENGTH_RANGE = (0.1, 0.4)  # The correlation due to a module, and the amount that a submodule adds.
_MEMBERSHIP_RANGE = (0.7, 1.0)  # A per-gene factor on both loadings.
_NEGATIVE_SUBMODULE_FRACTION = 0.2


@register_kind("Factors", keys=["loadings"])
@dataclass(frozen=True)
class LowRankCorrelation:
    """An estimated correlation matrix whose off-diagonal entries are those of `loadings.T @ loadings`."""

    loadings: np.ndarray  # Factors x genes.


CorrelationMatrix: TypeAlias = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix | LowRankCorrelation
Coexpression: TypeAlias = bool | Sequence[Module] | CorrelationMatrix | Mapping[str, CorrelationMatrix] | None


@dataclass(frozen=True)
class CandidateGenes:
    """The indices of the genes that a simulation mode makes available for co-expression."""

    markers: list[np.ndarray]  # For each group, the genes that are co-expressed within it.
    shared: np.ndarray  # The genes of generated modules that apply to all groups.
    housekeeping: np.ndarray  # In decreasing order of expression.


def build_components(
    coexpression: Coexpression,
    candidates: CandidateGenes,
    group_names: list[str],
    var_names: pd.Index,
    rng: np.random.Generator,
) -> tuple[list[CopulaComponent], np.ndarray]:
    """Return the copula's components, and each gene's module number or -1.

    Parameters
    ----------
    coexpression
        The user's argument, as documented in `sim.groups`.
    candidates
        The genes to which generated modules and unlabeled matrices in a mapping are assigned.
    group_names, var_names
        The names by which `coexpression` may refer to groups and genes.
    rng
        The generator for the modules of `coexpression=True`.
    """
    n_genes = len(var_names)
    if coexpression is None or isinstance(coexpression, bool | np.bool_):
        gene_sets = [*enumerate(candidates.markers), (ALL_GROUPS, candidates.shared)] if coexpression else []
        return _generate_components(gene_sets, n_genes, rng)
    if isinstance(coexpression, Mapping):
        components = _convert_mapping(coexpression, candidates, group_names, var_names)
    elif isinstance(coexpression, list | tuple) and all(isinstance(item, Module) for item in coexpression):
        components = _convert_modules(coexpression, group_names, n_genes)
    else:
        components = [_convert_matrix(coexpression, ALL_GROUPS, np.arange(n_genes), "genes", var_names)]
    module_codes = np.full(n_genes, -1)
    for component in components:
        module_codes[component.gene_indices] = module_codes.max() + 1
    return components, module_codes


def _generate_components(
    gene_sets: list[tuple[int, np.ndarray]], n_genes: int, rng: np.random.Generator
) -> tuple[list[CopulaComponent], np.ndarray]:
    """Generate a component for each `(group, gene_indices)` pair, and number the modules consecutively."""
    components = []
    module_codes = np.full(n_genes, -1)
    for group, gene_indices in gene_sets:
        if len(gene_indices) > 1:
            loadings, modules = _draw_nested_modules(len(gene_indices), rng)
            component = CopulaComponent(group, rng.permutation(gene_indices), loadings)
            module_codes[component.gene_indices] = module_codes.max() + 1 + modules
            components.append(component)
    return components, module_codes


def _draw_nested_modules(n_genes: int, rng: np.random.Generator) -> tuple[sparse.csr_array, np.ndarray]:
    """Draw the loadings of random modules and their submodules, and return them with each gene's module."""
    positions = np.arange(n_genes)
    module_starts = _draw_segment_starts(n_genes, _MODULE_SIZE_RANGE, rng)
    submodule_starts = np.union1d(module_starts, _draw_segment_starts(n_genes, _SUBMODULE_SIZE_RANGE, rng))
    modules = np.searchsorted(module_starts, positions, "right") - 1
    submodules = np.searchsorted(submodule_starts, positions, "right") - 1

    signs = np.where(rng.random(len(submodule_starts)) < _NEGATIVE_SUBMODULE_FRACTION, -1, 1)
    module_loadings = np.sqrt(rng.uniform(*_STRENGTH_RANGE, len(module_starts)))[modules] * signs[submodules]
    submodule_loadings = np.sqrt(rng.uniform(*_STRENGTH_RANGE, len(submodule_starts)))[submodules]
    memberships = rng.uniform(*_MEMBERSHIP_RANGE, n_genes)

    values = np.append(module_loadings, submodule_loadings) * np.tile(memberships, 2)
    factor_indices = np.append(modules, len(module_starts) + submodules)
    return sparse.csr_array((values.astype(float32), (factor_indices, np.tile(positions, 2)))), modules


def _draw_segment_starts(length: int, size_range: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return the start indices of consecutive segments of `range(length)` with log-uniform sizes."""
    min_size, max_size = size_range
    log_sizes = rng.uniform(np.log(min_size), np.log(max_size), length // min_size + 1)
    starts = np.cumsum(np.exp(log_sizes).astype(int))
    return np.append(0, starts[starts <= length - _SUBMODULE_SIZE_RANGE[0]])


def _convert_modules(modules: Sequence[Module], group_names: list[str], n_genes: int) -> list[CopulaComponent]:
    """Return a one-factor component for each module, on consecutive genes."""
    total_size = sum(module.size for module in modules)
    if total_size > n_genes:
        raise ValueError(
            f"`coexpression` has modules with {total_size} genes in total, but `n_genes`={n_genes}. "
            "Use smaller modules or more genes."
        )
    components = []
    start = 0
    for module in modules:
        group = ALL_GROUPS if module.group is None else get_group_index(module.group, group_names, "coexpression")
        n_negative = round(module.negative_share * module.size)
        loadings = np.full((1, module.size), np.sqrt(module.strength), float32)
        loadings[:, module.size - n_negative :] *= -1
        components.append(CopulaComponent(group, start + np.arange(module.size), loadings))
        start += module.size
    return components


def _convert_mapping(
    matrices: Mapping[str, CorrelationMatrix], candidates: CandidateGenes, group_names: list[str], var_names: pd.Index
) -> list[CopulaComponent]:
    """Return a component for each matrix of a mapping whose keys are group names or "housekeeping"."""
    components = []
    for name, matrix in matrices.items():
        if name == HOUSEKEEPING and name not in group_names:
            group = ALL_GROUPS
            gene_indices = candidates.housekeeping
            gene_description = "housekeeping genes (see `housekeeping_prob`)"
        else:
            group = get_group_index(name, group_names, "coexpression")
            gene_indices = candidates.markers[group]
            gene_description = f"markers of {name!r} (see `n_markers`)"
        components.append(_convert_matrix(matrix, group, gene_indices, gene_description, var_names))

    shared_genes = [gene for other in components if other.group == ALL_GROUPS for gene in other.gene_indices]
    for component in components:
        overlap = component.gene_indices[np.isin(component.gene_indices, shared_genes)]
        if component.group != ALL_GROUPS and len(overlap):
            raise ValueError(
                f"`coexpression` has the genes {list(var_names[overlap[:10]])} in the matrices of both "
                f"{group_names[component.group]!r} and {HOUSEKEEPING!r}. Remove them from one."
            )
    return components


def _convert_matrix(
    user_matrix: object, group: int, gene_indices: np.ndarray, gene_description: str, var_names: pd.Index
) -> CopulaComponent:
    """Return the component of one correlation matrix, on the genes that it names or else the first `gene_indices`."""
    if isinstance(user_matrix, LowRankCorrelation):
        loadings = user_matrix.loadings
        return CopulaComponent(group, gene_indices[: loadings.shape[1]], loadings[:, : len(gene_indices)])
    matrix = _to_square_array(user_matrix)
    if isinstance(user_matrix, pd.DataFrame) and not pd.api.types.is_integer_dtype(user_matrix.index):
        names = user_matrix.index
        gene_indices = var_names.get_indexer(names)
        if not names.equals(user_matrix.columns) or not names.is_unique or (gene_indices < 0).any():
            raise ValueError(
                f"`coexpression` has the rows {reprlib.repr(list(names))} and the columns "
                f"{reprlib.repr(list(user_matrix.columns))}. They must be the same unique gene names, from "
                f"{var_names[0]!r} to {var_names[-1]!r}. To use other gene names, pass `var_names`."
            )
    elif len(matrix) > len(gene_indices):
        raise ValueError(
            f"`coexpression` has {len(matrix)} rows, but there are only {len(gene_indices)} {gene_description}. "
            "Pass a smaller matrix."
        )
    return CopulaComponent(group, gene_indices[: len(matrix)], _factorize_correlation(matrix))


def _to_square_array(user_matrix: object) -> np.ndarray:
    """Return `user_matrix` as a dense float array, and raise ValueError unless it is square and not empty."""
    dense = user_matrix.toarray() if isinstance(user_matrix, sparse.sparray | sparse.spmatrix) else user_matrix
    try:
        matrix = np.asarray(dense, float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        actual = f"an array of shape {matrix.shape}" if matrix.size else repr(user_matrix)
        raise ValueError(
            "`coexpression` must be True, False, a square correlation matrix, a mapping from groups to such "
            f"matrices or a list of `Module`s, not {actual}."
        )
    return matrix


def _factorize_correlation(matrix: np.ndarray) -> np.ndarray:
    """Validate a correlation matrix, and return float32 loadings that reproduce it."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"`coexpression` has {(~np.isfinite(matrix)).sum()} NaN or infinite values. Replace them.")
    asymmetry = np.abs(matrix - matrix.T).max()
    if asymmetry > TOLERANCE:
        raise ValueError(f"`coexpression` must be symmetric, but differs from its transpose by up to {asymmetry:.3g}.")
    diagonal = np.diag(matrix)
    if np.abs(diagonal - 1).max() > TOLERANCE or np.abs(matrix).max() > 1 + TOLERANCE:
        raise ValueError(
            "`coexpression` must have 1 on the diagonal and values from -1 to 1 elsewhere, but its diagonal ranges "
            f"from {diagonal.min():g} to {diagonal.max():g} and its maximum magnitude is {np.abs(matrix).max():g}."
        )
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    if eigenvalues[0] < -TOLERANCE:
        nearest = find_nearest_correlation(matrix)
        warnings.warn(
            "`coexpression` is not positive semi-definite, so the nearest correlation matrix is used. "
            f"Their Frobenius distance is {np.linalg.norm(nearest - matrix):.3g}.",
            stacklevel=2,
        )
        eigenvalues, eigenvectors = np.linalg.eigh(nearest)
    return compute_symmetric_root(eigenvalues, eigenvectors).astype(float32)
