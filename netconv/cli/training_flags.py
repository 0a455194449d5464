"""The flags that make `convert`, `bench` and `validate` take the training step."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.cli.flag_groups import FlagGroup

if TYPE_CHECKING:
    from netconv.workflows.conversion.options import ConvertOptions


class LossChoice(StrEnum):
    cross_entropy = "cross-entropy"
    binary_cross_entropy = "binary-cross-entropy"
    binary_cross_entropy_with_logits = "binary-cross-entropy-with-logits"
    mse = "mse"


class OptimizerChoice(StrEnum):
    sgd = "sgd"
    adam = "adam"
    adamw = "adamw"
    rmsprop = "rmsprop"
    none = "none"


def _training(
    train: Annotated[bool, typer.Option("--train", help="The training step: forward, backward and update.")] = False,
    loss: Annotated[
        LossChoice | None,
        typer.Option(metavar="NAME", help=f"With --train: {', '.join(LossChoice)}. Default: the first."),
    ] = None,
    ignore_index: Annotated[
        int | None, typer.Option(help="With --train: the label that cross-entropy leaves out. Default: -100.")
    ] = None,
    class_axis: Annotated[
        int | None, typer.Option(help="With --train: the output's axis of classes, -1 for the last. Default: 1.")
    ] = None,
    soft_labels: Annotated[
        bool, typer.Option("--soft-labels", help="With --train: the labels are the classes' probabilities.")
    ] = False,
    label_smoothing: Annotated[float | None, typer.Option(help="With --train, for cross-entropy. Default: 0.")] = None,
    optimizer: Annotated[OptimizerChoice | None, typer.Option(help="With --train. Default: sgd.")] = None,
    lr: Annotated[float | None, typer.Option(help="With --train: the learning rate. Default: PyTorch's.")] = None,
    momentum: Annotated[float | None, typer.Option(help="With --train, for sgd and rmsprop.")] = None,
    betas: Annotated[
        str | None, typer.Option(metavar="B1,B2", help="With --train, for adam and adamw. Default: 0.9,0.999.")
    ] = None,
    eps: Annotated[float | None, typer.Option(help="With --train, for adam, adamw and rmsprop. Default: 1e-8.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="With --train. Default: 0.01 for adamw, else 0.")] = None,
    freeze: Annotated[
        list[str] | None, typer.Option(metavar="LAYERS", help="With --train: layers whose weights stay as they are.")
    ] = None,
    unfreeze: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYERS", help="With --train: layers to train although their weights look fixed."),
    ] = None,
) -> "ConvertOptions":
    from netconv.workflows.conversion.workflow import training_options

    return training_options(
        train=train,
        loss=loss and loss.value,
        ignore_index=ignore_index,
        class_axis=class_axis,
        soft_labels=soft_labels or None,
        label_smoothing=label_smoothing,
        optimizer=optimizer and optimizer.value,
        lr=lr,
        momentum=momentum,
        betas=betas and betas.split(","),
        eps=eps,
        weight_decay=weight_decay,
        freeze=freeze,
        unfreeze=unfreeze,
    )


TrainingFlags = Annotated["ConvertOptions", FlagGroup.of(_training)]
