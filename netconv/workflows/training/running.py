"""Runs a training step for a `Trainer`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.analysis.signature import fits, input_types
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.types import Array, TensorType
from netconv.runtime.compiler.ownership import hand_over
from netconv.runtime.engine import Engine
from netconv.runtime.session import Session, engine_and_lock, read_state, write_state
from netconv.workflows.training.labels import LabelForm, labels_of

Shapes = Mapping[str, Sequence[int]]  # by input


class RunningStep:
    """A step and its session. All of its states start as zeros."""

    def __init__(self, step: Model, source: Model, keywords: Mapping[str, Any], compiled_for: list[Shapes]) -> None:
        """`compiled_for` lists the input shapes for which this training has compiled kernels, and `run` appends to it.

        Those kernels decide how later steps round. So a new session first runs each of the shapes on zeros.
        """
        form = LabelForm.of(step)
        assert form is not None
        self.form = form
        self._source = source
        step.training_states = {name: replace(state, initial=None) for name, state in step.training_states.items()}
        self.model = step
        self.session = Session(hand_over(step), **keywords)
        self._compiled_for = compiled_for
        types = input_types(step)
        for shapes in compiled_for:
            if {n: len(shape) for n, shape in shapes.items()} == {n: len(t.shape or ()) for n, t in types.items()}:
                # A run that fails has still compiled. Sizes that the host cannot hold will not be met again.
                with suppress(NetconvError, MemoryError, ValueError):
                    self.session.run({name: np.zeros(shape, types[name].dtype) for name, shape in shapes.items()})
        self.session.reset()

    @property
    def _engine(self) -> Engine:
        engine, _ = engine_and_lock(self.session)
        assert isinstance(engine, Engine)
        return engine

    @property
    def count(self) -> int:
        """The number of steps so far, which decides the next one's random draws."""
        return self._engine.executor.runs

    @count.setter
    def count(self, count: int) -> None:
        self._engine.executor.runs = count

    @property
    def held(self) -> list[str]:
        """The states that have been written or computed."""
        return list(self._engine.executor.state)

    def write(self, name: str, values: Array) -> None:
        """Sets a state, from values in the source's layout."""
        axes = self.model.training_states[name].axes
        values = np.asarray(values.transpose(axes) if len(axes) == values.ndim else values, order="C")
        kind = next(TensorType.of(tensor) for tensor in self.model.graph.inputs if tensor.name == name)
        if TensorType.of(values) != kind:
            raise NetconvError(f"The checkpoint is damaged: its {name!r} does not have the shape of the weight.")
        write_state(self.session, name, values)

    def take_over(self, other: "RunningStep", names: Sequence[str]) -> None:
        """Copies these states and the count of steps."""
        for name in names:
            write_state(self.session, name, read_state(other.session, [name])[name])
        self.count = other.count

    def form_for(self, inputs: Mapping[str, Any]) -> LabelForm:
        return self.form.for_inputs(self._source, inputs)

    def run(self, inputs: Mapping[str, Any], labels: Array) -> float:
        """Returns the loss."""
        form = self.form if fits(labels.shape, self.form.type.shape) else self.form_for(inputs)  # for a clearer error
        feeds = {**inputs, labels_of(self.model): form.checked(labels)}
        compiler = self._engine.on_demand
        before = compiler.compilations
        try:
            (loss,) = self.session.run(feeds).values()
        except NetconvError as error:
            if self.form.is_error_of_loss(error):
                self.form_for(inputs).explain(error, labels)
            raise
        finally:
            if compiler.compilations > before:
                self._compiled_for.append({name: list(np.shape(array)) for name, array in feeds.items()})
        return float(loss)
