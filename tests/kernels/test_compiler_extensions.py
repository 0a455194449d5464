"""A compiler's own extensions end the whole process on a driver that lacks them, so each needs a guard."""

import re
from pathlib import Path

import pytest

from netconv.kernels.core import templates

KERNELS = Path(templates.__file__).parents[1]
NATIVE = ("__x86_64__", "__i386__", "__aarch64__", "__arm__", "__INTEL_LLVM_COMPILER")


def test_only_guarded_templates_use_builtins_or_assembly():
    """Dot products are tried in a child process first, and PTX is compiled only for NVIDIA.

    The next test covers the prefetch. A merged launch has the same guard for its pause.
    """
    files = [*KERNELS.rglob("*.cl"), *KERNELS.rglob("*.py")]
    using = {file.name for file in files if re.search(r"__builtin_|\b_*asm_*\s*(volatile\s*)?\(", file.read_text())}
    assert using == {"dot_instructions.cl", "merged.cl", "prefetch.cl", "product_tensor.cl"}


@pytest.mark.parametrize("is_native", [False, True])
def test_the_prefetch_builtin_takes_a_native_target(is_native, device):
    hidden = "" if is_native else "".join(f"#undef {macro}\n" for macro in NATIVE)
    macros = templates._ENVIRONMENT.get_template("prefetch.cl").render(cpu_compiler=True)
    named = "#define __builtin_prefetch(...) _with_builtin\n#define JOIN(a, b) a##b\n#define NAME(a, b) JOIN(a, b)"
    program = device.programs.get(f"{hidden}{macros}\n{named}\nkernel void NAME(built, FETCH(p))(global int* y) {{}}")
    is_expected = is_native and device.description.is_cpu and "llvmpipe" not in device.name
    assert program.kernel_names == ("built_with_builtin" if is_expected else "built")
