"""Every pass, in the order that they run."""

import re
from functools import cache
from importlib.metadata import entry_points

from netconv.base.errors import NetconvError
from netconv.ir.records import Decision
from netconv.passes.base import Pass, Stage
from netconv.passes.clean.fold_constants import FOLD_CONSTANTS
from netconv.passes.clean.fold_shapes import FOLD_SHAPES
from netconv.passes.clean.inline_if import INLINE_IF
from netconv.passes.clean.narrow_float64 import NARROW_FLOAT64
from netconv.passes.clean.simplify import SIMPLIFY
from netconv.passes.clean.widen_float16 import WIDEN_FLOAT16
from netconv.passes.expand.expand_microsoft import EXPAND_MICROSOFT
from netconv.passes.fold.deconv_to_conv import DECONV_TO_CONV
from netconv.passes.fold.fold_bn import FOLD_BN
from netconv.passes.fold.fold_pad import FOLD_PAD
from netconv.passes.fold.keep_quantized import KEEP_QUANTIZED
from netconv.passes.fold.merge_branches import MERGE_BRANCHES
from netconv.passes.fold.merge_separable import MERGE_SEPARABLE
from netconv.passes.fold.move_before_concat import MOVE_BEFORE_CONCAT
from netconv.passes.fold.recognize import RECOGNIZE
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.fold.split_dequantize import SPLIT_DEQUANTIZE
from netconv.passes.fold.tie_weights import TIE_WEIGHTS
from netconv.passes.fuse.concat_in_place import CONCAT_IN_PLACE
from netconv.passes.fuse.fuse_activation import FUSE_ACTIVATION
from netconv.passes.fuse.fuse_attention import FUSE_ATTENTION
from netconv.passes.fuse.fuse_dequantize import FUSE_DEQUANTIZE
from netconv.passes.fuse.fuse_elementwise import FUSE_ELEMENTWISE
from netconv.passes.fuse.fuse_excitation import FUSE_EXCITATION
from netconv.passes.fuse.fuse_expansion import FUSE_EXPANSION
from netconv.passes.fuse.fuse_pool import FUSE_POOL
from netconv.passes.fuse.fuse_quantize import FUSE_QUANTIZE
from netconv.passes.fuse.fuse_residual import FUSE_RESIDUAL
from netconv.passes.fuse.fuse_rms_norm import FUSE_RMS_NORM
from netconv.passes.fuse.fuse_rotary import FUSE_ROTARY
from netconv.passes.fuse.fuse_separable import FUSE_SEPARABLE
from netconv.passes.quantize.fold_quantize import FOLD_QUANTIZE
from netconv.passes.quantize.half_weights import HALF_WEIGHTS, RESTORE_HALF
from netconv.passes.quantize.quantize import KEEP_FLOAT, QUANTIZE
from netconv.passes.quantize.quantize_early import QUANTIZE_EARLY
from netconv.passes.quantize.quantize_weights import QUANTIZE_WEIGHTS
from netconv.passes.quantize.share_quantized import SHARE_QUANTIZED

_NAME = re.compile(r"[\w.-]+")
_OWN = (
    WIDEN_FLOAT16,
    FOLD_CONSTANTS,
    INLINE_IF,
    SIMPLIFY,
    FOLD_SHAPES,
    EXPAND_MICROSOFT,
    NARROW_FLOAT64,
    FOLD_PAD,
    RECOGNIZE,
    DECONV_TO_CONV,
    FOLD_BN,
    MERGE_BRANCHES,
    TIE_WEIGHTS,
    MERGE_SEPARABLE,
    RELU6_TO_RELU,
    MOVE_BEFORE_CONCAT,
    KEEP_FLOAT,
    QUANTIZE,
    QUANTIZE_WEIGHTS,
    SHARE_QUANTIZED,
    QUANTIZE_EARLY,
    FOLD_QUANTIZE,
    SPLIT_DEQUANTIZE,
    KEEP_QUANTIZED,
    RESTORE_HALF,
    HALF_WEIGHTS,
    FUSE_RMS_NORM,
    FUSE_ROTARY,
    FUSE_ATTENTION,
    FUSE_ACTIVATION,
    FUSE_RESIDUAL,
    FUSE_ELEMENTWISE,
    FUSE_QUANTIZE,
    FUSE_EXPANSION,
    FUSE_SEPARABLE,
    FUSE_EXCITATION,
    FUSE_POOL,
    FUSE_DEQUANTIZE,
    CONCAT_IN_PLACE,
)


@cache
def all_passes() -> tuple[Pass, ...]:
    """Lists every pass. Those of other packages come after netconv's own in their stage, in order of name."""
    passes = {rule.name: rule for rule in _OWN}
    for entry in sorted(entry_points(group="netconv.passes"), key=lambda point: point.name):
        whose = f"The pass {entry.value} of the package {entry.dist.name if entry.dist else entry.name}"
        try:
            added = entry.load()
        except Exception as error:  # its code runs here
            raise NetconvError(f"{whose} cannot be loaded: {error}. Fix or uninstall it.") from error
        if not isinstance(added, Pass) or added.name in passes or not _NAME.fullmatch(added.name):
            raise NetconvError(f"{whose} must be a netconv.passes.Pass with a name of its own, such as my-pass.")
        if added.stage not in (Stage.CLEAN, Stage.FOLD):
            raise NetconvError(f"{whose} must be of the stage CLEAN or FOLD. The later ones are netconv's own.")
        passes[added.name] = added
    return tuple(sorted(passes.values(), key=lambda rule: rule.stage.value))


def marking_passes() -> list[Pass]:
    """Lists the passes that only group and place layers, and leave the graph as it is."""
    return [rule for rule in _OWN if rule.stage in (Stage.PATTERN, Stage.FUSE, Stage.FEED, Stage.PLACE)]


def changes_graph(decision: Decision) -> bool:
    return all(rule.name != decision.pass_name for rule in marking_passes())
