"""Finds the branches of a module's code on sizes that vary. An export keeps only the side that its example took.

PyTorch records each condition on a size. Most only choose a layout or limit the input, so the module and its program
are compared at a size that breaks the condition.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from netconv.base.errors import UnsupportedError
from netconv.formats.pytorch.comparing import agrees_with_module
from netconv.formats.pytorch.examples import Example

log = logging.getLogger(__name__)

_LARGEST_TRIED = 8193  # beyond it, a run of the module may take minutes
_LARGEST_REAL = 1 << 30  # PyTorch's conditions on greater sizes are about the range of integers

Axes = Mapping[str, Mapping[int, str]]  # the names of the axes that vary, by input


def check_branches(module: Any, program: Any, example: Example, axes: Axes) -> dict[str, int]:
    """Refuses a module whose results are not its program's at some size of the named axes.

    Returns the sizes that were too large to try, by their axes' names.
    """
    given = {label: example.tensors[name].shape[axis] for name, own in axes.items() for axis, label in own.items()}

    @functools.cache
    def agrees(label: str, size: int) -> bool | None:
        return agrees_with_module(module, program, _resized(example, axes, label, size))

    untried: dict[str, int] = {}
    for condition, label in itertools.product(_conditions(program, example, axes), given):
        for size in _breaking_sizes(condition, label, given):
            if size > _LARGEST_TRIED:
                untried.setdefault(label, size)
                break
            if agrees(label, size):
                break
            if agrees(label, size) is False:
                raise UnsupportedError(
                    f"The code of {type(module).__name__} branches on {label!r}: at a size of {size}, it gives other "
                    "results than its export. Leave that axis out of dynamic_axes, and convert once for each size."
                )
    return untried


def warn_of_ranges(program: Any) -> None:
    """A program that comes without its module cannot be compared outside its ranges, where PyTorch refuses it."""
    symbols = {_symbol(size): axis for shape in _input_sizes(program) for axis, size in enumerate(shape)}
    limits = []
    for symbol, allowed in program.range_constraints.items():
        is_bounded = allowed.upper < _LARGEST_REAL
        if symbol in symbols and (is_bounded or allowed.lower > 2):
            end = f"to {allowed.upper}" if is_bounded else "up"
            limits.append(f"axis {symbols[symbol]} from {allowed.lower} {end}")
    if limits:
        log.warning(
            f"The program was exported for {' and '.join(limits)}. Keep to that, since the model takes any size."
        )


def _input_sizes(program: Any) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    values = (node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs)
    return [value.shape for value in values if torch.is_tensor(value)]


def _symbol(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _conditions(program: Any, example: Example, axes: Axes) -> list[Any]:
    """What the program assumes, with one symbol for each name of an axis, and with the example's other sizes."""
    shapes = dict(zip(example.names, _input_sizes(program), strict=True))
    varying = [size for shape in shapes.values() for size in shape if isinstance(size, torch.SymInt)]
    if not axes or not varying:
        return []
    named = {_symbol(shapes[name][axis]): _named(label) for name, own in axes.items() for axis, label in own.items()}
    values = {_symbol(size): sympy.Integer(size.node.hint) for size in varying} | named
    environment = varying[0].node.shape_env
    recorded = (environment.replace(guard.expr).xreplace(values) for guard in environment.guards)
    # PyTorch takes each size to be above 1, and records no condition for that.
    return list(dict.fromkeys([*(symbol > 1 for symbol in named.values()), *recorded]))


def _named(label: str) -> Any:
    return sympy.Symbol(label, integer=True, positive=True)


def _breaking_sizes(condition: Any, label: str, given: Mapping[str, int]) -> Iterator[int]:
    """Yields sizes of one axis that make the condition false, the nearest to the example's first."""
    if _named(label) not in condition.free_symbols:
        return
    landmarks = {*map(abs, condition.atoms(sympy.Integer)), *given.values(), *(1 << n for n in range(14))}
    sizes = {int(landmark) + step for landmark in landmarks for step in (-1, 0, 1)}
    for size in sorted(sizes, key=lambda size: (abs(size - given[label]), size)):
        values = {_named(name): sympy.Integer(size if name == label else own) for name, own in given.items()}
        try:
            if 0 < size < _LARGEST_REAL and condition.xreplace(values) is sympy.false:
                yield size
        except ZeroDivisionError:  # a layer is left with no element
            continue


def _resized(example: Example, axes: Axes, label: str, size: int) -> Example:
    """Cuts or repeats the example's own values, which suit the module as random ones may not."""
    tensors = example.copied().tensors
    for name, own in axes.items():
        for axis in (axis for axis in own if own[axis] == label):
            tensors[name] = tensors[name].index_select(axis, torch.arange(size) % tensors[name].shape[axis])
    return example.with_tensors(tensors)
