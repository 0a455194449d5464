"""Orders the choices of a form for each layer, from the least harmful to the most gainful."""

from collections.abc import Sequence
from dataclasses import dataclass

from netconv.workflows.optimization.forms import Choice, Form, Unit


@dataclass(frozen=True)
class Move:
    """Giving one unit a form, in place of float."""

    unit: Unit
    form: Form
    gain: float
    harm: float


@dataclass(frozen=True)
class Rung:
    choice: Choice
    gain: float
    harm: float


def ladder(moves: Sequence[Move]) -> list[Rung]:
    """Starts from float, and always makes the change that adds the most gain for the harm that it adds."""
    held: dict[Unit, Move] = {}
    rungs = [Rung({}, 0, 0)]
    while True:
        steps = []
        for move in moves:
            rivals = [other for other in held.values() if not set(other.unit).isdisjoint(move.unit)]
            gain = move.gain - sum(other.gain for other in rivals)
            harm = max(move.harm - sum(other.harm for other in rivals), 0)
            if gain > 0:
                steps.append((harm / gain, gain, harm, move, rivals))
        if not steps:
            return rungs
        _, gain, harm, move, rivals = min(steps, key=lambda step: (step[0], -step[1]))
        for other in rivals:
            del held[other.unit]
        held[move.unit] = move
        choice = {unit: each.form for unit, each in held.items()}
        rungs.append(Rung(choice, rungs[-1].gain + gain, rungs[-1].harm + harm))
