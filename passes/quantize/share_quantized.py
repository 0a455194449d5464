"""Lets a residual Add, a pool or the like read an image that is quantized anyway. It changes results.

Then the float is never stored, and the layer before quantizes as it writes. A transformer's residual stream stays
float: it has outliers, and storing it costs little beside the products.
"""

from collections.abc import Sequence

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.ops.table import ACTIVATIONS, LINEAR, POOLS
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Refusal, Stage
from netconv.passes.quantize.quantizers import Quantizer, quantizers_of

_READERS = ACTIVATIONS | POOLS | {"Add", "Max", "Min", "Mul", "ReduceMax", "ReduceMean", "Resize", "Sub", "Sum"}
# A small value that is rounded to 0 would ruin their result.
_MAGNIFYING = ("Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt")


def _match(model: Model, node: Node) -> Match:
    quantizer = Quantizer.ending_at(model, node)
    if quantizer is None or not producer(source := quantizer.source) or model.is_output(source):
        return None
    others = [reader for reader in dict.fromkeys(source.outputs) if reader not in quantizer.layers]
    can_all_change = all(reader.op in _READERS and len(reader.outputs) == 1 for reader in others)
    if not others or not can_all_change or len(quantizers_of(model, source)) > 1 or not _is_image(quantizer):
        return None
    if magnifier := _magnifier_after(others):
        return Refusal(others, f"{magnifier.name!r} would magnify the rounding of {source.name!r}")
    patch = Patch(others, f"it reads {source.name!r} as it is quantized")
    changed: dict[str, Tensor] = {}
    for reader in sorted(others, key=model.position):  # one may read another, as in a SiLU
        inputs = [quantizer.dequantized(patch) if t is source else changed.get(t.name, t) for t in reader.inputs]
        changed[reader.outputs[0].name] = result = patch.add(reader.op, inputs, reader.attrs, name=reader.name)
        patch.replace(reader.outputs[0], result)
    return patch


def _magnifier_after(layers: Sequence[Node]) -> Node | None:
    """Follows these layers' results as far as the next products."""
    seen = set(layers)
    pending = list(layers)
    while pending:
        for tensor in pending.pop().outputs:
            for reader in tensor.outputs:
                if reader.op in _MAGNIFYING or (reader.op == "Div" and reader.inputs[1] is tensor):
                    return reader
                if reader not in seen and reader.op not in LINEAR:
                    seen.add(reader)
                    pending.append(reader)
    return None


def _is_image(quantizer: Quantizer) -> bool:
    """A signal counts only without factors, since OpenVINO 2026 misapplies its scales for each channel."""
    if quantizer.scaling.factors is not None and quantizer.scaling.factors.ndim < 3:
        return False
    widened = (reader.outputs[0] for reader in quantizer.result.outputs if reader.op == DEQUANTIZE)
    return any(reader.op in ("Concat", "Conv") for tensor in widened for reader in tensor.outputs)


SHARE_QUANTIZED = Pass(
    "share-quantized",
    "Lets a residual or a pool read the quantized copy of an image. It changes results.",
    Stage.MOVE,
    _match,
    default=False,
    is_requested=lambda options: options.quantize is not None,
    is_lossy=True,
)
