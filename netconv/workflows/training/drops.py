"""Turns off the random drops that a model makes only while it is trained.

Exporters write Dropout2d and stochastic depth as arithmetic on random numbers, each in its own way. So a drop is known
by what it does: it multiplies a tensor by either 0 or a constant, and by 1 on average.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.types import SMALL_TENSOR, Array
from netconv.workflows.training.rebuilding import needed, rebuilt

_DRAWS = (np.arange(100_000) + 0.5) / 100_000  # evenly spread, in place of random numbers from 0 to 1
_NEARLY = 5e-3
_SAME_VALUES = ("Cast", "CastLike", "Expand", "Identity", "Reshape", "Unsqueeze")
_ARITHMETIC: Mapping[str, Callable[..., Array]] = {
    "Add": np.add,
    "Bernoulli": lambda share: share > _DRAWS,
    "Div": np.divide,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Sub": np.subtract,
    "Where": np.where,
}


def without_drops(model: Model) -> Model:
    """The model as it computes in `eval()` mode. Other random layers stay."""
    constants = model.constants()
    operations = list(map(Operation.of, model.graph.nodes))
    values = _simple_values(operations, constants)
    changed = [_turned_off(model, operation, operations, values, constants) for operation in operations]
    outputs = [tensor.name for tensor in model.graph.outputs]
    in_use = {operation.name for operation in needed(operations, outputs)}
    idle = in_use - {operation.name for operation in needed(changed, outputs)}
    unused = [name for operation in operations if operation.name not in in_use for name in operation.outputs]
    return rebuilt(model, needed(changed, [*outputs, *unused]) if idle else changed, constants)


def _simple_values(operations: Sequence[Operation], constants: Mapping[str, Array]) -> dict[str, Array]:
    """The tensors that hold one number throughout, as that number, and the random ones, as a value for each draw."""
    small = {n: x for n, x in constants.items() if 0 < x.size <= SMALL_TENSOR and x.dtype.kind in "fiub"}
    values = {name: np.asarray(x.flat[0], float) for name, x in small.items() if (x == x.flat[0]).all()}
    for operation in operations:
        op, inputs, result = operation.op, operation.inputs, operation.outputs[0]
        if op in ("RandomUniform", "RandomUniformLike"):
            low, high = operation.attrs.get("low", 0.0), operation.attrs.get("high", 1.0)
            values[result] = low + _DRAWS * (high - low)
        elif op == "ConstantOfShape":
            values[result] = np.asarray(np.ravel(operation.attrs.get("value", 0))[0], float)
        elif op in _SAME_VALUES and inputs[0] in values:
            values[result] = values[inputs[0]]
        elif op in _ARITHMETIC and values.keys() >= set(inputs):
            with np.errstate(all="ignore"):
                values[result] = np.asarray(_ARITHMETIC[op](*map(values.get, inputs)), float)
    return values


def _turned_off(
    model: Model,
    operation: Operation,
    operations: Sequence[Operation],
    values: Mapping[str, Array],
    constants: dict[str, Array],
) -> Operation:
    if operation.op == "Dropout":
        return replace(operation, inputs=operation.inputs[:2])
    if operation.op != "Mul" or len(data := [name for name in operation.inputs if name not in values]) != 1:
        return operation
    factors = next(values[name] for name in operation.inputs if name in values)
    if not factors.ndim or len(np.unique(factors[factors != 0])) != 1:
        return operation
    if abs(factors.mean() - 1) < _NEARLY:
        return replace(operation, op="Identity", inputs=data)
    # The layer before or the layer after may make up for what is dropped.
    neighbours = (other for other in operations if data[0] in other.outputs or operation.outputs[0] in other.inputs)
    for scale in (_scale(neighbour, values) for neighbour in neighbours):
        if abs(factors.mean() * scale - 1) < _NEARLY:
            name = model.names.fresh(f"{operation.name}/share")
            constants[name] = np.array(1 / scale, model.known[data[0]].type.dtype)
            return replace(operation, inputs=[*data, name])
    return operation


def _scale(operation: Operation, values: Mapping[str, Array]) -> float:
    """The number that a layer multiplies by, or 0 if it does something else."""
    operands = {"Mul": operation.inputs, "Div": operation.inputs[1:]}.get(operation.op, ())
    number = next((float(values[name]) for name in operands if name in values and not values[name].ndim), 0.0)
    return 1 / number if number and operation.op == "Div" else number
