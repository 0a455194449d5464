"""Guesses the dynamic sizes that the user has left open, so that they fit each other."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from netconv.analysis.binding import Binder, ValueNeededError
from netconv.analysis.signature import (
    USUAL_LENGTH,
    check_given_shapes,
    dimensions,
    input_error,
    open_shapes,
    shape_flag,
    usual_size,
)
from netconv.analysis.states import STATE_WORDS, growing_axis
from netconv.base.errors import NetconvError, UnsupportedError, suggestion
from netconv.ir.graph import Model
from netconv.ir.types import Shape
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.rebatching import rebatched

log = logging.getLogger(__name__)

_SIGNAL_LENGTHS = (USUAL_LENGTH, 16_000)  # tokens, and a second of sound
_MAX_TRIALS = 24
_FEW_INPUTS = 3

Terms = Sequence[int | str]


@dataclass(frozen=True)
class Guess:
    """A size for each dynamic dimension of a model's inputs."""

    dims: Mapping[str, Terms]  # by input
    sizes: Mapping[str, int]  # by dimension
    sums: Mapping[str, Terms]  # for dimensions that are sums, as a mask's length is of the past and the new tokens

    def size(self, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        terms = self.sums.get(dim, [dim])
        return sum(term if isinstance(term, int) else self.sizes[term] for term in terms)

    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(map(self.size, dims)) for name, dims in self.dims.items()}

    def with_size(self, dimension: str, size: int) -> "Guess":
        sums = {label: terms for label, terms in self.sums.items() if label != dimension}
        return replace(self, sizes={**self.sizes, dimension: size}, sums=sums)


class Guesses(NamedTuple):
    first: Guess
    chosen: Guess  # the first that the model accepts
    unknown: Mapping[str, str]  # the dimensions that were not given, each with an input that has it

    @property
    def guessed_inputs(self) -> list[str]:
        return [name for name, dims in self.first.dims.items() if not self.unknown.keys().isdisjoint(dims)]


def guess_sizes(
    model: Model, given: Mapping[str, Shape], batch: int | None, swept: tuple[str, int] | None = None
) -> Guess:
    """Chooses the sizes that are not given, and says in a notice what it assumes.

    `swept` is a dimension and its size. That dimension stays variable, even if a given shape covers it.
    """
    guesses = fitting_guess(model, given, batch, swept)
    _give_notice(guesses, by_dimension=swept is not None)
    if guesses.unknown:
        shapes = guesses.chosen.shapes()
        if refusal := _refusal(rebatched(model, shapes), shapes):
            raise input_error(model, f"{refusal} The input sizes were guessed. Give the right ones with --input-shape.")
    return guesses.chosen


def fitting_guess(
    model: Model, given: Mapping[str, Shape], batch: int | None, swept: tuple[str, int] | None = None
) -> Guesses:
    dims = open_shapes(model, given, batch)
    places = dimensions(model)
    sizes = {label: size for label, ((name, axis), *_) in places.items() if isinstance(size := dims[name][axis], int)}
    if swept:
        label, size = swept
        if label not in places:
            raise input_error(model, f"--sweep: there is no dimension {label!r}.{suggestion(label, places)}")
        if label in given:
            raise NetconvError(f"--sweep and --input-shape both give {label!r}. Leave it out of --input-shape.")
        for name, axis in places[label]:
            dims[name][axis] = label
        sizes[label] = size
    unknown = {dim: name for name, own in dims.items() for dim in own if isinstance(dim, str) and dim not in sizes}
    sizes |= {dim: USUAL_LENGTH if STATE_WORDS.search(n) else usual_size(len(dims[n])) for dim, n in unknown.items()}
    guess = Guess(dims, sizes, {label: terms for label in unknown if (terms := _sum_in_name(label, sizes))})
    check_given_shapes(model, guess.shapes(), None)
    trials = [*_longer_masks(model, guess, unknown), guess, *_other_sizes(guess, list(unknown))]
    if not given and not batch:
        trials += _longer_signals(model, guess)
    chosen = next((trial for trial in trials if binds(model, trial)), guess) if len(trials) > 1 else guess
    return Guesses(guess, chosen, unknown)


def _sum_in_name(label: str, sizes: Mapping[str, int]) -> Terms:
    """Returns the terms of a dimension that an exporter has named as a sum, such as "past_length + length"."""
    terms = [int(term) if term.isdecimal() else term for term in map(str.strip, label.split("+"))]
    return terms if len(terms) > 1 and all(isinstance(term, int) or term in sizes for term in terms) else ()


def _longer_masks(model: Model, guess: Guess, unknown: Collection[str]) -> Iterator[Guess]:
    """Proposes masks that cover the past and the new tokens. A shorter mask might fail only when it is read."""
    pasts = [guess.dims[t.name][axis] for t in model.graph.inputs if (axis := growing_axis(t)) is not None]
    own = {name: dims for name, dims in guess.dims.items() if len(dims) > 1 and "encoder" not in name}
    news = [dims[1] for name, dims in own.items() if "mask" not in name and not STATE_WORDS.search(name)]
    masks = [dim for name, dims in own.items() if "mask" in name and (dim := str(dims[-1])) in unknown]
    if pasts and news and masks and not {pasts[0], news[0]} & {*masks, *guess.sums}:
        yield replace(guess, sums={**guess.sums, **dict.fromkeys(masks, (pasts[0], news[0]))})


def _other_sizes(guess: Guess, unknown: Sequence[str]) -> Iterator[Guess]:
    """Proposes that one size is the sum of two others, or is 1, as in a model that takes a token at a time."""
    if len(guess.dims) < 2:
        return iter(())
    inner = [dim for dim in guess.sizes if dim not in guess.sums and not dim.endswith("]")]
    lengths = sorted(inner, key=lambda dim: guess.sizes[dim] == 1)  # a batch comes last
    summed = (
        replace(guess, sums={**guess.sums, label: pair})
        for pair in itertools.combinations(lengths, 2)
        for label in unknown
        if label not in pair
    )
    single = (guess.with_size(label, 1) for label in unknown if label not in guess.sums)
    return itertools.chain(itertools.islice(summed, _MAX_TRIALS), itertools.islice(single, _MAX_TRIALS))


def _longer_signals(model: Model, guess: Guess) -> Iterator[Guess]:
    """Proposes longer first axes, since what looks like a batch of 1 may be a signal's length."""
    names = [t.name for t in model.graph.inputs if t.shape and len(t.shape) <= 2 and not isinstance(t.shape[0], int)]
    if not names:
        return
    for size in _SIGNAL_LENGTHS:
        yield replace(guess, dims={**guess.dims, **{name: [size, *guess.dims[name][1:]] for name in names}})


def binds(model: Model, guess: Guess) -> bool:
    """Returns whether the model accepts these sizes, as far as shapes alone can show."""
    return _refusal(model, guess.shapes()) is None


def _refusal(model: Model, shapes: Mapping[str, Shape]) -> NetconvError | None:
    try:
        with contextlib.suppress(ValueNeededError, UnsupportedError):
            Binder(model, LOWERINGS).bind(shapes)
    except NetconvError as error:
        return error
    return None


def _give_notice(guesses: Guesses, *, by_dimension: bool) -> None:
    first, chosen, unknown = guesses
    names = guesses.guessed_inputs
    shapes = chosen.shapes()
    if by_dimension or len(names) > _FEW_INPUTS:
        labels = [label for label in unknown if not (by_dimension and label in chosen.sums)]
        if flags := " ".join(shape_flag(label, [chosen.size(label)]) for label in labels):
            log.warning(f"Some sizes are dynamic. Assuming {flags}.")
    else:
        for name in names:
            log.warning(f"The size of {name!r} is dynamic. Assuming {shape_flag(name, shapes[name])}.")
    if longer := [dims[0] for name, dims in chosen.dims.items() if dims != first.dims[name]]:
        log.warning(f"The model takes no input of length 1. Assuming --batch {longer[0]}.")
