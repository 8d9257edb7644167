"""The zero-inflated gamma-Poisson model behind imputation and denoising.

For cell i and gene g:

    log mean[i, g] = log depth[i] + intercept[g] + regressors[i] . loadings[g] + sum of offsets[labels of i, g]
    rate[i, g] ~ Gamma(mean[i, g], dispersion[g])
    P(count = y) = dropout * [y = 0] + (1 - dropout) * Poisson(y | rate[i, g])
    logit dropout = a + b log rate[i, g], or a + b log mean[i, g], or there is no dropout.

A cell's regressors are its continuous covariates, its population's coordinates on the few axes along which populations
differ, and its latent factors. The offsets are the shrunk residual effects of populations and categorical covariates.
A gene that is not expressed in some cells has a threshold, below which its log mean decreases faster.

The entry point is `model.CountModel`, whose `fit` method lists the steps of the estimation.
"""
