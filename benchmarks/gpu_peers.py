"""ncnn on Vulkan, and ONNX Runtime's WebGPU provider. Each runs in a worker, and its times include the copies."""

import ctypes
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from netconv.workflows.benchmark.timing import time_calls

WARM_UP_RUNS = 3  # as in the C runner
_VULKAN_GPU_TYPES = (1, 2, 3)  # integrated, discrete and virtual
_NCNN_CPU_TYPE = 3


class UnavailableError(Exception):
    """An engine cannot run here. The message says why."""


def peer_steps(name, job, source, is_rehearsal):
    """The first step writes the output for x.npy to NAME.npy, in the job's folder. Each further step times a round."""
    sys.path.insert(0, job["peers"])  # the WebGPU build of ONNX Runtime has the same module name as the usual one
    folder = Path(job["folder"])
    x = np.load(folder / "x.npy")
    try:
        run, description = PEERS[name](Path(source), x, folder, job["mode"] == "fp16", is_rehearsal)
    except UnavailableError as reason:
        yield {"skipped": str(reason)}
        return
    np.save(folder / f"{name}.npy", run())
    yield {"description": description}
    while True:
        yield {"ms": time_calls(run, min(WARM_UP_RUNS, job["iters"]), job["iters"]).median_ms}


def open_ncnn(source, x, folder, is_half, is_rehearsal):
    found = {package: importlib.util.find_spec(package) for package in ("ncnn", "pnnx")}
    if missing := [package for package, spec in found.items() if not spec]:
        raise UnavailableError(f"{missing[0]} is not installed")
    import ncnn

    if not ncnn.get_gpu_count():
        raise UnavailableError("it finds no Vulkan device")
    device = ncnn.get_gpu_info(ncnn.get_default_gpu_index())
    if device.type() == _NCNN_CPU_TYPE and not is_rehearsal:
        raise UnavailableError("Vulkan has no GPU")
    (folder / "ncnn.onnx").symlink_to(source)  # pnnx writes its files beside the model
    converter = Path(found["pnnx"].origin).with_name("pnnx")  # importing the package would load PyTorch
    shape = ",".join(map(str, x.shape))
    command = [converter, "ncnn.onnx", f"inputshape=[{shape}]", "fp16=0"]
    converted = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if converted.returncode:
        raise RuntimeError(f"pnnx cannot convert the model: {converted.stderr}")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = is_half
    net.opt.use_fp16_arithmetic = False  # netconv sums in float32 too
    if net.load_param(str(folder / "ncnn.ncnn.param")) or net.load_model(str(folder / "ncnn.ncnn.bin")):
        raise RuntimeError("ncnn cannot load what pnnx wrote")
    on_cpu = {layer.type for layer in net.layers() if not (net.opt.use_vulkan_compute and layer.support_vulkan)}
    if on_cpu:
        raise UnavailableError(f"it would run {', '.join(sorted(on_cpu))} on the CPU")

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x, batch_index=0))
            status, output = extractor.extract("out0")
            if status:
                raise RuntimeError(f"ncnn's run has the status {status}")
            return output.numpy(batch_index=0).copy()

    return run, f"{ncnn.__version__} on {device.device_name()}"


def open_webgpu(source, x, folder, is_half, is_rehearsal):
    import onnxruntime

    provider = "WebGpuExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise UnavailableError("onnxruntime-webgpu is not installed")
    # The provider does not name its device. It prefers a GPU, but accepts a software driver without a word.
    devices = [name for name, kind in vulkan_devices() if kind in _VULKAN_GPU_TYPES or is_rehearsal]
    if not devices:
        raise UnavailableError("Vulkan has no GPU")
    model = onnx.load(source)
    if is_half:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = convert_float_to_float16(model, keep_io_types=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise UnavailableError("its provider does not start")
    inputs = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, inputs)[0], f"ONNX Runtime {onnxruntime.__version__} on {' or '.join(devices)}"


def vulkan_devices():
    """Returns the name and the VkPhysicalDeviceType of each."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    request = (ctypes.c_uint64 * 8)(1)  # a VkInstanceCreateInfo with only its type set
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    handles = (ctypes.c_void_p * 16)()
    count = ctypes.c_uint32(len(handles))
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    devices = []
    for handle in filter(None, handles):
        properties = (ctypes.c_uint32 * 512)()  # four numbers, the type, the name, and then the limits
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        devices.append((ctypes.string_at(ctypes.byref(properties, 20)).decode(), properties[4]))
    vulkan.vkDestroyInstance(instance, None)
    return devices


PEERS = {"ncnn": open_ncnn, "WebGPU": open_webgpu}
