"""`IOBinding` and `OrtValue`."""

import numpy as np
import pytest

import netconv.onnxruntime as ort
from netconv.runtime.device.devices import require_devices
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.launcher import Launcher
from tests.support.graphs import make_model, random_feeds
from tests.support.ort_sessions import affine, assert_outputs, opened, reference, rows

GROWING = make_model(
    "(float[1, P, 4] past, float[1, 1, 4] x) => (float[1, T, 4] present, float[1, 4] y)",
    "present = Concat<axis = 1>(past, x)\ny = ReduceMean<axes = [1], keepdims = 0>(present)",
)


def test_bound_memory_is_read_and_written_by_each_run():
    session, (x, y) = opened(affine()), np.zeros((2, 2, 4), np.float32)
    binding, z = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    for seed in (1, 2):
        x[:] = rows(2, seed=seed)["x"]
        session.run_with_iobinding(binding)
        expected = reference(affine()).run(["z", "y"], {"x": x})
        for outputs in ([z.numpy(), y], binding.copy_outputs_to_cpu(), [v.numpy() for v in binding.get_outputs()]):
            assert_outputs(outputs, expected)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_a_cache_stays_on_the_device(family, device, monkeypatch):
    """The GPU family copies as it would on a GPU, so any trip through the host shows."""
    copied, run = [], Launcher.run

    def counting(self, writes, reads, *others):
        copied.extend(each.key[1] for each in (*writes, *reads))
        run(self, writes, reads, *others)

    tokens = np.random.default_rng(0).standard_normal((1, 6, 4), np.float32)
    session = opened(GROWING, device=device.index, kernel_family=family)
    binding, caches = session.io_binding(), [ort.OrtValue.ortvalue_from_numpy(tokens[:, :2], "opencl")]
    caches[0].on(device)
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "run", counting)
        patch.setattr(Copier, "_download", None)
        for length in range(3, 7):
            binding.bind_ortvalue_input("past", caches[-1])
            binding.bind_cpu_input("x", tokens[:, length - 1 : length])
            binding.bind_output("present", "opencl")
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            present, y = binding.get_outputs()
            assert_outputs(y.numpy(), tokens[:, :length].mean(1))
            caches.append(present)
    assert set(copied) == {"x", "y"} if family == "gpu" else set(copied) <= {"x", "y"}
    for length, cache in enumerate(caches, 2):  # later runs have left the earlier values alone
        assert (cache.device_name(), cache.shape(), cache.data_type()) == ("opencl", [1, length, 4], "tensor(float)")
        assert_outputs(cache.numpy(), tokens[:, :length])


def test_values_on_a_device_are_bound_by_pointer_and_updated():
    x = ort.OrtValue.ortvalue_from_numpy(rows(2)["x"], "cuda", 0)
    y = ort.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32, "cuda", 0)
    for device in require_devices():  # the values move along
        session = opened(affine(), device=device.index)
        binding = ort.IOBinding(session)
        binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
        binding.bind_output("y", y.device_name(), 0, np.float32, y.shape(), y.data_ptr())
        for seed in (1, 2):
            x.update_inplace(rows(2, seed=seed)["x"])
            session.run_with_iobinding(binding)
            assert_outputs([y.numpy()], reference(affine()).run(["y"], rows(2, seed=seed)))


def test_every_kind_of_output_can_stay_on_the_device():
    """An image that a later segment reads, a view, the input itself, a shape, a constant and an empty tensor."""
    model = make_model(
        "(float[1, 8, 5, 5] x) => (float[] image, int64[] found, float[] part, float[] same, int64[] shape, float[] c, "
        "float[] empty)",
        """image = Conv(x, w)\nhigh = Greater(image, one)\nfound = NonZero(high)\npart = Slice(x, a, b, a)
        same = Identity(x)\nshape = Shape(found)\nc = Neg(one)\nempty = Slice(x, a, a, a)""",
        w=(8, 8, 1, 1),
        one=1.0,
        a=[1],
        b=[3],
    )
    session, feed = opened(model), random_feeds(model)
    binding, expected = session.io_binding(), reference(model).run(None, feed)
    binding.bind_cpu_input("x", feed["x"])
    for output in session.get_outputs():
        binding.bind_output(output.name, "opencl")
    session.run_with_iobinding(binding)
    feed["x"].fill(0)
    assert_outputs(binding.copy_outputs_to_cpu(), expected)
    again = {"x": binding.get_outputs()[0]}
    outputs = [each.numpy() for each in session.run_with_ort_values(["image", "c"], again)]
    assert_outputs(outputs, reference(model).run(["image", "c"], {"x": expected[0]}))


def test_wrong_bindings_are_errors():
    session, small = opened(affine()), np.zeros((1, 4), np.float32)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="no input 'xx'"):
        binding.bind_cpu_input("xx", small)
    with pytest.raises(RuntimeError, match="another library's memory"):
        binding.bind_input("x", "cuda", 0, np.float32, small.shape, small.ctypes.data)
    binding.bind_cpu_input("x", rows(2)["x"])
    for device_type in ("cpu", "opencl"):
        binding.bind_ortvalue_output("y", target := ort.OrtValue.ortvalue_from_numpy(small, device_type))
        with pytest.raises(RuntimeError, match=r"float32\[2, 4\] does not fit"):
            session.run_with_iobinding(binding)
        assert not target.numpy().any()


def test_a_value_on_the_host_is_updated_from_one_on_the_device():
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32)
    value.update_inplace(ort.OrtValue.ortvalue_from_numpy(rows(2)["x"], "opencl"))
    assert_outputs(value.numpy(), rows(2)["x"])


def test_any_byte_but_zero_is_true_on_the_device():
    session = opened(make_model("(bool[3] x) => (float[3] y)", "y = Cast<to = 1>(x)"))
    mask = ort.OrtValue.ortvalue_from_numpy(np.uint8([0, 1, 255]).view(bool), "opencl")
    assert session.run(None, {"x": mask})[0].tolist() == [0, 1, 1]
