"""Where a segment finds each state, and where it leaves the next one."""

from netconv.analysis.bound import Binding, BoundTensor
from netconv.ir.sizes.size import maximum, next_power_of_two
from netconv.ir.types import Shape
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.layout import Layout

_LEAST_CAPACITY = 64


def place_states(layout: Layout, binding: Binding) -> dict[str, Shape]:
    """Reserves spare capacity for each append-only state. The next value of any other state is laid out in C order.

    Returns the capacity of each append-only state. Its Concat then finds it in place, and copies only what is new.
    """
    capacities = {}
    for name, output in binding.segment.states.items():
        after = _behind_identities(binding.tensors[output])
        step = after.producer
        first = step.inputs[0] if step and step.op == "Concat" else None
        if step and first and name in binding.segment.inputs and _behind_identities(first) is binding.tensors[name]:
            before = binding.tensors[name]
            axis = step.attrs["axis"] % len(before.shape)
            capacities[name] = (*before.shape[:axis], _capacity(after.shape[axis]), *before.shape[axis + 1 :])
            whole = View.empty(capacities[name], before.dtype)
            for tensor in (before, after):
                layout.reserve(tensor, whole.slice(axis, 0, tensor.shape[axis]))
        elif step:
            layout.reserve(after, View.empty(after.shape, after.dtype))
    return capacities


def _capacity(extent: int) -> int:
    """The next power of two, so that a growing state rarely moves."""
    return maximum(next_power_of_two(extent), _LEAST_CAPACITY)


def _behind_identities(tensor: BoundTensor) -> BoundTensor:
    while tensor.producer and tensor.producer.op == "Identity" and tensor.producer.inputs[0]:
        tensor = tensor.producer.inputs[0]
    return tensor
