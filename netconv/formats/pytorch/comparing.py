"""Compares an exported program with its module, in PyTorch, to find what the export has lost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from netconv.base.arrays import Array
from netconv.base.errors import UnsupportedError, abridged
from netconv.formats.pytorch.calls import output_tensors, own_copy
from netconv.formats.pytorch.examples import Example
from netconv.formats.pytorch.library import quietly

_TOLERANCE = 1e-2
_NOISE = 1e-4  # of the largest gradient. Some are zero in theory, such as that of a bias before a BatchNorm.


@contextmanager
def _repeatable(module: Any) -> Iterator[None]:
    """Gives a run the same random draws as any other, and undoes its changes to the buffers."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        for buffer, values in buffers:
            buffer.data.copy_(values)


def _agree(ours: Any, theirs: Any, noise: float = 0.0) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (tensor.detach().float().nan_to_num(0, 0, 0) for tensor in (ours, theirs))
    return not (ours - theirs).norm() > _TOLERANCE * theirs.norm() + noise


def agrees_with_module(module: Any, program: Any, example: Example) -> bool | None:
    """Whether the program gives its module's results on the example, or None if the module itself refuses that."""
    exported = program.module(check_guards=False)
    exported.validate_inputs = False
    with torch.no_grad():
        try:
            with _repeatable(module):
                expected = output_tensors(example.run(module))
        except Exception:
            return None
        try:
            with _repeatable(exported):
                found = example.run(exported)
        except (RuntimeError, IndexError):
            return False
    return len(found) == len(expected) and all(map(_agree, found, expected))


def matches_eval_mode(module: Any, example: Example, outputs: Sequence[Array]) -> bool:
    """Whether the module gives these outputs in `eval()` mode, apart from those that are random even then."""
    with quietly("It fails in that mode"), torch.no_grad():
        evaluating = own_copy(module).eval()
        expected, again = (output_tensors(example.run(evaluating)) for _ in range(2))
    # Auxiliary heads have outputs in training only, after the main one.
    count = len(outputs) if len(outputs) == len(expected) else 1
    return all(
        not _agree(repeated, theirs) or _agree(torch.tensor(ours.astype(float)), theirs)
        for ours, theirs, repeated in zip(outputs[:count], expected, again, strict=False)
    )


def check_gradients(module: Any, program: Any, example: Example) -> None:
    """Refuses a module whose gradients are not those of its forward pass, which is all that an export holds."""
    (output, expected), (own_output, found) = (_gradients(side, example) for side in (module, program.module()))
    if not _agree(own_output, output):  # their random draws differ, so the gradients tell nothing
        return
    noise = _NOISE * max((gradient.norm() for gradient in expected.values()), default=0)
    if wrong := [repr(name) for name in expected if name in found and not _agree(found[name], expected[name], noise)]:
        raise UnsupportedError(
            f"The module cannot be trained, since its export has other gradients for {abridged(wrong, 3)}. "
            "An export loses hooks on gradients, and the backward method of an autograd Function. "
            "Write those with detach()."
        )


def _gradients(module: Any, example: Example) -> tuple[Any, dict[str, Any]]:
    """Returns the first output, and the gradients of a random sum of it."""
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    # With hooks, autograd does not mind that a program updates its running statistics in place.
    with _repeatable(module), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        output = output_tensors(example.run(module))[0]
        if not output.requires_grad:
            return output, {name: torch.zeros_like(weight) for name, weight in weights.items()}
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype))
    gradients = {n: torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for n, w in weights.items()}
    module.zero_grad()
    return output, gradients
