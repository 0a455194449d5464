"""Builds a VoVNet as an ONNX file, with seeded weights. Needs neither PyTorch nor a download.

Each stage is a one-shot aggregation (OSA): a chain of conv-BN-ReLU layers whose input and outputs
are concatenated once, and projected by a 1x1 convolution. The sizes are VoVNet-27-slim's.

    python examples/vovnet.py vovnet.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx

STEM = ((64, 2), (64, 1), (128, 2))  # channels, stride
STAGES = ((64, 128), (80, 256), (96, 384), (112, 512))  # channels in the chain, and after the projection
CHAIN_LENGTH = 5


class Network:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels = {"data": 3}
        self.random = np.random.default_rng(0)

    def weight(self, name: str, values: np.ndarray) -> str:
        self.weights.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def layer(self, op: str, name: str, inputs: list[str], channels: int, **attributes: object) -> str:
        output = f"{name}_out"
        self.nodes.append(onnx.helper.make_node(op, inputs, [output], name, **attributes))
        self.channels[output] = channels
        return output

    def conv_bn_relu(self, x: str, conv: str, channels: int, size: int = 3, stride: int = 1) -> str:
        prefix, shape = conv.removesuffix("_Conv"), (channels, self.channels[x], size, size)
        filters = self.weight(f"{conv}.weight", self.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape))
        x = self.layer("Conv", conv, [x, filters], channels, pads=[size // 2] * 4, strides=[stride] * 2)
        ranges = {"weight": (0.7, 1.3), "bias": (-0.3, 0.3), "mean": (-0.3, 0.3), "variance": (0.7, 1.3)}
        statistics = [
            self.weight(f"{prefix}_BN.{name}", self.random.uniform(*span, channels)) for name, span in ranges.items()
        ]
        x = self.layer("BatchNormalization", f"{prefix}_BN", [x, *statistics], channels)
        return self.layer("Relu", f"{prefix}_Relu", [x], channels)

    def aggregation(self, x: str, name: str, chain_channels: int, channels: int) -> str:
        features = [x]
        for index in range(CHAIN_LENGTH):
            features.append(self.conv_bn_relu(features[-1], f"{name}-{index}_Conv", chain_channels))
        x = self.layer("Concat", f"{name}_Concat", features, sum(map(self.channels.__getitem__, features)), axis=1)
        return self.conv_bn_relu(x, f"{name}_Projection", channels, size=1)


def build_vovnet(size: int = 224, classes: int = 1000) -> onnx.ModelProto:
    net, x = Network(), "data"
    for index, (channels, stride) in enumerate(STEM):
        x = net.conv_bn_relu(x, f"Stem-{index}_Conv", channels, stride=stride)
    for number, widths in enumerate(STAGES, 1):
        name = f"OSA_{number}0"
        if number > 1:
            x = net.layer(
                "MaxPool", f"{name}_Pool", [x], net.channels[x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
            )
        x = net.aggregation(x, name, *widths)
    features = net.channels[x]
    x = net.layer("GlobalAveragePool", "Head_Pool", [x], features)
    x = net.layer("Flatten", "Head_Flatten", [x], features)
    weight = net.weight("Head_Linear.weight", net.random.normal(0, features**-0.5, (classes, features)))
    bias = net.weight("Head_Linear.bias", net.random.normal(0, 0.1, classes))
    net.nodes.append(onnx.helper.make_node("Gemm", [x, weight, bias], ["logits"], "Head_Linear", transB=1))
    data = onnx.helper.make_tensor_value_info("data", onnx.TensorProto.FLOAT, ["batch", 3, size, size])
    logits = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", classes])
    graph = onnx.helper.make_graph(net.nodes, "vovnet", [data], [logits], net.weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(build_vovnet(), path)
    print(f"Wrote {path}.")
