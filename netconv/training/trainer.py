"""The public way to train a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from netconv.conversion.in_memory import SourceLike, from_source
from netconv.conversion.options import ConvertOptions
from netconv.conversion.original import recorded_source
from netconv.conversion.workflow import is_converted, optimize, options_from
from netconv.formats.native.pair import load
from netconv.formats.onnx.importing import read_source
from netconv.kernels.core.target import Family
from netconv.model.assembly import assemble
from netconv.model.copying import copy_model
from netconv.model.errors import NetconvError, abridged
from netconv.model.graph import Model
from netconv.model.inference import infer_types
from netconv.model.misuse import explaining_misuse
from netconv.model.node import Constant
from netconv.model.signature import input_types, named_arrays
from netconv.model.types import FLOAT32, Array, TensorType
from netconv.passes.registry import marking_passes
from netconv.runtime.session import Session, locked_engine
from netconv.training.objectives import GRADIENT
from netconv.training.step import RATE, without_described_loss
from netconv.training.weights import untied

log = logging.getLogger(__name__)


class Trainer:
    """Trains the weights of an ONNX or DLPrimitives file on an OpenCL device, where they and their moments stay.

    The loss takes the model's first output, and "cross-entropy" has the classes on its axis 1. `freeze` selects layers
    whose weights stay as they are. What is not given has PyTorch's default. The last keywords are those of `convert`
    and `Session`.
    """

    @explaining_misuse
    def __init__(
        self,
        source: SourceLike,
        *,
        loss: Literal["cross-entropy", "mse"] = "cross-entropy",
        optimizer: Literal["sgd", "adam", "rmsprop", "none"] = "sgd",
        lr: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        freeze: Sequence[str] = (),
        batch: int | None = None,
        disable_pass: Sequence[str] = (),
        disable_fusing: Sequence[str] = (),
        device: int | str | None = None,
        kernel_family: Family | None = None,
        seed: int = 0,
    ) -> None:
        training = {"loss": loss, "optimizer": optimizer, "lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        passes = {"batch": batch, "disable_pass": disable_pass, "disable_fusing": disable_fusing}
        self._options = options_from(None, train=True, freeze=freeze, **training, **passes)
        self._keywords: dict[str, Any] = {"device": device, "kernel_family": kernel_family, "seed": seed}
        self._source, own_loss = without_described_loss(from_source(source, _open))
        self._options = self._options.model_copy(update={"loss": own_loss}) if own_loss else self._options
        if idle := [
            repr(node.name) for node in self._source.graph.nodes if node.op == "Dropout" and not node.inputs[2:]
        ]:
            log.warning(f"{abridged(idle, 3)} will drop nothing, since the file is not in training mode.")
        self._step = optimize(copy_model(self._source), self._options)
        self._weights = [
            name for name, state in self._step.states.items() if state.initial is not None and name != RATE
        ]
        for tensor in self._source.tensors():  # the device has the only copy that counts
            if isinstance(tensor, Constant) and tensor.name in self._weights and tensor.values.ndim > 1:
                tensor.values = np.broadcast_to(FLOAT32.type(0), tensor.shape)
        self._session = Session(self._step, **self._keywords)
        with locked_engine(self._session) as engine:
            engine.take_initial_state()
        self._for_gradients: Session | None = None

    @property
    def lr(self) -> float:
        """It may be changed between steps."""
        return float(_read(self._session, RATE))

    @lr.setter
    def lr(self, rate: float) -> None:
        options_from(None, train=True, lr=rate)  # checks it
        with locked_engine(self._session) as engine:
            engine.state.write(RATE, np.array(rate, FLOAT32))

    @explaining_misuse
    def step(self, inputs: Any, labels: Any) -> float:
        """Updates the weights. Returns the mean loss before that."""
        (loss,) = self._session.run(self._with_labels(inputs, labels)).values()
        return float(loss)

    @explaining_misuse
    def gradients(self, inputs: Any, labels: Any) -> dict[str, Array]:
        """By the names of the source's weights, in its layout. It changes nothing."""
        if self._for_gradients is None:
            options = self._options.model_copy(update={"optimizer": "none", "momentum": 0.0})
            self._for_gradients = Session(optimize(copy_model(self._source), options), **self._keywords)
        with locked_engine(self._session) as engine:
            weights = {name: engine.state.read(name) for name in self._weights}
        self._for_gradients.run(self._with_labels(inputs, labels) | weights)
        return gradients_of(self._for_gradients)

    def model(self) -> Model:
        """For inference, with the current weights. Nothing is folded, so that it can be trained further."""
        operations, constants = untied(source := self._source)
        operations = [replace(op, inputs=op.inputs[:2]) if op.op == "Dropout" else op for op in operations]
        constants |= {name: _read(self._session, name) for name in self._weights}
        inputs, outputs = (
            {t.name: TensorType.of(t) for t in side} for side in (source.graph.inputs, source.graph.outputs)
        )
        graph = assemble(source.opset, inputs, outputs, constants, operations)
        kept = {
            name: getattr(source, name) for name in ("metadata", "domains", "declared", "source_opset", "read_from")
        }
        infer_types(model := Model(graph, dict(source.source_layers), **kept))
        return optimize(model, ConvertOptions(passes=[rule.name for rule in marking_passes()]))

    def _with_labels(self, inputs: Any, labels: Any) -> dict[str, Array]:
        *_, (name, kind) = input_types(self._step).items()
        inputs = named_arrays(self._step, inputs, [name])
        if weights := inputs.keys() & self._step.states.keys():
            raise NetconvError(f"{min(weights)!r} is a weight, and no input.")
        if name in inputs:
            raise NetconvError(f"Give the labels as the second argument, and not as the input {name!r}.")
        try:
            labels = np.asarray(labels)
        except ValueError as error:
            raise NetconvError("The labels must be one array.") from error
        if not labels.size:
            raise NetconvError("The batch is empty.")
        is_fitting = kind.dtype is not None and np.can_cast(labels.dtype, kind.dtype, "same_kind")
        return {**inputs, name: labels.astype(kind.dtype, copy=False) if is_fitting else labels}


def _open(path: Path) -> Model:
    """A converted model stands for its source, since folding cannot be undone. One that a Trainer gave has none."""
    if is_converted(path) and not (model := load(path)).source:
        return model
    return read_source(recorded_source(model) if is_converted(path) else path, may_invent_weights=True, mode="training")


def _read(session: Session, name: str) -> Array:
    """A state, in the source's layout."""
    with locked_engine(session) as engine:
        values, axes = engine.state.read(name), engine.model.states[name].axes
    return np.ascontiguousarray(values.transpose(np.argsort(axes))) if axes else values


def gradients_of(session: Session) -> dict[str, Array]:
    """After a run of a step whose optimizer is "none"."""
    with locked_engine(session) as engine:
        names = [name for name in engine.model.states if name.endswith(GRADIENT)]
    return {name.removesuffix(GRADIENT): _read(session, name) for name in names}
