"""Pairs a model's inputs with the outputs that they take their next values from."""

import contextlib
import logging
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from netconv.analysis.signature import has_batch, input_error, input_types
from netconv.base.errors import NetconvError, abridged, suggestion
from netconv.ir.graph import Model
from netconv.ir.inference import output_type
from netconv.ir.node import Constant, Tensor
from netconv.ir.types import Dimension, Shape, TensorType, contradict

log = logging.getLogger(__name__)

# How exporters name a state's input, and its output.
_USUAL_NAMES = [
    (r"past_key_values(.*)", [r"present\1", r"present_key_values\1"]),
    (r"(.*)past(.*)", [r"\1present\2"]),
    (r"(.*)_(?:in|input|0)", [r"\1_out", r"\1_output", r"\1_n"]),
    (r"(?:in|input)_(.*)", [r"out_\1", r"output_\1"]),
    (r"([hc])0", [r"\1n"]),
    (r"(.*)", [r"new_\1", r"next_\1", r"\1_new", r"\1_next", r"\1_out", r"\1N"]),
]
STATE_WORDS = re.compile(r"past|state|cache|hidden|cell|mem|(^|[^a-z])[hc]([^a-z]|$)", re.IGNORECASE)


def state_pairs(model: Model, wanted: Mapping[str, str] | str | None) -> dict[str, str]:
    """Returns the output of each state, by its input. An input that is paired with itself keeps its value."""
    if model.training_states:
        own = {name: state.output for name, state in model.training_states.items()}
        if wanted and wanted != own:
            raise NetconvError("--state does not go with a training step, which has states of its own.")
        return own
    if wanted == "auto":
        return _usual_pairs(model)
    if isinstance(wanted, str):
        raise NetconvError(f"--state takes `auto`, or an input and its output such as past=present, not {wanted!r}.")
    inputs, outputs = input_types(model), {t.name: output_type(model, t) for t in model.graph.outputs}
    pairs = dict(wanted or {})
    for name, output in pairs.items():
        if name not in inputs:
            raise input_error(model, f"--state: there is no input {name!r}.{suggestion(name, inputs)}")
        if output not in (*outputs, name):
            hint = suggestion(output, outputs) or f" The outputs are {abridged(map(repr, outputs))}."
            raise NetconvError(f"--state: there is no output {output!r}.{hint}")
        if inputs[name].container:
            raise NetconvError(f"--state: the input {name!r} is a {inputs[name]}. Only a tensor can be a state.")
        if output in outputs and contradict(inputs[name], outputs[output]):
            raise _misfit(name, inputs[name], output, outputs[output])
        if list(pairs.values()).count(output) > 1:
            raise NetconvError(f"--state pairs the output {output!r} with several inputs. Pair it with one.")
    return pairs


def unchanged_shapes(model: Model, pairs: Mapping[str, str]) -> dict[str, set[Shape]]:
    """Returns for each state the shapes of its output that say that it stays as it was.

    A merged decoder says so of its encoder's cache, with an empty constant from the branch that only reads the cache.
    A state that some layer appends to is a cache that grows, which such a constant empties.
    """
    operations = list(model.operations()) if pairs else []
    empty = {t.name: {t.shape} for t in model.tensors() if isinstance(t, Constant) and 0 in t.shape}
    copies = {op.outputs[0]: op.inputs[0] for op in operations if op.op == "Identity"}
    results = dict(empty)
    for choice in (operation for operation in operations if operation.op == "If"):
        for name, *given in zip(choice.outputs, *(body.outputs for body in choice.subgraphs.values()), strict=False):
            results[name] = {shape for own in given for shape in empty.get(copies.get(own, own), ())}
    appended = {copies.get(name, name) for op in operations if op.op == "Concat" for name in op.inputs}
    appended |= {name for op in operations if op.op == "Attention" for name in op.inputs[4:6]}
    return {n: results.get(copies.get(output, output), set()) for n, output in pairs.items() if n not in appended}


def _misfit(name: str, declared: TensorType, output: str, kind: TensorType) -> NetconvError:
    return NetconvError(f"--state: the input {name!r} is {declared}, and so cannot take {output!r}, which is {kind}.")


def named_states(model: Model) -> dict[str, str]:
    """Returns the pairs that `auto` would find, which may be none."""
    return _pairs_by_name(model)[0]


def _pairs_by_name(model: Model) -> tuple[dict[str, str], list[str]]:
    """Returns the pairs that are named like states, and as flags those that only match each other."""
    free, pairs, possible = {tensor.name: output_type(model, tensor) for tensor in model.graph.outputs}, {}, []
    for name, kind in input_types(model).items():
        fitting = (output for output in _output_names(name) if output in free and not contradict(kind, free[output]))
        if (output := next(fitting, None)) and STATE_WORDS.search(name):
            pairs[name] = output
            del free[output]
        elif output:
            possible.append(shlex.quote(f"{name}={output}"))
    return pairs, possible


def _usual_pairs(model: Model) -> dict[str, str]:
    pairs, possible = _pairs_by_name(model)
    hint = f" These may be states too, but are not named like one: {abridged(possible)}." if possible else ""
    if not pairs:
        raise NetconvError(
            "No input and output have the usual names of a state, such as past_key_values.0.key and present.0.key. "
            f"Name each pair, as in --state INPUT=OUTPUT.{hint}"
        )
    listed = abridged((f"{name!r} from {output!r}" for name, output in pairs.items()), 4)
    log.warning(f"Keeping as state: {listed}.{hint}")
    return pairs


def _output_names(name: str) -> Iterator[str]:
    for pattern, templates in _USUAL_NAMES:
        if match := re.fullmatch(pattern, name):
            yield from map(match.expand, templates)


def growing_axes(model: Model, pairs: Mapping[str, str]) -> dict[str, int]:
    """Returns the states that a layer appends to, each with that axis."""
    states = (tensor for tensor in model.graph.inputs if tensor.name in pairs)
    return {tensor.name: axis for tensor in states if (axis := growing_axis(tensor)) is not None}


def growing_axis(tensor: Tensor) -> int | None:
    """Returns the dynamic axis along which a layer appends to this input, as to a cache."""
    for reader in tensor.outputs:
        axis = None
        if reader.op == "Concat" and reader.inputs[0] is tensor:
            axis = reader.attrs["axis"]
        elif reader.op == "Attention" and any(past is tensor for past in reader.inputs[4:6]):
            axis = 2
        if axis is not None and tensor.shape and not isinstance(tensor.shape[axis], int):
            return int(axis % len(tensor.shape))
    return None


def starting_shapes(
    model: Model,
    pairs: Mapping[str, str],
    known: Mapping[str, Shape],
    results: Callable[[Mapping[str, Shape]], Mapping[str, Shape]],
) -> dict[str, Shape]:
    """Returns the first shapes of the states that are not `known`. `results` gives the shapes that a trial leads to.

    A dynamic size is that of the other inputs, such as their batch, unless the axis grows and so starts empty.
    """
    tensors = {tensor.name: tensor for tensor in model.graph.inputs}
    given = [
        (dim, extent)
        for name, shape in known.items()
        for dim, extent in zip(tensors[name].shape or (None,) * len(shape), shape, strict=True)
        if not isinstance(dim, int)
    ]
    named: dict[Dimension, Dimension] = {dim: extent for dim, extent in given if dim is not None}
    dims: dict[str, list[Dimension]] = {}
    may_grow: dict[Dimension, list[tuple[str, int]]] = {}  # by the axis's name, or else its number
    for name in (name for name in pairs if name not in known):
        if (declared := tensors[name].shape) is None or pairs[name] == name:
            raise input_error(model, f"The state {name!r} has no value yet. Give it as an input once.")
        growing = growing_axis(tensors[name])
        dims[name] = [0 if axis == growing else named.get(dim, dim) for axis, dim in enumerate(declared)]
        for axis, dim in enumerate(declared if growing is None else ()):
            if not isinstance(dim, int):
                may_grow.setdefault(dim or axis, []).append((name, axis))
    batch = next((shape[0] for name, shape in known.items() if shape and has_batch(model, name)), 1)

    def filled(first: int, rest: int) -> dict[str, Shape]:
        return {
            name: tuple(dim if isinstance(dim, int) else rest if axis else first for axis, dim in enumerate(own))
            for name, own in dims.items()
        }

    # Other layers may stand between a cache and its Concat, which hides the axis that grows. So try each candidate
    # empty, and see whether the model still gives whole outputs and a longer state.
    all_but_the_first = [(name, axis) for places in may_grow.values() for name, axis in places if axis]
    for axes in (*may_grow.values(), all_but_the_first):
        with contextlib.suppress(NetconvError):
            trial = {name: tuple(_emptied(name, shape, axes)) for name, shape in filled(batch, batch).items()}
            if axes and _grow(model, pairs, axes, results({**known, **trial})):
                dims |= {name: _emptied(name, own, axes) for name, own in dims.items()}

    open_axes = [(name, axis) for name, own in dims.items() for axis, dim in enumerate(own) if not isinstance(dim, int)]
    for extent in dict.fromkeys([batch, *(extent for _, extent in given), 1]) if open_axes else ():
        with contextlib.suppress(NetconvError):
            after = results({**known, **filled(extent, extent)})
            if all(after[pairs[name]][axis : axis + 1] == (extent,) for name, axis in open_axes):
                return filled(extent, extent)
    return filled(batch, 0)


def _emptied(name: str, dims: Sequence[Any], axes: Sequence[tuple[str, int]]) -> list[Any]:
    """Returns the state's dimensions, with 0 for those of its axes that are listed."""
    return [0 if (name, axis) in axes else dim for axis, dim in enumerate(dims)]


def _grow(model: Model, pairs: Mapping[str, str], axes: Sequence[tuple[str, int]], after: Mapping[str, Shape]) -> bool:
    """Whether states that are empty along these axes give results that are not."""
    outputs = [after[tensor.name] for tensor in model.graph.outputs if tensor.name not in pairs.values()]
    if any(0 in shape for shape in outputs):
        return False
    return all(axis < len(after[pairs[name]]) and after[pairs[name]][axis] > 0 for name, axis in axes)
