"""Empirical Bayes inference with a discrete prior that is estimated from all genes."""

import numpy as np

# Genes are stratified by expression, and each stratum has its own prior.
_MAX_STRATA = 12
_MIN_GENES_PER_STRATUM = 50
_EM_ITERATIONS = 20  # Early stopping keeps the prior smooth.
_PRIOR_PSEUDOCOUNT = 0.1  # In genes. It keeps the probability of every grid point positive.
_MIN_LOG_LIKELIHOOD_RATIO = -50  # Relative to a gene's maximum. It prevents underflow.


def compute_grid_posterior(log_likelihoods: np.ndarray, expression: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate a prior on a parameter grid by EM, and return each gene's posterior and prior.

    Parameters
    ----------
    log_likelihoods
        Array of shape `(n_genes, n_grid_points)`.
    expression
        Array of shape `(n_genes,)`. Genes of similar expression share a prior.

    Returns
    -------
    The posterior and the prior probabilities, both of shape `(n_genes, n_grid_points)`.
    """
    log_ratios = log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)
    posteriors = np.exp(np.maximum(log_ratios, _MIN_LOG_LIKELIHOOD_RATIO))  # Likelihoods, until overwritten below.
    priors = np.empty_like(posteriors)
    n_strata = np.clip(len(expression) // _MIN_GENES_PER_STRATUM, 1, _MAX_STRATA)
    for genes in np.array_split(np.argsort(expression, kind="stable"), n_strata):
        likelihoods = posteriors[genes]
        prior = np.ones(posteriors.shape[1], posteriors.dtype)
        for _ in range(_EM_ITERATIONS):
            marginals = likelihoods @ prior
            prior = prior * ((1 / marginals) @ likelihoods) + _PRIOR_PSEUDOCOUNT
        posteriors[genes] = likelihoods * prior / (likelihoods @ prior)[:, None]
        priors[genes] = prior / prior.sum()
    return posteriors, priors


def shrink_means(
    estimates: np.ndarray, error_variances: np.ndarray, prior_variances: np.ndarray, expression: np.ndarray
) -> np.ndarray:
    """Return the posterior means of `estimates` under a fitted mixture of zero-mean normal distributions.

    Parameters
    ----------
    estimates, error_variances
        Arrays of shape `(n_genes,)`: the unshrunk estimates and their sampling variances.
    prior_variances
        Array of shape `(n_components,)`: the variances of the mixture components.
    expression
        Array of shape `(n_genes,)`. Genes of similar expression share the mixture weights.
    """
    total_variances = prior_variances + error_variances[:, None]
    log_likelihoods = -(estimates[:, None] ** 2 / total_variances + np.log(total_variances)) / 2
    posteriors, _ = compute_grid_posterior(log_likelihoods, expression)
    return estimates * np.vecdot(posteriors, prior_variances / total_variances)
