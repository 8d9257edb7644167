"""A Gaussian copula in factor form: a gene's normal score is loadings @ factors plus independent noise."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from truecounts._io.archive import register_kind
from truecounts._stats import make_csr
from truecounts._stats.fast_math import draw_normals, float32
from truecounts._utils import kernel

ALL_GROUPS = -1
# A template's factors can lie dozens of standard deviations out, where a quantile would be absurd or infinite.
MAX_SCORE = float32(6)


@register_kind(
    "Component",
    keys=["group", "genes", "loadings", "templates", "noise_scales", "jitter"],
    field_names={"genes": "gene_indices", "templates": "template_factors"},
)
@dataclass(frozen=True)
class CopulaComponent:
    """A set of factors that act on a subset of the genes, in one group or in `ALL_GROUPS`."""

    group: int
    gene_indices: np.ndarray
    loadings: np.ndarray | sparse.csr_array  # Factors x `gene_indices`.
    # A twin resamples its factors: a new cell takes those of a template (a reference cell), plus jitter.
    template_factors: np.ndarray | None = None  # Templates x factors, with unit variance.
    noise_scales: np.ndarray | None = None  # For each template, the scale of the genes' independent noise.
    jitter: float = 0.0  # The standard deviation of the jitter.

    @property
    def n_factors(self) -> int:
        """The number of factors."""
        return self.loadings.shape[0]


@kernel
def _add_dense_component(
    scores: np.ndarray, rows: np.ndarray, gene_indices: np.ndarray, shared_scores: np.ndarray, noise_scales: np.ndarray
) -> None:
    """Scale `scores[rows, gene_indices]` by `noise_scales` and add `shared_scores`, in place, up to `MAX_SCORE`."""
    for index in range(len(rows)):
        cell_scores = scores[rows[index]]
        cell_shared_scores = shared_scores[index]
        for column in range(len(gene_indices)):
            gene = np.uint64(gene_indices[column])
            cell_scores[gene] = min(noise_scales[index] * cell_scores[gene] + cell_shared_scores[column], MAX_SCORE)


@kernel
def _add_sparse_component(
    scores: np.ndarray,
    rows: np.ndarray,
    factors: np.ndarray,
    factor_indices: np.ndarray,
    gene_indices: np.ndarray,
    loadings: np.ndarray,
) -> None:
    """Add the product of `factors` and loadings in COO format to `scores[rows]`, in place."""
    for index in range(len(rows)):
        cell_scores = scores[rows[index]]
        cell_factors = factors[index]
        for entry in range(len(gene_indices)):
            factor = cell_factors[np.uint32(factor_indices[entry])]
            cell_scores[np.uint32(gene_indices[entry])] += loadings[entry] * factor


def _expand_loadings(component: CopulaComponent, n_genes: int) -> sparse.csr_array:
    """Return the component's loadings with a column for every gene."""
    loadings = sparse.csr_array(component.loadings)
    gene_indices = component.gene_indices[loadings.indices]
    return make_csr(loadings.data, gene_indices, loadings.indptr, (component.n_factors, n_genes))


class Copula:
    """A sampler of correlated standard normal scores."""

    def __init__(self, components: list[CopulaComponent], n_groups: int, n_genes: int) -> None:
        self._components = components
        self._n_genes = n_genes
        self._coo_loadings: list[sparse.coo_array | None] = []
        communalities = np.zeros((n_groups, n_genes))
        for component in components:
            loadings = component.loadings
            if isinstance(loadings, np.ndarray):
                self._coo_loadings.append(None)
                squared_loadings = loadings**2
            else:
                # In the order of the genes, the scores are accessed sequentially.
                self._coo_loadings.append(_expand_loadings(component, n_genes).tocsc().tocoo())
                squared_loadings = loadings.power(2)
            groups = slice(None) if component.group == ALL_GROUPS else component.group
            communalities[groups, component.gene_indices] += np.ravel(squared_loadings.sum(axis=0))
        self._noise_stds = np.sqrt(np.maximum(1 - communalities, 0)).astype(float32)

    def draw_scores(
        self, rng_keys: np.ndarray, group_codes: np.ndarray, template_indices: np.ndarray | None
    ) -> np.ndarray:
        """Draw normal scores of shape `(n_cells, n_genes)`.

        Parameters
        ----------
        rng_keys
            Array of shape `(n_cells,)`: the key of each cell's random sequence.
        group_codes
            Array of shape `(n_cells,)`: each cell's group.
        template_indices
            Array of shape `(n_cells,)`: each cell's template. Required if the components have templates.
        """
        scores = draw_normals(rng_keys, self._n_genes, stds=self._noise_stds, std_rows=group_codes)
        counter = self._n_genes  # The factors continue each cell's random sequence after the genes.
        for component, coo_loadings in zip(self._components, self._coo_loadings, strict=True):
            rows = np.flatnonzero((group_codes == component.group) | (component.group == ALL_GROUPS))
            factors = draw_normals(rng_keys[rows], component.n_factors, counter)
            counter += component.n_factors
            noise_scales = np.ones(len(rows), float32)
            if component.template_factors is not None and component.noise_scales is not None:
                assert template_indices is not None
                templates = template_indices[rows]
                template_weight = (1 - component.jitter**2) ** 0.5
                factors = template_weight * component.template_factors[templates] + component.jitter * factors
                noise_scales = component.noise_scales[templates]
            if coo_loadings is None:
                _add_dense_component(scores, rows, component.gene_indices, factors @ component.loadings, noise_scales)
            else:
                _add_sparse_component(scores, rows, factors, coo_loadings.row, coo_loadings.col, coo_loadings.data)
        return scores

    def stack_loadings(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the loadings of all components with shape `(n_factors, n_genes)`, and each factor's group."""
        blocks = [sparse.csr_array((0, self._n_genes), dtype=float32)]
        factor_groups = []
        for component in self._components:
            blocks.append(_expand_loadings(component, self._n_genes))
            factor_groups += [component.group] * component.n_factors
        return sparse.vstack(blocks, format="csr").sorted_indices(), np.array(factor_groups, int)
