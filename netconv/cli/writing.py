"""Checks that a command's output files replace none of the files that its arguments make it read."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard, model_files
from netconv.formats.writing.replacing import descriptor_of

_STDOUT = 1


def guard_outputs(
    named: Iterable[Path | None],
    derived: Sequence[Path] = (),
    *,
    force: bool,
    models: Sequence[Path | None],
    inputs: Sequence[str] | None = None,
    torch: Sequence[str] | None = None,
    others: Sequence[Path | None] = (),
) -> WriteGuard:
    """Checks the output files before any work is done. If one is stdout, the command prints to stderr instead."""

    def reads() -> Iterator[Path]:
        yield from filter(None, others)
        yield from (file for model in filter(None, models) for file in _model_files(model))
        yield from (file for entry in inputs or () for file in _input_files(entry))
        yield from (file for spec in torch or () for file in _torch_files(spec))

    guard = WriteGuard(reads(), force=force)
    outputs = [path for path in named if path]
    guard.check(outputs, derived)
    if _STDOUT in map(descriptor_of, outputs):
        sys.stdout = sys.stderr
    return guard


def _model_files(model: Path) -> Iterator[Path]:
    """A plan counts as reading the model and the source that it records."""
    from netconv.runtime.plan.files import is_plan
    from netconv.workflows.compiling.plan_models import PlanFile

    yield from model_files(model)
    if is_plan(model):
        yield from (file for recorded in PlanFile(model).recorded_files() if recorded for file in model_files(recorded))


def _input_files(entry: str) -> Iterator[Path]:
    """Yields each file that a value of --input may mean. Both its NAME and its FILE may contain a "="."""
    from netconv.data.folders import is_input_file

    parts = entry.split("=")
    yield from (Path(os.path.expanduser("=".join(parts[start:]))) for start in range(len(parts)))
    if os.path.isdir(entry):
        with blaming(Path(entry)):
            yield from (file for file in Path(entry).iterdir() if file.is_file() and is_input_file(file))


def _torch_files(spec: str) -> Iterator[Path]:
    """Yields each file that a value of --torch may mean."""
    home = spec.rpartition(":")[0]
    yield from (Path(spec), Path(home))
    for folder in (".", *sys.path):
        module = os.path.join(folder, *home.split("."))
        yield from (Path(f"{module}.py"), Path(module, "__init__.py"))


def refuse_model_suffix(path: Path | None, option: str) -> None:
    if path and path.suffix.lower() in (".onnx", ".h5", ".dlp"):
        raise NetconvError(f"{option} {path} has the name of a model, and could overwrite one. Choose another name.")
