"""Random operators. A draw depends on the run's key, the layer and the element's position, and on no other draw."""

import zlib

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.types import BOOL, INT32
from netconv.kernels.core.formula import Expression, Opcode, Output, Scalar, argument, literal, term, times
from netconv.kernels.core.problems import Scan
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import cast
from netconv.runtime.compiler.lowering.operators.indexing import take
from netconv.runtime.compiler.lowering.operators.reductions import reduced


def _fractions(step: Step) -> tuple[Expression, Expression]:
    """Draws two independent numbers in [0, 1). Layers with the same `seed` draw the same, as in other engines."""
    stream = zlib.crc32(repr(step.attrs.get("seed", step.operation.name)).encode()) >> 1
    arguments: list[Expression] = [*map(argument, step.key), View.counter(step.result.shape), argument(stream)]
    bits = term("random_bits({0}, {1}, {2}, {3})", *arguments, dtype=np.dtype(np.uint64), opcode=Opcode.RANDOM_BITS)
    return Scalar("(uint)({0} >> 40) * REAL(0x1p-24)", (bits,)), Scalar("((uint){0} >> 8) * REAL(0x1p-24)", (bits,))


def _uniform(builder: Builder, step: Step) -> None:
    low, high = literal(step.attrs["low"]), literal(step.attrs["high"])
    builder.store(step.result, term("{1} + {0} * ({2} - {1})", _fractions(step)[0], low, high))


def _normal(builder: Builder, step: Step) -> None:
    """Draws normal values by the Box-Muller method."""
    standard = term("sqrt(-REAL(2.0) * log(REAL(1.0) - {0})) * cospi(REAL(2.0) * {1})", *_fractions(step))
    builder.store(
        step.result, term("{1} + {0} * {2}", standard, literal(step.attrs["mean"]), literal(step.attrs["scale"]))
    )


def _bernoulli(builder: Builder, step: Step) -> None:
    is_one = term("{0} < {1}", _fractions(step)[0], builder.view(step.inputs[0]), dtype=BOOL)
    builder.store(step.result, cast(is_one, step.result.dtype))


def _multinomial(builder: Builder, step: Step) -> None:
    """Bisects the running sum of the weights, whose logarithms the input gives."""
    x = builder.view(step.inputs[0])
    if not (classes := x.shape[1]):
        raise ShapeError("it has no classes to draw from")
    weights = builder.scratch(term("exp({0} - {1})", x, reduced(builder, x, [1], "max")), x.shape, (0, 1))
    sums = View.empty(x.shape, weights.dtype)
    builder.emit(Scan(Output(sums), weights, "sum", exclusive=False))
    wanted = times(_fractions(step)[0], sums.slice(1, classes - 1, 1))
    chosen: Expression = literal(0, INT32)
    for bit in reversed(range(int(classes - 1).bit_length())):
        further = term(f"min({{0}} + {1 << bit}, {{1}})", chosen, argument(classes - 1), dtype=INT32)
        before = take(sums, 1, term("{0} - 1", further, dtype=INT32))
        chosen = term("{0} <= {1} ? {2} : {3}", before, wanted, further, chosen, dtype=INT32)
    builder.store(step.result, chosen)


LOWERINGS: dict[str, Lowering] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
}
