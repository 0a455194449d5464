"""What a model says about itself, in ONNX Runtime's terms, and the check of a run's inputs against that."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netconv.base.errors import UnsupportedError, suggestion
from netconv.onnxruntime.element_types import DTYPES, TYPE_STRINGS
from netconv.onnxruntime.errors import InvalidArgument, MissingInput
from netconv.runtime.execution.values import Value


@dataclass(frozen=True, repr=False)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)" or "seq(tensor(int64))"
    dims: tuple[int | str | None, ...] | None  # None if the rank is not known

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.dims or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int | float  # always whole, but the cache stores a plain `int` in 32 bits
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    inputs: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    initializers: tuple[NodeArg, ...]  # those that a run may override
    metadata: ModelMetadata
    external_files: tuple[str, ...]  # relative to the model's folder

    @cached_property
    def _feedable(self) -> dict[str, NodeArg]:
        return {each.name: each for each in (*self.inputs, *self.initializers)}

    @cached_property
    def output_names(self) -> dict[str, None]:
        return dict.fromkeys(each.name for each in self.outputs)

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the inputs as an engine takes them, with None for each optional one that is left out."""
        absent = [each for each in self.inputs if each.name not in feed]
        if missing := [each.name for each in absent if not each.type.startswith("optional")]:
            raise MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        inputs: dict[str, Any] = {each.name: None for each in absent}
        for name, given in feed.items():
            if (declared := self._feedable.get(name)) is None:
                raise InvalidArgument(f"Invalid input name: {name}.{suggestion(str(name), self._feedable)}")
            inputs[name] = _checked(declared, declared.type, given)
        return inputs

    def redefined(self, inputs: Mapping[str, Any]) -> tuple[str, ...]:
        """The inputs for which the model must be converted again: initializers, and scalars that are given axes."""
        scalars = [each.name for each in self.inputs if each.dims == ()]
        with_axes = [name for name in scalars if inputs[name] is not None and inputs[name].shape]
        return (*with_axes, *[each.name for each in self.initializers if each.name in inputs])


def _checked_container(declared: NodeArg, type_string: str, given: Any) -> Any:
    container, _, inner = type_string[:-1].partition("(")
    if container == "optional":
        return None if given is None else _checked(declared, inner, given)
    if container != "seq":
        raise UnsupportedError(f"netconv cannot take the input {declared.name!r}, which is a {type_string}.")
    if not isinstance(given, list | tuple):
        raise InvalidArgument(f"The input {declared.name!r} is a {type_string}, so give it a list of arrays.")
    return [_checked(NodeArg(declared.name, inner, None), inner, item) for item in given]


def _checked(declared: NodeArg, type_string: str, given: Any) -> Any:
    if (dtype := DTYPES.get(type_string)) is None:
        return _checked_container(declared, type_string, given)
    try:
        if not isinstance(given, Value):
            given = np.asarray(given, dtype if isinstance(given, list | tuple) else None, order="C")
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"The input {declared.name!r} makes no {type_string}: {error}") from error
    if given.dtype != dtype:
        actual = TYPE_STRINGS.get(given.dtype, given.dtype)
        raise InvalidArgument(
            f"Unexpected input data type. Actual: ({actual}) , expected: ({type_string}), for {declared.name!r}."
        )
    if dims := declared.dims:  # ONNX Runtime takes any shape for a scalar
        if len(dims) != len(given.shape):
            raise InvalidArgument(
                f"Invalid rank for input: {declared.name} Got: {len(given.shape)} Expected: {len(dims)}."
            )
        for dim, size in zip(dims, given.shape, strict=True):
            if isinstance(dim, int) and dim not in (0, size):  # some exporters write 0 for a size that varies
                raise InvalidArgument(
                    f"Got invalid dimensions for input: {declared.name} Got: {list(given.shape)} "
                    f"Expected: {list(dims)}."
                )
    return given
