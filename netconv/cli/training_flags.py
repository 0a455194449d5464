"""The flags that make `convert`, `bench` and `validate` take the training step."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from netconv.cli.flag_groups import FlagGroup


class Loss(StrEnum):
    cross_entropy = "cross-entropy"
    mse = "mse"


class Optimizer(StrEnum):
    sgd = "sgd"
    adam = "adam"
    rmsprop = "rmsprop"
    none = "none"


def _given(
    train: Annotated[bool, typer.Option("--train", help="The training step: forward, backward and update.")] = False,
    loss: Annotated[Loss | None, typer.Option(help="With --train. Default: cross-entropy.")] = None,
    optimizer: Annotated[Optimizer | None, typer.Option(help="With --train. Default: sgd.")] = None,
    lr: Annotated[float | None, typer.Option(help="With --train: the learning rate. Default: PyTorch's.")] = None,
    momentum: Annotated[float | None, typer.Option(help="With --train, for sgd and rmsprop.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="With --train.")] = None,
    freeze: Annotated[
        list[str] | None, typer.Option(metavar="LAYERS", help="With --train: layers whose weights stay as they are.")
    ] = None,
    unfreeze: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYERS", help="With --train: layers to train although their weights look fixed."),
    ] = None,
) -> dict[str, Any]:
    """By the names of `ConvertOptions`, and empty without any of them."""
    flags: dict[str, Any] = {"loss": loss and loss.value, "optimizer": optimizer and optimizer.value, "lr": lr}
    flags |= {"momentum": momentum, "weight_decay": weight_decay, "train": train or None}
    flags |= {"freeze": freeze, "unfreeze": unfreeze}
    return {name: value for name, value in flags.items() if value is not None}


TrainingFlags = Annotated[dict[str, Any], FlagGroup.of(_given)]
