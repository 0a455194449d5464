"""Times the report's models. Two of them take turns, so that a changing load slows both alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from netconv.ir.types import Array
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.session import Session
from netconv.workflows.benchmark.profile import Profile, profile_layers, ranked
from netconv.workflows.benchmark.rounds import rounds
from netconv.workflows.benchmark.timing import Timing, milliseconds_of

_RUNS = 9
_ROUNDS, _RUNS_IN_A_ROUND = 5, 3  # in a comparison
_SECONDS = 0.5  # after which no further round of whole runs starts


def profiles_of(sessions: Sequence[Session], inputs: Mapping[str, Array], peaks: Peaks) -> list[Profile]:
    def profile(session: Session, runs: int) -> Profile:
        session.reset()
        with inspecting(session) as inspector:
            return profile_layers(inspector, inputs, runs, peaks)

    if len(sessions) == 1:
        return [profile(sessions[0], _RUNS)]
    in_turns = [[profile(session, _RUNS_IN_A_ROUND) for session in sessions] for _ in range(_ROUNDS)]
    return [_median(own) for own in zip(*in_turns, strict=True)]


def _median(profiles: Sequence[Profile]) -> Profile:
    """Takes each layer's median row from the quiet profiles. If most are noisy, it uses all, and says so."""
    quiet = [profile for profile in profiles if not profile.is_noisy]
    is_noisy = 2 * len(quiet) < len(profiles)
    by_layer = zip(*(profile.layers for profile in (profiles if is_noisy else quiet)), strict=True)
    medians = [sorted(rows, key=lambda row: row.device_ms)[len(rows) // 2] for rows in by_layer]
    if is_noisy:
        medians = [replace(row, roof_share=0.0) for row in medians]
    return Profile(ranked(medians), profiles[0].peaks, is_noisy)


def timings_of(sessions: Sequence[Session], inputs: Mapping[str, Array]) -> list[Timing]:
    """Times whole runs, from host arrays to host arrays."""

    def second_run(session: Session) -> float:
        """Runs twice and times the second run, since the first brings the weights back into the CPU's cache."""
        with inspecting(session) as inspector:
            is_training = bool(inspector.model.training_states)
        for _ in range(2):
            if not is_training:  # a decoder's cache would grow, whereas a training step's state is its weights
                session.reset()
            milliseconds = milliseconds_of(lambda: session.run(inputs))
        return milliseconds

    in_turns = [[second_run(session) for session in sessions] for _ in rounds(_SECONDS)]
    return [Timing.of(own) for own in zip(*in_turns, strict=True)]
