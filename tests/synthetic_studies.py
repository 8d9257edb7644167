"""Studies with donors as replicates, drawn with NumPy alone."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse


def draw_sample_means(n_samples, n_genes, rng, *, median_count=50):
    """Return expected totals with log-normal variation between samples, which is not the test's own gamma model."""
    gene_effects = rng.lognormal(0, rng.lognormal(np.log(0.3), 0.4, n_genes), (n_samples, n_genes))
    return rng.lognormal(np.log(median_count), 1.3, n_genes) * gene_effects * rng.lognormal(0, 0.3, (n_samples, 1))


def make_bulk(counts, **obs):
    """Return an AnnData whose rows are samples. By default each is a donor, and the second half is treated."""
    n_samples = len(counts)
    defaults = {"donor": np.arange(n_samples), "arm": np.repeat(["control", "treated"], n_samples // 2)}
    return AnnData(np.asarray(counts, np.float32), pd.DataFrame(defaults | obs).rename(index=str))


def simulate_cells(seed=0):
    """Return 8 donors with two types of 30 cells each, shuffled. The treatment raises genes 0-9 sixfold in type B."""
    rng = np.random.default_rng(seed)
    donors, types = np.divmod(rng.permutation(480) // 30, 2)
    means = draw_sample_means(8, 150, rng, median_count=1)[donors] * rng.lognormal(0, 0.3, (480, 1))
    means[(donors >= 4) & (types == 1), :10] *= 6
    adata = AnnData(sparse.csr_matrix(rng.poisson(means * rng.gamma(2, 0.5, means.shape)), dtype=np.float32))
    arms = np.where(donors >= 4, "treated", "control")
    adata.obs = adata.obs.assign(donor=donors, arm=arms, cell_type=np.array(["A", "B"])[types])
    return adata


def make_cells_from_counts(cell_counts, **sample_columns):
    """Return an AnnData without a matrix, from a samples x types table and the columns that `make_bulk` takes."""
    samples, types = np.divmod(np.repeat(np.arange(cell_counts.size), cell_counts.ravel()), cell_counts.shape[1])
    obs = make_bulk(cell_counts, **sample_columns).obs.iloc[samples].assign(cell_type=types)
    return AnnData(obs=obs.reset_index(drop=True).rename(index=str))
