"""Finds what each tensor's value depends on: the weights, the shapes of the inputs, or their data.

`output_origin` is the rule for one operator, and `tensor_origins` applies it to a whole model. The binder and the
partitioner rewrite layers as they go, so they apply the rule themselves and refine it by what the host can evaluate.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum

from netconv.ir.assembly import released
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of


class Origin(IntEnum):
    """The most variable thing that a tensor's value depends on."""

    WEIGHTS = 0
    SHAPES = 1
    # A few integers that the caller gave, such as a length or a loop's counter. The host has them before any launch.
    SHORT_INPUTS = 2
    # Weights and shapes, but through a layer that the host does not evaluate, such as a Conv or a loop.
    KERNELS = 3
    DATA = 4


def output_origin(op: str, inputs: Iterable[Origin], draws: Origin = Origin.DATA) -> Origin:
    """The origin of an operator's outputs, from those of its inputs. `draws` is the origin of random numbers."""
    kind = record_of(op).kind
    if kind == Kind.SHAPE_READER:
        return Origin.SHAPES
    origin = max(inputs, default=Origin.WEIGHTS)
    return max(origin, draws) if kind == Kind.RANDOM else origin


def tensor_origins(model: Model, draws: Origin = Origin.DATA) -> Mapping[str, Origin]:
    """The origin of every tensor, including those inside subgraphs. All of the model's inputs count as data."""
    origins = {tensor.name: Origin.WEIGHTS for tensor in model.tensors()}
    origins |= {tensor.name: Origin.DATA for tensor in model.graph.inputs}
    for node in model.graph.nodes:
        _follow(Operation.of(node), origins, draws)
    return origins


def independent_tensors(model: Model) -> set[str]:
    """The tensors that follow from the weights and the inputs' shapes alone."""
    return {name for name, origin in tensor_origins(model).items() if origin < Origin.DATA}


def _follow(operation: Operation, origins: dict[str, Origin], draws: Origin) -> None:
    """Adds the origins of the operation's outputs, and of the tensors inside its subgraphs."""
    origin = output_origin(operation.op, (origins.get(name, Origin.WEIGHTS) for name in operation.inputs), draws)
    if record_of(operation.op).kind == Kind.SEQUENCE:
        origin = max(origin, Origin.KERNELS)
    for body in released(operation).subgraphs.values():
        # A body's parameters change from one iteration to the next, so the host never has them.
        _record(body.parameters, max(origin, Origin.KERNELS), origins)
        for inner in body.operations:
            _follow(inner, origins, draws)
        origin = max([origin, *(origins.get(name, Origin.WEIGHTS) for name in body.outputs)])
    _record(operation.outputs, origin, origins)


def _record(names: Iterable[str], origin: Origin, origins: dict[str, Origin]) -> None:
    """Where two subgraphs use one name, the more variable origin holds."""
    for name in filter(None, names):
        origins[name] = max(origin, origins.get(name, origin))
