"""The order in which a run takes its rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from treadle.data.mixture import Mixture
from treadle.data.order import Order

pytestmark = pytest.mark.quick


def order(lengths, batch_size, **options):
    return Order(Mixture([len(lengths)]), lengths.__getitem__, batch_size, **options)


def test_each_epoch_is_a_new_shuffle_of_every_row():
    rows = order([1] * 20, 60, seed=0).batch(0)[0]
    epochs = [tuple(rows[start : start + 20]) for start in (0, 20, 40)]
    assert len(set(epochs)) == 3
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert order([1] * 20, 60, seed=1).batch(0)[0] != rows
    assert order([1] * 3, 4).batch(2) == ([2, 0, 1, 2], 6)


def test_a_seed_gives_the_order_that_stored_checkpoints_count_on():
    assert order([1] * 6, 12, seed=0).batch(0)[0] == [0, 5, 1, 4, 3, 2, 2, 0, 1, 5, 3, 4]


def test_packs_take_what_fits_and_end_with_the_epoch():
    assert order([6, 6, 3, 4, 2], 2, pack_length=10).batch(0) == ([0, 1, 2, 3], 4)
    assert order([2, 2], 1, pack_length=10).batch(0) == ([0, 1], 2)


def test_a_dropped_row_leaves_no_hole_in_its_batch():
    assert order([0, 1, 0, 0, 1, 0, 1], 2).batch(0) == ([1, 4], 6)


@given(
    st.lists(st.integers(0, 9), min_size=1).filter(any),
    st.integers(1, 5),
    st.sampled_from([None, 9, 20]),
    st.sampled_from([None, [9], [1, 0, 0]]),
)
def test_a_position_alone_gives_the_batch_and_epochs_take_each_row_equally(
    lengths, size, pack, sample
):
    def fresh():
        return order(lengths, size, seed=3, pack_length=pack, epochs=2, sample=sample)

    running, taken, position, counts = fresh(), [], 0, []
    while left := running.batches_left(position):
        assert (left, running.batch(position)) == (
            fresh().batches_left(position),
            fresh().batch(position),
        )
        batch, position = running.batch(position)
        assert 0 < sum(lengths[row] for row in batch) <= size * (pack or 9)
        taken += batch
        counts.append(left)
    assert sorted(taken) == sorted([row for row, length in enumerate(lengths) if length] * 2)
    assert sample or counts == list(range(len(counts), 0, -1))
