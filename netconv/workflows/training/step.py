"""Makes the training step of a model: its forward layers, the loss, the gradients and the update."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from netconv.analysis.selectors import LayerIndex
from netconv.base.errors import NetconvError, UnsupportedError
from netconv.base.training_options import TrainingOptions
from netconv.formats.pytorch.calls import CALL
from netconv.formats.training_metadata import DETACHED, PADDING_ROWS, TRAINED_WEIGHTS, UNTRAINABLE, recorded
from netconv.ir.assembly import assemble
from netconv.ir.editing import cut_at
from netconv.ir.graph import Model, producer
from netconv.ir.inference import infer_types, known_input, known_of
from netconv.ir.operation import Operation
from netconv.ir.ops.gradients import DOMAIN
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE
from netconv.ir.records import SourceLayer, TrainingState
from netconv.ir.types import FLOAT32, TensorType, labelled
from netconv.passes.base import Stage
from netconv.passes.clean.widen_float16 import WIDEN_FLOAT16
from netconv.passes.manager import PassChoice, run_passes
from netconv.passes.registry import all_passes
from netconv.workflows.training import forward
from netconv.workflows.training.backward import BACKWARD, Backward
from netconv.workflows.training.labels import LabelForm
from netconv.workflows.training.losses import loss_of, probability_gradient
from netconv.workflows.training.optimizers import Optimizer, rate_of
from netconv.workflows.training.rebuilding import needed
from netconv.workflows.training.rules.layer import Rule
from netconv.workflows.training.scores import feature_axis, scores_of
from netconv.workflows.training.tape import NoGradientError, Tape, TapeValue
from netconv.workflows.training.weights import with_weights_as_states

log = logging.getLogger(__name__)

_DESCRIBED_LOSSES = {"MSELoss": "mse", "NLLLoss": "cross-entropy", "SoftmaxWithLoss": "cross-entropy"}  # DLPrimitives'
UPDATE = " (update)"
RATE = "learning rate"
Phase = Literal["forward", "backward", "update"]


def phase_of(layer: str) -> Phase:
    return "backward" if f"{BACKWARD}/" in layer else "update" if f"{UPDATE}/" in layer else "forward"


def without_described_loss(model: Model) -> tuple[Model, str | None]:
    """Cuts a DLPrimitives description before its loss, and also returns that loss. Other models stay as they are."""
    if options := recorded(model.metadata, UNTRAINABLE):
        raise UnsupportedError(f"The model cannot be trained, since netconv cannot follow {options[0]}.")
    losses = [node for node in model.graph.nodes if node.op.partition(".")[2] in _DESCRIBED_LOSSES]
    if not losses:
        return model, None
    kind = losses[0].op.partition(".")[2]
    scores = next(filter(producer, losses[0].inputs), losses[0].inputs[0])
    if len(losses) > 1 or (kind == "NLLLoss" and [node.op for node in scores.inputs] != ["LogSoftmax"]):
        raise UnsupportedError("netconv trains on one loss, and on NLLLoss only after a logarithmic Softmax.")
    return cut_at(model, [scores.name]), _DESCRIBED_LOSSES[kind]


def training_step(model: Model, options: TrainingOptions, choice: PassChoice) -> Model:
    """The training step of a model on which no pass has run.

    The step's last input is the labels, and its only output besides the states is the loss.
    """
    model, own_loss = without_described_loss(model)
    options = options.model_copy(update={"loss": own_loss}) if own_loss else options
    index = LayerIndex(model.source_layers.values())
    frozen = {name for given in options.freeze for name in index.select(given, "--freeze")}
    unfrozen = {name for given in options.unfreeze for name in index.select(given, "--unfreeze")}
    if unfrozen and unfrozen <= frozen:
        log.warning("--unfreeze changes nothing, since --freeze selects the same layers. Give --freeze without them.")
    unpadded = {node.inputs[0].name for node in model.graph.nodes if node.name in unfrozen and node.inputs}
    padding = {name: row for name, row in recorded(model.metadata, PADDING_ROWS).items() if name not in unpadded}
    results = recorded(model.metadata, DETACHED)
    detaching = {node.name for node in model.graph.nodes if node.op == "Identity" and node.outputs[0].name in results}
    metadata = model.metadata
    model = with_weights_as_states(model, frozen, unfrozen)
    choice = replace(choice, enabled={*choice.enabled} - {WIDEN_FLOAT16.name})  # the weights keep the source's types
    # Folding is for the forward layers alone. It leaves the trained weights alone, since they are not constants.
    early = [rule for rule in all_passes() if rule.stage in (Stage.CLEAN, Stage.FOLD) and rule.name in choice.enabled]
    disabled = {rule.name: {*choice.disabled_layers.get(rule.name, ()), *detaching} for rule in early}
    run_passes(model, replace(choice, disabled_layers=disabled), early)
    step = _Step(model, options, padding, detaching, metadata).model()
    run_passes(step, choice, [rule for rule in all_passes() if rule not in early or rule.stage == Stage.CLEAN])
    return step


class _Step:
    def __init__(
        self,
        model: Model,
        options: TrainingOptions,
        padding_rows: Mapping[str, int],
        detaching: Collection[str],
        metadata: Mapping[str, str],
    ) -> None:
        self._model = model
        self._options = options
        self._padding_rows = padding_rows
        self._detaching = detaching
        self._is_own_export = TRAINED_WEIGHTS in metadata  # then no tensors were merged for being equal
        self._metadata = {key: value for key, value in metadata.items() if key == CALL}
        self._quantizers = {n.outputs[0].name: Operation.of(n) for n in model.graph.nodes if n.op == QUANTIZE}
        known = {tensor.name: known_of(model, tensor) for tensor in model.tensors() if not tensor.inputs}
        self._tape = Tape(model.opset, model.names, known, model.constants())
        self._inputs = {tensor.name: TensorType.of(tensor) for tensor in model.graph.inputs}
        self._states = dict(model.training_states)
        self._sources = dict(model.source_layers)
        self._updates: dict[str, TapeValue] = {}
        self._layers: list[Operation] = []
        self._rules: dict[str, Rule] = {}
        self._reads = Counter(tensor.name for node in model.graph.nodes for tensor in node.inputs)
        self._origins = {node.name: model.source_names(node) for node in model.graph.nodes}

    def model(self) -> Model:
        for operation in map(Operation.of, self._model.graph.nodes):
            try:
                self._forward(operation)
            except NoGradientError as error:
                raise operation.error(f"it cannot be trained: {error}.", UnsupportedError) from error
        loss = self._loss()
        weights = [name for name in self._model.training_states if name not in self._updates]
        self._tape.begin(loss.name + BACKWARD, [loss.name])
        gradients = Backward(self._tape, self._layers, self._rules, weights).gradients(loss, self._origins)
        if not (trained := {name: gradients[name] for name in weights if name in gradients}):
            raise NetconvError(
                "The loss depends on no float32 weight that is not frozen, so there is nothing to train."
            )
        self._update(trained, loss.name)
        return self._assembled(loss.name)

    def _forward(self, operation: Operation) -> None:
        tape = self._tape
        states = self._states.keys()
        tape.begin(operation.name, self._origins[operation.name])
        self._layers.append(operation)
        if operation.op == "BatchNormalization" and states >= set(operation.inputs[3:]):
            self._rules[operation.name], running = forward.batch_norm(tape, operation, self._updates)
            if not self._is_own_export and any(self._reads[name] > 1 for name in running):
                raise NoGradientError(
                    "it shares its running statistics, as a dynamo export does without optimize=False"
                )
            self._updates |= running
            self._layers[-1] = replace(operation, inputs=operation.inputs[:3])
        elif operation.op == "Dropout" and any(tape.tensor(name).numbers[0] for name in operation.inputs[2:] if name):
            self._rules[operation.name] = forward.dropout(tape, operation)
        else:
            tape.record(operation)
        if operation.op == DEQUANTIZE and (quantizer := self._quantizers.get(operation.inputs[0])):
            self._rules[operation.name] = forward.straight_through(tape, quantizer, operation)
            self._layers[-1] = replace(operation, inputs=quantizer.inputs[:1])
        elif operation.op == "Gather" and operation.inputs[0] in self._padding_rows:
            self._rules[operation.name] = forward.padded_embedding(self._padding_rows[operation.inputs[0]])
        elif operation.name in self._detaching:
            self._layers.pop()

    def _new_input(self, name: str, kind: TensorType) -> TapeValue:
        name = self._tape.names.fresh(name)
        self._inputs[name] = kind
        self._tape.known[name] = known_input(name, kind)
        return self._tape.tensor(name)

    def _new_state(self, name: str, like: TapeValue) -> TapeValue:
        state = self._new_input(name, like.type)
        self._states[state.name] = TrainingState(state.name, None, self._states[like.name].axes)
        return state

    def _loss(self) -> TapeValue:
        tape, options = self._tape, self._options
        kind = options.loss
        output = self._model.graph.outputs[0]
        scores = tape.tensor(output.name)
        name = tape.names.fresh("loss")
        if scores.type.dtype != FLOAT32 or len(scores.type.shape or ()) < (2 if kind == "cross-entropy" else 1):
            raise NetconvError(
                f"--loss {kind} needs float32 scores of [batch, ...], and {output.name!r} is {scores.type}."
            )
        start = len(tape.operations)
        self._sources[name] = SourceLayer(name, kind)
        tape.begin(name, [name])
        features = feature_axis(tape, output)
        axis = self._class_axis(scores, features) if kind == "cross-entropy" else None
        if axis is not None:
            scores = scores_of(tape, output, axis)
        axis = None if options.soft_labels else axis
        form = LabelForm(kind, name, list(labelled(scores.dims)), axis, options.ignore_index, features)
        self._metadata |= form.as_metadata()
        labels = self._new_input("labels", form.type)
        tape.record(Operation(name, "Identity", [loss_of(options, scores, labels).name], [name]))
        layers = tape.operations[start:]
        if kind == "binary-cross-entropy":
            layers = [replace(layers[-1], inputs=[scores.name])]
            self._rules[name] = lambda _: [probability_gradient(scores, labels)]
        self._layers += layers
        self._origins |= {operation.name: [name] for operation in layers}
        return tape.tensor(name)

    def _class_axis(self, scores: TapeValue, features: int | None) -> int:
        given = self._options.axis_of_classes
        if not 0 < abs(given) < scores.rank:
            raise NetconvError(f"--class-axis {given}: the output is {scores.type}, and its first axis is the batch.")
        if self._options.class_axis is None and features not in (1, None):
            log.warning(
                f"The loss takes the classes from axis 1 of {scores.type}, as in PyTorch, but the last layer's "
                f"features are on axis {features}. If those are the classes, give --class-axis {features}."
            )
        return given % scores.rank

    def _update(self, gradients: Mapping[str, TapeValue], loss: str) -> None:
        """Inserts each weight's update right after its gradient, which then need not be stored for long."""
        tape, options = self._tape, self._options
        rate = self._new_input(RATE, TensorType(FLOAT32, ()))
        self._states[rate.name] = TrainingState(rate.name, np.array(rate_of(options), FLOAT32))
        writers = {name: operation.name for operation in tape.operations for name in operation.outputs}
        layers = tape.operations
        tape.operations = []
        tape.begin(RATE + UPDATE, [loss])
        optimizer = Optimizer(options, rate, self._new_state)
        weights: dict[str, list[str]] = {}
        for name, gradient in gradients.items():
            weights.setdefault(writers[gradient.name], []).append(name)
        for operation in layers:
            tape.operations.append(operation)
            for name in weights.get(operation.name, ()):
                tape.begin(name + UPDATE, tape.origins[operation.name])
                optimizer.update(tape.tensor(name), gradients[name])
        self._updates = optimizer.updates | (self._updates if options.optimizer != "none" else {})

    def _assembled(self, loss: str) -> Model:
        tape = self._tape
        states = {
            n: replace(s, output=self._updates[n].name) if n in self._updates else s for n, s in self._states.items()
        }
        outputs = [loss, *(value.name for value in self._updates.values())]
        operations = needed(tape.operations, outputs)
        inputs = {name: self._inputs[name] for name in sorted(self._inputs, key=states.__contains__)}
        graph = assemble(tape.opset, inputs, dict.fromkeys(outputs), tape.constants, operations)
        folded = self._model.folded | {name: list(origin) for name, origin in tape.origins.items()}
        domains = self._model.domains | {DOMAIN: 1}
        step = Model(
            graph, self._sources, folded, decisions=self._model.decisions, domains=domains, training_states=states
        )
        step.metadata = self._metadata
        infer_types(step)
        return step
