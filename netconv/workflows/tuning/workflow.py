"""One run of `tune`: the rewrites first, then the kernels, within one budget."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from netconv.formats.writing.replacing import write_text
from netconv.ir.types import Array
from netconv.runtime.compiler.tuning_cache import save_tuned
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.tuning.rewrites import Advice, measure_rewrites
from netconv.workflows.tuning.search import search_kernels

log = logging.getLogger(__name__)

_REWRITES_SHARE = 0.75  # of the budget, at most


def tune(
    inspector: Inspector,
    inputs: Mapping[str, Array],
    budget: float,
    on_progress: Callable[[float], object],
    *,
    rewrites: bool = True,
    config: Path | None = None,
) -> dict[str, Any]:
    started, advice = time.monotonic(), None
    inspector.stop_merging()  # only single layers are timed

    def used() -> float:
        return (time.monotonic() - started) / budget

    with translate_cl_errors("tuning"):
        if rewrites:
            advice = measure_rewrites(inspector, inputs, lambda: used() < _REWRITES_SHARE, lambda: on_progress(used()))
        if advice and config:
            write_text(config, advice.options.as_toml())
        before = min(used(), _REWRITES_SHARE)
        kernels = search_kernels(
            inspector, inputs, budget * (1 - before), lambda done: on_progress(before + done * (1 - before))
        )
    written = {"file": None, "config": config and str(config)}
    try:
        written["file"] = str(save_tuned(inspector.device.identity, kernels.configs))
    except OSError as error:
        log.warning(f"The kernels found cannot be kept: {error}. Set NETCONV_CACHE_DIR to a writable folder.")
    return kernels.report | {"device": str(inspector.device), "rewrites": _rewrites(advice) if advice else []} | written


def _rewrites(advice: Advice) -> list[dict[str, Any]]:
    return [
        {
            "pass": effect.rewrite.pass_name,
            "layers": effect.rewrite.layers,
            "verdict": effect.verdict,
            "on_ms": effect.on_ms,
        }
        | {"gain_ms": effect.gain_ms, "noise_ms": effect.noise_ms, "changed": effect in advice.changes}
        for effect in advice.effects
    ]
