"""Lowers attention: a product, elementwise layers, a softmax, more elementwise layers, and a second product.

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
from netconv.runtime.compiler.lowering.fallback import has_quantized_operand
from netconv.runtime.compiler.lowering.patterns.common import Pattern, check_operands, require

_RESHAPES = ("Identity", "Reshape")


def lower_attention(pattern: Pattern, lower: Lowering) -> None:
    """Emits the attention problem. `lower` takes the steps that are no part of its kernel, such as a mask's."""
    first, softmax, last = _core(pattern)
    scoring, weighting = pattern.following(first, softmax), pattern.following(softmax, last)
    main_path = [first, *scoring, softmax, *weighting, last]
    require(pattern.following(first, last) == main_path[1:-1], "a value from before the softmax is read after it")
    pattern.hide([first, *scoring, softmax])
    pattern.hide([softmax, *weighting, last])
    require(last.inputs[1] not in [step.result for step in main_path], "the weights are its values too")
    paths = [_path_to(pattern, tensor) for tensor in (*first.inputs, last.inputs[1])]
    factors = [step for path in paths[:2] for step in path if _scaled(step)]
    builder = pattern.builder
    if has_quantized_operand(first) or has_quantized_operand(last):
        builder.fall_back("fused attention has no integer kernel")
    position = pattern.steps.index(last)
    copies: list[Problem] = []  # of keys and values, which the kernel may be able to do without
    for step in (step for step in pattern.steps[:position] if step not in main_path):
        count = len(builder.problems)
        if step in factors:
            builder.define(step.result, builder.view(_scaled(step)))
        else:
            lower(builder, step)
        if step.op == "Reshape" and step in paths[1] + paths[2]:
            copies += builder.problems[count:]
    builder.emit(_problem(pattern, main_path, softmax, factors, copies))
    for step in pattern.steps[position + 1 :]:
        lower(builder, step)


def _core(pattern: Pattern) -> tuple[Step, Step, Step]:
    """Returns the first product, the softmax and the second product."""
    first, softmax, last = (step for step in pattern.steps if step.op in ("MatMul", "Softmax"))
    is_connected = softmax in pattern.following(first) and last in pattern.following(softmax)
    require(is_connected, "its softmax does not lie between its two products")
    tensors = [tensor for step in (first, softmax, last) for tensor in (*step.data_inputs(), step.result)]
    require(all(len(t.shape) >= 2 and t.size for t in tensors), "an operand is a vector, or is empty")
    require(softmax.attrs["axis"] in (-1, len(softmax.result.shape) - 1), "the softmax runs along another axis")
    return first, softmax, last


def _scaled(step: Step) -> BoundTensor | None:
    """Returns the tensor that the step multiplies or divides by a single number, if it does that."""
    if step.op not in ("Div", "Mul") or step.result.dtype != FLOAT32:
        return None
    a, b = step.data_inputs()
    scaled = a if found_equal(b.size, 1) else b if found_equal(a.size, 1) and step.op == "Mul" else None
    return scaled if scaled and a is not b and len(scaled.shape) == len(step.result.shape) else None


def _path_to(pattern: Pattern, tensor: BoundTensor | None) -> list[Step]:
    """Lists the views and factors that lead to an operand, and to nothing else."""
    path = []
    while tensor and (step := tensor.producer) and step in pattern.steps and pattern.reads[tensor] == 1:
        tensor = step.inputs[0] if step.op in VIEWS and len(step.outputs) == 1 else _scaled(step)
        if tensor:
            path.append(step)
    return path


def _problem(
    pattern: Pattern, main_path: list[Step], softmax: Step, factors: Sequence[Step], copies: list[Problem]
) -> Attention:
    builder = pattern.builder
    first, *middle, last = main_path
    # Some exporters join the batch and the heads for the products, and split them again for the mask.
    shape = max((step.result.shape for step in main_path[:-1]), key=len)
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
                pattern.express([step], inside, fit)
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
    # The heads are stored inside the rows, which makes a view of the Transpose and the Reshape that usually follow.
    output = builder.output(last.result, (0, 2, 1, 3) if len(last.result.shape) == 4 else None)
    output = output.map(lambda view: fit(view, last, view.shape[-2:]))
    inner = [Output(View.empty(shape)).of(value) for value in (scores, weights)]
    return _by_groups(pattern, [output, *inner], [q, k.move(-1, -2), v], copies)


def _by_groups(pattern: Pattern, outputs: list[Output], operands: list[View], copies: list[Problem]) -> Attention:
    """Makes the problem, with an axis for the query heads that share their keys and values."""
    if operands[0].rank == 2:
        outputs = [output.map(methodcaller("unsqueeze", 0)) for output in outputs]
        operands = [view.unsqueeze(0) for view in operands]
    q, k, v = operands
    heads = q.shape[-3]
    sources = [source for copy in copies if isinstance(source := copy.output.expression, View)]
    repeats = [n for s in sources for n, stride in zip(s.shape, s.strides, strict=True) if not stride and n > 1]
    for members in (count for count in (heads, *repeats[-1:], 1) if heads % count == 0):
        split = methodcaller("split", -3, heads // members, members)
        (keys, key_copy), (values, value_copy) = (_before_copy(split(view), copies) for view in (k, v))
        if found_equal(keys.strides[-3], 0) and found_equal(values.strides[-3], 0):
            break
    pattern.builder.problems[:] = [p for p in pattern.builder.problems if p is not key_copy and p is not value_copy]
    output, scores, weights = (output.map(split) for output in outputs)
    return Attention(output, split(q), keys.at(-3, 0), values.at(-3, 0), scores, weights)


def _before_copy(view: View, copies: Sequence[Problem]) -> tuple[View, Problem | None]:
    """Returns a view of the same elements in a copy's source, and that copy, if strides can describe them there."""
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
