"""Makes each step's inputs from the step before, by the conventions that exporters follow.

A language model gets its most likely token, a longer mask and the next position. Any other input stays as it is.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from netconv.data.inputs import indexed_rows
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.workflows.benchmark.load import LoadMeter
from netconv.workflows.benchmark.timing import Run, Timing


@dataclass
class Decoded:
    """The times and the tokens of one decoding."""

    prompt_ms: float = 0.0
    step_ms: list[float] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # after the prompt and after each step, for each item
    cpu_share: float = 1.0

    @property
    def timing(self) -> Timing:
        return Timing.of(self.step_ms, self.cpu_share)


@dataclass(frozen=True)
class Steps:
    """The first inputs of a model with state, and the roles of those that change from step to step."""

    prompt: Mapping[str, Array]
    pairs: Mapping[str, str]
    tokens: str | None  # the input that takes the token ids
    vocabulary: int
    masks: list[str]
    positions: list[str]
    switches: list[str]  # the inputs that tell a merged decoder whether to use its cache

    @classmethod
    def of(cls, model: Model, inputs: Mapping[str, Array], pairs: Mapping[str, str], *, is_random: bool) -> Self:
        """Finds each input's role. Random states, masks, positions and switches get the values of a first run."""
        own = {t.name: t for t in model.graph.inputs if t.name not in pairs and "encoder" not in t.name}
        positions = [name for name in own if "position" in name and inputs[name].ndim]
        tables = {name: rows for name, rows in indexed_rows(model).items() if name in own.keys() - positions}
        tokens = max((n for n in tables if inputs[n].ndim), key=tables.__getitem__, default=None)
        masks = [n for n, t in own.items() if "mask" in n and t.shape and not isinstance(t.shape[-1], int)]
        switches = [n for n in own if "cache" in n and inputs[n].dtype == np.bool_ and inputs[n].size == 1]
        prompt = dict(inputs)
        if is_random:
            prompt |= {name: np.zeros_like(inputs[name]) for name in (*pairs, *switches) if pairs.get(name) != name}
            prompt |= {name: np.ones_like(inputs[name]) for name in masks}
            prompt |= {name: np.ones_like(inputs[name]).cumsum(-1, inputs[name].dtype) - 1 for name in positions}
        return cls(prompt, pairs, tokens, tables[tokens] if tokens else 0, masks, positions, switches)

    def decode(self, run: Run, count: int) -> Decoded:
        """Runs the prompt and `count` steps, and passes any returned state back. The times include making inputs."""
        decoded = Decoded()
        inputs = dict(self.prompt)
        load = LoadMeter()
        times = [time.perf_counter()]
        for _ in range(1 + count):
            inputs = self._next(inputs, run(inputs), decoded.tokens)
            times.append(time.perf_counter())
        decoded.cpu_share = load.cpu_share()
        decoded.prompt_ms, *decoded.step_ms = (1e3 * np.diff(times)).tolist()
        return decoded

    def _next(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], tokens: list[list[int]]
    ) -> dict[str, Array]:
        is_on_device = outputs.keys().isdisjoint(self.pairs.values())
        following = {name: array for name, array in inputs.items() if not (is_on_device and name in self.pairs)}
        following |= {name: outputs[out] for name, out in self.pairs.items() if out in outputs and outputs[out].size}
        following |= {name: np.ones_like(inputs[name]) for name in self.switches}
        logits = next((y for y in outputs.values() if y.ndim > 1 and y.shape[-1] == self.vocabulary), None)
        if self.tokens and logits is not None:
            last = inputs[self.tokens][..., -1:]
            best = logits.reshape(last.size, -1, self.vocabulary)[:, -1].argmax(-1)
            tokens.append(best.tolist())
            following[self.tokens] = best.astype(last.dtype).reshape(last.shape)
            following |= {n: np.concatenate([inputs[n], np.ones_like(inputs[n][..., -1:])], -1) for n in self.masks}
            following |= {name: inputs[name][..., -1:] + 1 for name in self.positions}
        return following
