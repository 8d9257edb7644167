import numpy as np
import pytest

from truecounts._count_model.likelihood import Parameters, initialize_design, make_cell_parameters


@pytest.fixture
def make_parameters():
    """Return a factory of cell parameters, gene parameters and means, for a model with only depth and intercepts."""

    def make_intercept_model(n_cells, intercepts, dispersion_index):
        n_genes = len(intercepts)
        depth = np.random.default_rng(0).lognormal(0, 0.5, n_cells)
        cells = make_cell_parameters(initialize_design(depth, np.empty((n_cells, 0)), 0), np.zeros(n_cells))
        genes = Parameters(
            coordinates=np.column_stack([np.ones(n_genes), intercepts]).astype(np.float32),
            upper_bounds=np.full(n_genes, 99, np.float32),
            lookup_indices=np.full(n_genes, dispersion_index, np.int32),
        )
        return cells, genes, np.outer(depth, np.exp(intercepts))

    return make_intercept_model
