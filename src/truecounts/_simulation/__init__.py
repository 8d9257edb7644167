"""Simulation of counts with a known ground truth.

`experiment.build_experiment` draws everything that determines the expected counts, and `pipeline.run_simulation`
samples the counts, applies technical noise and stores the truth. `true_values` reads that truth back.
"""

# These modules register the kinds that a simulator's record can contain. Importing them here lets any user of this
# package decode such a record.
from . import coexpression, copula, droplets, dropout, estimate, params, samples, sequencing

__all__ = ["coexpression", "copula", "droplets", "dropout", "estimate", "params", "samples", "sequencing"]
