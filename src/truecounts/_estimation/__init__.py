"""Estimation of simulators from reference counts.

There are two pipelines: `twin_fit.fit_twin` for the twin, and `esco_fit.estimate_esco_parameters` for ESCO's
parameters.
"""
