"""`netconv runner`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.output import print_json, say


def runner(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the sources. It is made if need be.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files there that differ from netconv's.")] = False,
    as_json: common.Json = False,
) -> None:
    """Write the C library that runs a plan, and the program netconv-run. They need only a C compiler."""
    from netconv.formats.files import blaming
    from netconv.formats.guard import WriteGuard
    from netconv.formats.writing.replacing import write_text

    sources = sorted(files("netconv.runtime").joinpath("c").iterdir(), key=lambda source: source.name)
    contents = {folder / source.name: source.read_text("utf-8") for source in sources}
    WriteGuard(()).check(list(contents))
    for path, text in contents.items():
        with blaming(path):
            if not force and path.exists() and path.read_bytes() != text.encode():
                raise NetconvError(
                    f"{path} exists, and is not this netconv's. Choose another folder, or replace it with --force."
                )
    for path, text in contents.items():
        write_text(path, text)
    if as_json:
        print_json({"files": list(map(str, contents))})
    else:
        say(f"Wrote {len(contents)} files to {folder}. To build the program:")
        say(f"cc -O2 {shlex.quote(str(folder))}/*.c -ldl -lm -o netconv-run")
