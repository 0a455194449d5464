"""What a step's loss takes as labels, and the checks that report a wrong label as one."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from netconv.analysis.signature import fits, input_types
from netconv.base.errors import DeviceError, NetconvError, UnsupportedError
from netconv.base.given_inputs import without_tensors
from netconv.base.training_options import LossName
from netconv.ir.graph import Model
from netconv.ir.types import FLOAT32, INT64, Array, Dimension, TensorType, shape_text

log = logging.getLogger(__name__)

_KEY = "netconv.labels"  # in a step's metadata
_CHOOSE = "Give class_axis=-1 if the classes are last, or class_axis=1."


@dataclass(frozen=True)
class LabelForm:
    loss: LossName
    layer: str  # the name of the loss, with which those of its layers start
    output: list[Dimension]  # the shape of the model's output
    class_axis: int | None  # if the labels are the numbers of classes. Otherwise they have the output's shape.
    ignore_index: int
    feature_axis: int | None  # the output's axis along which the last linear layer's features lie, if that is known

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
        """Their number, if the labels are classes and the model fixes it."""
        count = None if self.class_axis is None else self.output[self.class_axis]
        return count if isinstance(count, int) else None

    def _without(self, axis: int) -> tuple[Dimension, ...]:
        return (*self.output[:axis], *self.output[axis + 1 :])

    def class_axis_for(self, labels: Array, sizes: Mapping[Dimension, int]) -> int | None:
        """Tells from the labels' shape whether the classes are on axis 1 or last. None if it fits neither.

        `sizes` has the inputs' named dimensions. They only break a tie, since exporters reuse names.
        """
        last = len(self.output) - 1
        is_soft = labels.dtype.kind == "f"
        shapes = {axis: self.output if is_soft else self._without(axis) for axis in (1, last)}
        axes = [axis for axis, shape in shapes.items() if fits(labels.shape, shape)]
        axes = [axis for axis in axes if fits(labels.shape, [sizes.get(dim, dim) for dim in shapes[axis]])] or axes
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

    def explained(self, error: NetconvError, labels: Array) -> NetconvError | None:
        """Restates an error in the layers of the loss, which check what depends on the sizes and values of a run."""
        if not str(error).startswith(f"Layer '{self.layer}/") or isinstance(error, DeviceError | UnsupportedError):
            return None
        if "out of range" not in str(error):
            return self._misfit(labels)
        if self.loss == "binary-cross-entropy":
            return NetconvError(
                "binary-cross-entropy takes probabilities, and the model gives values that are not from 0 to 1. "
                "For logits, use binary-cross-entropy-with-logits."
            )
        if labels.max() < (self.classes or 0):  # the gather has met labels that are larger than the output
            return self._misfit(labels)
        return NetconvError(f"The label {labels.max()} is out of range for the output {shape_text(self.output)}.")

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


def named_sizes(step: Model, inputs: Mapping[str, Any]) -> dict[Dimension, int]:
    """The sizes that these inputs give to the model's named dimensions."""
    *given, _ = input_types(step).items()
    pairs = (zip(kind.shape or (), getattr(inputs.get(name), "shape", ()), strict=False) for name, kind in given)
    return {dim: size for each in pairs for dim, size in each if isinstance(dim, str)}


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
