"""A trace either refuses new sizes, or gives what the same code gives on plain integers."""

import dataclasses
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netconv.base.size_program import Instruction, SizeOp, SizeProgram
from netconv.ir.sizes.size import bit_length, is_equal, is_less, maximum, minimum, next_power_of_two, select, size_hint
from netconv.ir.sizes.trace import DataDependent, Trace

GUARD_FREE_STEPS = [
    operator.add,
    operator.sub,
    minimum,
    maximum,
    is_less,
    is_equal,
    lambda a, b: a // maximum(b, 1),
    lambda a, b: a % maximum(b, 3),
    lambda a, b: select(is_less(b, a), bit_length(a), b * 2),
    lambda a, b: select(a, b, 7),
    lambda a, b: next_power_of_two(minimum(maximum(a, 0), 999)),
]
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
    *GUARD_FREE_STEPS,
]
SIZES = st.tuples(st.integers(0, 40), st.integers(0, 40))


def programs(steps):
    return st.lists(st.tuples(st.sampled_from(steps), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=8)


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


@settings(max_examples=1000, derandomize=True)
@given(programs(STEPS), SIZES, st.lists(SIZES, max_size=6), st.sampled_from([("a", "b"), ("a", "a"), ("a", None)]))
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


@settings(max_examples=500, derandomize=True)
@given(programs(GUARD_FREE_STEPS), SIZES, st.lists(SIZES, min_size=3, max_size=6))
def test_choices_without_guards_serve_every_size(program, sample, others):
    trace, results = traced(lambda sizes: execute(program, sizes), sample, (DataDependent("a"), DataDependent("b")))
    for sizes in others:
        assert trace.move_to({"x": sizes})
        assert list(map(size_hint, results)) == execute(program, sizes)


def test_the_helpers_agree_with_python_on_plain_integers():
    for a, b in np.random.default_rng(0).integers(-9, 9, (200, 2)).tolist():
        assert (minimum(a, b), maximum(a, b), is_less(a, b), is_equal(a, b)) == (min(a, b), max(a, b), a < b, a == b)
    assert [next_power_of_two(size) for size in (0, 1, 2, 3, 4, 1023, 1024)] == [1, 2, 4, 4, 8, 1024, 2048]


def test_a_program_is_plain_data_that_threads_can_share():
    trace, result = traced(lambda sizes: maximum(sizes[0] * sizes[1] // 3, 10), (5, 7))
    instructions, constants, keys = dataclasses.astuple(trace.program)
    copy = SizeProgram(tuple(Instruction(*map(int, row)) for row in instructions), constants, keys)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: copy.run({"x": (size, 4)})[result.number], range(2, 200))
    assert list(results) == [max(size * 4 // 3, 10) for size in range(2, 200)]


def test_an_input_is_read_only_after_the_guards_before_it():
    trace = Trace()
    trace.given("x", (3,), (None,))
    trace.given(("y",), (0.5,), (None,))
    trace.close()
    assert trace.program.run({"x": (4,)}) is None
    assert trace.program.run({"x": (3,), ("y",): (0.25,)}) is None
    assert trace.program.run({"x": (3,), ("y",): (0.5,)}) == []


def test_division_by_zero_counts_as_a_failed_guard():
    program = SizeProgram((Instruction(SizeOp.FLOOR_DIVIDE, -1, -2),), (1, 0))
    assert program.run({}) is None


@pytest.mark.parametrize(
    "instruction",
    [(SizeOp.ADD, 0, -1, 0), (SizeOp.ADD, -1, -2, 0), (SizeOp.READ, 0, 0, 0), (0, 1, 0, 0), (99, 0, 0, 0)],
)
def test_a_malformed_program_is_refused(instruction):
    with pytest.raises(ValueError, match="A size program"):
        SizeProgram((Instruction(*instruction),), (1,), ("x",)).run({"x": (1,)})
