"""Checks whether a reference's outputs could show a fault at all, and finds other inputs if they could not."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netconv.analysis.dependence import independent_tensors
from netconv.base.errors import NetconvError
from netconv.data.inputs import InputRequest, random_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.workflows.validation.metrics import is_float, underflows
from netconv.workflows.validation.scales import value_scales

NO_NUMBER = "has no finite value"
EMPTY = "is empty"
_PARTLY_NAN = "is partly NaN"
_UNCHANGED = 1e-4
_SATURATED = 1e-3
_FEW_STEPS = 64  # of float16. Since one step is allowed, an error of a few percent would pass.

Inputs = dict[str, Array]

# How each further attempt transforms normal random values. The mildest come first.
_OTHER_RANGES: dict[str, Callable[[Array], Array]] = {
    "between 0 and 1": lambda x: 1 / (1 + np.exp(-x)),
    "times 0.01": lambda x: x / 100,
    "times 10": lambda x: x * 10,
    "above 1": lambda x: 1 + np.abs(x),
    "below 0": lambda x: -np.abs(x),
    "times 100": lambda x: x * 100,
}


@dataclass(frozen=True)
class Evidence:
    others: dict[str, Inputs]  # by their descriptions. Each gives evidence on an output that had none.
    weaknesses: dict[str, str]  # of the outputs that no input gave any on

    def problem(self, model: Model) -> str | None:
        """Why the evidence is too weak for a PASS, or None."""
        has_none = self.weaknesses.keys() >= set(_dependent_outputs(model))
        return next(
            (
                f"On every input that was tried, the reference's {name!r} {weakness}"
                for name, weakness in self.weaknesses.items()
                if weakness == NO_NUMBER or (weakness == EMPTY and has_none)
            ),
            None,
        )


def weakness_of(output: Array, other: Array | None = None) -> str | None:
    """Why an output makes a poor test, if it does. With `other`, the two are for two random inputs."""
    if not output.size:
        return EMPTY
    if output.dtype.kind in "OU":
        return None
    values = output.astype(np.float64)
    if not (finite := np.isfinite(values)).any():
        return NO_NUMBER
    if values.any() and underflows(output, _FEW_STEPS):
        return "is too small for float16"
    if other is None:
        is_flat = values.size > 1 and (values == values.flat[0]).all()
        return "has one value throughout" if is_flat or not values.any() else None
    if np.isnan(values).any():
        return _PARTLY_NAN
    if other.shape == output.shape:
        change = np.abs(values[finite] - other.astype(np.float64)[finite])
        if (change <= _UNCHANGED * value_scales(np.abs(values[finite]))).all():
            return "barely depends on the input"
    is_share = is_float(output) and values.size > 1 and values.min() >= 0 and values.max() <= 1
    is_all_but_binary = is_share and 0 < np.minimum(values, 1 - values).max() < _SATURATED
    return "is saturated at 0 or 1" if is_all_but_binary else None


def weaknesses_of(model: Model, outputs: Sequence[Array], others: Sequence[Array] | None = None) -> dict[str, str]:
    """The weakness of each output that has one.

    Indices and flags often stay the same by chance, so they count only if every output is weak.
    """
    names = [tensor.name for tensor in model.graph.outputs]
    dependent = _dependent_outputs(model)
    seconds = dict(zip(names, others or (), strict=False))
    pairs = ((name, weakness_of(output, seconds.get(name))) for name, output in zip(names, outputs, strict=True))
    found = {name: weakness for name, weakness in pairs if weakness and name in dependent}
    if found.keys() >= set(dependent):
        return found
    return {n: found[n] for n, x in zip(names, outputs, strict=True) if n in found and (is_float(x) or not x.size)}


def gather_evidence(
    model: Model, request: InputRequest, inputs: Inputs, expected: Sequence[Array], run: Callable[[Inputs], list[Array]]
) -> Evidence:
    """Looks for inputs on which the weak outputs show more.

    `run` is the reference. Only its outputs choose the inputs, so that a fault in netconv cannot affect the choice.
    """
    second = None
    if not request.is_given:
        with contextlib.suppress(NetconvError):
            second = run(_drawn(model, request, inputs, 1))
    weaknesses = weaknesses_of(model, expected, second)
    others = {}
    for description, pair in _candidates(model, request, inputs):
        if not weaknesses:
            break
        with contextlib.suppress(NetconvError):
            found = weaknesses_of(model, *map(run, pair))
            merged = {name: min(old, found[name], key=_severity) for name, old in weaknesses.items() if name in found}
            if sum(map(_severity, merged.values())) < sum(map(_severity, weaknesses.values())):
                others[description] = pair[0]
                weaknesses = merged
    return Evidence(others, weaknesses)


def _severity(weakness: str) -> int:
    return 2 if weakness in (NO_NUMBER, EMPTY) else 1


def _dependent_outputs(model: Model) -> list[str]:
    independent = independent_tensors(model)
    return [tensor.name for tensor in model.graph.outputs if tensor.name not in independent]


def _candidates(model: Model, request: InputRequest, inputs: Inputs) -> Iterator[tuple[str, list[Inputs]]]:
    """Yields two inputs of each range, which show whether the outputs depend on them."""
    if not any(map(is_float, inputs.values())):
        return
    drawn = [_drawn(model, request, inputs, number) for number in (2, 3)]
    if request.is_given:
        yield "random", drawn
    for description, change in _OTHER_RANGES.items():
        yield f"random, {description}", [_changed(each, change) for each in drawn]


def _drawn(model: Model, request: InputRequest, inputs: Mapping[str, Array], number: int) -> Inputs:
    """New random inputs. Integers that the user gave are kept, since they may be sizes or indices."""
    if not request.is_given:
        return random_inputs(model, {name: array.shape for name, array in inputs.items()}, request.seed + number)
    generator = np.random.default_rng(request.seed + number)
    return _changed(inputs, lambda x: generator.standard_normal(x.shape))


def _changed(inputs: Mapping[str, Array], change: Callable[[Array], Array]) -> Inputs:
    return {n: np.asarray(change(x.astype(np.float64)), x.dtype) if is_float(x) else x for n, x in inputs.items()}


def jittered(inputs: Mapping[str, Array], share: float, seed: int) -> Inputs:
    """The inputs, with each float moved at random by about `share` of its value."""
    generator = np.random.default_rng(seed)
    return _changed(inputs, lambda x: x * generator.normal(1, share, x.shape))
