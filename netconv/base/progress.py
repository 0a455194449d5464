"""The callback through which a caller can show the progress of building programs."""

from collections.abc import Callable, Iterable, Sequence

# Wraps the sources of the programs to build, as `tqdm` would.
Progress = Callable[[Sequence[str]], Iterable[str]]
