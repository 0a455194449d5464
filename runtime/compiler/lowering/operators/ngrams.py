"""TfIdfVectorizer on integers: each n-gram of the pool is compared with each place in the text."""

import functools
import itertools

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.types import BOOL, FLOAT32, INT32, INT64
from netconv.kernels.core.formula import Output, literal, term
from netconv.kernels.core.problems import Scatter
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import apply
from netconv.runtime.compiler.lowering.operators.reductions import reduced


def _vectorize(builder: Builder, step: Step) -> None:
    attrs = step.attrs
    features = step.result.shape[-1]
    x = builder.view(step.inputs[0])
    x = x.unsqueeze(x.rank - 1)
    pool = np.array(attrs.get("pool_int64s", ()), INT64)
    targets, weights = np.array(attrs["ngram_indexes"], INT32), np.array(attrs.get("weights", ()), FLOAT32)
    if attrs["mode"] not in ("IDF", "TF", "TFIDF") or weights.size not in (0, features) or targets.min(initial=0) < 0:
        raise step.operation.error("its mode, weights or ngram_indexes are not as ONNX defines them.")
    counts = builder.scratch(literal(0), step.result.shape, range(len(step.result.shape)))
    first = 0
    for length, (start, end) in enumerate(itertools.pairwise([*attrs["ngram_counts"], pool.size]), 1):
        if (
            (end - start) % length
            or not 0 <= start <= end <= pool.size
            or first + (end - start) // length > targets.size
        ):
            raise ShapeError("its pool does not fit its ngram_counts and ngram_indexes")
        grams = pool[start:end].reshape(-1, length)
        offsets = View.constant(targets[first : first + len(grams)])
        first += len(grams)
        if not len(grams) or not attrs["min_gram_length"] <= length <= attrs["max_gram_length"]:
            continue
        most_skipped = min(attrs["max_skip_count"], x.shape[-1]) if length > 1 else 0
        for gap in range(1, 2 + most_skipped):
            if (places := x.shape[-1] - (length - 1) * gap) > 0:
                pairs = ((x.slice(-1, n * gap, places), View.constant(grams[:, [n]])) for n in range(length))
                is_match = functools.reduce(
                    lambda a, b: apply("And", a, b), (apply("Equal", *p, dtype=BOOL) for p in pairs)
                )
                matches = builder.scratch(term("{0}", is_match), (*x.shape[:-2], len(grams), places))
                found = reduced(builder, matches, [x.rank - 1], "sum").at(-1, 0)
                start_of_row = counts.slice(-1, 0, 1).broadcast(found.shape)
                builder.emit(Scatter(Output(start_of_row), found, offsets.broadcast(found.shape), 1, "{0} + {1}"))
    factor = View.constant(weights) if weights.size and attrs["mode"] != "TF" else literal(1)
    builder.store(
        step.result, term("min({0}, REAL(1.0)) * {1}" if attrs["mode"] == "IDF" else "{0} * {1}", counts, factor)
    )


LOWERINGS: dict[str, Lowering] = {"TfIdfVectorizer": _vectorize}
