"""The forms in which a caller may give a run its inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netconv.base.arrays import BFLOAT16
from netconv.base.errors import NetconvError, gist


def by_name(
    inputs: Any, needed: Sequence[str], error: Callable[[str], NetconvError], *, takes_sequences: bool = False
) -> dict[str, Any]:
    """Returns the inputs by name. A single one may be given alone, and a tuple gives all that are needed in order."""
    if not isinstance(inputs, Mapping):
        is_in_order = isinstance(inputs, tuple) and all(hasattr(item, "shape") for item in inputs)
        given = inputs if is_in_order and not takes_sequences else [inputs]
        if len(needed) != len(given):
            raise error(f"Give the inputs as a dict of arrays by name, and not as this {type(inputs).__name__}.")
        inputs = dict(zip(needed, given, strict=True))
    return {name: without_tensors(given) for name, given in inputs.items()}


def without_tensors(given: Any) -> Any:
    """Turns PyTorch's tensors into arrays."""
    if not hasattr(given, "detach"):
        return [*map(without_tensors, given)] if isinstance(given, list | tuple) else given
    try:
        tensor = given.detach().cpu().to_dense()
        is_bfloat = str(tensor.dtype) == "torch.bfloat16"
        return tensor.float().numpy().astype(BFLOAT16) if is_bfloat else tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise NetconvError(f"A tensor cannot become an array: {gist(error)} Give one that NumPy can hold.") from error
