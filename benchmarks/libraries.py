"""Time each numerical routine of ours beside the library that could replace it.

python benchmarks/libraries.py
"""

import numpy as np
import pandas as pd
from _tools import measure_seconds, print_table
from pynndescent import NNDescent
from scipy.sparse.linalg import eigsh
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestNeighbors

import truecounts as tc
from truecounts._cluster.discriminant import Discriminant
from truecounts._coexpression.loadings import _run_subspace_iteration
from truecounts._evaluation.lisi import find_approximate_neighbors
from truecounts._stats import compute_pca
from truecounts._stats.graph import find_nearest_neighbors


def main() -> None:
    rng = np.random.default_rng(0)
    log_expression = tc.sim.groups(n_cells=6000, n_genes=2000, rng=0).X.log1p()
    labels = rng.integers(30, size=50_000)
    large = (3 * rng.normal(size=(30, 30))[labels] + rng.normal(size=(50_000, 30))).astype(np.float32)
    small = large[:6000]
    noise = rng.standard_normal((2000, 2000), np.float32)
    zscores = (noise + noise.T) / np.float32(np.sqrt(2))
    comparisons = {
        "10 exact neighbors of 6,000 cells; NearestNeighbors": (
            lambda: find_nearest_neighbors(small, small, 11),
            lambda: NearestNeighbors(n_neighbors=10, algorithm="brute").fit(small).kneighbors(),
        ),
        "90 approximate neighbors of 50,000 cells; pynndescent": (
            lambda: find_approximate_neighbors(large, 90, 10_000),
            lambda: NNDescent(large, n_neighbors=91, random_state=0).neighbor_graph,
        ),
        "50 components of 6,000 x 2,000 sparse values; PCA": (
            lambda: compute_pca(log_expression, 50, rng),
            lambda: PCA(50, svd_solver="arpack").fit_transform(log_expression),
        ),
        "48 eigenvectors of 2,000 genes; eigsh": (
            lambda: _run_subspace_iteration(zscores, 48),
            lambda: eigsh(zscores, 48, which="LA", tol=1e-2),
        ),
        "LDA of 6,000 cells; LinearDiscriminantAnalysis": (
            lambda: Discriminant.fit(small, labels[:6000]).predict(small),
            lambda: LinearDiscriminantAnalysis(solver="lsqr").fit(small, labels[:6000]).predict(small),
        ),
    }
    rows = [(name, *map(measure_seconds, jobs)) for name, jobs in comparisons.items()]
    table = pd.DataFrame(rows, columns=["Task; library", "truecounts, s", "library, s"])
    print_table(table.assign(ratio=table["library, s"] / table["truecounts, s"]))


if __name__ == "__main__":
    main()
