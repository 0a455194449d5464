"""A product, elementwise layers, a softmax, more of those, and a second product.

A factor on the queries or the keys moves to the scores. Keys and values that are repeated for each head of a group
are read where they lie.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.table import VIEWS
from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, Shape
from netconv.kernels.core.formula import RESULT, Expression, Output, term
from netconv.kernels.core.problems import Attention, Problem
from netconv.kernels.core.view import View, merge_axes
from netconv.runtime.compiler.lowering.builder import Lowering
from netconv.runtime.compiler.lowering.patterns.common import Chain, check_operands, require

_RESHAPES = ("Identity", "Reshape")


def lower_attention(chain: Chain, lower: Lowering) -> None:
    """`lower` takes the steps that are no part of the kernel, such as a mask's."""
    first, softmax, last = _landmarks(chain)
    scoring, weighting = chain.following(first, softmax), chain.following(softmax, last)
    spine = [first, *scoring, softmax, *weighting, last]
    require(chain.following(first, last) == spine[1:-1], "a value from before the softmax is read after it")
    chain.hide([first, *scoring, softmax])
    chain.hide([softmax, *weighting, last])
    require(last.inputs[1] not in [step.result for step in spine], "the weights are its values too")
    paths = [_path_to(chain, tensor) for tensor in (*first.inputs, last.inputs[1])]
    factors = [step for path in paths[:2] for step in path if _scaled(step)]
    builder, position, copies = chain.builder, chain.steps.index(last), list[Problem]()
    for step in (step for step in chain.steps[:position] if step not in spine):
        count = len(builder.problems)
        if step in factors:
            builder.define(step.result, builder.view(_scaled(step)))
        else:
            lower(builder, step)
        copies += builder.problems[count:] if step.op == "Reshape" and step in paths[1] + paths[2] else []
    builder.emit(_problem(chain, spine, softmax, factors, copies))
    for step in chain.steps[position + 1 :]:
        lower(builder, step)


def _landmarks(chain: Chain) -> tuple[Step, Step, Step]:
    found = [step for step in chain.steps if step.op in ("MatMul", "Softmax")]
    require([step.op for step in found] == ["MatMul", "Softmax", "MatMul"], "it is no softmax between two products")
    first, softmax, last = found
    require(softmax in chain.following(first) and last in chain.following(softmax), "its layers form no chain")
    tensors = [tensor for step in found for tensor in (*step.data_inputs(), step.result)]
    require(all(t.dtype == FLOAT32 for t in tensors), "only float32 layers are fused")
    require(all(len(t.shape) >= 2 and t.size for t in tensors), "an operand is a vector, or is empty")
    require(softmax.attrs["axis"] in (-1, len(softmax.result.shape) - 1), "the softmax runs along another axis")
    return first, softmax, last


def _scaled(step: Step) -> BoundTensor | None:
    """What the step multiplies or divides by a single number."""
    if step.op not in ("Div", "Mul") or step.result.dtype != FLOAT32:
        return None
    a, b = step.data_inputs()
    scaled = a if found_equal(b.size, 1) else b if found_equal(a.size, 1) and step.op == "Mul" else None
    return scaled if scaled and a is not b and len(scaled.shape) == len(step.result.shape) else None


def _path_to(chain: Chain, tensor: BoundTensor | None) -> list[Step]:
    """The views and factors that lead to an operand, and to nothing else."""
    path = []
    while tensor and (step := tensor.producer) and step in chain.steps and chain.reads[tensor] == 1:
        tensor = step.inputs[0] if step.op in VIEWS and len(step.outputs) == 1 else _scaled(step)
        path += [step] if tensor else []
    return path


def _problem(
    chain: Chain, spine: list[Step], softmax: Step, factors: Sequence[Step], copies: list[Problem]
) -> Attention:
    builder, (first, *middle, last) = chain.builder, spine
    # Some exporters join the batch and the heads for the products, and part them for the mask.
    shape = max((step.result.shape for step in spine[:-1]), key=len)
    for step in (first, *middle):
        is_alike = step.result.shape[-2:] == shape[-2:] and step.result.size == first.result.size
        require(is_alike, "the scores are broadcast, or reshaped along their rows")
    require(last.result.shape[:-1] == last.data_inputs()[0].shape[:-1], "the weights are broadcast")

    def fit(view: View, step: Step, matrix: Shape | None = None) -> View:
        matrix = matrix or shape[-2:]
        fitted = view.broadcast((*step.result.shape[:-2], *matrix)).try_reshape((*shape[:-2], *matrix))
        require(fitted, "an operand's axes do not follow the scores'")
        assert fitted is not None
        return fitted

    def value_after(steps: Sequence[Step], inside: dict[BoundTensor, Expression], reader: Step) -> Expression:
        for step in steps:
            if step.op in _RESHAPES:
                inside[step.result] = inside[step.data_inputs()[0]]
            else:
                chain.express([step], inside, fit)
        return inside[reader.data_inputs()[0]]

    product: Expression = RESULT
    for step in factors:
        (factor,) = (tensor for tensor in step.data_inputs() if tensor is not _scaled(step))
        number = builder.operand(factor)
        number = number.reshape(()) if isinstance(number, View) else number
        product = term("{0} * {1}" if step.op == "Mul" else "{0} / {1}", product, number)
    cut = middle.index(softmax)
    scores = value_after(middle[:cut], {first.result: product}, softmax)
    weights = value_after(middle[cut + 1 :], {softmax.result: RESULT}, last)
    check_operands(scores, weights)
    operands = zip((*first.inputs, last.inputs[1]), (first, first, last), strict=True)
    q, k, v = (fit(view := builder.view(tensor), step, view.shape[-2:]) for tensor, step in operands)
    # Heads inside rows, which makes a view of the Transpose and the Reshape that usually follow.
    output = builder.output(last.result, (0, 2, 1, 3) if len(last.result.shape) == 4 else None)
    output = output.map(lambda view: fit(view, last, view.shape[-2:]))
    inner = [Output(View.empty(shape)).of(value) for value in (scores, weights)]
    return _by_groups(chain, [output, *inner], [q, k.move(-1, -2), v], copies)


def _by_groups(chain: Chain, outputs: list[Output], operands: list[View], copies: list[Problem]) -> Attention:
    """Gives the problem its axis for the members of a group."""
    if operands[0].rank == 2:
        outputs = [output.map(methodcaller("unsqueeze", 0)) for output in outputs]
        operands = [view.unsqueeze(0) for view in operands]
    (q, k, v), heads = operands, operands[0].shape[-3]
    sources = [source for copy in copies if isinstance(source := copy.output.expression, View)]
    repeats = [n for s in sources for n, stride in zip(s.shape, s.strides, strict=True) if not stride and n > 1]
    for members in (count for count in (heads, *repeats[-1:], 1) if heads % count == 0):
        split = methodcaller("split", -3, heads // members, members)
        (keys, key_copy), (values, value_copy) = (_before_copy(split(view), copies) for view in (k, v))
        if found_equal(keys.strides[-3], 0) and found_equal(values.strides[-3], 0):
            break
    chain.builder.problems[:] = [p for p in chain.builder.problems if p is not key_copy and p is not value_copy]
    output, scores, weights = (output.map(split) for output in outputs)
    return Attention(output, split(q), keys.at(-3, 0), values.at(-3, 0), scores, weights)


def _before_copy(view: View, copies: Sequence[Problem]) -> tuple[View, Problem | None]:
    """The same elements where a copy takes them from, and that copy, if strides can describe them there."""
    copy = next((copy for copy in copies if copy.output.view.storage is view.storage), None)
    if copy is None or not isinstance(source := copy.output.expression, View) or view.offset:
        return view, None
    written, source = merge_axes([copy.output.view, source])
    strides = []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        within = [
            stride // step * old
            for whole, step, old in zip(written.shape, written.strides, source.strides, strict=True)
            if stride > 0 and found_equal(stride % step, 0) and found_equal(whole * step % (extent * stride), 0)
        ]
        if not within and stride and extent != 1:
            return view, None
        strides.append(within[0] if within and extent != 1 else 0)
    return replace(source, shape=view.shape, strides=tuple(strides)), copy
