"""Progress bars, which show only in a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], object]]:
    """Shows a bar during the block, and yields a function to call with the fraction that is done."""
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def compiling(sources: Sequence[str]) -> Iterable[str]:
    """Iterates over the programs to build, with a bar."""
    from rich.progress import track

    console = Console(stderr=True)
    return track(sources, "Compiling kernels", console=console, transient=True, disable=not console.is_terminal)
