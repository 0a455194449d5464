"""What netconv's own operators take. ONNX has no schemas for them, and a file may have been edited."""

from collections.abc import Sequence
from typing import Any

from netconv.ir.ops import gradients
from netconv.ir.ops.elementwise import ACTIVATION_GRADIENT
from netconv.ir.ops.record import Attributes

# The numbers of inputs and of outputs that each may have, and the options that it needs.
_FORMS = {
    ACTIVATION_GRADIENT: ((2, 4), (1,), ("of",)),
    gradients.CHANNEL_MOMENTS: ((1,), (2,), ()),
    gradients.CHANNEL_SUMS: ((1, 3), (1, 2), ()),
    gradients.DATA_GRADIENT: ((3,), (1,), ()),
    gradients.POOL_GRADIENT: ((2,), (1,), ("of", "kernel_shape")),
    gradients.SUM_TO_SHAPE: ((2,), (1,), ()),
    gradients.WEIGHT_GRADIENT: ((3,), (1,), ()),
}
_OPTION_TYPES: dict[str, type] = {
    **dict.fromkeys(("alpha", "beta", "gamma"), float),
    **dict.fromkeys(("ceil_mode", "count_include_pad", "group", "storage_order"), int),
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), list),
    **dict.fromkeys(("auto_pad", "of"), str),
}


def own_operator_problem(op: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Attributes) -> str | None:
    """Returns what is wrong with a layer of one of netconv's own operators. It returns None for any other operator."""
    if op not in _FORMS:
        return None
    input_counts, output_counts, needed = _FORMS[op]
    if len(inputs) not in input_counts or len(outputs) not in output_counts or not all((*inputs, *outputs)):
        return "it has too few or too many inputs or outputs."
    if missing := [name for name in needed if name not in attrs]:
        return f"it needs the option {missing[0]!r}."
    return next((f"its option {name!r} is not valid." for name in attrs if not _is_valid(name, attrs[name])), None)


def _is_valid(name: str, value: Any) -> bool:
    if name not in _OPTION_TYPES or not isinstance(value, _OPTION_TYPES[name]):
        return False
    least = 0 if name == "pads" else 1
    return not isinstance(value, list) or all(isinstance(item, int) and least <= item < 2**31 for item in value)
