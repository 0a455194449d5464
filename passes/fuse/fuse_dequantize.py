"""Lets a group read quantized tensors as they are.

A convolution or product that gets both operands so sums integers. A product that gets only its weights so widens them
as it multiplies, and a Gather widens only the rows of a table that it takes. Any other layer dequantizes each element
as it reads it.
"""

from collections.abc import Sequence

from netconv.ir.fusion import Fusion, head_of, kind_of_group
from netconv.ir.fusion_check import dequantize_obstacle, split_at_heads
from netconv.ir.graph import Model, producer
from netconv.ir.node import Constant, Node
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE
from netconv.ir.ops.table import GROUP_HEADS, VIEWS
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage
from netconv.passes.fuse.joining import as_member, is_plain_rescaling

_READERS = GROUP_HEADS | {"Gather"}


def _holds_weights(source: Node) -> bool:
    """Tells whether a DequantizeLinear reads weights, which may be floats behind a QuantizeLinear."""
    tensor = source.inputs[0]
    while (writer := producer(tensor)) and writer.op in (QUANTIZE, *VIEWS):
        tensor = writer.inputs[0]
    return isinstance(tensor, Constant)


def _can_join(model: Model, source: Node) -> bool:
    if source.op != DEQUANTIZE or len(model.group(source)) > 1:
        return False
    has_blocks = bool(source.attrs.get("block_size"))
    return not dequantize_obstacle(as_member(source), is_constant=_holds_weights(source), has_blocks=has_blocks)


def _readable_sources(model: Model, unit: Sequence[Node]) -> list[Node]:
    """Lists the DequantizeLinear layers whose work the kernel of a head and its epilogue can do."""
    head = unit[0]
    writers = dict.fromkeys(producer(tensor) for member in unit for tensor in member.inputs)
    sources = [source for source in writers if source and _can_join(model, source)]
    first = producer(head.inputs[0])
    if head.op == "Gather":
        return [source for source in sources if source is first and _holds_weights(source)]
    activations = [source for source in sources if not _holds_weights(source) and is_plain_rescaling(source)]
    reads_quantized = first is not None and first.op == DEQUANTIZE and first in (*activations, *model.group(head))
    multiplies = head.op in ("Gemm", "MatMul") or (head.op == "Conv" and reads_quantized)
    return activations + [s for s in sources if multiplies and _holds_weights(s) and s is producer(head.inputs[1])]


def _match(model: Model, node: Node) -> Match:
    group = model.group(node)
    if node.op not in _READERS or kind_of_group(group) != "sequential":
        return None
    head = head_of(group)
    unit = next((unit for unit in split_at_heads(group[group.index(head) :]) if unit[0] is node), None)
    if unit is None or not (wanted := _readable_sources(model, unit)):
        return None
    own = [source for source in wanted if not model.escape(source.outputs[0], group)]
    if not own:
        return Refusal([*wanted, node], str(model.escape(wanted[0].outputs[0], group)))
    return Rewrite([*own, *unit[1:], node], lambda: model.fuse([*own, *group], Fusion("sequential", head.name)))


FUSE_DEQUANTIZE = Pass(
    "fuse-dequantize", "Lets a kernel read quantized tensors as they are, and sum integers.", Stage.FEED, _match
)
