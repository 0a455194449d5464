"""Every pass, in the order that they run."""

from netconv.passes.concat_in_place import CONCAT_IN_PLACE
from netconv.passes.fold_bn import FOLD_BN
from netconv.passes.fold_constants import FOLD_CONSTANTS
from netconv.passes.fold_pad import FOLD_PAD
from netconv.passes.fuse_activation import FUSE_ACTIVATION
from netconv.passes.fuse_residual import FUSE_RESIDUAL
from netconv.passes.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.simplify import SIMPLIFY

PASSES = (FOLD_CONSTANTS, SIMPLIFY, FOLD_PAD, FOLD_BN, RELU6_TO_RELU, FUSE_ACTIVATION, FUSE_RESIDUAL, CONCAT_IN_PLACE)
