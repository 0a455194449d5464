"""Builds a MobileNet-style network in which only 2 of 35 ReLU6 layers ever see a value above 6.

python examples/relu6.py relu6.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx

BLOCKS = 17
CLIPPING = ("block3_expand_ReLU6", "block11_depthwise_ReLU6")


def build_mobilenet() -> onnx.ModelProto:
    random, nodes = np.random.default_rng(0), []
    weights = {"zero": np.float32(0), "six": np.float32(6)}

    def layer(op: str, name: str, *inputs: str, **attributes: object) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def conv_bn(x: str, name: str, shape: tuple[int, ...], gain: float, **attributes: object) -> str:
        weights[f"{name}.weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        statistics = {"scale": gain, "bias": gain / 4, "mean": 0.05, "variance": 1}
        weights.update(
            {f"{name}.{key}": value * random.uniform(0.8, 1.2, shape[0]) for key, value in statistics.items()}
        )
        x = layer("Conv", f"{name}_Conv", x, f"{name}.weight", pads=[shape[-1] // 2] * 4, **attributes)
        return layer("BatchNormalization", f"{name}_BN", x, *(f"{name}.{key}" for key in statistics))

    def unit(x: str, name: str, shape: tuple[int, ...], gain: float, **attributes: object) -> str:
        gain = 10 if f"{name}_ReLU6" in CLIPPING else gain
        return layer("Clip", f"{name}_ReLU6", conv_bn(x, name, shape, gain, **attributes), "zero", "six")

    x = unit("image", "stem", (16, 3, 3, 3), 0.5, strides=[2, 2])
    for name in (f"block{number}" for number in range(BLOCKS)):
        wide = unit(x, f"{name}_expand", (48, 16, 1, 1), 0.4)
        wide = unit(wide, f"{name}_depthwise", (48, 1, 3, 3), 0.15, group=48)
        x = layer("Add", f"{name}_Add", x, conv_bn(wide, f"{name}_project", (16, 48, 1, 1), 0.2))
    nodes[-1].output[0] = "features"
    graph = onnx.helper.make_graph(
        nodes,
        "relu6",
        [onnx.helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 64, 64])],
        [onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["batch", 16, 32, 32])],
        [onnx.numpy_helper.from_array(np.asarray(values, np.float32), name) for name, values in weights.items()],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(build_mobilenet(), path)
    print(f"Wrote {path}.")
