"""The result of `optimize`."""

from typing import TYPE_CHECKING

from netconv.display.blocks import Blocks, Line, Table, Wrapped

if TYPE_CHECKING:
    from netconv.workflows.optimization.results import Candidate, Loss, Optimization


def optimization_blocks(result: "Optimization") -> Blocks:
    first, winner = result.candidates[0], result.winner
    score = [] if result.max_drop is None else ["metric>" if result.has_metric else "top-1 %>"]
    yield Wrapped(f"Candidates on {first.loss.items:,} items, timed on {result.device}:")
    yield Table(
        ["candidate", "MB>", "ms>", "speed>", *score, "error>", "divergence>", "budget>", "verdict"],
        (
            [
                _name(each),
                _megabytes(each),
                f"{first.ms / each.speedup:.3g}",
                f"{each.speedup:.2f}",
                *([each.loss.drop and f"{each.loss.drop.score:.4g}"] if score else []),
                f"{each.loss.error:.2g}",
                None if each.loss.divergence is None else f"{each.loss.divergence:.2g}",
                _usage(each),
                "chosen" if each is winner else "over" if each.loss.usage > 1 else "",
            ]
            for each in result.candidates
        ),
    )
    yield from map(Wrapped, result.notes)
    if not result.has_helped:
        better = "faster" if result.goal == "speed" else "smaller"
        yield Wrapped(f"Nothing made the model {better} within the budget, so it stays in float.")
        return
    yield Wrapped(
        f"The winner is {_name(winner)}, with {winner.speedup:.2f} times the float model's speed and "
        f"{winner.bytes / first.bytes:.2f} of its size."
    )
    yield from map(Wrapped, _held_out(result, result.held_out))
    if result.command:
        yield Line("This command makes it again:")
        yield Line(f"  {result.command}")


def candidate_line(candidate: "Candidate") -> str:
    """What is said of a candidate while the search goes on."""
    return (
        f"Tried {_name(candidate)}: {_megabytes(candidate)} MB, {candidate.speedup:.2f} times the speed, "
        f"{_usage(candidate)} of the budget."
    )


def _name(candidate: "Candidate") -> str:
    if list(candidate.layers) in ([], [candidate.name]):
        return candidate.name
    return f"{candidate.name} ({', '.join(f'{count} {form}' for form, count in candidate.layers.items())})"


def _megabytes(candidate: "Candidate") -> str:
    return f"{candidate.bytes / 1e6:.2f}"


def _usage(candidate: "Candidate") -> str:
    return f"{candidate.loss.usage:.0%}" if candidate.loss.usage < 100 else "far more than all"


def _held_out(result: "Optimization", loss: "Loss") -> list[str]:
    where = f"On {loss.items:,} other items,"
    lines = [] if result.max_error is None else [f"{where} its largest relative error is {loss.error:.2g}."]
    if (drop := loss.drop) and result.has_metric:
        lines.append(
            f"{where} its metric is {drop.score:.4g} against {drop.reference:.4g}: a drop of {drop.mean:.3g}, "
            f"with a 95% interval from {drop.low:.3g} to {drop.high:.3g}."
        )
    elif drop:
        lines.append(
            f"{where} its top-1 accuracy is {drop.score:.2f}% against {drop.reference:.2f}%: a drop of "
            f"{drop.mean:.2f} points, with a 95% interval from {drop.low:.2f} to {drop.high:.2f}."
        )
    return lines
