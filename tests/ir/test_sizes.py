"""A trace either refuses new sizes, or gives what the same code gives on plain integers."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netconv.ir.sizes.size import at_each_size, size_hint
from netconv.ir.sizes.trace import Trace

STEPS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")),
    min,
    max,
    lambda a, b: a if a == b else a + 1,
    lambda a, b: abs(a) if b else -a,
    lambda a, b: -(-a // 16) * 16,
    lambda a, b: a if a % 4 == 0 else b,
    lambda a, b: a * b // b,
    lambda a, b: len(range(a % 3)),
    lambda a, b: int(np.float32(0.5) * a),
    lambda a, b: {a % 2: 5}.get(1, b),
    at_each_size(lambda a, b: a.bit_length() if a > b else 0),
]
SIZES = st.tuples(st.integers(0, 40), st.integers(0, 40))
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=8)


def execute(program, sizes):
    values = [*sizes, 1, 3, -2]
    for step, a, b in program:
        values.append(step(values[a % len(values)], values[b % len(values)]))
    return values


def traced(compute, sample, labels=("a", "b")):
    trace = Trace()
    results = compute(trace.given("x", sample, labels))
    trace.close()
    return trace, results


@settings(max_examples=600)
@given(PROGRAMS, SIZES, st.lists(SIZES, max_size=6), st.sampled_from([("a", "b"), ("a", "a"), ("a", None)]))
def test_guards_never_let_a_wrong_value_through(program, sample, others, labels):
    try:
        trace, results = traced(lambda sizes: execute(program, sizes), sample, labels)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            execute(program, sample)
        return
    for sizes in [*others, (sample[0] + 4, sample[1] + 4), sample]:
        if trace.move_to({"x": sizes}):
            assert list(map(size_hint, results)) == execute(program, sizes)
        else:
            assert sizes != sample


def test_what_holds_for_all_sizes_needs_no_guard():
    def compute(sizes):
        a, b = sizes
        assert a * b * 12 // (3 * b) == 4 * a
        assert (a + b) - b == a > 1
        return [a * b % b, max(a, 1)]

    trace, results = traced(compute, (5, 7))
    assert trace.move_to({"x": (1000, 2)})
    assert list(map(size_hint, results)) == [0, 1000]
    assert not trace.move_to({"x": (1, 2)})
