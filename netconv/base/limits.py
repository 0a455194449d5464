"""Limits on a model's size. Each limit is far above real models, and keeps a small file from exhausting memory."""

from netconv.base.errors import NetconvError

MOST_LAYERS = 200_000
MOST_NESTING = 16  # of subgraphs and functions
MOST_ELEMENTS = 2**31 - 1  # kernels index with 32-bit integers
MOST_FUSED_OPERANDS = 8  # that the rest of a group may read, as a kernel's arguments must fit in 1,024 bytes
# Tensors that a file declares without holding them: sparse, compressed, or computed from constants.
MOST_GENERATED_BYTES = 1 << 30


def check_layers(count: int) -> None:
    if count > MOST_LAYERS:
        raise NetconvError(f"it has more than {MOST_LAYERS:,} layers, which is the limit. Export a part of it.")


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise NetconvError(f"its subgraphs or functions nest more than {MOST_NESTING} deep, which is the limit.")


def check_generated(generated: int, what: str, held: int = 0) -> None:
    """Refuses tensors that are far larger than the `held` bytes that the file really contains."""
    if generated > MOST_GENERATED_BYTES + held:
        raise NetconvError(
            f"{what} would take {generated >> 20:,} MiB. "
            f"The limit is {MOST_GENERATED_BYTES >> 20:,} MiB more than the file's own weights account for."
        )
