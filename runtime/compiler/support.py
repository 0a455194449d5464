"""Finds the layers that the runtime cannot run, before anything is run."""

import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from netconv.analysis.binding import Binder, ValueNeededError
from netconv.analysis.dependence import Origin, tensor_origins
from netconv.analysis.partition.partitioning import is_one_segment, partition_model
from netconv.base.errors import NetconvError, UnsupportedError, abridged
from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.assembly import released
from netconv.ir.functions import has_function_body
from netconv.ir.graph import Model
from netconv.ir.node import Constant, Node
from netconv.ir.operation import Operation, own_opset, split_op, subgraphs_in
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT64, DType, TensorType, static_shape, type_name, type_named
from netconv.runtime.compiler.lowering.segment import lower_segment
from netconv.runtime.compiler.lowering.table import LOWERINGS, NARROWING, is_held, takes_type

if TYPE_CHECKING:  # converting needs no kernels
    from netconv.runtime.compiler.schedule import Schedule

_PARTITIONED = (Kind.DATA_SHAPED, Kind.LOOP, Kind.SEQUENCE)  # the partitioner handles these, so they need no lowering
_TRIAL_SIZES = (1, 64)


def check_support(model: Model) -> None:
    if unsupported := unsupported_layers(model):
        raise UnsupportedError(refusal(model, unsupported))


def why_it_cannot_run(model: Model) -> str | None:
    """Why the runtime refuses the model, or None. A model whose layers do not fit each other is an error."""
    try:
        check_support(model)
        _try_lowering(model)
    except UnsupportedError as error:
        return str(error) if str(error).startswith("netconv") else f"netconv cannot run it. {error}"
    return None


def unsupported_layers(model: Model) -> dict[str, list[str]]:
    """The layers' names, by what is wrong with them. A tensor past the limit of size is an error."""
    # Layers that read only weights and shapes run on the host, and need no kernel.
    on_device = {name for name, origin in tensor_origins(model).items() if origin >= Origin.KERNELS}
    layers_by_problem: dict[str, list[str]] = defaultdict(list)
    for node in model.graph.nodes:
        problems = [*_operator_problems(Operation.of(node), model.opset, on_device), *_type_problems(node, on_device)]
        for problem in dict.fromkeys(problems):
            layers_by_problem[problem].append(node.name)
    for tensor in model.graph.inputs:
        if not is_held(_element_type(TensorType.of(tensor))) and not tensor.outputs:
            layers_by_problem[f"an input of {TensorType.of(tensor)}"].append(tensor.name)
    return layers_by_problem


def refusal(model: Model, unsupported: Mapping[str, Sequence[str]]) -> str:
    """The message that lists the unsupported layers, and says where to cut the model instead."""
    lines = [f"  {problem}: {abridged(map(repr, names))}" for problem, names in unsupported.items()]
    if any(problem.endswith(" on float64") for problem in unsupported):
        lines.append(NARROWING)
    if any(problem.startswith("com.microsoft.") for problem in unsupported):
        lines.append("`netconv inspect --layer` says why expand-microsoft has left a layer.")
    if cut := _last_good_tensors(model, {name for names in unsupported.values() for name in names}):
        flags = " ".join(f"--outputs {shlex.quote(name)}" for name in cut)
        lines.append(f"To keep the part before them, convert with {flags}")
    return "\n".join(["netconv cannot run these layers:", *lines])


def check_float64(schedule: "Schedule", device: object) -> None:
    """Refuses a schedule that uses float64, for a device that lacks it."""
    layers = (task.layer.name for task in schedule.tasks if any(launch.uses_float64 for launch in task.launches))
    if names := dict.fromkeys(layers):
        raise UnsupportedError(f"{device} has no float64, which {abridged(map(repr, names))} need. {NARROWING}")


def _try_lowering(model: Model) -> None:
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
            lower_segment(model, Binder(model, LOWERINGS).bind(shapes), lambda pair, names: None)
            return
        except ValueNeededError:
            return
        except NetconvError as error:
            if not is_static and not isinstance(error, UnsupportedError):
                return
            if size in (None, _TRIAL_SIZES[-1]):
                raise


def _operator_problems(operation: Operation, opset: int, on_device: Collection[str]) -> Iterator[str]:
    """Yields what is wrong with the operator, and with those in its subgraphs."""
    op = operation.op
    record = record_of(op)
    is_partitioned = op == "If" or record.kind in _PARTITIONED
    if is_partitioned:
        for body in released(operation).subgraphs.values():
            for inner in body.operations:
                yield from _operator_problems(inner, opset, on_device)
    needs_kernel = not is_partitioned and any(name in on_device for name in operation.outputs)
    if own_opset(op) and schema_of(split_op(op)[1], own_opset(op)):
        yield f"{split_op(op)[1]}, in a form that only opset {own_opset(op)} has"
    elif op == "BatchNormalization" and operation.attrs.get("training_mode"):
        yield f"{op}, whose training outputs are in use"
    elif schema_of(op, opset) is None and not record.result_type:
        yield f"{op}, which is not a standard ONNX operator"
    elif needs_kernel and op not in LOWERINGS and not has_function_body(op, opset):
        yield op


def _element_type(kind: TensorType) -> DType | None:
    """The type of the innermost elements. A map counts as strings, since a device can hold neither."""
    while kind.container:
        proto = kind.to_proto()
        if (field := proto.WhichOneof("value")) not in ("optional_type", "sequence_type"):
            return type_named("string")
        kind = TensorType.from_proto(getattr(proto, field).elem_type)
    return kind.dtype


def _type_problems(node: Node, on_device: Collection[str]) -> Iterator[str]:
    needs_kernel = any(tensor.name in on_device for tensor in node.outputs)
    structural = record_of(node.op).structural
    for position, tensor in [*enumerate(node.inputs), *((None, output) for output in node.outputs)]:
        if math.prod(dim for dim in tensor.shape or () if isinstance(dim, int)) > MOST_ELEMENTS:
            raise Operation.of(node).error(f"its tensor {tensor.name!r} has more than {MOST_ELEMENTS:,} elements.")
        kind = TensorType.of(tensor)
        if (dtype := _element_type(kind)) is None or not needs_kernel or position in structural:
            continue
        if isinstance(tensor, Constant) and dtype.name in ("int4", "uint4") and subgraphs_in(node.attrs):
            continue  # weights that a branch or a loop dequantizes
        if not is_held(dtype) or (dtype == FLOAT64 and node.op in LOWERINGS and not takes_type(node.op, dtype)):
            name = str(kind) if kind.container else type_name(dtype)
            if name in ("map", "optional", "sequence", "string"):
                name += "s"
            yield f"{node.op} on {name}"


def _last_good_tensors(model: Model, refused: set[str]) -> list[str]:
    """The computed tensors that flow into the refused layers and all after them, and the outputs that survive."""
    origins = tensor_origins(model, draws=Origin.KERNELS)  # only what follows from the inputs is worth keeping
    lost: set[str] = set()
    wanted = []
    for node in model.graph.nodes:
        if node.name in refused or any(tensor.name in lost for tensor in node.inputs):
            lost.update(tensor.name for tensor in node.outputs if tensor.name)
            wanted += node.inputs
    computed = (tensor.name for tensor in (*wanted, *model.graph.outputs) if tensor.inputs)
    return [name for name in dict.fromkeys(computed) if origins.get(name) == Origin.DATA and name not in lost]
