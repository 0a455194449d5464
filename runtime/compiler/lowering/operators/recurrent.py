"""LSTM, GRU and RNN. The inputs of all time steps are projected at once, and the steps then form a loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from netconv.analysis.bound import Step
from netconv.ir.schemas import OLDEST_OPSET, default_attributes
from netconv.ir.types import BOOL
from netconv.kernels.core.expressions import EXPRESSIONS
from netconv.kernels.core.formula import RESULT, Expression, Output, literal, plus, term
from netconv.kernels.core.target import round_up
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import apply
from netconv.runtime.compiler.lowering.operators.indexing import positions
from netconv.runtime.compiler.lowering.operators.products import multiply

Activation = Callable[[Expression], Expression]

_DEFAULT_ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
_ALIGNMENT = 4
_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
_ONLY_HERE = {"affine": "{1} * {0} + {2}", "scaledtanh": "{1} * tanh({2} * {0})"}
_OPERATORS = {name.lower(): name for name in EXPRESSIONS}
_ALLOWED = ("elu", "hardsigmoid", "leakyrelu", "relu", "sigmoid", "softplus", "softsign", "tanh", "thresholdedrelu")


def _activations(step: Step, directions: int) -> Iterator[Activation]:
    """Yields the layer's activations. Each takes any alpha and beta from the front of the layer's lists."""
    given = {name: list(step.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    names = step.operation.attrs.get("activations") or _DEFAULT_ACTIVATIONS[step.op] * directions
    for name in map(str.lower, names):
        if name in _ONLY_HERE:
            code = _ONLY_HERE[name]
            defaults = {"alpha": 1.0, "beta": float(name == "scaledtanh")}
        elif name in _ALLOWED:
            code = EXPRESSIONS[_OPERATORS[name]].code
            defaults = dict(default_attributes(_OPERATORS[name], OLDEST_OPSET))
        else:
            raise step.operation.error(f"ONNX defines no activation {name!r}.")
        constants = [literal(given[key].pop(0) if given[key] else defaults[key]) for key in given if key in defaults]
        yield _activation(code, constants)


def _activation(code: str, constants: Sequence[Expression]) -> Activation:
    return lambda value: term(code, value, *constants)


@dataclass
class _Cell:
    """One direction's weights. A step takes the projected input and the state, and gives the next state."""

    builder: Builder
    step: Step
    recurrence: View  # [hidden, gates * hidden]
    recurrent_bias: View | None
    peepholes: View | None
    activations: list[Activation]

    def _gate(self, gates: View, index: int) -> View:
        hidden = self.recurrence.shape[0]
        return gates.slice(-1, index * hidden, hidden)

    def _activate(self, index: int, value: Expression) -> Expression:
        if "clip" in self.step.attrs:
            value = term("clamp({0}, -{1}, {1})", value, literal(self.step.attrs["clip"]))
        return self.activations[index](value)

    def _recur(self, h: View, first: int = 0, count: int | None = None) -> View:
        """Multiplies h by the recurrent weights of some gates, and adds their bias."""
        hidden, width = self.recurrence.shape
        columns = (-1, first * hidden, width if count is None else count * hidden)
        result = View.empty((h.shape[0], columns[2]))
        value = plus(RESULT, self.recurrent_bias.slice(*columns)) if self.recurrent_bias else RESULT
        multiply(self.builder, Output(result).of(value), h, self.recurrence.slice(*columns))
        return result

    def rnn(self, x: View, h: View) -> list[Expression]:
        return [self._activate(0, apply("Add", x, self._recur(h)))]

    def gru(self, x: View, h: View) -> list[Expression]:
        resets_last = self.step.attrs["linear_before_reset"]
        recurrent = self._recur(h, 0, 3 if resets_last else 2)
        update, reset = (self._activate(0, apply("Add", self._gate(x, k), self._gate(recurrent, k))) for k in (0, 1))
        past: Expression
        if resets_last:
            past = apply("Mul", reset, self._gate(recurrent, 2))
        else:
            past = self._recur(self.builder.scratch(apply("Mul", reset, h), h.shape), 2, 1)
        candidate = self._activate(1, apply("Add", self._gate(x, 2), past))
        return [term("(REAL(1.0) - {0}) * {1} + {0} * {2}", update, candidate, h)]

    def lstm(self, x: View, h: View, c: View) -> list[Expression]:
        recurrent = self._recur(h)

        def gate(index: int, cell: Expression | None) -> Expression:
            value = apply("Add", self._gate(x, index), self._gate(recurrent, index))
            if self.peepholes and cell:
                value = term("{0} + {1} * {2}", value, self._gate(self.peepholes, index), cell)
            return self._activate(0 if cell else 1, value)

        admit = gate(0, c)
        forget = term("REAL(1.0) - {0}", admit) if self.step.attrs["input_forget"] else gate(2, c)
        cell = term("{0} * {1} + {2} * {3}", forget, c, admit, gate(3, None))
        return [apply("Mul", gate(1, cell), self.activations[2](cell)), cell]


def _check_shapes(step: Step, batch: int, hidden: int) -> None:
    """Checks the shapes of the weights and states, which onnx does not."""
    directions = 2 if step.attrs["direction"] == "bidirectional" else 1
    hidden = step.attrs.get("hidden_size", hidden)
    width = _GATES[step.op] * hidden
    state = (batch, directions) if step.attrs["layout"] else (directions, batch)
    weights = [(directions, width, step.data_inputs()[0].shape[-1]), (directions, width, hidden)]
    rest = [(directions, 2 * width), (batch,), (*state, hidden), (*state, hidden), (directions, 3 * hidden)]
    for tensor, shape in zip(step.inputs[1:], weights + rest, strict=False):
        if tensor and tensor.shape != shape:
            raise ShapeError(f"{tensor.name!r} is {list(tensor.shape)}, and must be {list(shape)}")


def _recurrent(builder: Builder, step: Step) -> None:
    is_batch_first = step.attrs["layout"]

    def given(position: int) -> View | None:
        return builder.widen(builder.view(step.input(position))) if step.input(position) else None

    def time_first(view: View, batch_axis: int = 1) -> View:
        return view.move(0, batch_axis) if is_batch_first else view

    x, w, r = (builder.widen(builder.view(tensor)) for tensor in step.inputs[:3])
    x = time_first(x)
    bias, lengths, peepholes = given(3), given(4), given(7)
    steps, batch, _ = x.shape
    directions, width, hidden = r.shape
    _check_shapes(step, batch, hidden)
    outputs = [builder.output(tensor).view if tensor else None for tensor in map(step.output, range(3))]
    activations = list(_activations(step, directions))
    per_direction = len(_DEFAULT_ACTIVATIONS[step.op])
    if len(activations) < per_direction * directions:
        raise step.operation.error(f"it needs {per_direction * directions} activations.")

    for direction in range(directions):
        biases = bias and bias.at(0, direction).split(0, 2, width)
        projected = _by_step(steps, batch, width)
        value = plus(RESULT, biases.at(0, 0)) if biases else RESULT
        multiply(builder, Output(projected).of(value), x, w.at(0, direction).permute((1, 0)))
        cell = _Cell(
            builder,
            step,
            r.at(0, direction).permute((1, 0)),
            biases and biases.at(0, 1),
            peepholes and peepholes.at(0, direction),
            activations[direction * per_direction :],
        )
        in_time_order = partial(_in_time_order, is_reversed=direction == 1 or step.attrs["direction"] == "reverse")
        histories = []
        for initial in map(given, (5, 6) if step.op == "LSTM" else (5,)):
            histories.append(_by_step(steps + 1, batch, hidden))
            builder.copy(time_first(initial).at(0, direction) if initial else literal(0), histories[-1].at(0, 0))
        times = positions(steps, 0, 3)
        times = in_time_order(
            builder.scratch(times, times.shape) if lengths else times
        )  # only memory moves on in a loop
        with builder.repeating(steps) as loop:
            state = list(map(loop.each, histories))
            new = getattr(cell, step.op.lower())(loop.each(in_time_order(projected)), *state)
            for history, value, old in zip(histories, new, state, strict=True):
                builder.copy(_while_active(loop.each(times), lengths, value, old), history.at(0, 1))
        if outputs[0]:
            sequence = in_time_order(time_first(outputs[0], 2).at(1, direction))
            builder.copy(_while_active(times, lengths, histories[0].slice(0, 1, steps), literal(0)), sequence)
        for final, history in zip(outputs[1:], histories, strict=False):
            if final:
                builder.copy(history.at(0, steps), time_first(final).at(0, direction))


def _in_time_order(view: View, *, is_reversed: bool) -> View:
    return view.flip(0) if is_reversed else view


def _by_step(steps: int, batch: int, width: int) -> View:
    """Allocates rows for every time step. They are padded so that each step has the alignment of the first."""
    return View.empty((steps, batch, round_up(width, _ALIGNMENT))).slice(-1, 0, width)


def _while_active(time: View, lengths: View | None, value: Expression, otherwise: Expression) -> Expression:
    if lengths is None:
        return value
    is_active = term("{0} < {1}", time, lengths.unsqueeze(1), dtype=BOOL)
    return apply("Where", is_active, value, otherwise, dtype=value.dtype)


LOWERINGS: dict[str, Lowering] = dict.fromkeys(_DEFAULT_ACTIVATIONS, _recurrent)
