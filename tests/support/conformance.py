"""ONNX's node conformance cases. `python -m tests.support.conformance` runs them and writes docs/operators.md."""

import functools
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import netconv

_T = onnx.TensorProto
TYPES = {_T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.BOOL}
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TABLE_HEADING = "## Conformance\n"


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node") if _is_in_scope(case)}


def _is_in_scope(case):
    graph = case.model.graph
    return (
        "_expanded" not in case.name
        and not any(node.domain or any(each.type == each.GRAPH for each in node.attribute) for node in graph.node)
        and all(info.type.tensor_type.elem_type in TYPES for info in (*graph.input, *graph.output))
    )


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def passes(case):
    """False if netconv refuses the case by name. A wrong answer raises."""
    graph = case.model.graph
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(case.model, Path(folder, "m.onnx"))
            netconv.save(netconv.convert(Path(folder, "m.onnx")), Path(folder, "m.json"))
            session = netconv.Session(netconv.load(Path(folder, "m.json")))
        for inputs, expected in case.data_sets:
            outputs = session.run({info.name: _array(x) for info, x in zip(graph.input, inputs, strict=True)})
            for actual, wanted in zip(outputs.values(), map(_array, expected), strict=True):
                _assert_right(case, actual, wanted)
    except netconv.NetconvError as error:
        if not any(node.op_type in str(error) for node in graph.node):
            raise
        return False
    return True


def _assert_right(case, actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(actual, wanted)
        return
    # The case's own tolerance, and one rounding at the output's scale for sums that cancel.
    rounding = np.finfo(wanted.dtype).eps * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=case.rtol, atol=case.atol + rounding)


def table(results):
    """`results` has whether each case passed, by name."""
    counts = defaultdict(Counter)
    for name, passed in results.items():
        counts[cases()[name].model.graph.node[-1].op_type][passed] += 1
    groups = {"All cases pass": [], "Some are refused": [], "Refused": []}
    for op, count in sorted(counts.items()):
        if not count[False]:
            groups["All cases pass"].append(f"{op} ({count[True]})")
        elif count[True]:
            groups["Some are refused"].append(f"{op} ({count[True]} of {count.total()} pass)")
        else:
            groups["Refused"].append(f"{op} ({count[False]})")
    rows = "".join(f"| {title} | {', '.join(entries)} |\n" for title, entries in groups.items())
    return (
        f"{TABLE_HEADING}\nonnx {onnx.__version__} has {len(results):,} node cases in the default domain with only "
        "float32, float16, signed integer, uint8 and bool tensors,\nand without subgraphs or expansions. "
        f"**{sum(results.values()):,} pass**, each of the others is refused by name, and none is answered wrongly.\n"
        f"`make operators` runs them and writes this section.\n\n| Result | Operators (cases) |\n|---|---|\n{rows}"
    )


if __name__ == "__main__":
    introduction = PAGE.read_text().partition(TABLE_HEADING)[0]
    PAGE.write_text(introduction + table({name: passes(case) for name, case in cases().items()}))
