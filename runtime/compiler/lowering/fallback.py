"""Words for why a convolution or product of quantized operands falls back to floats."""

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.ops.table import VIEWS
from netconv.runtime.compiler.lowering.builder import Builder


def has_quantized_operand(step: Step) -> bool:
    """Tells whether one of the step's two factors comes from a DequantizeLinear."""
    return any(map(_is_dequantized, step.inputs[:2]))


def operand_obstacle(builder: Builder, step: Step, position: int) -> str | None:
    """Returns why the kernel does not get a factor as quantized values, or None if it does."""
    tensor = step.inputs[position]
    if builder.quantized(tensor):
        return None
    subject = "its input is" if position == 0 else "its weights are"
    if _is_dequantized(tensor):
        return f"{subject} dequantized by a layer that is not fused with it"
    return f"{subject} not quantized"


def _is_dequantized(tensor: BoundTensor | None) -> bool:
    while tensor and tensor.producer and tensor.producer.op in VIEWS:
        tensor = tensor.producer.inputs[0]
    return bool(tensor and tensor.producer and tensor.producer.op == DEQUANTIZE)
