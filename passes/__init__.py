"""The rewrites of a conversion. `__all__` is what another package needs to add one; the submodules are private."""

from netconv.passes.base import Pass, Refusal, Rewrite, Stage

__all__ = ["Pass", "Refusal", "Rewrite", "Stage"]
