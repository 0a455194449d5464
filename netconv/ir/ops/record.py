"""The record that holds an operator's facts, and the view of a layer that its rules get."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from netconv.ir.types import Array, Dimension, Dimensions, DType, Shape, TensorType, static_shape

Attributes = Mapping[str, Any]  # ONNX's schema gives each its type


@dataclass(frozen=True, eq=False)
class Known:
    """What is known of a tensor before the model runs."""

    type: TensorType
    value: Array | None = None
    # For shape arithmetic whose value is known in part: objects, each a number, a size's symbol or None.
    sizes: Array | None = None

    @classmethod
    def of(cls, value: Array) -> "Known":
        return cls(TensorType.of(value), value)


class NotKnownError(Exception):
    """A rule asked for more than is known, and so gives no answer."""


@dataclass(frozen=True)
class Call:
    """One layer, as a rule sees it. `attrs` includes ONNX's defaults, and an omitted input is None."""

    op: str
    attrs: Attributes
    inputs: Sequence[Known | None]
    outputs: Sequence[TensorType]  # all unknown in a shape rule

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def known(self, position: int) -> Known:
        if position >= len(self.inputs) or (known := self.inputs[position]) is None:
            raise NotKnownError
        return known

    def dims(self, position: int = 0) -> Dimensions:
        if (shape := self.known(position).type.shape) is None:
            raise NotKnownError
        return shape

    def shape(self, position: int = 0) -> Shape:
        return _static(self.dims(position))

    def value(self, position: int = 0) -> Array:
        if (value := self.known(position).value) is None:
            raise NotKnownError
        return value

    def values(self) -> list[Array]:
        return [self.value(position) for position in range(len(self.inputs))]

    def integers(self, position: int) -> list[int]:
        """Returns an input as a list of integers, which is empty if the input is omitted."""
        if not self.has(position):
            return []
        known = self.known(position)
        is_known = known.sizes is not None and all(isinstance(item, int) for item in known.sizes.flat)
        return [*self.sizes(position).flat] if is_known else [int(item) for item in self.value(position).ravel()]

    def sizes(self, position: int) -> Array:
        """Returns an input as an array of objects, as far as its elements are known."""
        known = self.known(position)
        if known.value is not None:
            return known.value.astype(object)
        return np.full(self.shape(position), None) if known.sizes is None else known.sizes

    @property
    def result_shape(self) -> Shape:
        return _static(self.outputs[0].shape)

    @property
    def result_dtype(self) -> DType:
        if self.outputs[0].dtype is None:
            raise NotKnownError
        return self.outputs[0].dtype


def _static(dims: Sequence[Dimension] | None) -> Shape:
    if (shape := static_shape(dims)) is None:
        raise NotKnownError
    return shape


class Kind(Enum):
    VIEW = auto()  # describes its input anew, and writes nothing
    ACTIVATION = auto()
    ELEMENTWISE = auto()  # each output element depends on one element of each input
    LINEAR = auto()
    REDUCTION = auto()
    POOL = auto()
    NORMALIZATION = auto()
    SHAPE_READER = auto()  # reads its input's shape, and not its elements
    DATA_SHAPED = auto()  # the size of its output depends on the values of its input
    RANDOM = auto()
    LOOP = auto()
    SEQUENCE = auto()
    OTHER = auto()


class Batch(Enum):
    """How an operator treats the items of a batch. `batch_tracking.py` has a rule for each way."""

    BROADCAST = auto()  # its inputs line up at the right
    FIRST_AXIS = auto()  # the first input has the batch on axis 0, where it stays
    OTHER_AXES = auto()  # it works along the axes that `Operator.along` gives, and the batch must lie on another
    EVERY_INPUT = auto()  # each input has the batch on axis 0
    CONCAT = auto()
    EINSUM = auto()
    EXPAND = auto()
    GATHER = auto()
    PRODUCT = auto()
    RECURRENT = auto()
    RESHAPE = auto()
    RESIZE = auto()
    TRANSPOSE = auto()


# The shape of each output; the last stands for any further ones. ValueError says that the inputs do not fit.
ShapeRule = Callable[[Call], Sequence[Sequence[Dimension]]]
# The outputs, which are then converted to their types. They must be what the kernels give, at any value.
Evaluation = Callable[[Call], Array | np.generic | Sequence[Array]]


@dataclass(frozen=True)
class Operator:
    name: str
    kind: Kind = Kind.OTHER
    # The inputs whose values decide an output's shape, or how the operator is laid out.
    structural: tuple[int, ...] = ()
    # Without a shape rule, or where it raises NotKnownError, onnx infers the shapes.
    shape: ShapeRule | None = None
    # Evaluates constant inputs. Without it, the kernel computes those too. NotKnownError leaves them to onnx.reference.
    evaluate: Evaluation | None = None
    # The first output as `Known.sizes`, where the inputs are shape arithmetic that is known in part.
    sizes: Callable[[Call], Array] | None = None
    # Whether `evaluate` takes strings and the types that NumPy lacks. Otherwise onnx.reference does.
    takes_any_type: bool = False
    # Multiplications and additions, by the definition of a convolution or matrix product.
    flops: Callable[[Call], int] | None = None
    second_factor: int = 1  # of a product: the position of that input
    # An operator without it is not known to treat a batch's items apart, and so keeps a model from being re-batched.
    batch: Batch | None = None
    along: Callable[[Call], Iterable[int]] = lambda call: [call.attrs["axis"]]
    result_type: DType | None = None  # of every output, for a step of netconv's own, which has no schema


def by_reference(call: Call) -> Array:
    """Leaves an operator to onnx.reference, since it has no kernel to agree with."""
    raise NotKnownError


def rearranging(name: str, evaluate: Evaluation, data: slice = slice(1), **facts: Any) -> Operator:
    """Makes the record of an operator that only moves the elements of its `data` inputs, of any type, symbols too."""

    def sizes(call: Call) -> Array:
        inputs = list(call.inputs)
        inputs[data] = [Known(call.known(p).type, call.sizes(p)) for p in range(len(inputs))[data]]
        return np.asarray(evaluate(Call(call.op, call.attrs, inputs, call.outputs)), object)

    return Operator(name, evaluate=evaluate, sizes=sizes, takes_any_type=True, **facts)
