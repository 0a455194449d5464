import numpy as np
import onnx
import pytest

from tests.support.graphs import make_model
from tests.support.quantized_models import quantize_static

# A stem, a pool, a residual block, a gated depthwise branch, a concat and a classifier.
_NETWORK = """
    stem = Conv<pads=[1,1,1,1]>(x, w0, b0) stem_relu = Relu(stem)
    pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(stem_relu)
    dense = Conv<pads=[1,1,1,1]>(pool, w1, b0) sum = Add(dense, pool) block = Relu(sum)
    depthwise = Conv<pads=[1,1,1,1], group=16>(block, w2) gate = Sigmoid(depthwise) silu = Mul(depthwise, gate)
    pointwise = Conv(block, w3) leaky = LeakyRelu<alpha=0.1>(pointwise)
    concat = Concat<axis=1>(silu, leaky) mix = Conv(concat, w4) average = AveragePool<kernel_shape=[2,2]>(mix)
    mean = GlobalAveragePool(average) flat = Flatten(mean) y = Gemm<transB=1>(flat, w5, b5)
"""


def images(seed, batch=2):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 3, 24, 24), np.float32)}


@pytest.fixture(scope="session")
def small_network(tmp_path_factory):
    """Gives the file of a small network in float, or in a form that ONNX Runtime's quantizer writes."""
    folder, random = tmp_path_factory.mktemp("quantized"), np.random.default_rng(0)
    shapes = (16, 3, 3, 3), (16, 16, 3, 3), (16, 1, 3, 3), (8, 16, 1, 1), (64, 24, 1, 1), (40, 64)
    weights = {f"w{n}": np.float32(random.normal(0, np.prod(s[1:]) ** -0.5, s)) for n, s in enumerate(shapes)}
    model = make_model("(float[batch,3,24,24] x) => (float[batch,40] y)", _NETWORK, b0=(16,), b5=(40,), **weights)
    onnx.save(model, source := folder / "float.onnx")

    def path(form=None, signed=True, per_channel=True, reduce_range=False):
        file = folder / f"{form}-{signed}-{per_channel}-{reduce_range}.onnx" if form else source
        if not file.exists():
            quantize_static(source, file, [images(0, 8)], form, signed, per_channel, reduce_range=reduce_range)
        return file

    return path
