"""Where the files that go with a model lie, and how its description names them."""

import os
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.formats.writing.replacing import descriptor_of, is_null_device, is_stream


def namesake(description: Path, suffix: str) -> Path:
    """The description's name with another suffix. Only a JSON suffix is replaced, so net.v1 and net.v2 differ."""
    stem = description.stem if description.suffix.lower() in (".js", ".json") else description.name
    return description.parent / f"{stem}{suffix}"


def home_of(output: Path) -> Path:
    """The path that a model's weights are written beside: a link's target, so that both names find them."""
    if descriptor_of(output) is not None or (is_stream(output) and not output.is_fifo()):
        raise NetconvError(f"{output} can take one file, and this model needs another for its weights. Give a file.")
    return Path(os.path.realpath(output)) if os.path.islink(output) else output


def weights_beside(output: Path, suffix: str) -> Path:
    if is_null_device(output):
        return output
    home, own = home_of(output), namesake(output, suffix)
    return own if os.path.islink(own) else namesake(home, suffix)


def recorded_name(file: Path, description: Path) -> str:
    """A file's path relative to the description, or its absolute path if they lie on different Windows drives."""
    file = file.parent.resolve() / file.name
    try:
        return Path(os.path.relpath(file, description.resolve().parent)).as_posix()
    except ValueError:
        return file.as_posix()


def recorded_file(name: str, description: Path) -> Path:
    """The file that a description names. In a cache such as Hugging Face's, only the links have those names."""
    beside_target = description.resolve().parent / name
    return beside_target if description.is_symlink() and beside_target.is_file() else description.parent / name
