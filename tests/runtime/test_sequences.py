"""Sequences of tensors."""

import numpy as np
import pytest

from netconv.runtime.execution.values import Value, ValueSequence
from tests.support.graphs import checked, make_model


@pytest.mark.parametrize("passes", [None, []])
@pytest.mark.parametrize("size", ["one", "given"])
def test_unbind_drops_its_axis(size, passes):
    body = f"""q = SplitToSequence<keepdims=0>(x, {size}) t = SequenceAt(q, zero) y = Softmax<axis=0>(t)
        s = Shape(t) rank = Size(s)"""
    model = make_model("(float[2,3] x, int64 given) => (y, rank)", body, one=np.array(1), zero=np.array(0))
    checked(model, {"x": np.float32([[1, 2, 3], [4, 5, 7]]), "given": np.array(1)}, passes=passes)


def test_a_sequence_that_is_appended_to_twice_gives_two():
    body = """s = SequenceConstruct(x) n = Neg(x) r = Relu(x) a = SequenceInsert(s, n) b = SequenceInsert(s, r)
        c = SequenceErase(s) d = SequenceInsert(c, r) y = ConcatFromSequence<axis=0>(a)
        z = ConcatFromSequence<axis=0>(b) v = ConcatFromSequence<axis=0>(s) w = ConcatFromSequence<axis=0>(d)"""
    checked(make_model("(float[3] x) => (y, z, v, w)", body))


def test_appending_copies_nothing():
    values = [Value.of(np.array(number)) for number in range(5)]
    sequences = [ValueSequence()]
    for value in values:
        sequences.append(sequences[-1].inserted(len(sequences[-1]), value))
    assert [list(sequence) for sequence in sequences] == [values[:count] for count in range(6)]
    assert len({id(sequence._values) for sequence in sequences}) == 1
