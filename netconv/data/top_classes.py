"""A classifier's best classes."""

from pathlib import Path
from typing import Any

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.classes import read_labels
from netconv.ir.types import Array, shape_text


def top_classes(name: str, scores: Array, count: int, labels: Path | None) -> list[list[dict[str, Any]]]:
    """Lists the best classes of each item of the batch, the best first. A score is the output's own value."""
    rows = np.atleast_2d(scores)
    if sum(extent != 1 for extent in rows.shape[1:]) > 1:
        raise NetconvError(f"--top needs class scores, and the output {name!r} is {shape_text(scores.shape)}.")
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    names = read_labels(labels, rows.shape[1], name) if labels else []
    return [
        [
            {
                "class": index,
                "label": names[index] if names else None,
                "score": float(f"{row[index]:.7g}") if np.isfinite(row[index]) else None,
            }
            for index in np.argsort(-row, kind="stable")[:count].tolist()
        ]
        for row in rows
    ]
