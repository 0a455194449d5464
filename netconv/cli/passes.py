"""`netconv passes`."""

from netconv.cli import common
from netconv.cli.output import print_json, print_table


def passes(as_json: common.Json = False) -> None:
    """List the optimization passes, in the order that they run."""
    from netconv.passes.registry import all_passes

    if as_json:
        print_json({"passes": [{"name": p.name, "default": p.default, "summary": p.summary} for p in all_passes()]})
    else:
        print_table(
            ["pass", "default", "what it does"],
            ([p.name, "on" if p.default else "off", p.summary] for p in all_passes()),
        )
