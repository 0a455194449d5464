"""The options of a training step, which the step itself and its PyTorch reference both follow."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

LossName = Literal["cross-entropy", "mse"]
OptimizerName = Literal["sgd", "adam", "rmsprop", "none"]
# A single name stands for a list of one.
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TrainingOptions(BaseModel):
    """What to train, and how. Each field is named like its flag."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    train: bool = False
    loss: LossName = "cross-entropy"
    optimizer: OptimizerName = "sgd"
    lr: _Rate | None = None
    momentum: _Rate = 0.0
    weight_decay: _Rate = 0.0
    freeze: Names = []
    unfreeze: Names = []
