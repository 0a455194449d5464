"""Small networks for the tests of training, as factories that give the same weights each time."""

import torch
from torch import nn

from tests.support.torch_models import SmallNetwork, export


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


def exported(factory, path):
    example = torch.randint(50, (4, 9)) if factory is transformer else torch.randn(4, 3, 10, 10)
    return export(factory(), example, path)
