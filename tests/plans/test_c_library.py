"""The C library's interface."""

import ctypes
import glob
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netconv
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import cl
from tests.support.c_runner import (
    LIBRARY_SOURCES,
    ROOT,
    SOURCES,
    CError,
    CSession,
    Tensor,
    build,
    library,
    netconv_run,
    run_program,
    type_names,
)
from tests.support.graphs import assert_close, make_model, random_feeds, run_onnxruntime
from tests.support.plans import CNN, SEARCH, compiled
from tests.support.round_trips import assert_same_bits
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

X = random_feeds(CNN, N=1, H=6, W=8)["x"]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X.astype("f8")}, r"'x' is float64\[1, 3, 6, 8\]\. The plan expects 'x' float32\[1, 3, 4:20, 8\]"),
        ({"x": X[0]}, r"'x' is float32\[3, 6, 8\]"),
        ({"x": X[:, :2]}, r"'x' is float32\[1, 2, 6, 8\]"),
        ({"x": X[:, :, :3]}, r"'H' is 3, but the plan was compiled for .*4:20"),
        ({"x": X.repeat(2, 0)}, r"'N' is 2, but the plan was compiled for"),
        ({"z": X}, "There is no input 'z'"),
        ({}, "The input 'x' is missing"),
    ],
)
def test_bad_inputs_get_the_same_error_from_python_and_c(feeds, message, cnn_plan):
    for session, error in ((netconv.Session(cnn_plan), netconv.NetconvError), (CSession(cnn_plan), CError)):
        with pytest.raises(error, match=message):
            session.run(feeds)
        assert session.run({"x": X})["y"].shape == (1, 5)


def test_a_plan_in_memory_at_any_address_and_inputs_by_position(cnn_plan):
    expected = netconv.Session(cnn_plan).run(X)["y"]
    session = CSession(cnn_plan.read_bytes())
    assert_same_bits(session.run_tensors([Tensor.of(None, X)])[0].array(), expected)
    with pytest.raises(CError, match="given twice"):
        session.run_tensors([Tensor.of("x", X)] * 2)
    with pytest.raises(CError, match="too many inputs"):
        session.run_tensors([Tensor.of(None, X)] * 2)


def test_large_inputs_stay_the_callers_and_an_output_may_be_the_next_input(tmp_path):
    model = make_model(
        "(float[N] x, float[N] kept) => (y, same, last)", "y = Add(x, kept) same = Identity(x) last = Identity(x)"
    )
    session = CSession(compiled(model, tmp_path, input_shape={"N": 50_000}, state={"kept": "last"}))
    x = np.arange(50_001, dtype="f")[1:]  # which is not aligned
    first = x.copy()
    outputs = session.run_tensors([Tensor.of("x", x)])
    x[:] = -1
    assert_same_bits([output.array() for output in outputs], [first, first])
    outputs[0].name = b"x"
    assert_same_bits(session.run_tensors([outputs[0]])[0].array(), 2 * first)


def test_any_byte_but_zero_is_true(tmp_path):
    session = CSession(compiled(make_model("(bool[4] x) => (float[4] y)", "y = Cast<to = 1>(x)"), tmp_path))
    mask = np.uint8([0, 1, 2, 255]).view(bool)
    assert session.run_tensors([Tensor.of("x", mask)])[0].array().tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("given", ["context", "queue"])
def test_the_callers_context_and_buffers(given, cnn_plan):
    context = cl.Context([find_device().handle])
    queue = cl.CommandQueue(context)
    session = CSession(cnn_plan, **{given: {"context": context, "queue": queue}[given].int_ptr})
    x = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=X)
    y, small, result = cl.Buffer(context, 1, 64), cl.Buffer(context, 1, 8), np.empty((1, 5), "f")
    (output,) = session.run_tensors([Tensor.of("x", X, x)], (Tensor * 1)(Tensor(buffer=y.int_ptr)))
    cl.enqueue_copy(queue, result, y)
    assert (output.shape[:2], output.data) == ([1, 5], None)
    assert_same_bits(result, netconv.Session(cnn_plan).run(X)["y"])
    with pytest.raises(CError, match="too small"):
        session.run_tensors([Tensor.of("x", X, small)])
    with pytest.raises(CError, match=r"too small\. It needs 20 bytes"):
        session.run_tensors([Tensor.of("x", X, x)], (Tensor * 1)(Tensor(buffer=small.int_ptr)))
    with pytest.raises(CError, match="not of the session's context"):
        CSession(cnn_plan).run_tensors([Tensor.of("x", X, x)])


def test_sessions_in_threads(decoder_plan):
    def decode(_):
        session = CSession(decoder_plan)
        return [session.run(step_feeds(1, past)) for past in range(40)]

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(decode, range(3))
    assert_same_bits(others, [first, first])


def test_reading_a_state_that_is_not_there(decoder_plan):
    with pytest.raises(CError, match="no value until a run"):
        CSession(decoder_plan).read_state(next(iter(PAIRS)))
    with pytest.raises(CError, match="There is no state 'input_ids'"):
        CSession(decoder_plan).read_state("input_ids")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8", "int32", "uint16", "bool"])
def test_single_elements_are_converted_as_numpy_does(dtype):
    class Number(ctypes.Structure):
        _fields_ = (("whole", ctypes.c_int64), ("real", ctypes.c_double))

    library().nc_load_number.restype = Number
    generator, kind = np.random.default_rng(0), type_names().index(dtype)
    values = [*(generator.standard_normal(300) * 10.0 ** generator.integers(-9, 6, 300)), 0, 2049, 2051, 65519, 65520]
    for value in map(float, np.float32(values)) if "float" in dtype else (0, 1, -1, 127, -128, 300):
        with np.errstate(over="ignore"):
            expected, stored = np.array(value).astype(dtype), ctypes.create_string_buffer(8)
        library().nc_store_number(kind, Number(int(value), value), stored)
        assert stored.raw[: expected.itemsize] == expected.tobytes()
        assert library().nc_load_number(kind, stored).real == float(expected)


def test_it_has_no_global_state_and_neither_prints_nor_exits():
    built = build(LIBRARY_SOURCES, "-O0", "-r", "-nostdlib", libraries=())
    symbols = [line.split()[-2:] for line in subprocess.check_output(["nm", built], text=True).splitlines()]
    assert len(symbols) > 100
    assert [name for kind, name in symbols if kind in "bBcCdDgGsS"] == []
    assert not {name for _, name in symbols} & {"exit", "_exit", "abort", "printf", "puts", "stdout", "stderr"}
    assert all(name.startswith(("netconv_", "nc_")) for kind, name in symbols if kind == "T")


def test_the_header_is_c_plus_plus_too():
    command = ["c++", "-std=c++11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", "-x", "c++"]
    subprocess.run([*command, SOURCES / "netconv.h"], check=True)


@pytest.mark.parametrize("name", ["decoder", pytest.param("search", marks=pytest.mark.slow)])
def test_a_device_with_memory_of_its_own(name, tmp_path):
    """The simulator shares no memory with the host, and reports any access outside a buffer."""
    (simulator,) = glob.glob("/usr/lib/oclgrind/liboclgrind-rt.so") + glob.glob("/usr/lib/*/oclgrind/liboclgrind-rt.so")
    (target := tmp_path / "simulator.json").write_text(netconv_run("--describe", "--opencl", simulator).stdout)
    if name == "decoder":
        model, options = small_decoder(), {"input_shape": {"length": 8, "past": 70}, "state": "auto"}
        runs = [step_feeds(8, past) for past in range(0, 72, 8)]
    else:
        model, options = SEARCH, {"input_shape": {"N": 6}}
        runs = [random_feeds(SEARCH, seed, N=6) | {"n": np.array(2)} for seed in range(2)]
    path = compiled(model, tmp_path, target=target, check=False, **options)
    results = run_program(
        path, runs, tmp_path, "--opencl", simulator, environment={"OCLGRIND_LOG": str(tmp_path / "log")}
    )
    assert not (tmp_path / "log").read_text()
    caches = empty_caches() if name == "decoder" else {}
    for feeds, (actual,) in zip(runs, results, strict=True):
        expected = run_onnxruntime(model, feeds | caches)
        assert_close(actual, next(iter(expected.values())), 1e-4)
        caches = {state: expected[PAIRS[state]] for state in caches}


def test_one_buffer_for_an_input_and_an_output(tmp_path):
    model = make_model(
        "(float[4] x, int64 n) => (y, z)",
        """y = Neg(x) z = Loop(n, yes, x) <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] u) {
        u = Tanh(v) on = Identity(go) }>""",
        yes=True,
    )
    context, x, none = cl.Context([find_device().handle]), np.arange(4, dtype="f"), np.array(0)
    session = CSession(compiled(model, tmp_path, check=False), context=context.int_ptr)
    shared, small = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x), cl.Buffer(context, 1, 8)
    inputs = [Tensor.of("x", x, shared), Tensor.of("n", none)]
    with pytest.raises(CError, match="too small"):  # which must leave the input as it is
        session.run_tensors(inputs, (Tensor * 2)(Tensor(buffer=shared.int_ptr), Tensor(buffer=small.int_ptr)))
    _, z = session.run_tensors(inputs, (Tensor * 2)(Tensor(buffer=shared.int_ptr), Tensor()))
    cl.enqueue_copy(cl.CommandQueue(context), y := np.empty(4, "f"), shared)
    assert_same_bits([y, z.array()], [-x, x])


def test_an_input_without_a_name_may_follow_a_state(decoder_plan):
    feeds = step_feeds(3, 0)
    states = [Tensor.of(name, array) for name, array in empty_caches().items()]
    session = CSession(decoder_plan)
    (logits,) = session.run_tensors([*states, *(Tensor.of(None, array) for array in feeds.values())])
    assert_same_bits(logits.array(), netconv.Session(decoder_plan).run(feeds)["logits"])


SHORT_OF_MEMORY = """
import resource, sys, numpy
from tests.support.c_runner import CError, CSession
session, small = CSession(sys.argv[1]), {"x": numpy.linspace(0, 1, 100, dtype="f")[:, None]}
before = session.run(small)["y"]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
try:
    session.run({"x": numpy.ones((20_000, 1), "f")})
except CError as error:
    print(error.status, error)
print((session.run(small)["y"] == before).all())
"""


def test_a_session_goes_on_after_running_out_of_memory(tmp_path):
    model = make_model("(float[N,1] x) => (y)", "t = Transpose(x) p = MatMul(x, t) y = MatMul(p, x)")
    path = compiled(model, tmp_path, input_shape={"N": (100, 20_000, 19_900)}, check=False, device="cpu")
    printed = subprocess.check_output([sys.executable, "-c", SHORT_OF_MEMORY, path], cwd=ROOT, text=True)
    assert printed.startswith("3 The device ran out of memory")
    assert printed.endswith("True\n")
