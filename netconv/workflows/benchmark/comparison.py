"""Compares several benchmarks, by their speedups over the peers."""

import statistics
from collections.abc import Sequence
from typing import Any


def speedups(report: dict[str, Any]) -> dict[str, float]:
    """Returns netconv's speed as a multiple of each peer's and, with several peers, of the fastest one's."""
    by_engine = {peer["engine"]: peer["speedup"] for peer in report["peers"]}
    if len(by_engine) > 1:
        by_engine["fastest"] = min(by_engine.values())
    return by_engine


def comparison(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [speedups(report) for report in reports]
    return {
        "results": reports,
        "mean_speedups": {peer: statistics.geometric_mean(row[peer] for row in rows) for peer in rows[0]},
    }
