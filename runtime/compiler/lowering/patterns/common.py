"""What the lowerings of chains share. A file may list any layers as a group, so each checks all that it relies on."""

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
class Chain:
    builder: Builder
    steps: Sequence[Step]  # that an output needs, in order
    reads: Counter[BoundTensor]  # by all such steps of the model, and as an output

    def following(self, source: Step, until: Step | None = None) -> list[Step]:
        """The steps that depend on one, and come before another."""
        found, reached = [], {source.result}
        for step in self.steps[self.steps.index(source) + 1 : self.steps.index(until) if until else None]:
            if not reached.isdisjoint(step.data_inputs()):
                found.append(step)
                reached.update(filter(None, step.outputs))
        return found

    def hide(self, steps: Sequence[Step]) -> None:
        """Only the last step's value will exist."""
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
            values = [*step.data_inputs()[is_choice:], *([step.result] * (step.op not in _COMPARISONS))]
            require(
                all(t.dtype == FLOAT32 for t in values[: 1 if step.op == "Pow" else None]),
                "only float32 layers are fused",
            )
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


def _choice(condition: Expression, first: Expression, second: Expression) -> Expression:
    """Where, with its condition spelled out in it, so that no part has a type other than float."""
    if isinstance(condition, Term) and condition.dtype == BOOL and condition.arguments:
        count = len(condition.arguments)
        return term(f"({condition.code}) ? {{{count}}} : {{{count + 1}}}", *condition.arguments, first, second)
    return term("{0} != 0.0f ? {1} : {2}", term("{0}", condition), first, second)


def check_operands(*expressions: Expression) -> None:
    count = sum(len(operands(expression)) for expression in expressions)
    require(count <= MOST_FUSED_OPERANDS, "it has too many operands for one kernel")
