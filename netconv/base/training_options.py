"""The options of a training step, which the step itself and its PyTorch reference both follow."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

LossName = Literal["cross-entropy", "binary-cross-entropy", "binary-cross-entropy-with-logits", "mse"]
OptimizerName = Literal["sgd", "adam", "adamw", "rmsprop", "none"]
# A single name stands for a list of one.
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Rate = Annotated[float, Field(ge=0, le=3e38, allow_inf_nan=False)]  # it must fit float32
_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainingOptions(BaseModel):
    """What to train, and how. Each field is named like its flag."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    train: bool = False
    loss: LossName = "cross-entropy"
    ignore_index: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -100
    class_axis: int | None = None
    soft_labels: bool = False
    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0
    optimizer: OptimizerName = "sgd"
    lr: _Rate | None = None
    momentum: _Rate = 0.0
    betas: Annotated[list[_Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: _Rate = 1e-8
    weight_decay: _Rate | None = None
    freeze: Names = []
    unfreeze: Names = []

    @property
    def axis_of_classes(self) -> int:
        return 1 if self.class_axis is None else self.class_axis

    @property
    def decay(self) -> float:
        """The weight decay. Only AdamW has one by default."""
        if self.weight_decay is None:
            return 0.01 if self.optimizer == "adamw" else 0.0
        return self.weight_decay
