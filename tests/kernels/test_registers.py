"""The GPU family's kernels keep their values in registers, according to the compilers of three vendors.

With `-rP`, each test also prints its programs and the most registers that one takes.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from netconv.kernels.gemm import product_registers
from tests.support import gpu_compilers
from tests.support.gpu_programs import checked_programs, default_programs
from tests.support.gpus import GPUS, KIB, MIB

pytestmark = pytest.mark.slow

_IRIS_XE = {"compute_units": 96, "work_group_multiple": 64, "max_work_group_size": 512, "divides_exactly": False}
_RX_6800 = {"compute_units": 30, "work_group_multiple": 32, "local_bytes": 64 * KIB, "largest_buffer": 13_900 * MIB}
# By the compilers' names for them. The first two are Intel's Gen9 and Xe.
ARCHITECTURES = {
    "kbl": GPUS["Intel HD 630"],
    "tgllp": replace(GPUS["Intel HD 630"], **_IRIS_XE),
    "gfx803": GPUS["AMD RX 580"],
    "gfx1030": replace(GPUS["AMD RX 580"], **_RX_6800),
    "sm_90": GPUS["NVIDIA H100"],
}
NETWORKS = ["resnet50", "mobilenet_v2", "minilm", "resnet50 QDQ", "resnet18 training", "mobilenet_v2 training"]


@pytest.fixture(scope="module", autouse=True)
def compilers():
    gpu_compilers.prepare()


def in_memory(architecture, programs):
    """Returns the name and resources of each program that spills or has private memory."""

    def compiled(source):
        return gpu_compilers.resources(architecture, source, ARCHITECTURES[architecture].divides_exactly)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = list(zip(programs.values(), pool.map(compiled, programs), strict=True))
    print(f"{len(found)} programs, with up to {max(used.registers for _, used in found)} registers")
    return [(name, used) for name, used in found if used.spilled_bytes or used.private_bytes]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("network", NETWORKS)
def test_default_kernels_stay_in_registers(network, architecture):
    assert in_memory(architecture, default_programs(network, ARCHITECTURES[architecture])) == []


@pytest.mark.parametrize("network", ["alexnet", "resnet18", "vgg16", "vovnet"])
def test_further_networks_stay_in_registers_on_an_h100(network):
    assert in_memory("sm_90", default_programs(network, ARCHITECTURES["sm_90"])) == []


@pytest.mark.parametrize("architecture", ["gfx803", "sm_90"])
def test_every_variant_stays_in_registers(architecture):
    assert in_memory(architecture, checked_programs(ARCHITECTURES[architecture])) == []


def test_no_variant_has_private_arrays_on_intel():
    """The largest tiles do spill there, and are not chosen."""
    found = in_memory("tgllp", checked_programs(ARCHITECTURES["tgllp"]))
    assert [name for name, used in found if used.private_bytes] == []


def edited(architecture, network, template, old, new):
    """The template's default programs, with a fault planted in their sources."""
    programs = default_programs(network, ARCHITECTURES[architecture])
    found = {source: name for source, name in programs.items() if name.startswith(template)}
    assert all(old in source for source in found)
    return {source.replace(old, new): name for source, name in found.items()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sums_that_a_rolled_loop_indexes_are_found_in_private_memory(architecture):
    programs = edited(architecture, "minilm", "product", '_Pragma("unroll")', '_Pragma("nounroll")')
    assert any(used.private_bytes for _, used in in_memory(architecture, programs))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_too_many_sums_are_found_to_spill(architecture):
    source = """
    #define EACH _Pragma("unroll") for (int i = 0; i < 80; i++)
    __kernel void crowded(__global float4* y, const int count) {
      y += get_global_id(0);
      float4 sum[80];
      EACH sum[i] = y[i];
      for (int k = 0; k < count; k++) EACH sum[i] = sum[i] * y[k] + 1.0f;
      EACH y[i * count] = sum[i];
    }"""
    assert gpu_compilers.resources(architecture, source).spilled_bytes


def test_attention_spills_on_gfx803_unless_its_loop_is_rolled():
    programs = edited("gfx803", "minilm", "attention_teams", "#pragma nounroll", "")
    assert any(used.spilled_bytes for _, used in in_memory("gfx803", programs))


def test_the_largest_tiles_of_widened_convolutions_would_spill_on_intel(monkeypatch):
    monkeypatch.setattr(product_registers, "_WHEN_SPILLING", 1)
    programs = default_programs("resnet50 QDQ", ARCHITECTURES["tgllp"])
    assert any(used.spilled_bytes for _, used in in_memory("tgllp", programs))


def with_static_helpers(network, template):
    """Intel's compiler then forgets the unroll pragmas."""
    return in_memory("kbl", edited("kbl", network, template, "#ifdef cl_intel_subgroups", "#if 0"))


def test_weight_gradients_need_intels_compiler_to_keep_the_pragmas():
    assert any(used.private_bytes for _, used in with_static_helpers("resnet18 training", "weight_gradient"))


def test_a_fused_gelu_needs_no_pragma_to_keep_the_sums_in_registers():
    assert with_static_helpers("minilm", "product_registers of gemm_registers:") == []
