"""The effect of a batch on each gene, estimated within cell types so that their proportions do not leak into it."""

import numpy as np

_TYPE_VARIANCE = 0.1  # Of a batch's log effect on a gene between cell types. It limits the weight of any one type.
_PRIOR_VARIANCE = 0.5  # Of a log effect.
_N_ITERATIONS = 30


def estimate_log_effects(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each gene's log ratio of `observed` to `expected` totals, both of shape `(n_types, n_genes)`.

    It is the posterior mean under a random-effects model, in which the log ratio of a Poisson total has a variance of
    about one over the total.
    """
    observed = observed + 0.5
    expected = expected + 0.5
    # The subtraction gives no weight to a type without cells.
    information = np.sqrt(observed * expected) - 0.5
    weights = information / (1 + _TYPE_VARIANCE * information)
    precisions = weights.sum(axis=0) + 1 / _PRIOR_VARIANCE
    return ((weights * np.log(observed / expected)).sum(axis=0) / precisions).astype(np.float32)


def fit_additive_effects(
    stratum_totals: np.ndarray, batch_totals: np.ndarray, exposures: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `total[stratum, batch] = exposure * rate[stratum] * effect[batch]` by iterative proportional fitting.

    A batch that shares no stratum with another keeps an effect of 1.

    Parameters
    ----------
    stratum_totals, batch_totals
        The margins of the totals, of shape `(n_strata, n_genes)` and `(n_batches, n_genes)`.
    exposures
        The summed depth of each stratum's cells in each batch, of shape `(n_strata, n_batches)`.

    Returns
    -------
    The rates and the effects. One pseudocount shrinks the effects of rare genes toward 1.
    """
    effects = np.ones_like(batch_totals)
    for _ in range(_N_ITERATIONS):
        rates = stratum_totals / (exposures @ effects + 1e-30)
        effects = (batch_totals + 1) / (exposures.T @ rates + 1)
    return stratum_totals / (exposures @ effects + 1e-30), effects
