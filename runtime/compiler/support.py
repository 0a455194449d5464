"""Finds the layers that the runtime cannot run, before anything is run."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from netconv.analysis.binding import Binder, ValueNeededError
from netconv.analysis.partition.partitioning import is_one_segment, partition_model
from netconv.base.errors import NetconvError, UnsupportedError, abridged
from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.assembly import released
from netconv.ir.functions import has_function_body
from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.operation import Operation, own_opset, split_op
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT64, DType, TensorType, static_shape, type_name, type_named
from netconv.runtime.compiler.lowering.segment import lower_model
from netconv.runtime.compiler.lowering.table import LOWERINGS, NARROWING, is_held, takes_type

if TYPE_CHECKING:  # converting needs no kernels
    from netconv.runtime.compiler.schedule import Schedule

_DIRECTED = (Kind.DATA_SHAPED, Kind.LOOP, Kind.SEQUENCE)  # segments take these apart
_TRIAL_SIZES = (1, 64)


def check_support(model: Model) -> None:
    if unsupported := unsupported_layers(model):
        raise UnsupportedError(refusal(model, unsupported))


def why_it_cannot_run(model: Model) -> str | None:
    """A model whose layers do not fit each other is an error."""
    try:
        check_support(model)
        _rehearse(model)
    except UnsupportedError as error:
        return str(error) if str(error).startswith("netconv") else f"netconv cannot run it. {error}"
    return None


def unsupported_layers(model: Model) -> dict[str, list[str]]:
    """The layers' names, by what is wrong with them. A tensor past the limit of size is an error."""
    flow = _DataFlow(model)
    layers_by_problem: dict[str, list[str]] = defaultdict(list)
    for node in model.graph.nodes:
        for problem in dict.fromkeys([*flow.problems(Operation.of(node)), *_type_problems(node, flow.data)]):
            layers_by_problem[problem].append(node.name)
    for tensor in model.graph.inputs:
        if not is_held(_element_type(TensorType.of(tensor))) and not tensor.outputs:
            layers_by_problem[f"an input of {TensorType.of(tensor)}"].append(tensor.name)
    return layers_by_problem


def refusal(model: Model, unsupported: Mapping[str, Sequence[str]]) -> str:
    """Lists the layers, and where to cut the model instead."""
    lines = [f"  {problem}: {abridged(map(repr, names))}" for problem, names in unsupported.items()]
    lines += [NARROWING] * any(problem.endswith(" on float64") for problem in unsupported)
    if any(problem.startswith("com.microsoft.") for problem in unsupported):
        lines.append("`netconv inspect --layer` says why expand-microsoft has left a layer.")
    if cut := _last_good_tensors(model, {name for names in unsupported.values() for name in names}):
        flags = " ".join(f"--outputs {shlex.quote(name)}" for name in cut)
        lines.append(f"To keep the part before them, convert with {flags}")
    return "\n".join(["netconv cannot run these layers:", *lines])


def check_float64(schedule: "Schedule", device: object) -> None:
    """For a device that lacks it."""
    layers = (task.layer.name for task in schedule.tasks if any("cl_khr_fp64" in each.source for each in task.launches))
    if names := dict.fromkeys(layers):
        raise UnsupportedError(f"{device} has no float64, which {abridged(map(repr, names))} need. {NARROWING}")


def _rehearse(model: Model) -> None:
    """Lowers the model, where its shapes allow, to find what only real shapes show."""
    declared = [tensor.shape for tensor in model.graph.inputs]
    if any(shape is None or static_shape(shape[1:]) is None for shape in declared):
        return
    if not is_one_segment(partition_model(model, LOWERINGS)):
        return
    is_static = all(static_shape(shape) is not None for shape in declared)
    # A dynamic first axis may be a length, which any one size need not suit.
    for size in (None,) if is_static else _TRIAL_SIZES:
        shapes = {
            t.name: tuple(dim if isinstance(dim, int) else size or 1 for dim in t.shape or ())
            for t in model.graph.inputs
        }
        try:
            lower_model(model, Binder(model, LOWERINGS).bind(shapes), lambda pair, names: None)
            return
        except ValueNeededError:
            return
        except NetconvError as error:
            if not is_static and not isinstance(error, UnsupportedError):
                return
            if size in (None, _TRIAL_SIZES[-1]):
                raise


class _DataFlow:
    """Follows the user's data. Layers that read only weights and shapes run on the host, and need no kernel."""

    def __init__(self, model: Model) -> None:
        self._opset = model.opset
        self.data = {tensor.name for tensor in model.graph.inputs}

    def problems(self, operation: Operation) -> Iterator[str]:
        op, record = operation.op, record_of(operation.op)
        is_directed = op == "If" or record.kind in _DIRECTED
        has_data = record.kind != Kind.SHAPE_READER and not self.data.isdisjoint(operation.inputs)
        for body in released(operation).subgraphs.values() if is_directed else ():
            self.data.update(body.parameters)
            for inner in body.operations:
                yield from self.problems(inner)
            has_data |= not self.data.isdisjoint(body.outputs)
        if has_data or record.kind in (Kind.RANDOM, Kind.SEQUENCE):
            self.data.update(filter(None, operation.outputs))
        if own_opset(op) and schema_of(split_op(op)[1], own_opset(op)):
            yield f"{split_op(op)[1]}, in a form that only opset {own_opset(op)} has"
        elif op == "BatchNormalization" and operation.attrs.get("training_mode"):
            yield f"{op}, whose training outputs are in use"
        elif schema_of(op, self._opset) is None and not record.result_type:
            yield f"{op}, which is not a standard ONNX operator"
        elif has_data and not (is_directed or op in LOWERINGS or has_function_body(op, self._opset)):
            yield op


def _element_type(kind: TensorType) -> DType | None:
    """A map counts as strings do, as neither has a place on a device."""
    while kind.container:
        proto = kind.to_proto()
        if (field := proto.WhichOneof("value")) not in ("optional_type", "sequence_type"):
            return type_named("string")
        kind = TensorType.from_proto(getattr(proto, field).elem_type)
    return kind.dtype


def _type_problems(node: Node, data: set[str]) -> Iterator[str]:
    on_device = any(tensor.name in data for tensor in node.outputs)
    structural = record_of(node.op).structural
    for position, tensor in [*enumerate(node.inputs), *((None, output) for output in node.outputs)]:
        if math.prod(dim for dim in tensor.shape or () if isinstance(dim, int)) > MOST_ELEMENTS:
            raise Operation.of(node).error(f"its tensor {tensor.name!r} has more than {MOST_ELEMENTS:,} elements.")
        kind = TensorType.of(tensor)
        if (dtype := _element_type(kind)) is None or not on_device or position in structural:
            continue
        if not is_held(dtype) or (dtype == FLOAT64 and node.op in LOWERINGS and not takes_type(node.op, dtype)):
            name = str(kind) if kind.container else type_name(dtype)
            yield f"{node.op} on {name}{'s' * (name in ('map', 'optional', 'sequence', 'string'))}"


def _last_good_tensors(model: Model, refused: set[str]) -> list[str]:
    """The computed tensors that flow into the refused layers and all after them, and the outputs that survive."""
    data = {tensor.name for tensor in model.graph.inputs}
    for node in model.graph.nodes:
        if record_of(node.op).kind != Kind.SHAPE_READER and any(tensor.name in data for tensor in node.inputs):
            data.update(tensor.name for tensor in node.outputs if tensor.name)
    lost: set[str] = set()
    wanted = []
    for node in model.graph.nodes:
        if node.name in refused or any(tensor.name in lost for tensor in node.inputs):
            lost.update(tensor.name for tensor in node.outputs if tensor.name)
            wanted += node.inputs
    computed = (tensor.name for tensor in (*wanted, *model.graph.outputs) if tensor.inputs)
    return [name for name in dict.fromkeys(computed) if name in data and name not in lost]
