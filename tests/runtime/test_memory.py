import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netconv.runtime.plan import memory
from netconv.runtime.plan.memory import LiveRange, plan_memory

needs = st.builds(
    lambda size, first, span: LiveRange(size, first, first + span),
    st.integers(1, 900),
    st.integers(0, 200),
    st.integers(0, 150),
)


@pytest.mark.parametrize("most_steps", [2, 256])
@given(st.lists(needs, max_size=30), st.sampled_from([1000, 10**6]))
def test_what_is_alive_together_never_overlaps(most_steps, needs, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_MOST_STEPS", most_steps)
        addresses, sizes = plan_memory(needs, limit, 64)
    assert max(sizes, default=0) <= limit
    for need, address in zip(needs, addresses, strict=True):
        assert address.offset % 64 == 0
        assert address.offset + need.size <= sizes[address.arena]
    for (a, at_a), (b, at_b) in itertools.combinations(zip(needs, addresses, strict=True), 2):
        if a.first <= b.last and b.first <= a.last and at_a.arena == at_b.arena:
            assert at_a.offset + a.size <= at_b.offset or at_b.offset + b.size <= at_a.offset


@given(st.lists(needs, max_size=30), st.sampled_from([1000, 10**6]))
def test_each_need_takes_the_lowest_gap_that_the_larger_ones_leave(needs, limit):
    placed = []
    for need, address in sorted(zip(needs, plan_memory(needs, limit, 64)[0], strict=True), key=lambda p: -p[0].size):
        alive = [(other, at) for other, at in placed if other.first <= need.last and need.first <= other.last]
        gaps = (
            (arena, offset)
            for arena in itertools.count()
            for offset in range(0, limit - need.size + 1, 64)
            if not any(at.arena == arena and -need.size < offset - at.offset < other.size for other, at in alive)
        )
        assert (address.arena, address.offset) == next(gaps)
        placed.append((need, address))


def test_a_need_beyond_the_limit_has_an_arena_to_itself():
    assert plan_memory([LiveRange(10, 0, 1), LiveRange(5000, 0, 1), LiveRange(3000, 1, 1)], 1000, 64)[1] == [
        5000,
        3000,
        10,
    ]


def test_a_chain_needs_two_buffers():
    assert plan_memory([LiveRange(128, step, step + 1) for step in range(500)], 10**6, 64)[1] == [256]
