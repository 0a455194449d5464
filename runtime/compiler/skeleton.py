"""Makes the top level of a plan from a partitioned model. Its segments have no specializations yet."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netconv.analysis.partition.graph import Control, PartitionedGraph, Segment
from netconv.analysis.states import unchanged_shapes
from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.types import FLOAT32, DType, Shape, TensorType, labelled
from netconv.runtime.plan.plan import Block, ControlStep, Plan, SegmentPlan, StateLink
from netconv.runtime.plan.specialization import PackedConstant


class PlanSkeleton(NamedTuple):
    plan: Plan
    segments: list[Segment]  # what each of the plan's segments is compiled from


def make_skeleton(model: Model, partitioned: PartitionedGraph, pairs: Mapping[str, str]) -> PlanSkeleton:
    """`pairs` maps the input of each state to its output."""
    outputs = [tensor.name for tensor in model.graph.outputs]
    computed = dict(
        zip(outputs, partitioned.outputs, strict=True)
    )  # partitioning skips the Identities before an output
    states = {name: computed[output] for name, output in pairs.items() if output in computed}
    read_later = {*states.values(), *(name for part in partitioned.parts for name in _reads(part))}
    builder = _SkeletonBuilder(model)
    main = builder.block(partitioned, states, to_host=set(partitioned.outputs) - read_later)
    plan = Plan(
        inputs=tuple(tensor.name for tensor in model.graph.inputs),
        outputs=tuple(outputs),
        main=main,
        segments=tuple(SegmentPlan(tuple(segment.inputs)) for segment in builder.segments),
        states=_state_links(model, pairs),
        constants=builder.constants,
    )
    return PlanSkeleton(plan, builder.segments)


def _reads(part: Segment | Control) -> Iterator[str]:
    if isinstance(part, Control):
        yield from part.operation.inputs
        yield from (name for body in part.bodies.values() for name in body.inputs)
    else:
        yield from part.inputs


def _state_links(model: Model, pairs: Mapping[str, str]) -> tuple[StateLink, ...]:
    unchanged = unchanged_shapes(model, pairs) if pairs and not model.training_states else {}
    declared = {tensor.name: tensor.shape for tensor in model.graph.inputs}
    links = []
    for name, output in pairs.items():
        shape = declared[name]
        dims = None if shape is None else tuple("?" if dim is None else dim for dim in labelled(shape))
        links.append(StateLink(name, output, dims, tuple(sorted(unchanged.get(name, ())))))
    return tuple(links)


class _SkeletonBuilder:
    def __init__(self, model: Model) -> None:
        self._opset = model.opset
        self._weights = {tensor.name: tensor for tensor in model.tensors() if isinstance(tensor, Constant)}
        self.segments: list[Segment] = []
        self.constants: dict[str, PackedConstant] = {}

    def block(self, partitioned: PartitionedGraph, states: Mapping[str, str], to_host: Collection[str] = ()) -> Block:
        """`states` maps the input of a state to the tensor of this graph that is its next value."""
        steps: list[int | ControlStep] = []
        for part in partitioned.parts:
            if isinstance(part, Control):
                steps.append(self._control(part, states))
            else:
                outputs = set(part.outputs)
                own_states = {name: output for name, output in states.items() if output in outputs}
                steps.append(len(self.segments))
                self.segments.append(replace(part, to_host=outputs.intersection(to_host), states=own_states))
        computed = {name for part in partitioned.parts if isinstance(part, Segment) for name in part.outputs}
        self._keep_weights([name for name in partitioned.outputs if name not in computed])
        return Block(tuple(steps), tuple(partitioned.outputs))

    def _control(self, control: Control, states: Mapping[str, str]) -> ControlStep:
        operation = control.operation
        self._keep_weights(operation.inputs)
        bodies = {}
        for key, partitioned in control.bodies.items():
            graph = operation.subgraphs[key]
            # A branch runs at most once, so it may append to a state in place. A loop's body may not.
            inner = dict(zip(operation.outputs, partitioned.outputs, strict=False)) if operation.op == "If" else {}
            block = self.block(partitioned, {name: inner[output] for name, output in states.items() if output in inner})
            declared = [graph.declared.get(name) for name in graph.parameters]
            bodies[key] = replace(
                block,
                parameters=tuple(graph.parameters),
                parameter_ranks=tuple(len(kind.shape or ()) if kind else 0 for kind in declared),
                output_types=tuple(map(_empty_type, partitioned.output_types)),
            )
        attributes = {
            name: tuple(np.ravel(value).tolist())
            for name, value in operation.attributes(self._opset).items()
            if isinstance(value, int | list | tuple)
        }
        inputs, outputs = tuple(operation.inputs), tuple(operation.outputs)
        return ControlStep(operation.name, operation.op, inputs, outputs, attributes, bodies)

    def _keep_weights(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._weights and name not in self.constants:
                self.constants[name] = PackedConstant(np.asarray(self._weights[name].values, order="C"))


def _empty_type(kind: TensorType) -> tuple[DType, Shape]:
    return kind.dtype or FLOAT32, tuple(dim if isinstance(dim, int) else 0 for dim in kind.shape or ())
