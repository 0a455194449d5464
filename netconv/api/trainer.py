"""`netconv.Trainer`."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import named_arrays
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError, abridged
from netconv.base.notices import without_notices
from netconv.base.training_options import LossName, OptimizerName
from netconv.formats.native.progress import TrainingProgress
from netconv.formats.training_metadata import TRAINING_ONLY, recorded
from netconv.ir.copying import copy_model
from netconv.ir.editing import cut_at
from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.types import FLOAT32, Array
from netconv.kernels.core.target import Family
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.registry import marking_passes
from netconv.runtime.session import Session, write_state
from netconv.workflows.conversion.checkpoints import open_start, restore, save_checkpoint
from netconv.workflows.conversion.in_memory import ModuleExport, SourceLike
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import choose_passes
from netconv.workflows.conversion.workflow import apply_options, options_from, training_options
from netconv.workflows.training.drops import without_drops
from netconv.workflows.training.labels import label_array, labels_of
from netconv.workflows.training.rebuilding import rebuilt
from netconv.workflows.training.running import RunningStep
from netconv.workflows.training.states import gradients_of, read_weights
from netconv.workflows.training.step import RATE, without_described_loss
from netconv.workflows.training.weights import untied

log = logging.getLogger(__name__)


class _StepKind(NamedTuple):
    """Tells a trainer's steps apart. Labels of another kind need another loss, and so another step."""

    class_axis: int | None
    soft_labels: bool
    is_for_gradients: bool


class Trainer:
    """Trains a model's weights, which stay on the OpenCL device with the optimizer's moments.

    - `source` is what `convert` takes, or a checkpoint from `save`, which resumes. A PyTorch module needs
      `example_inputs`, and may have `dynamic_axes`, as in `convert`. A copy of it is trained, in the mode that it has.
    - `loss` takes the model's first output. "cross-entropy" leaves out the labels that equal `ignore_index`, by default
      -100. Its classes are on `class_axis`, by default axis 1 or the last, as the labels' shape tells.
    - `label_smoothing` and the keywords from `lr` to `weight_decay` are PyTorch's.
    - `freeze` selects layers whose weights stay as they are, and `unfreeze` layers that would otherwise count as fixed.
    - The keywords from `batch` on are those of `convert` and `Session`.

    An option that is not given comes from the checkpoint or the converted file. Otherwise it defaults to cross-entropy
    and SGD as in PyTorch, and to the seed 0.
    """

    @checked_call(source=Any)
    def __init__(
        self,
        source: SourceLike,
        *,
        example_inputs: Any = None,
        dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
        loss: LossName | None = None,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        label_smoothing: float | None = None,
        optimizer: OptimizerName | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        betas: Sequence[float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        freeze: str | Sequence[str] | None = None,
        unfreeze: str | Sequence[str] | None = None,
        batch: int | None = None,
        disable_pass: str | Sequence[str] = (),
        disable_fusing: str | Sequence[str] = (),
        device: int | str | None = None,
        kernel_family: Family | None = None,
        check_kernels: bool = True,
        merge_launches: bool = True,
        seed: int | None = None,
    ) -> None:
        given = training_options(
            train=True,
            loss=loss,
            ignore_index=ignore_index,
            class_axis=class_axis,
            label_smoothing=label_smoothing,
            optimizer=optimizer,
            lr=lr,
            momentum=momentum,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            freeze=freeze,
            unfreeze=unfreeze,
        )
        switches = options_from(None, batch=batch, disable_pass=disable_pass, disable_fusing=disable_fusing)
        start = open_start(source, ModuleExport(example_inputs, dynamic_axes, for_training=True))
        self._sizes = start.sizes
        self._source, own_loss = without_described_loss(start.model)
        self._options = start.options_with(given).extended_by(switches)
        if own_loss:
            self._options = self._options.model_copy(update={"loss": own_loss})
        self._keywords: dict[str, Any] = {
            "device": device,
            "kernel_family": kernel_family,
            "check_kernels": check_kernels,
            "merge_launches": merge_launches,
            "seed": (start.progress.seed if start.progress else 0) if seed is None else int(seed),
        }
        idle = [repr(node.name) for node in self._source.graph.nodes if node.op == "Dropout" and not node.inputs[2:]]
        if idle:
            log.warning(f"{abridged(idle, 3)} will drop nothing, since the file is not in training mode.")
        step = apply_options(copy_model(self._source), options := self._with_axis(self._options))
        initial = {name: state.initial for name, state in step.training_states.items() if state.initial is not None}
        self._weights = [name for name in initial if name != RATE]
        for tensor in self._source.tensors():  # frees the host's copies, since the device will hold the weights
            if isinstance(tensor, Constant) and tensor.name in self._weights and tensor.values.ndim > 1:
                tensor.values = np.broadcast_to(FLOAT32.type(0), tensor.shape)
        self._compiled_for = list(start.progress.compiled_for) if start.progress else []
        self._steps: dict[_StepKind, RunningStep] = {}
        self._current = self._step_for(options, step)
        for name in list(initial):
            write_state(self._session, name, initial.pop(name))
        restore(self._current, start, self._options)

    @property
    def _session(self) -> Session:
        return self._current.session

    @property
    def lr(self) -> float:
        """The learning rate. It may be changed between steps."""
        return float(read_weights(self._session, RATE))

    @lr.setter
    def lr(self, rate: float) -> None:
        options_from(None, train=True, lr=rate)  # checks it
        write_state(self._session, RATE, np.array(rate, FLOAT32))

    @property
    def steps(self) -> int:
        """The number of steps that have succeeded, with those before a checkpoint."""
        return self._current.count

    @checked_call()
    def step(self, inputs: Any, labels: Any) -> float:
        """Updates the weights, and returns the mean loss before the update.

        `inputs` is whatever `Session.run` takes. `labels` has the output's shape, or the numbers of the classes.
        """
        inputs, labels = self._named(inputs), label_array(labels)
        options = self._options_for(inputs, labels)
        if (step := self._step_for(options)) is not self._current:
            step.take_over(self._current, self._current.held)
            earlier, self._current = self._current, step
            earlier.session.reset()
        loss = step.run(inputs, labels)
        self._options = self._options.model_copy(update={"class_axis": options.class_axis})
        return loss

    @checked_call()
    def gradients(self, inputs: Any, labels: Any) -> dict[str, Array]:
        """Computes the gradients without updating anything. They have the names and layouts of the source's weights."""
        inputs, labels = self._named(inputs), label_array(labels)
        options = self._options_for(inputs, labels)
        step = self._step_for(options, is_for_gradients=True)
        step.take_over(self._current, self._weights)
        step.run(inputs, labels)
        return gradients_of(step.session)

    def weights(self) -> dict[str, Array]:
        """Returns the trained weights and the running statistics, with the names and layouts of the source's."""
        return {name: read_weights(self._session, name) for name in self._weights}

    def model(self) -> Model:
        """Returns the inference model with the current weights. Nothing is folded, so it can be trained further."""
        if reason := recorded(self._source.metadata, TRAINING_ONLY):
            raise NetconvError(
                f"{reason} The trainer has only its training mode. "
                "Load trainer.weights() into the module, and convert that."
            )
        model = without_drops(self._current_source())
        if draws := [repr(node.name) for node in model.graph.nodes if record_of(node.op).kind == Kind.RANDOM]:
            log.warning(f"The trained model keeps the random draws of {abridged(draws, 3)}, which are not dropout.")
        enabled = choose_passes(self._options, LayerIndex(model.source_layers.values())).enabled
        passes = [rule.name for rule in (RELU6_TO_RELU, *marking_passes()) if rule.name in enabled]
        kept = self._options.model_dump(include={"outputs", "disable_pass", "disable_fusing"})
        return apply_options(model, ConvertOptions(passes=passes, **kept, **self._sizes))

    @checked_call()
    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes a checkpoint, from which `Trainer(path)` resumes exactly. It needs no other file than its .h5.

        A save that fails leaves an earlier checkpoint whole. `force` is as in `netconv.save`.
        """
        moments = {*self._current.held} - {*self._weights, RATE}
        progress = TrainingProgress(
            steps=self.steps,
            seed=self._keywords["seed"],
            options=self._options.model_copy(update={"lr": self.lr}).model_dump(exclude_defaults=True),
            sizes=self._sizes,
            compiled_for=self._compiled_for,
            moments={name: read_weights(self._session, name) for name in sorted(moments)},
        )
        save_checkpoint(self._current_source(), progress, Path(path), force=force)

    def _current_source(self) -> Model:
        operations, constants = untied(self._source)
        return rebuilt(self._source, operations, constants | self.weights())

    def _step_for(
        self, options: ConvertOptions, model: Model | None = None, *, is_for_gradients: bool = False
    ) -> RunningStep:
        kind = _StepKind(options.class_axis, options.soft_labels, is_for_gradients)
        if kind not in self._steps:
            if is_for_gradients:
                options = options.model_copy(update={"optimizer": "none", "momentum": 0.0})
            with without_notices():  # the first step has given them
                model = model or apply_options(copy_model(self._source), options)
            source = cut_at(copy_model(self._source), options.outputs) if options.outputs else self._source
            self._steps[kind] = RunningStep(
                model, source, self._keywords, [] if is_for_gradients else self._compiled_for
            )
        return self._steps[kind]

    def _named(self, inputs: Any) -> dict[str, Any]:
        name = labels_of(self._current.model)
        named = named_arrays(self._current.model, inputs, [name])
        if weights := named.keys() & self._current.model.training_states.keys():
            raise NetconvError(f"{min(weights)!r} is a weight, not an input.")
        if name in named:
            raise NetconvError(f"Give the labels as the second argument, and not as the input {name!r}.")
        return named

    def _options_for(self, inputs: Mapping[str, Any], labels: Array) -> ConvertOptions:
        """The options of the step that takes these labels. Once a step has succeeded, the classes keep their axis."""
        if self._options.loss != "cross-entropy":
            return self._options
        axis, rank = self._options.class_axis, len(self._current.form.output)
        if axis is None and rank > 2:
            axis = self._current.form_for(inputs).class_axis_for(labels)
        is_soft = labels.dtype.kind == "f" and labels.ndim == rank
        return self._options.model_copy(update={"class_axis": axis or 1, "soft_labels": is_soft})

    @staticmethod
    def _with_axis(options: ConvertOptions) -> ConvertOptions:
        """Starts with axis 1, and without the notice that it may be wrong, since the labels will tell."""
        is_open = options.loss == "cross-entropy" and options.class_axis is None
        return options.model_copy(update={"class_axis": 1}) if is_open else options
