"""Completes what files of older format versions do not record."""

from collections.abc import Sequence

from netconv.ir.fusion import GroupKind

FIRST_VERSION_WITH_KINDS = 3


def kind_in_old_file(operators: Sequence[str]) -> GroupKind:
    """Returns the kind of a fused group in format version 1 or 2, whose readers told it from the operators."""
    later = set(operators[1:])
    if later >= {"MatMul", "Softmax"}:
        return "attention"
    if "ReduceMean" in later:
        return "rms_norm"
    if "Concat" in later:
        return "rotary"
    return "sequential"
