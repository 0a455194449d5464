"""`netconv.Trainer`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import input_types, named_arrays
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError, abridged
from netconv.base.training_options import LossName, OptimizerName
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.types import FLOAT32, Array
from netconv.kernels.core.target import Family
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.registry import marking_passes
from netconv.runtime.compiler.ownership import hand_over
from netconv.runtime.session import Session, read_state, write_state
from netconv.workflows.conversion.in_memory import SourceLike, from_source
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import choose_passes
from netconv.workflows.conversion.trainable import for_any_batch, open_trainable
from netconv.workflows.conversion.workflow import apply_options, options_from, training_options
from netconv.workflows.training.drops import without_drops
from netconv.workflows.training.rebuilding import rebuilt
from netconv.workflows.training.states import gradients_of, read_weights
from netconv.workflows.training.step import RATE, without_described_loss
from netconv.workflows.training.weights import untied

log = logging.getLogger(__name__)


class Trainer:
    """Trains the weights of an ONNX or DLPrimitives file. They and the optimizer's moments stay on the OpenCL device.

    The loss takes the model's first output, and "cross-entropy" has the classes on its axis 1. `freeze` selects layers
    whose weights stay as they are, and `unfreeze` layers that would otherwise count as fixed. An option that is not
    given comes from the converted file, or else defaults to cross-entropy and SGD as in PyTorch. The last keywords are
    those of `convert` and `Session`.
    """

    @checked_call(source=Any)
    def __init__(
        self,
        source: SourceLike,
        *,
        loss: LossName | None = None,
        optimizer: OptimizerName | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        freeze: str | Sequence[str] = (),
        unfreeze: str | Sequence[str] = (),
        batch: int | None = None,
        disable_pass: str | Sequence[str] = (),
        disable_fusing: str | Sequence[str] = (),
        device: int | str | None = None,
        kernel_family: Family | None = None,
        check_kernels: bool = True,
        seed: int = 0,
    ) -> None:
        training = training_options(True, loss, optimizer, lr, momentum, weight_decay, freeze, unfreeze)
        given = training.extended_by(
            options_from(None, batch=batch, disable_pass=disable_pass, disable_fusing=disable_fusing)
        )
        self._keywords: dict[str, Any] = {
            "device": device,
            "kernel_family": kernel_family,
            "check_kernels": check_kernels,
            "seed": seed,
        }
        self._recorded = ConvertOptions()
        self._source, own_loss = without_described_loss(from_source(source, self._open))
        self._options = for_any_batch(self._source, self._recorded).extended_by(given)
        if own_loss:
            self._options = self._options.model_copy(update={"loss": own_loss})
        idle = [repr(node.name) for node in self._source.graph.nodes if node.op == "Dropout" and not node.inputs[2:]]
        if idle:
            log.warning(f"{abridged(idle, 3)} will drop nothing, since the file is not in training mode.")
        self._step = apply_options(copy_model(self._source), self._options)
        self._weights = [
            name for name, state in self._step.training_states.items() if state.initial is not None and name != RATE
        ]
        for tensor in self._source.tensors():  # frees the host's copies, since the device now holds the weights
            if isinstance(tensor, Constant) and tensor.name in self._weights and tensor.values.ndim > 1:
                tensor.values = np.broadcast_to(FLOAT32.type(0), tensor.shape)
        self._session = _session_with_initial_state(self._step, self._keywords)
        self._for_gradients: Session | None = None

    def _open(self, path: Path) -> Model:
        model, self._recorded = open_trainable(path)
        return replace(model, source=None)  # a trained model is no longer what its source gives

    @property
    def lr(self) -> float:
        """The learning rate. It may be changed between steps."""
        return float(read_weights(self._session, RATE))

    @lr.setter
    def lr(self, rate: float) -> None:
        options_from(None, train=True, lr=rate)  # checks it
        write_state(self._session, RATE, np.array(rate, FLOAT32))

    @checked_call()
    def step(self, inputs: Any, labels: Any) -> float:
        """Updates the weights, and returns the mean loss before the update.

        `inputs` is whatever `Session.run` takes. `labels` has the classes' numbers, or the targets of "mse".
        """
        (loss,) = self._session.run(self._with_labels(inputs, labels)).values()
        return float(loss)

    @checked_call()
    def gradients(self, inputs: Any, labels: Any) -> dict[str, Array]:
        """Computes the gradients without updating anything. They have the names and layouts of the source's weights."""
        if self._for_gradients is None:
            options = self._options.model_copy(update={"optimizer": "none", "momentum": 0.0})
            self._for_gradients = Session(hand_over(apply_options(copy_model(self._source), options)), **self._keywords)
        weights = read_state(self._session, self._weights)
        self._for_gradients.run(self._with_labels(inputs, labels) | weights)
        return gradients_of(self._for_gradients)

    def model(self) -> Model:
        """Returns the inference model with the current weights. Nothing is folded, so it can be trained further."""
        operations, constants = untied(self._source)
        constants |= {name: read_weights(self._session, name) for name in self._weights}
        model = without_drops(rebuilt(self._source, operations, constants))
        if draws := [repr(node.name) for node in model.graph.nodes if record_of(node.op).kind == Kind.RANDOM]:
            log.warning(f"The trained model keeps the random draws of {abridged(draws, 3)}, which are not dropout.")
        enabled = choose_passes(self._options, LayerIndex(model.source_layers.values())).enabled
        passes = [rule.name for rule in (RELU6_TO_RELU, *marking_passes()) if rule.name in enabled]
        kept = self._options.model_dump(include={"outputs", "disable_pass", "disable_fusing"})
        sizes = self._recorded.model_dump(include={"batch", "input_shape"})
        return apply_options(model, ConvertOptions(passes=passes, **kept, **sizes))

    def _with_labels(self, inputs: Any, labels: Any) -> dict[str, Array]:
        *_, (name, kind) = input_types(self._step).items()
        inputs = named_arrays(self._step, inputs, [name])
        if weights := inputs.keys() & self._step.training_states.keys():
            raise NetconvError(f"{min(weights)!r} is a weight, not an input.")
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


def _session_with_initial_state(step: Model, keywords: dict[str, Any]) -> Session:
    """Moves the initial values out of the trainer's own step and onto the device, so that they are not held twice."""
    initial = {name: state.initial for name, state in step.training_states.items() if state.initial is not None}
    step.training_states = {name: replace(state, initial=None) for name, state in step.training_states.items()}
    session = Session(hand_over(step), **keywords)
    for name in list(initial):
        write_state(session, name, initial.pop(name))
    return session
