"""The records, the lowerings, the expression table and the manual agree."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import netconv
from netconv.ir.ops.record import Batch, Kind
from netconv.ir.ops.table import CATEGORIES, ELEMENTWISE, OPERATORS, record_of
from netconv.kernels.core.expressions import EXPRESSIONS
from netconv.runtime.compiler.lowering.operators import elementwise
from netconv.runtime.compiler.lowering.table import LOWERINGS
from tests.support import conformance, operator_list
from tests.support.graphs import assert_close, convert, make_model, random_feeds, run_onnxruntime


def test_records_lowerings_and_the_manual_agree():
    assert sum(len(category.OPERATORS) for category in CATEGORIES) == len(OPERATORS), "an operator has two records"
    assert all(record_of(op).name == op for op in LOWERINGS), "a lowering has no record"
    for category in CATEGORIES:
        lowered = {operator.name for operator in category.OPERATORS} & LOWERINGS.keys()
        if lowered:
            module = importlib.import_module(category.__name__.replace("ir.ops", "runtime.compiler.lowering.operators"))
            assert set(module.LOWERINGS) == lowered, "a lowering stands in another category than its record"
    rows = {key.partition("/")[0] for key in EXPRESSIONS}
    assert rows | set(elementwise.SPECIAL) | {"CastLike", "Mean"} == ELEMENTWISE
    for name, operator in OPERATORS.items():
        if operator.result_type:  # netconv's own
            continue
        schema = onnx.defs.get_schema(name)
        assert (
            all(position < schema.max_input for position in (*operator.structural, operator.second_factor - 1))
            or not schema.inputs
        )
        assert operator.kind != Kind.LINEAR or operator.flops, name
        assert name not in ELEMENTWISE or (operator.evaluate and operator.batch), name
        assert name in LOWERINGS or operator.batch in (None, Batch.EVERY_INPUT, Batch.OTHER_AXES), name
    assert operator_list.section() in conformance.PAGE.read_text(), "run `make operators`"


def flops(cli, folder, model):
    onnx.save(model, folder / "m.onnx")
    return cli("inspect", folder / "m.onnx", "--json").json["flops"]


def test_the_flops_of_attention_are_pytorch_s(cli, tmp_path):
    q, k, v = torch.ones(2, 4, 5, 8), torch.ones(2, 4, 7, 8), torch.ones(2, 4, 7, 6)
    with FlopCounterMode(display=False) as counter:
        (q @ k.mT) @ v
    signature = "(float[2,4,5,8] q, float[2,2,7,8] k, float[2,2,7,6] v) => (float[] y)"
    assert flops(cli, tmp_path, make_model(signature, "y = Attention(q, k, v)", 23)) == counter.get_total_flops()


BYTES = {"w": np.ones((4, 5), np.uint8), "f": np.ones((6, 2, 3), np.uint8), "s": 0.5, "z": np.array(3, np.uint8)}
CASES = {
    "lstm": ("float[7,2,4]", "y = LSTM<hidden_size=3>(x, i, r)", 2 * 7 * 2 * 12 * (4 + 3)),
    "einsum": ("float[2,3,4]", 'y = Einsum<equation="bik,kj->jbi">(x, m)', 2 * 2 * 3 * 4 * 5),
    "integer product": ("uint8[2,3,4]", "y = MatMulInteger(x, w, z)", 2 * 2 * 3 * 4 * 5),
    "quantized product": ("uint8[2,3,4]", "y = QLinearMatMul(x, s, z, w, s, z, s, z)", 2 * 2 * 3 * 4 * 5),
    "quantized convolution": ("uint8[2,2,9]", "y = QLinearConv(x, s, z, f, s, z, s, z)", 2 * 2 * 6 * 7 * 6),
}


def case_model(declared, body):
    model = make_model(f"({declared} x) => (float[] y)", body, i=(1, 12, 4), r=(1, 12, 3), m=(4, 5), **BYTES)
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("name", CASES)
def test_flops(name, cli, tmp_path):
    assert flops(cli, tmp_path, case_model(*CASES[name][:2])) == CASES[name][2]


@pytest.mark.parametrize("name", [name for name in CASES if name != "lstm"])
def test_they_are_re_batched(name):
    declared, body, _ = CASES[name]
    larger = case_model(declared.replace("[2", "[5"), body)
    feeds = random_feeds(larger)
    session = netconv.Session(convert(case_model(declared, body), batch=5))
    assert_close(session.run(feeds)["y"], run_onnxruntime(larger, feeds)["y"])


def test_an_einsum_that_sums_over_the_batch_is_not_re_batched():
    with pytest.raises(netconv.NetconvError, match=r"Layer 'y'.*from 2 to 5"):
        convert(case_model("float[2,3,4]", 'y = Einsum<equation="bik,kj->ij">(x, m)'), batch=5)
