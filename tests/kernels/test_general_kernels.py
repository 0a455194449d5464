from dataclasses import replace

import numpy as np
import pytest
import torch

import netconv
from netconv.ir.windows import Window
from netconv.kernels.core.formula import RESULT, Output, lookup, term
from netconv.kernels.core.problems import Attention, Elementwise, MatMul, Normalize, Pool, Reduce, Scan, Scatter, TopK
from netconv.kernels.core.view import View
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.targets import target_of
from tests.support.gpus import LARGE_GPU
from tests.support.graphs import convert, make_model
from tests.support.kernels import Bench

families = pytest.mark.parametrize("family", ["cpu", "gpu"])


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "b_is"),
    [
        ((1, 131), (131, 77), "weights"),
        ((3, 13, 5), (5, 33), "weights"),
        ((2, 3, 7, 9), (2, 3, 9, 21), "computed"),
        ((2, 1, 7, 9), (3, 9, 21), "transposed"),
    ],
)
def test_matrix_product(a_shape, b_shape, b_is, device):
    bench = Bench()
    a, b = bench.normal(*a_shape), bench.normal(*b_shape)
    expected = a.astype(float) @ b
    b_view = View.constant(b) if b_is == "weights" else bench.input(b, (0, 2, 1) if b_is == "transposed" else None)
    (problem,) = MatMul.batched(Output(bench.output(expected.shape)), bench.input(a), b_view)
    expected = expected.reshape(problem.output.shape)
    assert bench.check(device, problem, expected, target_of(device, "cpu")) >= {"gemm_tiled", "gemm_plain"}
    assert bench.check(device, problem, expected, LARGE_GPU) == {
        "gemm_local",
        "gemm_local_lean",
        "gemm_registers",
        "gemm_plain",
    }


@pytest.mark.parametrize("cores", [2, 4, 8])
def test_one_row_is_divided_evenly_among_the_cores(cores, cpu_device):
    bench, target = Bench(), replace(target_of(cpu_device, "cpu"), cores=cores)
    a, b = bench.input(bench.normal(1, 784)), View.constant(bench.normal(784, 512))
    (problem,) = MatMul.batched(Output(bench.output((1, 512))), a, b)
    best = candidates(problem, target)[0]
    assert best.variant.name == "gemm_tiled"
    assert 512 % (cores * best.tile[1] * target.lanes) == 0


@pytest.mark.parametrize(("k", "columns"), [(131, 1100), (5, 3)])
def test_a_row_with_zeros(k, columns, device):
    bench = Bench()
    a, b = np.maximum(bench.normal(1, k), 0), bench.normal(k, columns)
    a[0, :2], b[0, 1] = 0, np.inf  # skipping that zero would hide the NaN
    (problem,) = MatMul.batched(Output(bench.output((1, columns))), bench.input(a), View.constant(b), density=0.5)
    with np.errstate(invalid="ignore"):
        expected = (a.astype(float).T * b).sum(0).reshape(problem.output.shape)
    assert np.isnan(expected).sum() == 1
    assert "gemm_sparse" in bench.check(device, problem, expected, target_of(device, "cpu"))


@pytest.mark.parametrize(("rows", "k", "columns"), [(1, 300, 37), (3, 16, 5), (13, 45, 50)])
def test_product_with_a_table(rows, k, columns, device):
    bench = Bench()
    a, table = bench.normal(rows, k), View.constant(bench.normal(columns, k))
    table.storage.is_looked_up = True
    (problem,) = MatMul.batched(Output(bench.output((rows, columns))), bench.input(a), table.move(0, 1))
    expected = (a.astype(float) @ table.values().T).reshape(problem.output.shape)
    assert "gemm_dots" in bench.check(device, problem, expected, target_of(device, "cpu"))


@families
@pytest.mark.parametrize(("members", "queries", "keys", "size"), [(3, 1, 131, 20), (2, 7, 67, 16), (1, 9, 1, 70)])
def test_attention(members, queries, keys, size, family, device):
    bench = Bench()
    q, k, v = bench.normal(3, members, queries, size), bench.normal(3, keys, size), bench.normal(3, keys, size + 1)
    mask, inner = bench.normal(queries, keys), Output(View.empty((3, members, queries, keys)))
    scores = inner.of(term("{0} * 0.25f + {1}", RESULT, bench.input(mask)))
    problem = Attention(Output(bench.output((*q.shape[:3], size + 1))), *map(bench.input, (q, k, v)), scores, inner)
    tensors = (torch.tensor(each).double() for each in (q, k[:, None], v[:, None], mask))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.25).numpy()
    assert bench.check(device, problem, expected, target_of(device, family))


@families
@pytest.mark.parametrize(
    ("shape", "other_shape", "order"),
    [
        ((3, 5, 37), (5, 1), None),
        ((9001,), (9001,), None),
        ((2, 19, 3), (3,), None),
        ((3, 17, 21), (17, 21), (2, 0, 1)),
    ],
)
def test_elementwise_with_broadcasting(shape, other_shape, order, family, device):
    bench = Bench()
    x, other = bench.normal(*shape), bench.normal(*other_shape)
    output = Output(bench.output(shape, order)).of(term("{0} - 2.0f * {1}", bench.input(x), bench.input(other)))
    assert bench.check(device, Elementwise(output), x - 2 * other, target_of(device, family))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rows_with_every_length_of_last_vector(dtype, device):
    for width in range(17, 33):
        bench = Bench(dtype)
        x = bench.normal(3, width)
        problem = Elementwise(Output(bench.output(x.shape)).of(term("-{0}", bench.input(x))))
        bench.check(device, problem, -x, target_of(device, "cpu"))


def test_a_sigmoid_keeps_its_digits_everywhere(device):
    x = np.float32([*np.linspace(-86, 30, 200_001), np.inf, 3e38, -90, -3e38, -np.inf, np.nan])
    model = convert(make_model("(float[N] x) => (float[N] y)", "y = Sigmoid(x)"))
    y = netconv.Session(model, device=device.index).run({"x": x})["y"]
    np.testing.assert_allclose(y[:-6], torch.tensor(x[:-6]).double().sigmoid(), rtol=1e-6)
    np.testing.assert_allclose(y[-6:], [1, 1, 0, 0, 0, np.nan], rtol=0, atol=1e-38)


def test_a_max_pool_passes_on_nan_and_infinity_alone(device):
    bench = Bench()
    x = bench.normal(1, 1, 4, 6, 19) * np.float32(1e30)  # whose squares overflow
    x[0, 0, 0, :4, 0] = np.nan, 1, np.inf, -np.inf
    x[0, 0, 2:, :2, 18], x[0, 0, 3, 5, 18] = -np.inf, np.nan
    expected = x.reshape(1, 1, 2, 2, 3, 2, 19).max(axis=(3, 5))
    window = Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)).with_rank(3)
    assert bench.check(device, Pool(Output(bench.output(expected.shape)), bench.input(x), window, "max"), expected)


@families
@pytest.mark.parametrize("kind", ["max", "average", "average_with_padding"])
def test_pool_with_a_last_partial_window(kind, family, device):
    bench = Bench()
    x = bench.normal(3, 1, 8, 11, 21) - 3
    image = torch.tensor(x[:, 0]).movedim(-1, 1)
    if kind == "max":
        pooled = torch.nn.functional.max_pool2d(image, 3, 2, 1, ceil_mode=True)
    else:
        pooled = torch.nn.functional.avg_pool2d(image, 3, 2, 1, ceil_mode=True, count_include_pad=kind != "average")
    expected = pooled.movedim(1, -1).numpy()[:, None]
    window = Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)).with_rank(3)
    problem = Pool(Output(bench.output(expected.shape)), bench.input(x), window, kind)
    assert bench.check(device, problem, expected, target_of(device, family))


@pytest.mark.parametrize(("kind", "reference"), [("sum", np.sum), ("max", np.max)])
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1), (1, 2, 3, 0)], ids=["reduced axis", "kept axis", "batch"])
def test_reduce_with_each_axis_innermost(kind, reference, order, device):
    bench = Bench()
    x = bench.normal(3, 21, 5, 1061) - 9
    output = Output(bench.output((3, 21))).of(term("-{0}", RESULT))
    problem, expected = Reduce(output, bench.input(x, order), kind), -reference(x.astype(float), axis=(2, 3))
    assert bench.check(device, problem, expected, target_of(device, "cpu")) == {"reduce"}
    assert bench.check(device, problem, expected, LARGE_GPU) == {"reduce", "reduce_teams"}


@pytest.mark.parametrize("order", [None, (2, 0, 1)], ids=["contiguous", "strided"])
@pytest.mark.parametrize("kind", ["softmax", "log_softmax", "layer", "rms"])
def test_normalize(kind, order, device):
    bench = Bench()
    x = 3 * bench.normal(2, 5, 37) - 100
    tensor, functional = torch.tensor(x).double(), torch.nn.functional
    expected = {
        "softmax": tensor.softmax(-1),
        "log_softmax": tensor.log_softmax(-1),
        "layer": functional.layer_norm(tensor, (37,), eps=0.1),
        "rms": functional.rms_norm(tensor, (37,), eps=0.1),
    }[kind]
    problem = Normalize(Output(bench.output(x.shape)), bench.input(x, order), kind, 0.1)
    assert bench.check(device, problem, expected.numpy(), target_of(device, "cpu")) == {"normalize_rows"}
    assert bench.check(device, problem, expected.numpy(), LARGE_GPU) == {"normalize_rows", "normalize_teams"}


@families
def test_lookup(family, device):
    bench = Bench()
    table, rows = bench.normal(11, 37), np.array([[10], [0], [3]], np.int32)
    x = bench.input(table)
    output = Output(bench.output((3, 37))).of(lookup(x.slice(0, 0, 1), View.constant(rows * x.strides[0])))
    assert bench.check(device, Elementwise(output), table[rows[:, 0]], target_of(device, family))


@families
def test_scan(family, device):
    bench = Bench()
    x = bench.normal(3, 5, 37)
    problem = Scan(Output(bench.output(x.shape)), bench.input(x, (2, 0, 1)), "sum", exclusive=True)
    assert bench.check(device, problem, x.cumsum(-1) - x, target_of(device, family))


@pytest.mark.parametrize("count", [1, 7, 37])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_with_ties(count, largest, device):
    bench = Bench()
    x = np.round(3 * bench.normal(5, 37))
    expected = np.argsort(-x if largest else x, kind="stable")[:, :count]
    y = bench.output((expected.size,)).reshape(expected.shape)
    assert bench.check(device, TopK(Output(y), bench.input(x), largest), expected)


@families
def test_scatter_applies_colliding_updates_in_order(family, device):
    bench = Bench()
    updates, y = bench.normal(5, 4), bench.output((5, 3))
    offsets = View.constant(np.array([2, 0, 1, 0], np.int32)).broadcast((5, 4))
    problem = Scatter(Output(y.slice(1, 0, 1).broadcast((5, 4))), bench.input(updates), offsets, 1, "{1}")
    target = target_of(device, family)
    bench.check_launches(device, candidates(problem, target)[0].launches(problem, target), y, updates[:, [3, 2, 0]])
