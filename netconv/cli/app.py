"""The command line's entry point, and its exit statuses."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.base.version import VERSION
from netconv.cli import bench, compile, convert, devices, inspect, optimize, passes, report, run, runner, tune, validate
from netconv.cli.flag_groups import with_flag_groups
from netconv.cli.output import notice

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    convert.convert,
    optimize.optimize,
    inspect.inspect,
    run.run,
    validate.validate,
    bench.bench,
    tune.tune,
    report.report,
    compile.compile,
    runner.runner,
    passes.passes,
    devices.devices,
):
    app.command()(with_flag_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"netconv {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback on errors. May stand anywhere.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Convert and optimize ONNX models, then check and time them on any OpenCL device.

    Exit status: 0 done, 1 outputs disagree, 2 bad input or options, 3 no device or a device fault.
    """


class _Notices(logging.Handler):
    """Prints each notice once, although a command may read its source many times."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            notice(f"Notice: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        # Importing and converting make many objects and little garbage. Collecting would slow them.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a layer's name
            sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("netconv").handlers = [_Notices()]
    try:
        with redirect_stdout(sys.stdout):  # restores it, since a command that writes a file to stdout prints to stderr
            app([argument for argument in arguments if argument != "--debug"], prog_name="netconv")
    except Exception as error:
        if "--debug" in arguments:
            import traceback

            traceback.print_exc()
        if isinstance(error, NetconvError):
            notice(f"Error: {error}")
            sys.exit(error.exit_status)
        if isinstance(error, MemoryError):
            notice(f"Error: there is not enough memory for the model or its inputs. {error}")
            sys.exit(NetconvError.exit_status)
        # Python would exit with the status 1, which here means that outputs disagree.
        notice(f"Error: netconv did not expect this {type(error).__name__}: {error}. --debug shows where.")
        sys.exit(NetconvError.exit_status)
