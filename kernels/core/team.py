"""Sizes for the kernels in which a team of work-items shares a row or a result. See team.cl."""

from netconv.kernels.core.target import Target, power_of_two_above

_TEAMS = (2, 4, 8, 16, 32, 64, 128, 256)
_STEP_INSTRUCTIONS = 16  # with its barrier


def team_sizes(count: int, target: Target) -> list[int]:
    """For `count` elements. A team's size is an argument, so all share one program."""
    return [team for team in _TEAMS if team <= min(max(2, power_of_two_above(count)), target.largest_group)]


def team_group(team: int, teams: int, target: Target) -> int:
    return max(team, target.group_size(team * teams))


def team_instructions(team: int) -> int:
    """Of one TEAM_COMBINE."""
    return _STEP_INSTRUCTIONS * (team.bit_length() + 1)
