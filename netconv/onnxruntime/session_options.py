"""What ONNX Runtime's SessionOptions and RunOptions say about a model's answers.

Those classes do not tell what has been added to them. So importing this file makes their methods note each call.
"""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import onnxruntime

from netconv.base.arrays import Array
from netconv.base.errors import UnsupportedError
from netconv.onnxruntime.errors import Fail
from netconv.onnxruntime.values import host_array

_CALLS: WeakKeyDictionary[object, dict[str, list[tuple[Any, ...]]]] = WeakKeyDictionary()  # by method


def _note_calls(owner: type, method: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def noting(options: object, *arguments: Any, **keywords: Any) -> None:
        original(options, *arguments, **keywords)
        _CALLS.setdefault(options, {}).setdefault(method, []).append((*arguments, *keywords.values()))

    setattr(owner, method, noting)


for _method in (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_name",
    "add_free_dimension_override_by_denotation",
):
    _note_calls(onnxruntime.SessionOptions, _method)
_note_calls(onnxruntime.RunOptions, "add_active_adapter")


class ModelEdits(NamedTuple):
    """How the session's model differs from its file."""

    weights: Mapping[str, Array]
    sizes_by_name: Mapping[str, int]
    sizes_by_denotation: Mapping[str, int]


def model_edits(options: Any) -> ModelEdits:
    calls = _CALLS.get(options, {})
    if "add_external_initializers_from_files_in_memory" in calls:
        raise UnsupportedError("netconv cannot take external data from memory. Save it beside the model.")
    values = dict(calls.get("add_initializer", ()))
    for names, listed in calls.get("add_external_initializers", ()):
        values.update(zip(names, listed, strict=True))
    return ModelEdits(
        {name: host_array(value).copy() for name, value in values.items()},
        dict(calls.get("add_free_dimension_override_by_name", ())),
        {name.lower(): size for name, size in calls.get("add_free_dimension_override_by_denotation", ())},
    )


def data_folder(options: Any) -> str:
    """Where a model that is given as bytes has its external data."""
    with suppress(RuntimeError):
        return str(options.get_session_config_entry("session.model_external_initializers_file_folder_path"))
    return ""


def check_run_options(options: Any) -> None:
    if options.terminate:
        raise Fail("The run has ended, since RunOptions.terminate is set.")
    if "add_active_adapter" in _CALLS.get(options, ()):
        raise UnsupportedError("netconv cannot apply a LoRA adapter. Give its parameters as inputs instead.")
