from itertools import permutations, product

import numpy as np
from scipy import stats

from truecounts._coexpression.observed import compute_standardized_products
from truecounts._io import BlockMatrix


def test_cumulants_match_exhaustive_permutation():
    values = np.array([[0, 1], [0, 0], [1, 7], [5, 2], [2, 0], [0, 0], [9, 1], [1, 4]], float)
    groups = np.repeat([0, 1], 4)
    products, _ = compute_standardized_products(BlockMatrix(values), np.arange(2), groups)
    actual = [factors[:, 0] @ factors[:, 1] for factors in products.cumulant_factors[:2]]

    centered = values - np.array([values[groups == group].mean(axis=0) for group in groups])
    first_gene, second_gene = (centered / centered.std(axis=0)).T
    within_group_permutations = product(permutations(second_gene[:4]), permutations(second_gene[4:]))
    sums = [first_gene @ np.concatenate(permuted) for permuted in within_group_permutations]
    np.testing.assert_allclose(actual, [np.var(sums), stats.moment(sums, 3)], rtol=1e-5)
