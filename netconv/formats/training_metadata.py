"""The metadata in which a model that is opened for training keeps what its file says about training."""

import json
from collections.abc import Mapping
from typing import Any

# The keys. Each value is JSON.
FIXED_WEIGHTS = "netconv.fixed_weights"  # the constants that are not trained
PARAMETERS = "netconv.parameters"  # the constants that are, if the file tells them from the others
TRAINED_WEIGHTS = "netconv.trained_weights"  # the same with running statistics, if netconv has read them from PyTorch
COPIES = "netconv.copies"  # the results of Identity layers that stand for separate weights with equal values
DETACHED = "netconv.detached"  # the results of Identity layers that pass no gradient back
PADDING_ROWS = "netconv.padding_rows"  # by the names of embedding tables
UNTRAINABLE = "netconv.untrainable"  # what the source does in training, and netconv cannot follow
TRAINING_ONLY = "netconv.training_only"  # why the model cannot stand for its module in eval() mode
TRAINING_METADATA = (
    FIXED_WEIGHTS,
    PARAMETERS,
    TRAINED_WEIGHTS,
    COPIES,
    DETACHED,
    PADDING_ROWS,
    UNTRAINABLE,
    TRAINING_ONLY,
)


def recorded(metadata: Mapping[str, str], key: str) -> Any:
    """Reads one entry of the training metadata. It is empty if the model has none."""
    return json.loads(metadata.get(key, "{}"))
