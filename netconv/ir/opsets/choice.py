"""Chooses the opset that an ONNX file is written in."""

import logging
from collections.abc import Callable
from typing import Literal

import onnx

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.operation import own_opset, split_op
from netconv.ir.schemas import OLDEST_OPSET, OLDEST_WRITTEN_OPSET, schema_of

log = logging.getLogger(__name__)


def required_opset(model: Model, will_go: Callable[[str], object] = lambda op: False) -> int | None:
    """Returns the opset of the layers that could not be upgraded, if any stay. `will_go` tells those that do not."""
    own = [
        opset for operation in model.operations() if (opset := own_opset(operation.op)) and not will_go(operation.op)
    ]
    return max(*own, OLDEST_WRITTEN_OPSET) if own else None


def choose_opset(model: Model, wanted: int | Literal["source"] | None) -> None:
    newest = onnx.defs.onnx_opset_version()
    if wanted == "source":
        wanted = max(model.source_opset or OLDEST_OPSET, OLDEST_WRITTEN_OPSET)
        if wanted != (model.source_opset or wanted):
            log.warning(f"The source's opset {model.source_opset} is older than netconv writes, so it uses {wanted}.")
    if wanted is not None and not OLDEST_WRITTEN_OPSET <= wanted <= newest:
        raise NetconvError(f"--opset takes `source` or a number from {OLDEST_WRITTEN_OPSET} to {newest}, not {wanted}.")
    model.target_opset = wanted or required_opset(model)


def check_own_opsets(model: Model, opset: int) -> None:
    """Refuses an opset in which the operator of a layer that could not be upgraded has another meaning."""
    for operation in model.operations():
        if own := own_opset(operation.op):
            then, now = (schema_of(split_op(operation.op)[1], version) for version in (own, opset))
            if opset != own and not (then and now and then.since_version == now.since_version):
                raise operation.error(f"it cannot be moved from opset {own} to {opset}. Leave out --opset.")
