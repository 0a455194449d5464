"""Runs every kernel variant on a device, on small odd shapes, and compares it with ONNX Runtime."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnx.parser

from netconv.analysis.binding import Binder
from netconv.analysis.bound import BoundTensor, Origin
from netconv.analysis.partition.graph import Segment
from netconv.analysis.partition.partitioning import partition_model
from netconv.base.errors import DeviceError, NetconvError
from netconv.ir.graph import Model
from netconv.ir.types import FLOAT32, Array, Shape
from netconv.kernels.core.target import Family, Target
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.runtime.compiler.lowering.segment import lower_segment
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.precision import half_tensors
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.device.devices import Device
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.options import Precision
from netconv.runtime.session import Session
from netconv.runtime.targets import target_of
from netconv.workflows.conversion.workflow import convert
from netconv.workflows.validation.metrics import compare

_TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2}
_PADDED, _HALVING, _SWAP = "pads=[1,1,1,1]", "kernel_shape=[2,2], strides=[2,2]", "Transpose<perm=[1,0,2,3]>"

_DEQUANTIZED = "q = QuantizeLinear(x, s, p) d = DequantizeLinear(q, s, p) v = DequantizeLinear(w, s)"


def _quantized(*shape: int) -> dict[str, Array]:
    """Weights of the whole range, a scale that divides exactly, and the input's zero point."""
    weights = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    return {"w": weights, "s": np.array(2**-6, FLOAT32), "p": np.array(-5, np.int8)}


def _requantized(name: str) -> str:
    return f"{name}_q = QuantizeLinear({name}, step, p) {name}_d = DequantizeLinear({name}_q, step, p)"


# What follows the first layer of fused integer convolutions.
_FURTHER = {"step": np.array(2**-4, FLOAT32), "f": _quantized(6, 1, 3, 3)["w"], "k": _quantized(7, 6, 1, 1)["w"]}
_FILTERS = "filters = DequantizeLinear(f, s)"
_FILTERED = f"Conv<{_PADDED}, group=6>(e_d, filters)"
_PROJECTED = f"{_requantized('c')} projecting = DequantizeLinear(k, s) y = Conv(c_d, projecting)"


@dataclass(frozen=True)
class KernelCase:
    """A small model in ONNX's text syntax, whose layer under test is named `tested`.

    The body computes y from the input x, or from a, which an earlier layer computes.
    """

    name: str
    shape: Shape
    body: str
    weights: Mapping[str, Shape | Array]
    has_half_form: bool = True
    reference: str = ""  # for a layer of netconv's own: the same in ONNX's operators
    tries_every_tile: bool = False  # since networks get larger tiles than such small shapes do

    @property
    def precisions(self) -> list[Precision]:
        return ["fp32", "fp16"] if self.has_half_form else ["fp32"]

    def forcing(self, kernel: str) -> dict[str, str]:
        """The kernels by layer. The first gets a plain one, so that a fault shows only in the tested layer."""
        if "(a" in self.body or " a)" in self.body:
            return {"first": "conv_plain" if len(self.shape) == 4 else "gemm_plain", "tested": kernel}
        return {"tested": kernel}


CASES = (
    KernelCase(
        "3x3 convolution",
        (2, 5, 6, 11),
        f"[tested] c = Conv<{_PADDED}>(a, w, b) y = Relu(c)",
        {"w": (19, 5, 3, 3), "b": (19,)},
        tries_every_tile=True,
    ),
    KernelCase("first layer", (1, 3, 9, 8), f"[tested] y = Conv<{_PADDED}, strides=[2,2]>(x, w)", {"w": (8, 3, 3, 3)}),
    KernelCase("1x1 convolution", (1, 68, 3, 3), "[tested] y = Conv(a, w)", {"w": (12, 68, 1, 1)}),
    KernelCase(
        "channels in eights",
        (2, 24, 5, 7),
        f"[tested] y = Conv<{_PADDED}, strides=[2,1]>(a, w, b)",
        {"w": (35, 24, 3, 3), "b": (35,)},
    ),
    KernelCase("product in eights", (19, 72), "[tested] y = MatMul(a, w)", {"w": (72, 37)}),
    KernelCase(
        "depthwise", (1, 6, 7, 9), f"[tested] y = Conv<{_PADDED}, strides=[2,2], group=6>(a, w)", {"w": (6, 1, 3, 3)}
    ),
    KernelCase(
        "separable convolution",
        (1, 6, 5, 5),
        f"[tested] d = Conv<{_PADDED}, group=6>(a, w) y = Conv(d, p)",
        {"w": (6, 1, 3, 3), "p": (7, 6, 1, 1)},
    ),
    KernelCase(
        "wide first layer", (1, 2, 9, 8), "[tested] y = Conv<pads=[3,3,3,3], strides=[2,2]>(a, w)", {"w": (9, 2, 7, 7)}
    ),
    *(
        KernelCase(
            name,
            (2, 3, 5, 4),
            f"[tested] e = Conv(a, w, b) d = Conv<{_PADDED}, group=11>(e, f) {last}",
            {"w": (11, 3, 1, 1), "b": (11,), "f": (11, 1, 3, 3), "p": (3, 11, 1, 1)},
        )
        for name, last in (("expansion", "y = Relu(d)"), ("inverted residual", "c = Conv(d, p) y = Add(c, a)"))
    ),
    KernelCase(
        "squeeze and excite",
        (2, 5, 3, 4),
        "g = GlobalMaxPool(x) [tested] m = Mul(a, g) y = Conv(m, w)",
        {"w": (7, 5, 1, 1)},
    ),
    KernelCase("dense layer after a ReLU", (1, 41), "r = Relu(a) [tested] y = MatMul(r, w)", {"w": (41, 21)}),
    KernelCase(
        "convolution and pool",
        (1, 9, 5, 6),
        f"[tested] c = Conv<{_PADDED}>(a, w) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)",
        {"w": (7, 9, 3, 3)},
    ),
    KernelCase(
        "dense layer",
        (3, 77),
        "[tested] y = Gemm<transB=1>(a, w, b)",
        {"w": (131, 77), "b": (131,)},
        tries_every_tile=True,
    ),
    KernelCase(
        "tied embeddings",
        (7, 37),
        "i = ArgMax<axis=1, keepdims=0>(x) e = Gather(w, i) s = Add(a, e) [tested] y = Gemm<transB=1>(s, w)",
        {"w": (41, 37)},
    ),
    *(
        KernelCase(
            f"attention of {rows} rows",
            (2, rows, 19),
            "[tested] s = MatMul(a, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)",
            {"k": (2, 19, 21), "v": (2, 21, 18), "mask": (rows, 21)},
        )
        for rows in (3, 11)
    ),
    KernelCase("attention scores", (2, 5, 7), "t = Transpose<perm=[0,2,1]>(x) [tested] y = MatMul(a, t)", {}),
    KernelCase("pool", (1, 6, 5, 7), f"[tested] y = AveragePool<kernel_shape=[3,3], {_PADDED}>(a)", {}),
    KernelCase("global pool", (2, 6, 11, 13), "[tested] y = GlobalAveragePool(a)", {}),
    KernelCase("maximum of rows", (3, 131), "[tested] y = ReduceMax<axes=[1]>(a)", {}),
    KernelCase("softmax", (3, 37), "[tested] y = Softmax(a)", {}),
    KernelCase("layer normalization", (3, 37), "[tested] y = LayerNormalization(a, b, b)", {"b": (37,)}),
    KernelCase("elementwise", (3, 5, 7), "[tested] s = Mul(a, b) y = Tanh(s)", {"b": (7,)}),
    KernelCase("running sum", (3, 9), "[tested] y = CumSum(x, axis)", {"axis": np.array(1)}, has_half_form=False),
    KernelCase("top k", (3, 9), "[tested] y, i = TopK(x, k)", {"k": np.array([4])}, has_half_form=False),
    KernelCase(
        "scatter",
        (5, 3),
        "[tested] y = ScatterND(x, i, u)",
        {"i": np.array([[4], [1]]), "u": (2, 3)},
        has_half_form=False,
    ),
    KernelCase("non-zero", (3, 41), "r = Relu(x) [tested] i = NonZero(r) y = Cast<to=1>(i)", {}, has_half_form=False),
    KernelCase(
        "non-maximum suppression",
        (2, 37, 4),
        "[tested] i = NonMaxSuppression(x, s, most, overlap) y = Cast<to=1>(i)",
        {"s": (2, 2, 37), "most": np.array([20]), "overlap": np.array([0.2], np.float32)},
        has_half_form=False,
    ),
    KernelCase(
        "regions",
        (2, 5, 6, 7),
        "[tested] y = RoiAlign<output_height=2, output_width=3>(a, r, i)",
        {"r": np.array([[-1, 0.5, 4, 7], [2, 2, 3, 4]], np.float32), "i": np.array([1, 0])},
    ),
    KernelCase(
        "weight gradient",
        (2, 5, 6, 7),
        f"[tested] y = netconv.ConvWeightGradient<{_PADDED}>(a, g, s)",
        {"g": (2, 19, 6, 7), "s": np.array([19, 5, 3, 3])},
        has_half_form=False,
        reference=f"t = {_SWAP}(a) h = {_SWAP}(g) c = Conv<{_PADDED}>(t, h) y = Transpose<perm=[2,3,0,1]>(c)",
    ),
    KernelCase(
        "depthwise weight gradient",
        (1, 6, 9, 7),
        f"[tested] y = netconv.ConvWeightGradient<{_PADDED}, group=6>(a, g, s)",
        {"g": (1, 6, 9, 7), "s": np.array([6, 1, 3, 3])},
        has_half_form=False,
        reference=f"h = {_SWAP}(g) c = Conv<{_PADDED}, group=6>(a, h) y = Transpose<perm=[2,3,0,1]>(c)",
    ),
    KernelCase(
        "pool gradient",
        (2, 6, 4, 6),
        f'[tested] y = netconv.PoolGradient<{_HALVING}, of="MaxPool">(g, a)',
        {"g": (2, 6, 2, 3)},
        has_half_form=False,
        reference=f"p, i = MaxPool<{_HALVING}>(a) y = MaxUnpool<{_HALVING}>(g, i)",
    ),
    KernelCase(
        "batch statistics",
        (3, 6, 5, 7),
        "[tested] m, y = netconv.ChannelMoments(a)",
        {},
        has_half_form=False,
        reference="m = ReduceMean<axes=[0,2,3]>(a) d = Sub(a, m) q = Mul(d, d) "
        "y = ReduceMean<axes=[0,2,3], keepdims=0>(q)",
    ),
    KernelCase(
        "weights that change",
        (2, 17, 4, 5),
        f"n = GlobalAveragePool(x) k = ReduceSum(n) v = Mul(w, k) [tested] y = Conv<{_PADDED}>(a, v)",
        {"w": (19, 17, 3, 3)},
        has_half_form=False,
    ),
    *(
        KernelCase(f"integer {name}", shape, f"{_DEQUANTIZED} [tested] y = {layer}(d, v)", _quantized(*weights), False)
        for name, shape, layer, weights in (
            ("convolution", (1, 3, 5, 6), f"Conv<{_PADDED}>", (7, 3, 3, 3)),
            ("1x1 convolution", (1, 12, 2, 3), "Conv", (7, 12, 1, 1)),
            ("depthwise", (1, 6, 4, 5), f"Conv<{_PADDED}, group=6>", (6, 1, 3, 3)),
            ("product", (3, 21), "MatMul", (21, 9)),
        )
    ),
    *(
        KernelCase(
            f"integer {name}", (2, 6, 4, 5), f"{_DEQUANTIZED} {_FILTERS} {body}", _quantized(*weights) | _FURTHER, False
        )
        for name, weights, body in (
            ("expansion", (6, 6, 1, 1), f"[tested] e = Conv(d, v) {_requantized('e')} y = {_FILTERED}"),
            ("separable convolution", (6, 1, 3, 3), f"[tested] c = Conv<{_PADDED}, group=6>(d, v) {_PROJECTED}"),
            (
                "inverted residual",
                (6, 6, 1, 1),
                f"[tested] e = Conv(d, v) {_requantized('e')} c = {_FILTERED} {_PROJECTED}",
            ),
            ("squeeze and excite", (1,), f"g = GlobalMaxPool(x) [tested] c = Mul(x, g) {_PROJECTED}"),
        )
    ),
    KernelCase(
        "quantized weights",
        (3, 24),
        "v = DequantizeLinear(w, s, p) [tested] y = MatMul(a, v)",
        _quantized(24, 9),
        has_half_form=False,
    ),
    KernelCase(
        "dynamic quantization",
        (3, 411),
        "[tested] q, s, p = DynamicQuantizeLinear(x) f = Cast<to=1>(p) y = Mul(f, s)",
        {},
        has_half_form=False,
    ),
)


@dataclass(frozen=True)
class CheckResult:
    case: str
    family: Family
    precision: Precision
    kernel: str
    max_error: float | None
    problem: str = ""
    is_fault: bool = False  # the driver refused the kernel, so there is no result
    # Set if the tile needs a larger work-group than its built kernel takes. No model would get it, so it was not run.
    largest_group: int | None = None


def check_kernels(device: Device, case: KernelCase, only: Family | None = None) -> Iterator[CheckResult]:
    """Runs one case with each kernel that takes it. A GPU checks its own family of kernels, and a CPU both."""
    prepared = _prepare(case)
    families = get_args(Family) if device.kind == "cpu" and not only else [only or device.kind]
    for family, precision in itertools.product(families, case.precisions):
        kernels = _kernels(prepared[0], case, target_of(device, family), precision)
        for kernel in kernels:
            yield (result := _run(device, case, prepared, CheckResult(case.name, family, precision, kernel, None)))
            if result.largest_group and (variant := kernel.partition(":")[0]) not in kernels:
                kernels.append(variant)  # without a tile, it takes the best that fits


def _run(
    device: Device, case: KernelCase, prepared: tuple[Model, dict[str, Array], Array], result: CheckResult
) -> CheckResult:
    """Runs the kernel that `result` names, and fills in the rest."""
    model, inputs, expected = prepared
    kernels = case.forcing(result.kernel)
    session = Session(
        model,
        device=device.index,
        kernel_family=result.family,
        kernels=kernels,
        precision=result.precision,
        check_kernels=False,  # which would refuse a wrong kernel before its error is measured
        merge_launches=False,  # so that a fault is that of one kernel
    )
    try:
        (output,) = session.run(inputs).values()
    except DeviceError as error:
        return replace(result, problem=str(error), is_fault=True)
    except NetconvError:
        if (limit := _lowest_limit(session)) is None:
            raise
        return replace(result, largest_group=limit)
    comparison = compare("y", output, expected, _TOLERANCES[result.precision])
    return replace(result, max_error=comparison.max_error, problem=comparison.problem)


def _lowest_limit(session: Session) -> int | None:
    """The smallest work-group limit that has made the session compile again, if any has."""
    with inspecting(session) as inspector:
        failures = itertools.chain.from_iterable(inspector.selector.failures.values())
        return min((failure.largest_group for failure in failures if failure.largest_group), default=None)


def _prepare(case: KernelCase) -> tuple[Model, dict[str, Array], Array]:
    """Returns a case's model, its inputs and its expected output.

    A layer before the body and one after it put the body in the middle of a network, where tensors can be half.
    """
    random = np.random.default_rng(0)
    is_image = len(case.shape) == 4
    width = case.shape[1 if is_image else -1]
    proto, reference = (
        onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17, "netconv": 1]> check (float{list(case.shape)} x) => (z) {{ '
            f"[first] a = {'Conv' if is_image else 'MatMul'}(x, mixing) {body} [last] z = Neg(y) }}"
        )
        for body in (case.body, case.reference or case.body)
    )
    mixing = (width, width, 1, 1) if is_image else (width, width)
    for name, value in {"mixing": mixing, **case.weights}.items():
        if isinstance(value, tuple):
            value = random.normal(0, np.prod(value[1:]) ** -0.5, value).astype(np.float32)
        for graph in (proto.graph, reference.graph):
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    inputs = {"x": random.standard_normal(case.shape, np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, Path(folder, "check.onnx"))
        model = convert(Path(folder, "check.onnx"), disable_fusing=["first", "last"])
        (expected,) = onnxruntime_runner(reference, Path(folder), optimize=False)(inputs)
    return model, inputs, expected


def _kernels(model: Model, case: KernelCase, target: Target, precision: Precision) -> list[str]:
    """The best tile of each variant, and the best that takes more launches, such as one with split-K.

    In float32, a case that `tries_every_tile` adds each size of patch and, on a GPU, of block.
    """
    every_tile = case.tries_every_tile and precision == "fp32"
    segment = partition_model(model, LOWERINGS).parts[0]
    assert isinstance(segment, Segment)
    x = BoundTensor("x", FLOAT32, case.shape, Origin.DATA)
    binding = Binder(model, LOWERINGS).bind_segment(segment, [x], lambda name: None)
    best: dict[object, str] = {}
    half = half_tensors(model, ()) if precision == "fp16" else ()
    layers = lower_segment(model, binding, lambda pair, names: None, half).layers
    for problem in (problem for layer in layers if "tested" in layer.names for problem in layer.problems):
        for candidate in reversed(candidates(problem, target)):
            name, tile = candidate.variant.name, candidate.tile
            best[name, len(candidate.launches(problem, target))] = candidate.name
            if every_tile and "winograd" in name:
                best[name, tile[:1]] = candidate.name
            elif every_tile:
                best[name, tile[:-1] if target.family == "gpu" else ()] = candidate.name
    return sorted(set(best.values()))
