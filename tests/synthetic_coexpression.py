"""Counts with known co-expression, drawn with NumPy alone, and shortcuts for correlating them."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import truecounts as tc
from truecounts._coexpression.observed import compute_cosine, compute_pearson
from truecounts._coexpression.ranks import compute_kendall, compute_spearman
from truecounts._io import BlockMatrix

ESTIMATORS = {
    "pearson": compute_pearson,
    "spearman": compute_spearman,
    "kendall": compute_kendall,
    "cosine": compute_cosine,
}


def simulate_independent_counts(n_cells, n_genes, *, log_mean=0.0, dispersion=0.3, dropout=0.0, depth_std=0.5, seed=0):
    """Return negative binomial counts of independent genes. `dropout` is the slope of a logistic dropout curve."""
    rng = np.random.default_rng(seed)
    means = np.outer(rng.lognormal(0, depth_std, n_cells), rng.lognormal(log_mean, 1, n_genes))
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape))
    if not dropout:
        return counts
    detection_probabilities = 1 / (1 + (np.e / means) ** dropout)
    return counts * (rng.random(means.shape) < detection_probabilities)


def simulate_module_counts(n_cells, correlation, seed, *, depth=1.0, mean_shift=0.0):
    """Return counts of 200 genes. The log expression of genes 0-11 has this `correlation`, and that of 12-23 0.6."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_cells, 200))
    for genes, variance_fraction in (slice(0, 12), correlation), (slice(12, 24), 0.6):
        factor = rng.normal(size=(n_cells, 1))
        scores[:, genes] = np.sqrt(variance_fraction) * factor + np.sqrt(1 - variance_fraction) * scores[:, genes]
    means = np.outer(depth * rng.lognormal(0, 0.4, n_cells), 2 * np.exp(mean_shift * np.sin(np.arange(200))))
    return rng.poisson(means * np.exp(0.6 * scores)).astype(np.float32)


def make_module_adata(samples, **obs):
    """Stack results of `simulate_module_counts`. Each keyword is a column of `obs`, with one value for each sample."""
    adata = AnnData(np.vstack(samples))
    for name, values in obs.items():
        adata.obs[name] = np.repeat(values, [len(counts) for counts in samples])
    adata.var["module"] = pd.Categorical(np.repeat(["first", "second", None], [12, 12, 176]))
    return adata


def run_estimator(method, values, groups=None):
    """Correlate all columns of `values`, by default with all cells in one group."""
    if groups is None:
        groups = np.zeros(len(values), np.intp)
    return ESTIMATORS[method](BlockMatrix(values), np.arange(values.shape[1]), groups)


def compute_pair_table(counts, obs=None, **options):
    """Return `get.coexpression` of `counts`, after `tl.coexpression` with these options."""
    adata = AnnData(sparse.csr_matrix(counts))
    for name, values in (obs or {}).items():
        adata.obs[name] = values
    tc.tl.coexpression(adata, **options)
    return tc.get.coexpression(adata)
