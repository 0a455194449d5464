"""The cheaper forms that a layer can take, and the options of `convert` that give each layer its form."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from netconv.ir.graph import Model
from netconv.passes.base import Pass
from netconv.passes.fold.merge_separable import MERGE_SEPARABLE
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.quantize.half_weights import HALF_WEIGHTS
from netconv.passes.quantize.quantize import QUANTIZE
from netconv.passes.quantize.quantize_weights import QUANTIZE_WEIGHTS
from netconv.passes.quantize.share_quantized import SHARE_QUANTIZED
from netconv.workflows.conversion.options import ConvertOptions

# The source layers that one decision changes together. That is mostly one, but weights may be shared.
Unit = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    rule: Pass
    options: Mapping[str, Any]  # that give it to every layer that can take it

    @property
    def is_calibrated(self) -> bool:
        return self.rule in (QUANTIZE, QUANTIZE_WEIGHTS)

    def units_in(self, model: Model) -> list[Unit]:
        applied = (made for made in model.decisions if (made.pass_name, made.outcome) == (self.rule.name, "applied"))
        return list(dict.fromkeys(made.layers for made in applied))


INT8 = Form("int8", QUANTIZE, {"quantize": "int8"})
INT8_WEIGHTS = Form("int8 weights", QUANTIZE_WEIGHTS, {"quantize_weights": "int8"})
INT4_WEIGHTS = Form("int4 weights", QUANTIZE_WEIGHTS, {"quantize_weights": "int4"})
HALF = Form("half weights", HALF_WEIGHTS, {"precision": "fp16"})
RELU = Form("ReLU for ReLU6", RELU6_TO_RELU, {"relu6_to_relu": True})
MERGED = Form("merged separable", MERGE_SEPARABLE, {"enable_pass": [MERGE_SEPARABLE.name]})
# In the order of their passes' turn: a layer that an earlier one takes is not left for the later ones.
FORMS = (MERGED, RELU, INT8, INT8_WEIGHTS, INT4_WEIGHTS, HALF)

Choice = Mapping[Unit, Form]


def options_of(choice: Choice, units: Mapping[Form, Collection[Unit]]) -> ConvertOptions:
    """Returns the options for a choice. `units` has all that can take each form."""
    options: dict[str, Any] = {}
    switches = []
    taken: set[Unit] = set()
    for rule in dict.fromkeys(form.rule for form in FORMS if form in choice.values()):
        forms = [form for form in FORMS if form.rule is rule and form in choice.values()]
        options |= forms[-1].options
        chosen = {unit for unit, form in choice.items() if form in forms}
        others = [unit for unit in units[forms[-1]] if unit not in chosen | taken]
        switches += [f"{rule.name}={names}" for names in _selectors(others)]
        taken |= chosen
    if INT8 in choice.values():
        # Its harm is in no layer's own. In a mixture, further integer layers gain more time for the same harm.
        switches.append(SHARE_QUANTIZED.name)
    if INT4_WEIGHTS in choice.values():
        options["keep_int8"] = _selectors([unit for unit, form in choice.items() if form is INT8_WEIGHTS])
    return ConvertOptions.model_validate(options | {"disable_pass": switches})


def _selectors(units: Collection[Unit]) -> list[str]:
    """Lists a layer of each unit. A name that a list would garble stands alone."""
    names = [unit[-1] for unit in units]
    alone = [name for name in names if "," in name or name != name.strip() or name.startswith("re:")]
    listed = ",".join(name for name in names if name not in alone)
    return [listed, *alone] if listed else alone
