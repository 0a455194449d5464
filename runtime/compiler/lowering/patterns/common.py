"""What the lowerings of fused patterns share.

The fusion check has vouched for a pattern's core. Each lowering checks the rest of what its kernel relies on.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from netconv.analysis.bound import BoundTensor, Step
from netconv.base.limits import MOST_FUSED_OPERANDS
from netconv.ir.ops.table import ELEMENTWISE
from netconv.ir.types import BOOL, FLOAT32
from netconv.kernels.core.formula import Expression, Term, operands, term
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.operators.elementwise import expression_of

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")


class SplitError(Exception):
    """The group must run layer by layer. The text says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise SplitError(otherwise)


@dataclass(frozen=True)
class Pattern:
    """The steps of a fused pattern, with the builder that gets its problems."""

    builder: Builder
    steps: Sequence[Step]  # those that an output needs, in order
    reads: Counter[BoundTensor]  # how often each tensor is read by all such steps of the model, or as an output

    def following(self, source: Step, until: Step | None = None) -> list[Step]:
        """Lists the steps that depend on `source` and come before `until`."""
        found = []
        reached = {source.result}
        for step in self.steps[self.steps.index(source) + 1 : self.steps.index(until) if until else None]:
            if not reached.isdisjoint(step.data_inputs()):
                found.append(step)
                reached.update(filter(None, step.outputs))
        return found

    def hide(self, steps: Sequence[Step]) -> None:
        """Requires that only the last step's value is read elsewhere, since the kernel stores none of the others."""
        inside = Counter(tensor for step in steps for tensor in step.data_inputs())
        is_hidden = all(self.reads[step.result] == inside[step.result] for step in steps[:-1])
        require(is_hidden, "a value from its middle is read elsewhere")

    def express(
        self, steps: Iterable[Step], inside: dict[BoundTensor, Expression], fit: Callable[[View, Step], View]
    ) -> None:
        """Adds the values of elementwise steps to `inside`. `fit` lines a step's operand up with the kernel's axes."""
        for step in steps:
            require(step.op in ELEMENTWISE - {"BatchNormalization"}, f"no kernel takes its {step.op}")
            operand = self._operands(step, inside, fit)
            is_choice = step.op == "Where"
            require(all(tensor.dtype == FLOAT32 for tensor in _float_operands(step)), "only float32 layers are fused")
            inside[step.result] = _choice(*map(operand, step.inputs)) if is_choice else expression_of(step, operand)

    def _operands(
        self, step: Step, inside: dict[BoundTensor, Expression], fit: Callable[[View, Step], View]
    ) -> Callable[[BoundTensor | None], Expression]:
        def operand(tensor: BoundTensor | None) -> Expression:
            if tensor in inside:
                return inside[tensor]
            value = self.builder.operand(tensor)
            if isinstance(value, View) and value.dtype == BOOL:  # vectors are made of floats
                distinct = value.distinct()
                value = self.builder.scratch(term("{0}", distinct), distinct.shape).broadcast(value.shape)
            return fit(value, step) if isinstance(value, View) else value

        return operand


def _float_operands(step: Step) -> list[BoundTensor]:
    """Lists what an elementwise step reads and writes, apart from conditions and exponents."""
    inputs = step.data_inputs()
    if step.op == "Pow":
        return inputs[:1]
    if step.op == "Where":
        return [*inputs[1:], step.result]
    return inputs if step.op in _COMPARISONS else [*inputs, step.result]


def _choice(condition: Expression, first: Expression, second: Expression) -> Expression:
    """Returns the expression of a Where, with its condition inlined, so that no part has a type other than float."""
    if isinstance(condition, Term) and condition.dtype == BOOL and condition.arguments:
        count = len(condition.arguments)
        return term(f"({condition.code}) ? {{{count}}} : {{{count + 1}}}", *condition.arguments, first, second)
    return term("{0} != 0.0f ? {1} : {2}", term("{0}", condition), first, second)


def check_operands(*expressions: Expression) -> None:
    count = sum(len(operands(expression)) for expression in expressions)
    require(count <= MOST_FUSED_OPERANDS, "it has too many operands for one kernel")
