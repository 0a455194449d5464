import itertools

from hypothesis import given
from hypothesis import strategies as st

from netconv.runtime.memory import Need, plan_memory

needs = st.builds(
    lambda size, first, span: Need(size, first, first + span),
    st.integers(1, 900),
    st.integers(0, 200),
    st.integers(0, 150),
)


@given(st.lists(needs, max_size=30), st.sampled_from([1000, 10**6]))
def test_what_is_alive_together_never_overlaps(needs, limit):
    addresses, sizes = plan_memory(needs, limit, 64)
    assert max(sizes, default=0) <= limit
    for need, address in zip(needs, addresses, strict=True):
        assert address.offset % 64 == 0
        assert address.offset + need.size <= sizes[address.arena]
    for (a, at_a), (b, at_b) in itertools.combinations(zip(needs, addresses, strict=True), 2):
        if a.first <= b.last and b.first <= a.last and at_a.arena == at_b.arena:
            assert at_a.offset + a.size <= at_b.offset or at_b.offset + b.size <= at_a.offset


def test_a_chain_needs_two_buffers():
    assert plan_memory([Need(128, step, step + 1) for step in range(500)], 10**6, 64)[1] == [256]
