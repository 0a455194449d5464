"""How a model is to be run: one field for each keyword of `Session`.

A field with a `Flag` is also a flag of run, validate, bench, tune and report. `--help` loads this file, so it
imports no heavy library.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from netconv.base.errors import NetconvError
from netconv.base.progress import Progress

Precision = Literal["fp32", "fp16"]


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    metavar: str | None = None
    example: str = ""  # of a mapping's entry, for the error about a malformed one


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Layers are named by selectors. A session puts the source layers' own names in their place, for its engine."""

    device: Annotated[
        int | str | None, Flag("--device", "A number from `netconv devices`, cpu, gpu or part of a name.")
    ] = None
    kernel_family: Annotated[
        Literal["cpu", "gpu"] | None, Flag("--kernel-family", "Run this family's kernels, whatever the device is.")
    ] = None
    kernels: Annotated[
        Mapping[str, str], Flag("--kernel", "Force a layer's kernel. Repeatable.", "LAYER=NAME", "conv1=conv_plain")
    ] = field(default_factory=dict)
    local_sizes: Annotated[
        Mapping[str, tuple[int, ...]],
        Flag("--local-size", "Force a layer's work-group size.", "LAYER=8,8,1", "conv1=8,8,1"),
    ] = field(default_factory=dict)
    precision: Annotated[
        Precision | None,  # None stands for the model's or the plan's own
        Flag(
            "--precision",
            "fp16 stores weights and activations as half, and on a GPU multiplies in half. "
            "Default: fp32, or fp16 for a float16 model.",
        ),
    ] = None
    keep_fp32: Annotated[Sequence[str], Flag("--keep-fp32", "With fp16: layers that stay float32.", "LAYERS")] = ()
    state: Annotated[
        Mapping[str, str] | Literal["auto"],
        Flag(
            "--state",
            "Keep an output on the device as an input's next value. Repeatable, or `auto`.",
            "IN=OUT",
            "past=present",
        ),
    ] = field(default_factory=dict)
    use_tuning: Annotated[bool, Flag("--no-tuning", "Ignore the kernels that `netconv tune` has stored.")] = True
    check_kernels: Annotated[
        bool, Flag("--no-kernel-check", "Do not compare new programs on a GPU with the plain kernels.")
    ] = True
    merge_launches: Annotated[
        bool, Flag("--no-merge-launches", "On a CPU, start each kernel by itself, and on the driver's threads.")
    ] = True
    seed: int = 0  # of random operators. The commands' --seed sets it, as it does that of random inputs.
    progress: Progress = iter

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "RuntimeOptions":
        """Takes the keywords as users may give them: None for a default, one selector alone, and sizes in a list."""
        given = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(given.get("keep_fp32"), str):
            given["keep_fp32"] = [given["keep_fp32"]]
        given["local_sizes"] = {selector: tuple(size) for selector, size in given.get("local_sizes", {}).items()}
        return cls(**given)

    def __post_init__(self) -> None:
        if self.kernel_family not in (None, "cpu", "gpu"):
            raise NetconvError(f"--kernel-family is cpu or gpu, not {self.kernel_family!r}.")
        if self.precision not in (None, *get_args(Precision)):
            raise NetconvError(f"--precision is fp32 or fp16, not {self.precision!r}.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise NetconvError(f"--seed is a whole number from 0 up, not {self.seed!r}.")
        if self.keep_fp32 and self.precision != "fp16":
            raise NetconvError("--keep-fp32 goes with --precision fp16.")
        if not all(1 <= len(size) <= 3 and min(size) >= 1 for size in self.local_sizes.values()):
            raise NetconvError("--local-size takes one to three positive numbers, such as conv1=8,8,1.")


# By field: its type, and its flag.
FLAGGED: dict[str, tuple[Any, Flag]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(RuntimeOptions, include_extras=True).items()
    if get_origin(hint) is Annotated
}
