"""Deployed models go from ONNX to ONNX, whether or not this runtime can run them."""

import onnx
import pytest

import netconv
from tests.support.graphs import assert_close, run_onnxruntime
from tests.support.shipped_models import shipped_feeds, shipped_path

pytestmark = pytest.mark.slow

# What `count_nodes` gives after onnxsim 0.8.1 and after onnxslim 0.1.99, both with their default settings.
NODES_AFTER_OTHER_TOOLS = {
    "ssdlite": (1769, 1762),
    "piper": (2613, 2670),
    "whisper_decoder": (1363, 1055),  # onnxslim's file fails in ONNX Runtime on the branch with the cache
    "resnet18_qoperator": (34, 34),
    "minilm_fused": (46, 46),
}
# ONNX Runtime's own optimizations move the voice's samples by 2e-4 of the loudest one.
TOLERANCES = {"piper": 1e-3}


def count_nodes(graph):
    """With those in subgraphs, and without Constant nodes, which could as well be initializers."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    bodies = [body for attribute in attributes for body in (attribute.g, *attribute.graphs)]
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, bodies))


def opsets(model):
    return {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}


@pytest.mark.parametrize("name", NODES_AFTER_OTHER_TOOLS)
def test_the_source_is_valid_and_gives_answers_worth_comparing(name):
    onnx.checker.check_model(shipped_path(name), full_check=True)
    source = onnx.load(shipped_path(name))
    for feeds in shipped_feeds(name):
        outputs = run_onnxruntime(source, feeds)
        assert outputs[source.graph.output[0].name].std() > 0.01
        if name == "ssdlite":
            scores = outputs["scores"]
            assert len(scores) > 1
            assert (scores[:-1] - scores[1:]).min() > 2e-4, "rounding could change the order of the detections"


@pytest.mark.parametrize("options", [{}, {"opset": "source"}], ids=["default_opset", "source_opset"])
@pytest.mark.parametrize("name", NODES_AFTER_OTHER_TOOLS)
def test_same_answers_from_no_more_nodes_than_after_onnxsim_or_onnxslim(name, options, tmp_path, record_property):
    netconv.save(netconv.convert(shipped_path(name), disable_pass=["expand-microsoft"], **options), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    source, written = onnx.load(shipped_path(name)), onnx.load(tmp_path / "m.onnx")
    if options:  # a domain that no node uses may be dropped
        assert opsets(written)["ai.onnx"] == opsets(source)["ai.onnx"]
        assert opsets(written).items() <= opsets(source).items()
    for feeds in shipped_feeds(name):
        expected, actual = run_onnxruntime(source, feeds), run_onnxruntime(written, feeds)
        assert list(actual) == list(expected)
        for output in expected:
            assert_close(actual[output], expected[output], TOLERANCES.get(name, 1e-4))
    record_property("nodes", nodes := count_nodes(written.graph))
    assert nodes <= min(NODES_AFTER_OTHER_TOOLS[name])
