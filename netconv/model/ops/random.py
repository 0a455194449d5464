"""Random operators. No pass folds or merges them."""

from netconv.model.ops.record import Kind, Operator

_NAMES = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

OPERATORS = [Operator(name, Kind.RANDOM) for name in _NAMES]
