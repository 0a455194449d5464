"""Progress bars, which show only in a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], object]]:
    """Gives a function to call with the share that is done."""
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def compiling(sources: Sequence[str]) -> Iterable[str]:
    from rich.progress import track

    console = Console(stderr=True)
    return track(sources, "Compiling kernels", console=console, transient=True, disable=not console.is_terminal)
