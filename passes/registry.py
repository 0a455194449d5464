"""Every pass, in the order that they run."""

from netconv.passes.concat_in_place import CONCAT_IN_PLACE
from netconv.passes.deconv_to_conv import DECONV_TO_CONV
from netconv.passes.fold_bn import FOLD_BN
from netconv.passes.fold_constants import FOLD_CONSTANTS
from netconv.passes.fold_pad import FOLD_PAD
from netconv.passes.fuse_activation import FUSE_ACTIVATION
from netconv.passes.fuse_elementwise import FUSE_ELEMENTWISE
from netconv.passes.fuse_pool import FUSE_POOL
from netconv.passes.fuse_residual import FUSE_RESIDUAL
from netconv.passes.fuse_separable import FUSE_SEPARABLE
from netconv.passes.merge_separable import MERGE_SEPARABLE
from netconv.passes.recognize import RECOGNIZE
from netconv.passes.relu6_to_relu import RELU6_TO_RELU
from netconv.passes.simplify import SIMPLIFY

PASSES = (
    FOLD_CONSTANTS,
    SIMPLIFY,
    FOLD_PAD,
    RECOGNIZE,
    DECONV_TO_CONV,
    FOLD_BN,
    MERGE_SEPARABLE,
    RELU6_TO_RELU,
    FUSE_ACTIVATION,
    FUSE_RESIDUAL,
    FUSE_ELEMENTWISE,
    FUSE_SEPARABLE,
    FUSE_POOL,
    CONCAT_IN_PLACE,
)
