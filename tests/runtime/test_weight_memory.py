"""Loading and packing make few copies of the weights, and free each at once."""

import errno
import gc
import os
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from ml_dtypes import int4, uint4

import netconv
from netconv.base.heap import LARGE_BYTES
from netconv.ir.nibbles import kept_paired, paired
from netconv.runtime.compiler import constants
from netconv.runtime.inspection.inspector import inspecting
from tests.support.graphs import assert_agrees, assert_close, make_model, random_feeds, run_onnxruntime

pytestmark = pytest.mark.measures_memory

WIDTH, LAYERS = 1024, 8
ROWS = LARGE_BYTES // (4 * WIDTH) + 3
IDS = {"ids": np.array([0, 77, -1])}


@contextmanager
def traced():
    """Gives the bytes that the block has left allocated, and their peak. No garbage is collected meanwhile."""
    memory = SimpleNamespace()
    gc.disable()
    tracemalloc.start()
    try:
        yield memory
        memory.held, memory.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()


def saved(source, folder, form="onnx"):
    path = folder / "model.onnx"
    onnx.save(onnx.load_from_string(source.SerializeToString()), path, save_as_external_data=form == "external")
    if form == "json":
        netconv.save(netconv.convert(path), path := folder / "model.json")
    return path


def with_microsoft(source):
    source.opset_import.add(domain="com.microsoft", version=1)
    return source


def four_bit_chain(op):
    random, weights, body = np.random.default_rng(0), {}, ""
    for n in range(LAYERS):
        weights[f"s{n}"] = random.uniform(-0.01, 0.01, (WIDTH // 128, WIDTH)).astype(np.float32)
        if op == "MatMulNBits":
            weights[f"w{n}"] = random.integers(0, 256, (WIDTH, WIDTH // 128, 64), np.uint8)
            weights[f"s{n}"] = weights[f"s{n}"].T
            body += f" x{n + 1} = com.microsoft.MatMulNBits<K={WIDTH}, N={WIDTH}, block_size=128>(x{n}, w{n}, s{n})"
        else:
            weights[f"w{n}"] = random.integers(-8, 8, (WIDTH, WIDTH), np.int8).astype(int4)
            body += f" v{n} = DequantizeLinear<axis=0, block_size=128>(w{n}, s{n}) x{n + 1} = MatMul(x{n}, v{n})"
    return with_microsoft(make_model(f"(float[1,{WIDTH}] x0) => (float[1,{WIDTH}] x{LAYERS})", body, 21, **weights))


@pytest.mark.parametrize(
    ("op", "form"),
    [("MatMulNBits", "onnx"), ("MatMulNBits", "json"), ("DequantizeLinear", "onnx"), ("DequantizeLinear", "external")],
)
def test_4_bit_weights_take_half_a_byte_from_the_start(op, form, tmp_path):
    path = saved(source := four_bit_chain(op), tmp_path, form)
    netconv.Session(path)  # its imports do not count
    gc.collect()
    with traced() as memory:
        session = netconv.Session(path)
    assert 0.5 < memory.held / (LAYERS * WIDTH**2) < 0.7
    assert_agrees(session, source, random_feeds(source), 1e-4)


@pytest.mark.parametrize("dtype", [int4, uint4])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (2, 3, 4)])
def test_pairs_are_the_bytes_that_onnx_writes(shape, dtype):
    values = np.random.default_rng(0).integers(0, 16, shape).astype(dtype)
    assert paired(values).tobytes() == onnx.numpy_helper.from_array(values).raw_data
    np.testing.assert_array_equal(kept_paired(paired(values), shape, values.dtype).unpack(), values, strict=True)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_large_matrix_is_packed_in_parts(bits, tmp_path, monkeypatch):
    monkeypatch.setattr("netconv.kernels.gemm.narrow_weights._WEIGHTS_AT_ONCE", 7000)
    body = f"y = com.microsoft.MatMulNBits<K=352, N=101, bits={bits}, block_size=32>(x, w, s)"
    w = np.random.default_rng(0).integers(0, 256, (101, 11, 4 * bits), np.uint8)
    source = with_microsoft(make_model("(float[1,352] x) => (float[1,101] y)", body, w=w, s=(101, 11)))
    assert_agrees(netconv.Session(saved(source, tmp_path)), source, random_feeds(source))


def test_the_heap_is_trimmed_while_weights_are_packed(tmp_path, monkeypatch):
    trims = []
    monkeypatch.setattr(constants, "trim_heap", lambda: trims.append(1))
    monkeypatch.setattr(constants, "_BYTES_PER_TRIM", WIDTH**2 - 1)
    source = four_bit_chain("MatMulNBits")
    netconv.Session(saved(source, tmp_path), kernel_family="cpu").run(random_feeds(source))
    assert len(trims) >= LAYERS // 2


@pytest.fixture(scope="module")
def table():
    return np.random.default_rng(0).random((ROWS, WIDTH), np.float32)


def lookup(table):
    return make_model("(int64[n] ids) => (y)", "y = Gather(table, ids)", table=table)


def tied(table):
    return make_model("(int64[n] ids) => (y)", "e = Gather(table, ids) y = MatMul(e, head)", table=table, head=table.T)


def table_of(session):
    with inspecting(session) as inspector:
        return inspector.model.constants()["table"]


@pytest.fixture
def packed(monkeypatch):
    """The large arrays that kernels read."""
    arrays, pack = [], constants.ConstantPool.pack

    def recording(*args, **kwargs):
        made = pack(*args, **kwargs)
        arrays.extend(constant.array for constant in made.values() if constant.array.nbytes >= LARGE_BYTES)
        return made

    monkeypatch.setattr(constants.ConstantPool, "pack", recording)
    return arrays


@pytest.mark.parametrize("form", ["onnx", "external", "json"])
def test_a_tied_table_is_held_once_and_used_where_it_was_read(form, table, tmp_path, packed):
    path = saved(source := tied(table), tmp_path, form)
    with traced() as memory:
        session = netconv.Session(path, kernel_family="cpu")
    assert table.nbytes < memory.held < 1.9 * table.nbytes  # with room for alignment and imports
    read = table_of(session)
    assert_agrees(session, source, IDS)
    assert {np.shares_memory(array, read) for array in packed} == {True}


def test_a_table_that_the_caller_can_change_is_copied(table, tmp_path):
    model = netconv.convert(saved(source := tied(table), tmp_path))
    (session := netconv.Session(model, kernel_family="cpu")).run(IDS)
    model.constants()["table"][...] = 0
    assert_close(session.run(IDS)["y"], run_onnxruntime(source, IDS)["y"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_table_that_is_only_looked_up_lies_in_a_file_of_its_own(dtype, table, tmp_path, monkeypatch):
    table = np.tile(table, (4 // np.dtype(dtype).itemsize, 1)).astype(dtype)
    netconv.Session(path := saved(lookup(table), tmp_path)).run(IDS)  # imports and builds do not count
    gc.collect()
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(cache := tmp_path / "cache"))
    with traced() as memory:
        session = netconv.Session(path)
    assert memory.held < 0.1 * table.nbytes
    assert not any(cache.iterdir())
    path.write_bytes(b"")
    np.testing.assert_array_equal(session.run(IDS)["y"], table[IDS["ids"]], strict=True)


def test_the_kernel_reads_the_mapped_table_and_the_caller_keeps_theirs(table, tmp_path, packed):
    model = netconv.convert(saved(lookup(table), tmp_path))
    own = model.constants()["table"]
    session = netconv.Session(model)
    mapped = table_of(session)
    assert model.constants()["table"] is own
    own[...] = 0
    np.testing.assert_array_equal(session.run(IDS)["y"], table[IDS["ids"]])
    assert {np.shares_memory(array, mapped) for array in packed} == {True}


@pytest.mark.parametrize("cause", ["switched off", "no folder", "full disk"])
def test_otherwise_the_table_stays_in_memory(cause, table, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = saved(lookup(table), tmp_path)
    with monkeypatch.context() as patch:
        if cause == "switched off":
            patch.setenv("NETCONV_MAP_TABLES", "0")
        elif cause == "no folder":
            patch.setenv("NETCONV_CACHE_DIR", str(path / "cache"))
        else:
            patch.setattr("tempfile.TemporaryFile", full)
        with traced() as memory:
            session = netconv.Session(path)
    assert memory.held > table.nbytes
    np.testing.assert_array_equal(session.run(IDS)["y"], table[IDS["ids"]])
