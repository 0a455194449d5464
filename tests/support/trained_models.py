"""Networks for the tests of training, as factories that give the same weights each time."""

import functools

import onnx
import torch
import torchvision
from torch import nn
from torch.nn import functional

from examples.vovnet import build_vovnet
from tests.support.public_models import cached
from tests.support.torch_models import SmallNetwork, export

FIVE = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")


class Transformer(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.words, self.places = nn.Embedding(50, width), nn.Parameter(torch.randn(12, width))
        layer = nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(width, 5)
        for weight in self.encoder.parameters():  # its layers start as copies of each other
            weight.data += 0.05 * torch.randn_like(weight)

    def forward(self, x):
        return self.head(self.encoder(self.words(x) + self.places[: x.shape[1]])[:, 0])


def transformer():
    torch.manual_seed(0)
    return Transformer().eval()


def network():
    torch.manual_seed(0)
    module = SmallNetwork().eval()
    module.head[2] = nn.Identity()  # no two engines share Dropout's draws
    return module


def _classifier(name):
    torch.manual_seed(0)
    return torchvision.models.get_model(name)


alexnet, resnet18, resnet50, vgg16, mobilenet_v2 = (functools.partial(_classifier, name) for name in FIVE)


_LAYERS = {
    "Conv": lambda options, x, w: functional.conv2d(x, w, None, options["strides"], options["pads"][:2]),
    "BatchNormalization": lambda options, x, scale, bias, *_: functional.batch_norm(x, None, None, scale, bias, True),
    "Relu": lambda options, x: x.relu(),
    "Concat": lambda options, *parts: torch.cat(parts, 1),
    "MaxPool": lambda options, x: functional.max_pool2d(x, 3, 2, 1),
    "GlobalAveragePool": lambda options, x: x.mean((2, 3)),
    "Flatten": lambda options, x: x,
    "Gemm": lambda options, *operands: functional.linear(*operands),
}


class _VoVNet(nn.Module):
    """The example's network, from its ONNX nodes, since it has no module of its own."""

    def __init__(self):
        super().__init__()
        self.graph = build_vovnet(size=64, classes=10).graph
        self.arrays = {
            tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in self.graph.initializer
        }
        statistics = {
            name for node in self.graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]
        }
        for name in self.arrays.keys() - statistics:
            self.register_parameter(name.replace(".", "_"), nn.Parameter(self.arrays[name]))

    def forward(self, x):
        values = {name: getattr(self, name.replace(".", "_"), None) for name in self.arrays} | {
            self.graph.input[0].name: x
        }
        for node in self.graph.node:
            options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            values[node.output[0]] = _LAYERS[node.op_type](options, *map(values.get, node.input))
        return values[self.graph.output[0].name]


vovnet = _VoVNet


def trainable_path(name):
    """Exported in training mode, with Dropout."""
    if name == "vovnet":
        return cached("vovnet_small", lambda path: onnx.save(build_vovnet(size=64, classes=10), path))
    example, mode = torch.randn(2, 3, 224, 224), torch.onnx.TrainingMode.TRAINING
    return cached(f"{name}_training", lambda path: export(_classifier(name), example, path, training=mode))


def exported(factory, path):
    example = torch.randint(50, (4, 9)) if factory is transformer else torch.randn(4, 3, 10, 10)
    return export(factory(), example, path)
