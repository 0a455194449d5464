"""ONNX's node conformance cases. `python -m tests.support.conformance` runs them and writes docs/operators.md."""

import copy
import dataclasses
import functools
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import netconv
from tests.support import operator_list
from tests.support.graphs import convert

_T = onnx.TensorProto
TYPES = {_T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.BOOL}
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TABLE_HEADING = "## Conformance\n"


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


@functools.cache
def cases():
    """Those of the types that the runtime takes."""
    return {name: case for name, case in all_cases().items() if _is_in_scope(case)}


def _is_in_scope(case):
    graph = case.model.graph
    return (
        "_expanded" not in case.name
        and not any(node.domain or any(each.type == each.GRAPH for each in node.attribute) for node in graph.node)
        and all(info.type.tensor_type.elem_type in TYPES for info in (*graph.input, *graph.output))
    )


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def with_inputs_as_weights(case, names=None):
    """The case on its first inputs, of which the model holds these, or all, itself."""
    model, (inputs, expected), fed = copy.deepcopy(case.model), case.data_sets[0], []
    del model.graph.input[:]
    for info, value in zip(case.model.graph.input, inputs, strict=True):
        if names is None or info.name in names:
            model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), info.name))
        else:
            model.graph.input.append(info)
            fed.append(value)
    model.ir_version = max(model.ir_version, 4)
    return dataclasses.replace(case, model=model, data_sets=[(fed, expected)])


def with_structure_as_weights(case):
    """All but the first input, as real models have their axes, bounds and sizes."""
    return with_inputs_as_weights(case, [info.name for info in case.model.graph.input[1:]])


def outcome(case):
    """The case "passes", "misses" its tolerance, or is "refused" by name."""
    graph = case.model.graph
    try:
        session = netconv.Session(convert(case.model))
        for inputs, expected in case.data_sets:
            feeds = {info.name: as_array(x) for info, x in zip(graph.input, inputs, strict=True)}
            for actual, wanted in zip(session.run(feeds).values(), map(as_array, expected), strict=True):
                if not is_right(case, actual, wanted):
                    return "misses"
    except netconv.NetconvError as error:
        if not any(node.op_type in str(error) for node in graph.node):
            raise
        return "refused"
    return "passes"


def is_right(case, actual, wanted):
    """As ONNX's own runner judges it, but for integers, which must be exact."""
    if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(actual, wanted)
    return np.allclose(actual, wanted, case.rtol, case.atol, equal_nan=True)


def table(results):
    """`results` has each case's outcome, by name."""
    counts = defaultdict(Counter)
    for name, result in results.items():
        counts[cases()[name].model.graph.node[-1].op_type][result == "passes"] += 1
    groups = {"All cases pass": [], "Some do not": [], "Refused": []}
    for op, count in sorted(counts.items()):
        if not count[False]:
            groups["All cases pass"].append(f"{op} ({count[True]})")
        elif count[True]:
            groups["Some do not"].append(f"{op} ({count[True]} of {count.total()} pass)")
        else:
            groups["Refused"].append(f"{op} ({count[False]})")
    rows = "".join(f"| {title} | {', '.join(entries)} |\n" for title, entries in groups.items())
    totals = Counter(results.values())
    return (
        f"{TABLE_HEADING}\nonnx {onnx.__version__} has {len(results):,} node cases in the default domain with only "
        "float32, float16, signed integer, uint8 and bool tensors,\nand without subgraphs or expansions. At each "
        f"case's own tolerance **{totals['passes']:,} pass**, and {totals['refused']} are refused by name. The other\n"
        f"{totals['misses']} are inverse DFTs whose expected output has 1.9e-7 where the exact result is 0, at a "
        "tolerance of 1e-7, so the exact\nresult fails them too. `make operators` runs the cases and writes this "
        f"section.\n\n| Result | Operators (cases) |\n|---|---|\n{rows}"
    )


if __name__ == "__main__":
    outcomes = {name: outcome(case) for name, case in cases().items()}
    PAGE.write_text(PAGE.read_text().partition(operator_list.HEADING)[0] + operator_list.section() + table(outcomes))
