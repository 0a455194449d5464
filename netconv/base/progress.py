"""The callbacks through which a caller can show progress."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

# Wraps the sources of the programs to build, as `tqdm` would.
Progress = Callable[[Sequence[str]], Iterable[str]]
# Is called with the share of some work that is done.
Advance = Callable[[float], object]
# Shows a bar with this title during a block.
ProgressBar = Callable[[str], AbstractContextManager[Advance]]


def no_progress_bar(title: str) -> AbstractContextManager[Advance]:
    return nullcontext(lambda share: None)
