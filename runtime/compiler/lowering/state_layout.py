"""Where a plan finds each state, and where it leaves the next one."""

from collections.abc import Mapping
from dataclasses import dataclass

from netconv.analysis.bound import Binding, BoundTensor
from netconv.ir.sizes.size import maximum, next_power_of_two
from netconv.ir.types import Shape
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.layout import Layout

_LEAST_CAPACITY = 64


@dataclass(frozen=True)
class StateViews:
    before: View
    after: View  # in the same storage if the state is appended to, or stays as it is
    capacity: Shape  # the dense shape that `before` is the start of


def place_states(layout: Layout, binding: Binding, pairs: Mapping[str, str]) -> dict[str, Shape]:
    """Gives each state that is only appended to spare capacity, and any other's next value the host's layout.

    Returns every state's capacity.
    """
    capacities = {}
    for name, output in pairs.items():
        before, after = binding.tensors[name], _behind_identities(binding.tensors[output])
        capacities[name] = before.shape
        if (
            (step := after.producer)
            and step.op == "Concat"
            and step.inputs[0]
            and _behind_identities(step.inputs[0]) is before
        ):
            axis = step.attrs["axis"] % len(before.shape)
            capacities[name] = (*before.shape[:axis], _capacity(after.shape[axis]), *before.shape[axis + 1 :])
            whole = View.empty(capacities[name], before.dtype)
            for tensor in (before, after):
                layout.reserve(tensor, whole.slice(axis, 0, tensor.shape[axis]))
        elif after.producer:
            layout.reserve(after, View.empty(after.shape, after.dtype))
    return capacities


def _capacity(extent: int) -> int:
    """The next power of two, so that a growing state rarely moves."""
    return maximum(next_power_of_two(extent), _LEAST_CAPACITY)


def _behind_identities(tensor: BoundTensor) -> BoundTensor:
    while tensor.producer and tensor.producer.op == "Identity" and tensor.producer.inputs[0]:
        tensor = tensor.producer.inputs[0]
    return tensor
