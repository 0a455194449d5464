"""Finds the quantized tensors that can be stored unsigned, in the type that the device's integer products read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.ir.ops.quantization import DEQUANTIZE, PICKING, SUMS_INTEGERS, WRITES_QUANTIZED
from netconv.ir.ops.table import LINEAR
from netconv.ir.types import INT8, UINT8

_READS_QUANTIZED = {DEQUANTIZE, "QLinearConv", "QLinearMatMul", *SUMS_INTEGERS}  # as the first input


def unsigned_storable_tensors(binding: Binding) -> dict[BoundTensor, bool]:
    """Finds the tensors that only quantizing layers read and write, so that their storage type is free.

    Each maps to whether a convolution or product multiplies it.
    """
    steps = [step for group in binding.groups for _, own in group for step in own]
    if not any(step.op in WRITES_QUANTIZED for step in steps):
        return {}
    segment = binding.segment
    exposed = {binding.tensors[name] for name in (*segment.inputs, *segment.outputs)}
    links: dict[BoundTensor, list[BoundTensor]] = defaultdict(list)  # tensors that must be stored alike
    readers: dict[BoundTensor | None, list[Step]] = defaultdict(list)
    for step in steps:
        inputs, outputs = ([t for t in side if t and t.dtype in (INT8, UINT8)] for side in (step.inputs, step.outputs))
        readers[step.input(0)].append(step)
        exposed.update(tensor for tensor in (*inputs, *outputs) if tensor.is_known)
        if step.op in PICKING and outputs:
            for tensor in (*inputs, *outputs[1:]):
                links[tensor].append(outputs[0])
                links[outputs[0]].append(tensor)
        else:
            reads_quantized = step.op in _READS_QUANTIZED and inputs[:1] == step.inputs[:1]
            exposed.update(inputs[1:] if reads_quantized else inputs)
            exposed.update(outputs[1:] if step.op in WRITES_QUANTIZED else outputs)
    products = (step.inputs[0] for step in steps if step.op in _READS_QUANTIZED and _multiplies(step, readers))
    multiplied = _linked(set(filter(None, products)), links)
    written = {
        step.result
        for step in steps
        if step.op in WRITES_QUANTIZED and step.outputs[0] and step.result.dtype in (INT8, UINT8)
    }
    return {tensor: tensor in multiplied for tensor in _linked(written, links) - _linked(exposed, links)}


def _multiplies(step: Step, readers: Mapping[BoundTensor | None, Sequence[Step]]) -> bool:
    """Whether a step's input goes into dot-product instructions. A depthwise convolution reads any type as it is."""
    if step.op == DEQUANTIZE:
        return any(_multiplies(reader, readers) for reader in readers.get(step.result, ()) if reader.op in LINEAR)
    groups = step.attrs.get("group", 1)
    return bool(groups == 1 or groups != step.result.shape[1])


def _linked(tensors: set[BoundTensor], links: Mapping[BoundTensor, Sequence[BoundTensor]]) -> set[BoundTensor]:
    """Returns the tensors, and all that links lead to from them."""
    found = set(tensors)
    pending = list(tensors)
    while pending:
        new = set(links.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
