import numpy as np
import pytest
from scipy import sparse

from truecounts._stats import drop_zeros, merge_with_pattern, stack_rows, take_columns, to_csr


def test_conversion_stacking_and_column_selection_match_dense_results():
    values = np.random.default_rng(0).poisson(0.4, (30, 7)).astype(np.float32)
    blocks = [values[:11], values[11:11], values[11:]]
    np.testing.assert_array_equal(stack_rows(list(blocks)), values)
    stacked = stack_rows([to_csr(block) for block in blocks])
    stacked.check_format()
    assert stacked.nnz == sparse.csr_array(values).nnz
    np.testing.assert_array_equal(stacked.toarray(), values)
    np.testing.assert_array_equal(take_columns(stacked, np.array([0, 2, 6])).toarray(), values[:, [0, 2, 6]])


def test_drop_zeros_matches_scipy_and_preserves_its_input():
    block = to_csr(np.random.default_rng(0).poisson(1, (30, 7)).astype(np.float32))
    block.data -= 1
    expected = block.copy()
    expected.eliminate_zeros()
    result = drop_zeros(block)
    assert result.nnz == expected.nnz < block.nnz
    np.testing.assert_array_equal(result.toarray(), expected.toarray())
    np.testing.assert_array_equal(block.toarray(), expected.toarray())


@pytest.mark.parametrize("seed", range(20))
def test_merge_with_pattern_matches_dense_assignment(seed):
    rng = np.random.default_rng(seed)
    columns = np.flatnonzero(rng.random(9) < rng.random())
    dense = rng.poisson(1, (6, len(columns))).astype(np.float32)
    pattern = to_csr(-rng.poisson(rng.random(), (6, 9)).astype(np.float32))
    merged, positions = merge_with_pattern(dense, columns, pattern)
    merged.data[positions] = pattern.data

    expected = np.zeros((6, 9))
    expected[:, columns] = dense
    expected = np.where(pattern.toarray(), pattern.toarray(), expected)
    np.testing.assert_array_equal(merged.toarray(), expected)
    assert merged.has_canonical_format
    assert merged.nnz == np.count_nonzero(expected)
