"""What a pass is, what it is given, and what it may return."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Literal

from netconv.ir.graph import Model
from netconv.ir.node import Node, Tensor
from netconv.ir.patch import Patch
from netconv.passes.numerics.calibration import Calibration


@dataclass(frozen=True)
class Rewrite:
    """A change made by hand, such as a mark. It is applied unless a layer is disabled or a removed value is read."""

    layers: Sequence[Node]
    apply: Callable[[], object]
    vanishing: Sequence[Tensor] = ()  # values that will no longer exist
    reason: str = ""


@dataclass(frozen=True)
class Refusal:
    """The pass has found its pattern, but the rewrite would be wrong or would not pay."""

    layers: Sequence[Node]
    reason: str


@dataclass(frozen=True)
class Partial:
    """A match that can do without some parts. The pass manager tells `build` which are disabled, and why."""

    parts: Mapping[int, Sequence[Node]]
    build: Callable[[Mapping[int, str]], Rewrite | Refusal]


Match = Patch | Rewrite | Refusal | Partial | None


class Stage(Enum):
    """The passes of a stage share one walk over the graph, so each sees what the others just did."""

    CLEAN = auto()  # repeats until nothing changes
    FOLD = auto()
    ROUND = auto()  # rounds weights and activations, once the weights are final
    MOVE = auto()  # brings each new QuantizeLinear to the layer that computes its input; repeats like CLEAN
    CARRY = auto()  # takes quantized values, the source's or new ones, on to their readers
    STORE = auto()  # stores as half the weights that are still floats
    PATTERN = auto()  # fuses whole patterns, before FUSE takes their layers one by one
    FUSE = auto()
    FEED = auto()  # adds to a group what dequantizes its operands, once the rest of it is settled
    PLACE = auto()


@dataclass(frozen=True)
class PassOptions:
    """The options of a conversion that concern single passes."""

    relu6_to_relu: bool = False
    quantize: Literal["int8"] | None = None
    quantize_weights: Literal["int8", "int4"] | None = None
    keep_int8: Collection[str] = ()  # source layers
    precision: Literal["fp32", "fp16"] | None = None


@dataclass(frozen=True)
class PassContext:
    """What the pass manager gives a pass besides the node. The model and each of its subgraphs get one of their own."""

    model: Model
    options: PassOptions = field(default_factory=PassOptions)
    calibration: Calibration | None = None  # of the main graph, from the stage ROUND on
    kept_in_float: set[str] = field(default_factory=set)  # the layers that `keep-float` has marked
    # The first node that does each computation, among those that `simplify` has seen.
    first_to_compute: dict[Hashable, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class WithContext:
    """Marks the `match` of a pass that takes the whole context, and not the model alone."""

    match: Callable[[PassContext, Node], Match]

    def __call__(self, model: Model, node: Node) -> Match:
        return self.match(PassContext(model), node)


@dataclass(frozen=True)
class Pass:
    """One rewrite, with the name by which the switches and the decision log know it."""

    name: str
    summary: str
    stage: Stage
    match: Callable[[Model, Node], Match]  # looks at one node, and changes nothing itself
    default: bool = True
    _: KW_ONLY
    # Whether an option asks for the pass, as --enable-pass would.
    is_requested: Callable[[PassOptions], bool] = lambda options: False
    # Whether it changes results on purpose, by more than float32's rounding does.
    is_lossy: bool = False
    # Whether `default` holds for an ONNX file too. Some rewrites pay only in netconv's own runtime.
    suits_onnx: bool = True
    # Whether it replaces an operator by standard ones, so that the operator does not bind the file to an opset.
    decomposes: Callable[[str], bool] = lambda op: False

    def look_at(self, context: PassContext, node: Node) -> Match:
        if isinstance(self.match, WithContext):
            return self.match.match(context, node)
        return self.match(context.model, node)
