"""The flags that make `convert`, `bench` and `validate` take the training step."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.cli.flag_groups import FlagGroup

if TYPE_CHECKING:
    from netconv.workflows.conversion.options import ConvertOptions


class LossChoice(StrEnum):
    cross_entropy = "cross-entropy"
    mse = "mse"


class OptimizerChoice(StrEnum):
    sgd = "sgd"
    adam = "adam"
    rmsprop = "rmsprop"
    none = "none"


def _training(
    train: Annotated[bool, typer.Option("--train", help="The training step: forward, backward and update.")] = False,
    loss: Annotated[LossChoice | None, typer.Option(help="With --train. Default: cross-entropy.")] = None,
    optimizer: Annotated[OptimizerChoice | None, typer.Option(help="With --train. Default: sgd.")] = None,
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
) -> "ConvertOptions":
    from netconv.workflows.conversion.workflow import training_options

    loss_name = loss.value if loss else None
    optimizer_name = optimizer.value if optimizer else None
    return training_options(train, loss_name, optimizer_name, lr, momentum, weight_decay, freeze, unfreeze)


TrainingFlags = Annotated["ConvertOptions", FlagGroup.of(_training)]
