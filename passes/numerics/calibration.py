"""What a run on sample inputs has found, in the form that the quantizing passes take."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from netconv.ir.node import Node
from netconv.ir.types import Array
from netconv.passes.numerics.moments import Moments
from netconv.passes.numerics.ranges import Scaling
from netconv.passes.numerics.rounding import Rounded


@dataclass(frozen=True, eq=False)
class Calibration:
    """It holds for the float model that was run. So the switches of the passes that round need no second one."""

    moments: Mapping[str, Moments]  # of each layer's inputs, by the layer's name
    scalings: Mapping[str, Scaling] = field(default_factory=dict)  # of each layer's input, likewise
    offsets: Mapping[str, Array] = field(default_factory=dict)  # each channel's mean error from that scaling
    sensitive: dict[str, str] = field(default_factory=dict)  # why each of these layers should keep a float input
    _rounded: dict[Hashable, Rounded] = field(default_factory=dict)

    def moments_of(self, layers: Iterable[Node]) -> Moments | None:
        found = [self.moments[layer.name] for layer in layers if layer.name in self.moments]
        return functools.reduce(operator.add, found) if found else None

    def remembered(self, layer: Node, form: str, compute: Callable[[], Rounded]) -> Rounded:
        """Rounds a layer's weights in each form only once, since a search converts the model many times."""
        if (layer.name, form) not in self._rounded:
            self._rounded[layer.name, form] = compute()
        return self._rounded[layer.name, form]
