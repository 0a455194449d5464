"""What a size program may ask about the inputs of a segment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from netconv.base.arrays import Array, DType, Shape
from netconv.runtime.plan.specialization import SizeLabel

# Stands for an input of two integers that differ from run to run, from which random operators draw.
RANDOM_KEY = "\0random key"

_ELEMENTS, _CAPACITY = "\0elements", "\0capacity"


class InputTensor(Protocol):
    dtype: DType
    shape: Shape
    array: Array | None  # None if it lies only on the device
    order: Shape
    capacity: Shape
    labels: Sequence[SizeLabel | None]


class GuardInputs(dict[str, Sequence[Any]]):
    """Maps each input's name to its shape, followed by the order of its axes if that is not C order.

    The keys that `elements_key` and `capacity_key` make are looked up only when a size program asks for them.
    """

    def __init__(self, tensors: Mapping[str, InputTensor], read: Callable[[str], Array]) -> None:
        # The -1 is no size, so an order cannot be taken for further axes.
        super().__init__({name: (*t.shape, -1, *t.order) if t.order else t.shape for name, t in tensors.items()})
        self.tensors = tensors
        self.read = read

    def __missing__(self, key: str) -> Sequence[Any]:
        if key.endswith(_CAPACITY):
            tensor = self.tensors[key.removesuffix(_CAPACITY)]
            return tensor.capacity or tensor.shape
        elements: list[Any] = self.read(key.removesuffix(_ELEMENTS)).ravel().tolist()
        self[key] = elements
        return elements


def elements_key(name: str) -> str:
    return name + _ELEMENTS


def split_key(key: str) -> tuple[str, str]:
    """Returns the name of the input that a key asks about, and "shape", "elements" or "capacity"."""
    suffix = next((suffix for suffix in (_ELEMENTS, _CAPACITY) if key.endswith(suffix)), "")
    return key.removesuffix(suffix), suffix[1:] or "shape"


def capacity_key(name: str) -> str:
    return name + _CAPACITY
