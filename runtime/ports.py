"""How a session lists its inputs and outputs."""

from dataclasses import dataclass

from netconv.base.arrays import DType


@dataclass(frozen=True)
class Port:
    """An input or an output. A size that varies is its name, or None. A sequence has neither type nor shape."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
