"""The options of a conversion, from arguments and from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from netconv.base.errors import NetconvError, suggestion
from netconv.base.training_options import Names, TrainingOptions
from netconv.formats.files import blaming


def _refuse_empty_shapes(sizes: list[int]) -> list[int]:
    """Refuses a shape with a size of 0. A single named dimension may be 0, as the length of an empty cache is."""
    if len(sizes) > 1 and not all(sizes):
        raise ValueError("each size of a shape should be greater than 0")
    return sizes


Sizes = Annotated[
    list[NonNegativeInt],
    BeforeValidator(lambda value: [value] if type(value) is int else value),
    AfterValidator(_refuse_empty_shapes),
]
Numbers = Annotated[list[float], BeforeValidator(lambda value: np.ravel(value).tolist())]
_IMAGES = ("resize", "crop", "mean", "std")
_ROUNDING = {"quantize", "quantize_weights", "keep_int8", "precision", "calibration", "calibration_size", *_IMAGES}
_SWITCHES = ("enable_pass", "disable_pass", "disable_fusing", "keep_int8", "freeze", "unfreeze")
_OF_CLASSES = {"ignore_index", "class_axis", "soft_labels", "label_smoothing"}
_OPTIMIZERS_WITH = {"momentum": ("sgd", "rmsprop"), "betas": ("adam", "adamw"), "eps": ("adam", "adamw", "rmsprop")}
_TRAINING = {"loss", *_OF_CLASSES, "optimizer", "lr", *_OPTIMIZERS_WITH, "weight_decay"}


class ConvertOptions(TrainingOptions):
    """How to convert a model. Each field is named like its flag."""

    input_shape: dict[str, Sizes] = Field(default={})
    batch: PositiveInt | None = None
    outputs: Names = Field(default=[])
    passes: Names | None = None
    enable_pass: Names = Field(default=[])
    disable_pass: Names = Field(default=[])
    disable_fusing: Names = Field(default=[])
    relu6_to_relu: bool = False
    quantize: Literal["int8"] | None = None
    quantize_weights: Literal["int8", "int4"] | None = None
    keep_int8: Names = Field(default=[])
    calibration: str | None = None
    calibration_size: PositiveInt | None = None
    resize: Numbers | None = None
    crop: Numbers | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    precision: Literal["fp32", "fp16"] | None = None
    opset: int | Literal["source"] | None = None

    @classmethod
    def from_toml(cls, path: Path) -> Self:
        with blaming(path):
            try:
                table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise NetconvError(f"it is not valid TOML: {error}.") from error
            fields: dict[str, Any] = {}
            for key, value in table.items():
                name = key.replace("-", "_")
                if name not in cls.model_fields:
                    hint = suggestion(name, cls.model_fields) or f" The keys are {', '.join(cls.model_fields)}."
                    raise NetconvError(f"there is no key {key!r}.{hint}")
                if name in fields:
                    raise NetconvError(f"the key {name!r} appears twice, once with dashes.")
                fields[name] = value
            if isinstance(fields.get("calibration"), str):
                fields["calibration"] = str(path.parent / Path(fields["calibration"]).expanduser())
            return cls.model_validate(fields)

    def as_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_defaults=True))

    def as_flags(self) -> list[str]:
        values = self.model_dump(exclude_defaults=True)
        if self.input_shape:
            values["input_shape"] = [f"{name}={','.join(map(str, shape))}" for name, shape in self.input_shape.items()]
        for name in values.keys() & {*_IMAGES, "betas"}:
            values[name] = ",".join(repr(number).removesuffix(".0") for number in values[name])
        if self.passes == []:
            values["passes"] = ["none"]
        words = []
        for key, value in values.items():
            flag = f"--{key.replace('_', '-')}"
            for item in value if isinstance(value, list) else [value]:
                words += [flag] if item is True else [flag, str(item)]
        return words

    def extended_by(self, other: Self) -> Self:
        """Merges two sets of options. Lists of switches are joined, and elsewhere `other` takes precedence."""
        merged = self.model_dump(exclude_defaults=True) | other.model_dump(exclude_defaults=True)
        # An option of training counts even at its default, since it then overrides what a file records.
        merged |= self.model_dump(include=_TRAINING, exclude_unset=True)
        if "loss" in other.model_fields_set and other.loss != self.loss:
            merged = {name: value for name, value in merged.items() if name not in _OF_CLASSES}
        if "optimizer" in other.model_fields_set and other.optimizer != self.optimizer:
            merged = {name: value for name, value in merged.items() if other._optimizer_takes(name)}
        merged |= other.model_dump(include=_TRAINING, exclude_unset=True)
        merged |= {name: getattr(self, name) + getattr(other, name) for name in _SWITCHES}
        return self.model_validate(merged | {"input_shape": self.input_shape | other.input_shape})

    def _optimizer_takes(self, option: str) -> bool:
        """The optimizer "none" takes any, since it stands in for another while only gradients are wanted."""
        return option not in _OPTIMIZERS_WITH or self.optimizer in (*_OPTIMIZERS_WITH[option], "none")

    def without_rounding(self) -> Self:
        return type(self)(**self.model_dump(exclude_unset=True, exclude=_ROUNDING))

    def check_quantizing(self) -> None:
        if self.quantize and not self.calibration:
            raise NetconvError("--quantize needs sample inputs. Give a folder of them as --calibration.")
        if self.calibration and not self.quantize and not self.quantize_weights:
            raise NetconvError("--calibration goes with --quantize or --quantize-weights.")
        if (
            given := self.model_dump(include={*_IMAGES, "calibration_size"}, exclude_defaults=True)
        ) and not self.calibration:
            raise NetconvError(f"--{next(iter(given)).replace('_', '-')} goes with --calibration.")
        if self.keep_int8 and self.quantize_weights != "int4":
            raise NetconvError("--keep-int8 goes with --quantize-weights int4.")

    def check_training(self) -> None:
        given = self.model_dump(include={*_TRAINING, "freeze", "unfreeze"}, exclude_defaults=True)
        if given and not self.train:
            raise NetconvError(f"--{next(iter(given)).replace('_', '-')} goes with --train.")
        if self.train and (self.quantize or self.quantize_weights):
            flag = "--quantize" if self.quantize else "--quantize-weights"
            raise NetconvError(f"{flag} does not go with --train. Quantize the trained model.")
        if self.train and self.precision == "fp16":
            raise NetconvError("--precision fp16 does not go with --train. Convert the trained model with it.")
        for name in given:
            if not self._optimizer_takes(name):
                raise NetconvError(f"--{name} goes with {' or '.join(_OPTIMIZERS_WITH[name])}, not {self.optimizer}.")
        if self.loss != "cross-entropy" and (idle := sorted(given.keys() & _OF_CLASSES)):
            raise NetconvError(f"--{idle[0].replace('_', '-')} goes with --loss cross-entropy.")
        if self.soft_labels and self.ignore_index >= 0:
            raise NetconvError("--ignore-index names a class, and so does not go with soft labels, which are floats.")
