"""Tries each form on all layers, and then the mixtures with the most gain for their harm."""

import bisect
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from netconv.base.errors import NetconvError
from netconv.base.progress import ProgressBar
from netconv.data.samples import Samples
from netconv.ir.graph import Model
from netconv.ir.types import FLOAT32
from netconv.passes.fold.merge_branches import MERGE_BRANCHES
from netconv.runtime.session import Session
from netconv.workflows.calibration.harm import HarmMeter
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.saving import Format
from netconv.workflows.optimization import forms
from netconv.workflows.optimization.converting import Converter
from netconv.workflows.optimization.dataset import Dataset
from netconv.workflows.optimization.forms import Form, Unit
from netconv.workflows.optimization.judging import Judge, Run
from netconv.workflows.optimization.ladder import Move, Rung, ladder
from netconv.workflows.optimization.measuring import Bench, file_bytes, weight_bytes
from netconv.workflows.optimization.results import Candidate, Goal, Loss

# The likeliest first, since time may run out.
_FORMS: dict[Goal, Sequence[Form]] = {
    "speed": (forms.INT8, forms.INT4_WEIGHTS, forms.INT8_WEIGHTS, forms.MERGED, forms.RELU, forms.HALF),
    "size": (forms.INT4_WEIGHTS, forms.INT8_WEIGHTS, forms.HALF, forms.INT8),
}
_SHARE_FOR_FORMS = 0.4  # of the time, after which no further form is tried on all layers
_SHARE_FOR_HARM = 0.3  # of the time that is left then
_WORTHWHILE = 1.03  # a candidate must be this much faster or smaller than a more accurate one
_CLEAR_GAIN = 0.15  # of a layer's time. Less may come from where its buffers lie.
_HARMLESS = 0.1  # of the budget. A form that takes less on all layers is not measured on each.
_MATRIX_SHARE = 0.15  # of the weights
_MOST_MIXTURES = 5
_HARM_ITEMS = (2, 32)


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    options: ConvertOptions


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    goal: Goal
    seconds: float
    kind: Format  # in which the size counts
    batch: int
    open_session: Callable[[Model], Session]
    bar: ProgressBar
    on_candidate: Callable[[Candidate], object]

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf:
            raise NetconvError(f"--budget is a time in seconds, above 0, and not {self.seconds}.")
        if self.batch < 1:
            raise NetconvError(f"--batch must be 1 or more, not {self.batch}.")


class Search:
    def __init__(
        self, model: Model, converter: Converter, data: Dataset, judge: Judge, settings: SearchSettings
    ) -> None:
        self._deadline = time.monotonic() + settings.seconds
        self._model, self._converter, self._data, self._judge, self._settings = model, converter, data, judge, settings
        self.bench = Bench(model, settings.open_session, data.search, settings.batch)
        self.trials: list[Trial] = []
        self.has_run_out = False
        self._set_aside: set[Trial] = set()
        self._units: dict[Form, list[Unit]] = {}
        self._gains: dict[Form, dict[Unit, float]] = {}  # as shares of the float model's time or size
        self._usages: dict[Form, float] = {}
        self._ladder: list[Rung] = []
        self._rung_usages: dict[int, float] = {0: 0.0}
        self._anchor = (1.0, 1.0)  # a harm, and the usage that was measured for it
        judge.check_reference(self._add("float", {}, ConvertOptions(), model, self.bench.reference).loss)

    def best(self, limit: float) -> Trial:
        """Returns the cheapest trial that uses at most this share of the budget, or a more accurate one as cheap."""
        first, *others = (trial for trial in self.trials if trial not in self._set_aside)
        allowed = [first, *(trial for trial in others if trial.candidate.loss.usage <= limit)]
        least = min(self._cost(trial.candidate) for trial in allowed)
        cheap = (trial for trial in allowed if self._cost(trial.candidate) <= least * _WORTHWHILE)
        return min(cheap, key=lambda trial: (trial.candidate.loss.usage, trial.candidate.loss.error))

    def set_aside(self, trial: Trial) -> None:
        self._set_aside.add(trial)

    def try_forms(self) -> None:
        for form in filter(self._may_help, _FORMS[self._settings.goal]):
            if self._units and not self._has_time(1 - _SHARE_FOR_FORMS):
                return
            options = ConvertOptions.model_validate(form.options)
            model = self._converter.convert(options)
            if units := form.units_in(model):
                session = self._settings.open_session(model)
                self._units[form] = units
                self._usages[form] = self._add(form.name, {form.name: len(units)}, options, model, session).loss.usage
                self._gains[form] = self._gains_of(form, model, session)

    def try_mixtures(self, limit: float) -> None:
        """Looks for the highest rung of the ladder that uses at most this share of the budget."""
        possible = ladder(
            [Move(unit, form, gain, 0) for form, own in self._gains.items() for unit, gain in own.items()]
        )
        if self._cost(self.best(limit).candidate) <= (1 - possible[-1].gain) * _WORTHWHILE**2 or not self._has_time():
            return
        rungs = self._ladder = self._ladder or self._measured_ladder()
        for _ in range(_MOST_MIXTURES):
            high = min((rung for rung, usage in self._rung_usages.items() if usage > limit), default=len(rungs))
            low = max(rung for rung in self._rung_usages if rung < high)
            if 1 - rungs[low].gain <= (1 - rungs[high - 1].gain) * _WORTHWHILE or not self._has_time():
                return
            # A usage grows a little faster than the square root of the harm.
            harm, usage = self._anchor
            affordable = harm * min(0.95 * limit / max(usage, 1e-9), 1e3) ** 1.6
            guess = bisect.bisect_right(rungs, affordable, key=lambda rung: rung.harm) - 1
            worthwhile = next(
                n for n in range(low + 1, high) if 1 - rungs[low].gain > (1 - rungs[n].gain) * _WORTHWHILE
            )
            self._try_rung(min(max(guess, worthwhile), high - 1))

    def loss_on(self, session: Session, samples: Samples, title: str) -> Loss:
        def counted(runs: Iterable[Run], advance: Callable[[float], object]) -> Iterator[Run]:
            done = 0
            for run in runs:
                yield run
                done += len(run.places)
                advance(done / len(samples))

        with self._settings.bar(title) as advance:
            return self._judge.loss(counted(self.bench.runs(session, samples), advance))

    def _may_help(self, form: Form) -> bool:
        """Narrow weights speed up only products. A convolution's are widened when the model is loaded."""
        if self._settings.goal == "size" or form.rule is not forms.INT4_WEIGHTS.rule:
            return True
        sizes = [values.size for values in self._model.constants().values()]
        matrices = [values.size for values in self._model.constants().values() if values.ndim == 2]
        return sum(matrices) >= _MATRIX_SHARE * sum(sizes)

    def _try_rung(self, number: int) -> None:
        rung = self._ladder[number]
        options = forms.options_of(rung.choice, self._units)
        model = self._converter.convert(options)
        layers = Counter(form.name for form in rung.choice.values())
        name = f"mixture {len(self._rung_usages)}"
        usage = self._add(name, dict(layers), options, model, self._settings.open_session(model)).loss.usage
        self._rung_usages[number] = usage
        self._anchor = (rung.harm, usage)

    def _add(
        self, name: str, layers: dict[str, int], options: ConvertOptions, model: Model, session: Session
    ) -> Candidate:
        loss = self.loss_on(session, self._data.search, f"Trying {name}")
        candidate = Candidate(name, layers, file_bytes(model, self._settings.kind), *self.bench.speed(session), loss)
        self.trials.append(Trial(candidate, options))
        self._settings.on_candidate(candidate)
        return candidate

    def _cost(self, candidate: Candidate) -> float:
        if self._settings.goal == "speed":
            return 1 / candidate.speedup
        return candidate.bytes / self.trials[0].candidate.bytes

    def _has_time(self, share: float = 0) -> bool:
        """Tells whether more than this share of the time is left."""
        has_time = self._deadline - time.monotonic() > share * self._settings.seconds
        self.has_run_out |= not has_time
        return has_time

    def _gains_of(self, form: Form, model: Model, session: Session) -> dict[Unit, float]:
        units = self._units[form]
        layers = {name for unit in units for name in unit}
        if self._settings.goal == "size":
            before, after = (weight_bytes(each, layers) for each in (self._model, model))
            # What each layer adds to the file besides its weights is shared out.
            saved = 1 - self._cost(self.trials[-1].candidate)
            total = (sum(before.values()) - sum(after.values())) / saved if saved > 0 else math.inf
        else:
            before, after, total = self.bench.layer_times(session, layers)
        # Integer layers gain together, since they then pass bytes to each other.
        least = 0 if form is forms.INT8 else _CLEAR_GAIN
        pairs = {unit: [sum(side[name] for name in unit) for side in (before, after)] for unit in units}
        return {unit: (old - new) / total for unit, (old, new) in pairs.items() if old - new > least * old}

    def _measured_ladder(self) -> list[Rung]:
        # Integers make no file smaller than their weights alone do.
        useful = [
            form for form, gains in self._gains.items() if gains and (form, self._settings.goal) != (forms.INT8, "size")
        ]
        runs = sum(len(self._gains[form]) for form in useful if self._usages[form] > _HARMLESS)
        # ONNX Runtime takes about three times as long for these runs as the float model takes on a CPU.
        seconds_for_an_item = 3e-3 * self.trials[0].candidate.ms / self._settings.batch * max(runs, 1)
        affordable = int(_SHARE_FOR_HARM * (self._deadline - time.monotonic()) / seconds_for_an_item)
        samples = self._data.search[: min(max(affordable, _HARM_ITEMS[0]), _HARM_ITEMS[1])]
        moves = []
        anchors = []
        for form in useful:
            harms = self._harms(form, samples)
            moves += [Move(unit, form, gain, harms[unit]) for unit, gain in self._gains[form].items()]
            anchors.append((sum(harms.values()), self._usages[form]))
        self._anchor = max(anchors, default=self._anchor)
        return ladder(moves)

    def _harms(self, form: Form, samples: Samples) -> dict[Unit, float]:
        units = list(self._gains[form])
        if not form.rule.is_lossy:
            return dict.fromkeys(units, 0.0)
        lossy = self._converter.layer_by_layer(ConvertOptions.model_validate(form.options))
        exact = self._model
        if form.is_calibrated and exact.layers_rewritten_by(MERGE_BRANCHES.name):  # quantizing leaves them apart
            exact = self._converter.convert(ConvertOptions(disable_pass=[MERGE_BRANCHES.name]))
        written = {tensor.name for node in lossy.graph.nodes for tensor in node.outputs if tensor.dtype == FLOAT32}
        nodes = [node for node in exact.graph.nodes if len(node.outputs) == 1 and node.outputs[0].name in written]
        layers = {unit: [node.name for node in nodes if exact.source_layer(node) in unit] for unit in units}
        everything = list(dict.fromkeys(name for names in layers.values() for name in names))
        meter = HarmMeter(exact, lossy, everything, samples)
        if self._usages[form] <= _HARMLESS:
            return dict.fromkeys(units, meter.harm_of(everything) / len(units))
        harms = {}
        with self._settings.bar(f"Measuring the harm of {form.name}") as advance:
            for unit in units:
                harms[unit] = meter.harm_of(layers[unit])
                advance(len(harms) / len(units))
        return harms
