"""The rewrites of a conversion. `__all__` is what another package needs to add one; the submodules are private."""

from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.patch import Patch
from netconv.passes.base import Pass, Refusal, Rewrite, Stage

__all__ = ["Constant", "Node", "Pass", "Patch", "Refusal", "Rewrite", "Stage", "Tensor"]
