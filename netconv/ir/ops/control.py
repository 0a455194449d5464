"""Branches, loops, sequences, and the operators whose sizes depend on data."""

from netconv.ir.ops.record import Kind, Operator, by_reference

_SEQUENCE_STEPS = ("At", "Construct", "Empty", "Erase", "Insert", "Length")

OPERATORS = [
    Operator("If", structural=(0,)),
    *(Operator(name, Kind.LOOP) for name in ("Loop", "Scan", "SequenceMap")),
    *(Operator(f"Sequence{step}", Kind.SEQUENCE) for step in _SEQUENCE_STEPS),
    *(Operator(name, Kind.SEQUENCE) for name in ("ConcatFromSequence", "SplitToSequence")),
    *(Operator(name, Kind.SEQUENCE) for name in ("Optional", "OptionalGetElement")),
    Operator("OptionalHasElement", Kind.SEQUENCE, evaluate=by_reference),
    *(
        Operator(name, Kind.DATA_SHAPED, evaluate=by_reference)
        for name in ("Compress", "NonMaxSuppression", "NonZero", "Unique")
    ),
]
