"""A quantized embedding table stays at its own width, in the file and in memory, and a tied product shares it."""

import numpy as np
import onnx
import pytest
from ml_dtypes import iinfo, int4, uint4

import netconv
from netconv.runtime.compiler.constants import ConstantPool
from netconv.runtime.inspection.inspector import inspecting
from tests.support.graphs import assert_close, convert, make_model, plan_facts, scheduled

ROWS = 3001
# The type, the width, the block, and whether it has zero points.
FORMS = {
    "int8 by row": (np.int8, 96, 0, False),
    "int4": (int4, 224, 32, False),
    "uint4 with zeros": (uint4, 200, 32, True),
    "scales that fit half": (int4, 224, 32, False),
    "odd width": (int4, 77, 32, True),
}
PRODUCTS = {
    "none": "y = Identity(x)",
    "Gather": "v = {table} y = Gather(v, ids)",
    "MatMul": "v = {table} t = Transpose(v) y = MatMul(x, t)",
    "Gemm": "v = {table} y = Gemm<transB=1>(x, v)",
    "one DequantizeLinear": "t = Transpose<perm=[1,0]>(table) y = MatMul(x, t)",
    "integers": "q = QuantizeLinear(x, s, p) d = DequantizeLinear(q, s, p) v = {table} y = Gemm<transB=1>(d, v)",
}
IDS = np.array([[0, ROWS - 1, -1], [-ROWS, 64, 1234]])


def table_model(form, product):
    """Returns the model, its table as floats, and the bytes of the table's codes, scales and zero points."""
    dtype, width, block, has_zeros = FORMS[form]
    random, limits = np.random.default_rng(0), iinfo(dtype)
    shape = (ROWS, -(-width // block)) if block else (ROWS,)
    codes, zeros = (random.integers(limits.min, limits.max + 1, each).astype(dtype) for each in ((ROWS, width), shape))
    scales = np.float32(random.uniform(0.5, 2, shape))
    narrowest = np.float16(scales) if "half" in form else scales
    scales = np.float32(narrowest)
    options = f"axis=1, block_size={block}" if block else "axis=0"
    table = f"DequantizeLinear<{options}>(codes, scales{', zeros' if has_zeros else ''})"
    body = f"table = {table} e = Gather(table, ids) {PRODUCTS[product].format(table=table)}"
    weights = {"codes": codes, "scales": scales, "zeros": zeros, "s": 1.0, "p": np.array(9, np.uint8)}
    model = make_model(f"(int64[2,n] ids, float[m,{width}] x) => (float[2,n,{width}] e, y)", body, 21, **weights)

    def spread(values):
        return np.repeat(np.float32(values).reshape(ROWS, -1), block or width, 1)[:, :width]

    floats = (np.float32(codes) - spread(zeros) * has_zeros) * spread(scales)
    return model, floats, codes.size * limits.bits // 8 + narrowest.nbytes + zeros.size * has_zeros


def feeds_for(floats, rows=1):
    return {"ids": IDS, "x": np.float32(np.random.default_rng(1).integers(-9, 9, (rows, floats.shape[1])))}


@pytest.mark.parametrize(
    ("form", "product", "family"),
    [
        ("int8 by row", "none", "cpu"),
        ("odd width", "Gather", "cpu"),
        ("int8 by row", "MatMul", "cpu"),
        ("scales that fit half", "Gemm", "cpu"),
        ("int4", "one DequantizeLinear", "cpu"),
        ("uint4 with zeros", "MatMul", "cpu"),
        ("uint4 with zeros", "MatMul", "gpu"),
    ],
)
def test_a_table_is_held_once_at_its_own_width(form, product, family, device, monkeypatch):
    held, pack = set(), ConstantPool.pack

    def recording(*args, **kwargs):
        constants = pack(*args, **kwargs)
        held.update(constants.values())
        return constants

    monkeypatch.setattr(ConstantPool, "pack", recording)
    source, floats, size = table_model(form, product)
    session = netconv.Session(convert(source), device=device.index, kernel_family=family)
    for feeds in (feeds_for(floats), feeds_for(floats, 40)):
        results = session.run(feeds)
        np.testing.assert_array_equal(results["e"], floats[IDS])
        expected = {"none": feeds["x"], "Gather": floats[IDS]}.get(product, feeds["x"] @ floats.T)
        assert_close(results["y"], expected)
    assert size <= sum(constant.array.nbytes for constant in held) < 1.1 * size
    assert not any("falls back" in layer.reason for layer in plan_facts(session, feeds).schedule.layers)


def test_packed_tables_give_their_values_back():
    source, floats, _ = table_model("scales that fit half", "MatMul")
    model = convert(source)
    session = netconv.Session(model)
    session.run(feeds_for(floats))
    with inspecting(session) as inspector:
        unpacked = inspector.model.constants()
    for name, values in model.constants().items():
        assert unpacked[name].dtype == values.dtype
        np.testing.assert_array_equal(np.float32(unpacked[name]), np.float32(values))


def test_a_tied_product_of_quantized_inputs_sums_integers():
    source, floats, _ = table_model("int8 by row", "integers")
    model, feeds = convert(source), feeds_for(floats, 3)
    results = netconv.Session(model).run(feeds)
    np.testing.assert_array_equal(results["e"], floats[IDS])
    assert_close(results["y"], feeds["x"] @ floats.T)
    assert "int8" in scheduled(model, feeds)["y"].kernel


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1, 2**32])
def test_an_index_out_of_range_fails_the_run(index):
    source, floats, _ = table_model("int4", "Gemm")
    with pytest.raises(netconv.NetconvError, match=f"out of range for an axis of {ROWS}"):
        netconv.Session(convert(source)).run(feeds_for(floats) | {"ids": np.array([[0], [index]])})


@pytest.mark.parametrize("suffix", ["json", "onnx"])
@pytest.mark.parametrize("form", ["int8 by row", "uint4 with zeros"])
def test_the_file_holds_a_tied_table_once(form, suffix, cli, tmp_path):
    source, _, size = table_model(form, "MatMul")
    onnx.save(source, tmp_path / "source.onnx")
    cli("convert", tmp_path / "source.onnx", "-o", tmp_path / f"m.{suffix}")
    assert sum(path.stat().st_size for path in tmp_path.glob("m.*")) < 1.1 * size


@pytest.mark.parametrize(("options", "axis", "scales"), [("axis=1", 0, (40,)), ("axis=0", 1, (50,))])
def test_other_tables_are_widened_with_a_reason(options, axis, scales):
    random = np.random.default_rng(0)
    codes, scales = random.integers(-128, 128, (50, 40), np.int8), np.float32(random.uniform(1, 2, scales))
    body = f"table = DequantizeLinear<{options}>(codes, scales) y = Gather<axis={axis}>(table, ids)"
    model = convert(make_model("(int64[2] ids) => (y)", body, codes=codes, scales=scales))
    feeds = {"ids": np.array([3, -1])}
    expected = (codes * (scales if axis == 0 else scales[:, None])).take(feeds["ids"], axis)
    np.testing.assert_array_equal(netconv.Session(model).run(feeds)["y"], expected)
    assert scheduled(model, feeds)["y"].reason.startswith("falls back to floats: ")
