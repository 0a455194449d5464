"""Several benchmarks side by side."""

import statistics
from collections.abc import Sequence
from typing import Any


def speedups(report: dict[str, Any]) -> dict[str, float]:
    """netconv's speed as a multiple of each peer's, and of the fastest's."""
    by_engine = {peer["engine"]: peer["speedup"] for peer in report["peers"]}
    return by_engine | ({"fastest": min(by_engine.values())} if len(by_engine) > 1 else {})


def comparison(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [speedups(report) for report in reports]
    return {
        "results": reports,
        "mean_speedups": {peer: statistics.geometric_mean(row[peer] for row in rows) for peer in rows[0]},
    }
