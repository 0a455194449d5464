"""What a step's loss takes as labels, and the checks that report a wrong label as one."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from netconv.analysis.binding import Binder
from netconv.analysis.signature import concrete_shapes, fits, input_types
from netconv.base.errors import DeviceError, NetconvError, UnsupportedError
from netconv.base.given_inputs import without_tensors
from netconv.base.training_options import LossName
from netconv.ir.graph import Model
from netconv.ir.types import FLOAT32, INT64, Array, Dimension, TensorType, shape_text
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.rebatching import rebatched

log = logging.getLogger(__name__)

_KEY = "netconv.labels"  # in a step's metadata
_CHOOSE = "Give class_axis=-1 if the classes are last, or class_axis=1."


@dataclass(frozen=True)
class LabelForm:
    """What a step records about its loss, so that labels can be checked before they reach the device."""

    loss: LossName
    layer: str  # the prefix of the names of the loss's layers
    output: list[Dimension]  # the shape of the model's output
    class_axis: int | None  # None unless the labels are class numbers. All other labels have the output's shape.
    ignore_index: int
    feature_axis: int | None  # the output's axis that holds the last linear layer's features, if it is known

    @classmethod
    def of(cls, step: Model) -> Self | None:
        """Returns None for a step that does not record it."""
        try:
            return cls(**json.loads(step.metadata[_KEY])) if _KEY in step.metadata else None
        except (TypeError, ValueError) as error:
            raise NetconvError(f"The step's metadata {_KEY!r} is damaged. Convert the model again.") from error

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @property
    def type(self) -> TensorType:
        if self.class_axis is None:
            return TensorType(FLOAT32, tuple(self.output))
        return TensorType(INT64, self._without(self.class_axis))

    @property
    def classes(self) -> int | None:
        """The number of classes, if the labels are class numbers and the output's shape tells it."""
        count = None if self.class_axis is None else self.output[self.class_axis]
        return count if isinstance(count, int) else None

    def _without(self, axis: int) -> tuple[Dimension, ...]:
        return (*self.output[:axis], *self.output[axis + 1 :])

    def for_inputs(self, source: Model, inputs: Mapping[str, Any]) -> Self:
        """Fills in the output's sizes. They stay open if the data decides them, or if the inputs are wrong."""
        with suppress(NetconvError):
            shapes = concrete_shapes(source, {name: tuple(getattr(x, "shape", ())) for name, x in inputs.items()})
            binding = Binder(rebatched(source, shapes), LOWERINGS).bind(shapes)
            return replace(self, output=list(binding.tensors[source.graph.outputs[0].name].shape))
        return self

    def class_axis_for(self, labels: Array) -> int | None:
        """Tells from the labels' shape whether the classes are on axis 1 or last. None if it fits neither."""
        last = len(self.output) - 1
        is_soft = labels.dtype.kind == "f"
        axes = [axis for axis in {1, last} if fits(labels.shape, self.output if is_soft else self._without(axis))]
        if len(axes) < 2:
            return min(axes, default=None)
        doubt = f"The labels' shape does not tell which axis of the output {shape_text(self.output)} has the classes"
        if self.feature_axis == last:
            raise NetconvError(f"{doubt}. {_CHOOSE}")
        if self.feature_axis != 1:
            log.warning(f"{doubt}, so axis 1 is taken, as in PyTorch. {_CHOOSE}")
        return 1

    def checked(self, labels: Array) -> Array:
        """Returns the labels in the type that the step takes."""
        kind = self.type
        if not fits(labels.shape, kind.shape) or (kind.dtype == INT64 and labels.dtype.kind == "f"):
            raise self._misfit(labels)
        if self.class_axis is not None:
            is_valid = (labels >= 0) & (labels < (self.classes or np.inf)) | (labels == self.ignore_index)
            last = "up" if self.classes is None else f"to {self.classes - 1}"
            rule = f"The classes go from 0 {last}, and {self.ignore_index} is ignored"
        elif self.loss == "mse":
            is_valid = np.abs(labels) <= np.finfo(FLOAT32).max
            rule = "Each must be a finite float32"
        else:
            is_valid = (labels >= 0) & (labels <= 1)
            rule = "Each must be a probability, from 0 to 1"
        if not is_valid.all():
            place = np.argwhere(~is_valid)[0].tolist()
            raise NetconvError(f"The label {labels[tuple(place)]!s} at {place} is out of range. {rule}.")
        return labels.astype(kind.dtype, copy=False)

    def is_error_of_loss(self, error: NetconvError) -> bool:
        """Whether a layer of the loss has refused the sizes or the values of a run."""
        return str(error).startswith(f"Layer '{self.layer}/") and not isinstance(error, DeviceError | UnsupportedError)

    def explain(self, error: NetconvError, labels: Array) -> NoReturn:
        """Raises an error of the loss again, in terms of the labels and the output."""
        self.checked(labels)
        if "out of range" not in str(error):
            raise self._misfit(labels)
        if self.loss == "binary-cross-entropy":
            raise NetconvError(
                "binary-cross-entropy takes probabilities, and the model gives values that are not from 0 to 1. "
                "For logits, use binary-cross-entropy-with-logits."
            )
        raise NetconvError(f"A label is out of range for the output {shape_text(self.output)}, or there are too many.")

    def _misfit(self, labels: Array) -> NetconvError:
        output = shape_text(self.output)
        wanted = f"labels of the output's shape {output}"
        if self.loss == "cross-entropy":
            wanted = (
                f"integers of the output's shape {output} without its axis of classes, or floats of that whole shape"
            )
        return NetconvError(f"The labels are {TensorType.of(labels)}. For these inputs, {self.loss} takes {wanted}.")


def labels_of(step: Model) -> str:
    return [*input_types(step)][-1]


def label_array(given: Any) -> Array:
    try:
        labels = np.asarray(without_tensors(given))
    except ValueError as error:
        raise NetconvError("The labels must be one array.") from error
    if not labels.size:
        raise NetconvError("The batch is empty.")
    if labels.dtype.kind not in "biuf":
        raise NetconvError(f"The labels must be numbers, and are {labels.dtype}.")
    return labels
