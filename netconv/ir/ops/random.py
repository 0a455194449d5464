"""Random operators. No pass folds or merges them."""

from netconv.ir.ops.record import Kind, Operator

_NAMES = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

OPERATORS = [Operator(name, Kind.RANDOM) for name in _NAMES]
