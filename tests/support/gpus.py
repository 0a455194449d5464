"""What some GPUs report, from their makers' specifications and from `clinfo` listings that owners published."""

from dataclasses import replace

from netconv.kernels.core.target import DeviceDescription, target_for

KIB, MIB = 1 << 10, 1 << 20

GPUS = {
    "NVIDIA H100": DeviceDescription(
        "NVIDIA Corporation", 132, 1, 32, 1024, (1024, 1024, 64), 48 * KIB, True, 20_000 * MIB, has_tensor_cores=True
    ),
    "NVIDIA A100": DeviceDescription(
        "NVIDIA Corporation", 108, 1, 32, 1024, (1024, 1024, 64), 48 * KIB, True, 10_000 * MIB, has_tensor_cores=True
    ),
    "AMD RX 580": DeviceDescription(
        "Advanced Micro Devices, Inc.", 36, 1, 64, 256, (256,) * 3, 32 * KIB, True, 4000 * MIB, has_half_arithmetic=True
    ),
    "Intel HD 630": DeviceDescription(
        "Intel(R) Corporation", 24, 1, 32, 256, (256,) * 3, 64 * KIB, True, 384 * MIB, has_half_arithmetic=True
    ),
    "Mali-G71": DeviceDescription(
        "ARM", 8, 4, 4, 384, (256,) * 3, 32 * KIB, False, 700 * MIB, has_half_arithmetic=True
    ),
    # From Mesa 25.0's own driver on a mock card, which tests/runtime/test_mesa.py asks again.
    "AMD RX 580 on Rusticl": DeviceDescription(
        "AMD", 36, 1, 64, 1024, (1024,) * 3, 64 * KIB, False, 2048 * MIB, divides_exactly=False
    ),
}
LARGE_GPU = target_for(GPUS["NVIDIA A100"], "gpu")


def pose_as(gpu, device, monkeypatch):
    """Makes a real device choose its kernels as that GPU would, apart from those that it could not build."""
    multiplies_half = GPUS[gpu].has_half_arithmetic and device.description.has_half_arithmetic
    monkeypatch.setitem(vars(device), "description", replace(GPUS[gpu], has_half_arithmetic=multiplies_half))
