"""Technical noise that originates in the droplet: doublets and ambient RNA."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse, special

from truecounts._io.archive import register_kind
from truecounts._stats import to_csr
from truecounts._stats.fast_math import draw_normals
from truecounts._stats.negative_binomial import compute_quantiles
from truecounts._utils import make_slices
from truecounts._utils.validation import FRACTION, Range, check_fields

from .copula import Copula
from .model import MIN_MEAN, Cells, Columns, ExpressionModel, get_block_size

_N_REPRESENTATIVE_CELLS = 2000
# These salts make the draws independent of the other noise of the same cell.
_DOUBLET_SALT = np.uint64(0xD0B1E75)
_AMBIENT_SALT = np.uint64(0xA3B1E27)
_PER_CELL_COUNTER = 1 << 30  # Per-cell draws come after all per-gene draws in a cell's random sequence.


@register_kind("Doublets", keys=["share"])
@dataclass(frozen=True)
class Doublets:
    """Add a second, newly drawn cell to some cells. `obs["doublet"]` and `obs["doublet_group"]` store the truth.

    Parameters
    ----------
    share
        The probability for each cell. Droplet platforms have about 0.008 for every thousand cells loaded.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=50, n_genes=200, noise=[tc.sim.Doublets(1.0), tc.sim.Dropout()], rng=0)
    >>> bool(adata.obs["doublet"].all())
    True
    """

    share: float = 0.05

    def __post_init__(self) -> None:
        check_fields(self, FRACTION, "share")


@register_kind("Ambient", keys=["share", "spread"])
@dataclass(frozen=True)
class Ambient:
    """Add molecules from the mean profile of all cells. `obs["ambient_share"]` stores each cell's expected fraction.

    Parameters
    ----------
    share
        Their fraction of the molecules in a cell of median library size. Smaller cells receive the same number, and so
        a larger fraction.
    spread
        The standard deviation between cells of the logarithm of their number.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=50, n_genes=200, noise=tc.sim.Ambient(0.1, spread=0), rng=0)
    >>> round(float(adata.obs["ambient_share"].median()), 2)
    0.1
    """

    share: float = 0.05
    spread: float = 0.3

    def __post_init__(self) -> None:
        check_fields(self, Range("a number from 0 to 0.99", lambda value: 0 <= value <= 0.99), "share")
        check_fields(self, Range("a number from 0 to 3", lambda value: 0 <= value <= 3), "spread")


class DoubletSampler:
    """A sampler that applies `Doublets` noise under one model."""

    def __init__(self, noise: Doublets, model: ExpressionModel, cells: Cells, copula: Copula | None) -> None:
        self.noise = noise
        self._model = model
        self._partner_cells = cells.select_representatives(_N_REPRESENTATIVE_CELLS)
        self._copula = copula or Copula([], 1, model.n_genes)

    def _draw_partners(self, rng_keys: np.ndarray) -> np.ndarray:
        """Return each cell's index into `_partner_cells`, or -1 for a singlet."""
        scores = draw_normals(rng_keys ^ _DOUBLET_SALT, 2, self._model.n_genes + _PER_CELL_COUNTER)
        doublet_uniforms, partner_uniforms = special.ndtr(scores.T.astype(float))
        n_partners = len(self._partner_cells)
        partners = np.minimum(partner_uniforms * n_partners, n_partners - 1)
        return np.where(doublet_uniforms <= self.noise.share, partners, -1).astype(int)

    def compute_truth_columns(self, cells: Cells, rng_keys: np.ndarray) -> Columns:
        """Return the `obs` columns that identify each doublet and the group of its second cell."""
        partners = self._draw_partners(rng_keys)
        is_doublet = partners >= 0
        partner_codes = np.where(is_doublet, self._partner_cells.group_codes[partners], -1)
        partner_groups = pd.Categorical.from_codes(partner_codes, self._model.group_names)
        return {"doublet": is_doublet, "doublet_group": partner_groups}

    def apply(self, counts: sparse.csr_array, cells: Cells, rng_keys: np.ndarray) -> sparse.csr_array:
        """Return the counts of a block of cells, with a second cell added to each doublet."""
        partners = self._draw_partners(rng_keys)
        doublet_rows = np.flatnonzero(partners >= 0)
        if not len(doublet_rows):
            return counts
        second_keys = rng_keys[doublet_rows] ^ _DOUBLET_SALT
        second_cells = replace(self._partner_cells[partners[doublet_rows]], rng_keys=second_keys)
        second_counts = self._model.draw_counts(second_cells, self._copula)
        scatter_matrix = sparse.eye_array(len(rng_keys), format="csr", dtype=counts.dtype)[:, doublet_rows]
        return (counts + scatter_matrix @ second_counts).sorted_indices()


class AmbientSampler:
    """A sampler that applies `Ambient` noise under one model."""

    def __init__(self, noise: Ambient, model: ExpressionModel, cells: Cells) -> None:
        representatives = cells.select_representatives(_N_REPRESENTATIVE_CELLS)
        gene_totals = np.zeros(model.n_genes, np.float32)
        for rows in make_slices(len(representatives), get_block_size(model.n_genes)):
            means, _ = model.compute_moments(representatives[rows])
            gene_totals += means.sum(axis=0)
        self.noise = noise
        self._profile = gene_totals / np.float32(representatives.library_sizes.sum())
        self._median_total = model.median_library_size * noise.share / (1 - noise.share)

    def _draw_expected_totals(self, rng_keys: np.ndarray) -> np.ndarray:
        """Return each cell's expected number of ambient molecules."""
        scores = draw_normals(rng_keys ^ _AMBIENT_SALT, 1, _PER_CELL_COUNTER)[:, 0]
        return self._median_total * np.exp(self.noise.spread * scores)

    def compute_truth_columns(self, cells: Cells, rng_keys: np.ndarray) -> Columns:
        """Return the `obs` column with each cell's expected fraction of ambient molecules."""
        totals = self._draw_expected_totals(rng_keys)
        return {"ambient_share": totals / (totals + cells.library_sizes)}

    def apply(self, counts: sparse.csr_array, cells: Cells, rng_keys: np.ndarray) -> sparse.csr_array:
        """Return the counts of a block of cells, with Poisson ambient counts added."""
        means = np.outer(self._draw_expected_totals(rng_keys), self._profile).astype(np.float32).clip(min=MIN_MEAN)
        scores = draw_normals(rng_keys ^ _AMBIENT_SALT, len(self._profile))
        return counts + to_csr(compute_quantiles(means, np.zeros_like(means), scores))
