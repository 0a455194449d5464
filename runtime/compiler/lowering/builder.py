"""What a lowering works with: the views of tensors, and the list of problems to solve."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from netconv.analysis.bound import BoundTensor, Origin, Step
from netconv.ir.sizes.size import found_equal, is_found_empty, nominal, size_hint, varies
from netconv.ir.types import Shape
from netconv.kernels.core.formula import Expression, Output, argument, computed_type, literal, operands, term
from netconv.kernels.core.problems import Elementwise, Loop, Problem
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.layout import Layout, host_view
from netconv.runtime.compiler.lowering.quantized import QuantizedValues


class Builder:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.target = layout.target
        self.rearrangements = layout.rearrangements
        self.problems: list[Problem] = []
        self.reason = ""  # why quantized operands are multiplied as floats, if they are
        # In a fused group: the head's output, then the tensor really stored and how it follows from that.
        self.epilogue: tuple[BoundTensor, BoundTensor, Expression] | None = None

    def view(self, tensor: BoundTensor | None) -> View:
        assert tensor is not None
        if value := self._deferred(tensor):
            self.store(tensor, value)
        return self._layout.view(tensor)

    def operand(self, tensor: BoundTensor | None) -> Expression:
        """Returns a tensor as an expression. A scalar weight becomes a literal, and a scalar size an argument."""
        assert tensor is not None
        if tensor.is_constant and tensor.size == 1:
            return self.scalar(tensor)
        return self._deferred(tensor) or self.view(tensor)

    def quantized(self, tensor: BoundTensor | None) -> QuantizedValues | None:
        """Returns the values that a tensor is dequantized from, if its reader does the dequantizing."""
        return self._layout.quantized.get(tensor) if tensor else None

    def quantized_offset(self, tensor: BoundTensor) -> int:
        return self._layout.quantized_offset(tensor)

    def _deferred(self, tensor: BoundTensor) -> Expression | None:
        quantized = None if tensor.is_constant or self._layout.has(tensor) else self.quantized(tensor)
        return quantized.scaling.real(quantized.values) if quantized else None

    def scalar(self, tensor: BoundTensor | None) -> Expression:
        """Returns the expression for a tensor of one element, whose value the host knows."""
        assert tensor is not None
        known = tensor.known()
        if tensor.origin == Origin.WEIGHTS and known.value is not None:
            return literal(known.value.item(), tensor.dtype)
        if known.sizes is not None and tensor.dtype.kind == "i" and abs(known.sizes.item()) < 2**31:
            return term("{0}", argument(known.sizes.item()), dtype=tensor.dtype)
        return host_view(tensor).reshape(())

    def define(self, tensor: BoundTensor | None, view: View) -> None:
        """Makes a tensor a view of what already exists."""
        if tensor is not None:
            self._layout.define(tensor, view)

    def output(self, tensor: BoundTensor | None, order: Sequence[int] | None = None) -> Output:
        """Returns where a kernel is to store the tensor. An in-place concat may overrule the `order` of its axes."""
        assert tensor is not None
        if self.epilogue is not None and self.epilogue[0] is tensor:
            _, stored, expression = self.epilogue
            return Output(self._layout.allocate(stored, order)).of(expression)
        return Output(self._layout.allocate(tensor, order))

    def fall_back(self, cause: str, to: str = "floats") -> None:
        """Notes why a layer does not read its quantized operands as they are."""
        self.reason = f"falls back to {to}: {cause}"

    def emit(self, *problems: Problem) -> None:
        self.problems += [problem for problem in problems if not is_found_empty(problem.output.view.size)]

    @contextmanager
    def repeating(self, iterations: int) -> Iterator[Loop]:
        """Makes the problems that are emitted inside the `with` block one loop."""
        loop = Loop(iterations)
        start = len(self.problems)
        yield loop
        self.problems[start:] = [replace(problem, loop=loop) for problem in self.problems[start:]]

    def store(self, tensor: BoundTensor | None, expression: Expression, order: Sequence[int] | None = None) -> None:
        """Computes a tensor elementwise, by default laid out like its largest operand."""
        assert tensor is not None
        self.emit(Elementwise(self.output(tensor, order or _order_like(expression, tensor.shape)).of(expression)))

    def scratch(self, expression: Expression, shape: Shape, order: Sequence[int] | None = None) -> View:
        """Computes an intermediate value elementwise. It is never half, whose range it might exceed."""
        view = View.empty(shape, computed_type(expression.dtype), order or _order_like(expression, shape))
        self.emit(Elementwise(Output(view).of(expression)))
        return view

    def copy(self, source: Expression, destination: View) -> None:
        self.emit(Elementwise(Output(destination).of(source)))

    def reshape(self, view: View, shape: Shape) -> View:
        """Reshapes a view, and copies its elements if their layout requires that."""
        if (reshaped := view.try_reshape(shape)) is not None:
            return reshaped
        if view.is_constant and not varies(view.size):
            return view.derive("dense", view.shape, lambda values: values, view.dtype).reshape(shape)
        dense = View.empty(view.shape, view.dtype)
        self.copy(view, dense)
        return dense.reshape(shape)

    def widen(self, view: View) -> View:
        """Converts float16 to float32, for an operator that keeps intermediate values in its operands' type."""
        if view.dtype != np.float16:
            return view
        if view.is_constant and not varies(view.size):
            return view.derive("float32", view.shape, lambda values: values)
        return self.scratch(term("{0}", view), view.shape)


Lowering = Callable[[Builder, Step], None]


def _order_like(expression: Expression, shape: Shape) -> Shape | None:
    for view in operands(expression):
        is_broadcast = any(
            found_equal(stride, 0) and nominal(extent) > 1
            for stride, extent in zip(view.strides, view.shape, strict=True)
        )
        is_alike = [*map(size_hint, view.shape)] == [*map(size_hint, shape)]
        if is_alike and not view.is_constant and not view.storage.is_counter and not is_broadcast:
            return view.order
    return None
