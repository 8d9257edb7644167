"""Type aliases for the matrices that all packages exchange."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from scipy import sparse

# A two-dimensional block in memory.
DenseOrCSR: TypeAlias = np.ndarray | sparse.csr_array

# The same, for a function whose result is dense if its argument is dense, and CSR if it is CSR.
DenseOrCSRT = TypeVar("DenseOrCSRT", np.ndarray, sparse.csr_array)

# A matrix as an AnnData stores it: a NumPy array, a SciPy sparse array or matrix, an h5py, zarr or anndata dataset
# in a backed file, or a dask array. These share no base class, and most of their libraries provide no type hints.
MatrixContainer: TypeAlias = Any
