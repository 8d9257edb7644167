import numpy as np
import pytest

from truecounts._integration import Alignment, find_corrected_batches

N_DIMENSIONS = 30


def simulate_embedding(types, batches, shift_length=8, seed=0):
    """Return cells around orthogonal centroids, and the same cells with a shift along another axis for each batch."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, 0.5, (len(types), N_DIMENSIONS)) + 10 * np.eye(N_DIMENSIONS)[types]
    directions = rng.normal(size=(batches.max() + 1, N_DIMENSIONS)) * (np.arange(N_DIMENSIONS) >= 10)
    shifted = truth + (shift_length / 2**0.5 * directions / np.linalg.norm(directions, axis=1)[:, None])[batches]
    return truth, (shifted - shifted.mean(axis=0)).astype(np.float32)


def align(coordinates, batches):
    return Alignment.fit(coordinates, batches, np.random.default_rng(0)).transform(coordinates, batches)


def compute_distance(coordinates, first_mask, second_mask):
    return np.linalg.norm(coordinates[first_mask].mean(axis=0) - coordinates[second_mask].mean(axis=0))


@pytest.mark.parametrize("seed", range(3))
def test_shared_types_are_aligned_and_unshared_types_keep_their_distance(seed):
    batches = np.arange(900) % 2
    types = np.arange(900) % 3
    types[(types == 2) & (batches == 1)] = 3
    aligned = align(simulate_embedding(types, batches, seed=seed)[1], batches)
    for shared_type in (0, 1):
        assert compute_distance(aligned, *((types == shared_type) & (batches == batch) for batch in (0, 1))) < 0.5
    assert compute_distance(aligned, types == 2, types == 3) == pytest.approx(10 * 2**0.5, rel=0.1)


@pytest.mark.parametrize("sorted_fraction", [0.6, 1])
def test_sorted_samples_without_batch_effect_are_not_moved(sorted_fraction):
    types = np.arange(1200) % 4
    batches = np.where(np.arange(1200) < 1200 * sorted_fraction, types, 4)
    coordinates = simulate_embedding(types, batches, shift_length=0)[1]
    assert np.abs(align(coordinates, batches) - coordinates).max() < 1


@pytest.mark.parametrize("sizes", [np.geomspace(6, 80, 12).astype(int), [15] * 200])
def test_many_small_batches_are_aligned(sizes):
    batches = np.repeat(np.arange(len(sizes)), sizes)
    types = np.arange(len(batches)) % 3
    aligned = align(simulate_embedding(types, batches)[1], batches)
    for cell_type in range(3):
        assert aligned[types == cell_type].var(axis=0).sum() < 1.2 * N_DIMENSIONS * 0.5**2


def test_new_cells_are_aligned_and_unseen_batch_is_not_shifted():
    batches = np.arange(1200) % 2
    types = np.arange(1200) % 3
    coordinates = simulate_embedding(types, batches)[1]
    alignment = Alignment.fit(coordinates[:600], batches[:600], np.random.default_rng(0))
    aligned = alignment.transform(coordinates[600:], batches[600:])
    assert compute_distance(aligned, batches[600:] == 0, batches[600:] == 1) < 0.5
    np.testing.assert_allclose(
        alignment.transform(coordinates, batches + 7), coordinates @ alignment.scaling, atol=1e-4
    )


def test_one_type_is_aligned_only_with_evidence_from_other_types():
    batches = np.arange(900) % 2
    types = np.arange(900) % 3
    coordinates = simulate_embedding(types, batches)[1]
    cells = types == 0
    corrected_batches = find_corrected_batches(coordinates[cells], align(coordinates, batches)[cells], batches[cells])
    assert list(corrected_batches) == [0, 1]

    coordinates = coordinates[cells] - coordinates[cells].mean(axis=0)
    batches = batches[cells]
    np.testing.assert_array_equal(align(coordinates, batches), coordinates)
    aligned = Alignment.fit(coordinates, batches, np.random.default_rng(0), corrected_batches).transform(
        coordinates, batches
    )
    assert compute_distance(aligned, batches == 0, batches == 1) < 0.5
