"""ONNX's node conformance cases. `python -m tests.support.conformance` runs them and writes docs/operators.md."""

import copy
import ctypes
import dataclasses
import functools
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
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
    """Those of the usual types, in the default domain, without subgraphs."""
    return {name: case for name, case in all_cases().items() if _is_in_scope(case)}


@functools.cache
def wider_cases():
    """Every case without strings."""
    return {name: case for name, case in all_cases().items() if not _has_strings(case)}


def _has_strings(case):
    graph = case.model.graph
    declared = "".join(str(info.type) for info in (*graph.input, *graph.output))
    return f"elem_type: {_T.STRING}\n" in declared or f"key_type: {_T.STRING}\n" in declared


def _is_in_scope(case):
    graph = case.model.graph
    return (
        "_expanded" not in case.name
        and not any(node.domain or any(each.type == each.GRAPH for each in node.attribute) for node in graph.node)
        and all(info.type.tensor_type.elem_type in TYPES for info in (*graph.input, *graph.output))
    )


def as_array(value):
    if value is None or isinstance(value, list):
        return value and list(map(as_array, value))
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


def _passes(case, run):
    for inputs, expected in case.data_sets:
        feeds = {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
        if not all(is_right(case, *pair) for pair in zip(run(feeds), map(as_array, expected), strict=True)):
            return False
    return True


def outcome(case):
    """The case "passes", "misses" its tolerance, or is "refused" by name."""
    try:
        session = netconv.Session(convert(case.model))
        return "passes" if _passes(case, lambda feeds: session.run(feeds).values()) else "misses"
    except netconv.NetconvError as error:
        if not any(node.op_type in str(error) for node in case.model.graph.node):
            raise
        return "refused"


def outcome_in_onnxruntime(case):
    """Types that NumPy lacks go in and out as raw bytes."""

    def given(value):
        if not isinstance(value, np.ndarray) or value.dtype.isbuiltin == 1:
            return value
        tensor = onnx.numpy_helper.from_array(value)
        raw = onnxruntime.OrtValue.ortvalue_from_shape_and_type(value.shape, tensor.data_type)
        ctypes.memmove(raw.data_ptr(), tensor.raw_data, len(tensor.raw_data))
        return raw

    def taken(value):
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return as_array(onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw))

    def run(feeds):
        feeds = {name: given(value) for name, value in feeds.items()}
        if not all(info.type.HasField("tensor_type") for info in (*case.model.graph.input, *case.model.graph.output)):
            return session.run(None, feeds)
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        feeds = {name: wrap(value) if isinstance(value, np.ndarray) else value for name, value in feeds.items()}
        return list(map(taken, session.run_with_ort_values(None, feeds)))

    (options := onnxruntime.SessionOptions()).log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        return "passes" if _passes(case, run) else "misses"
    except Exception:  # its errors share no base class
        return "refused"


def wider_outcomes():
    return {name: (outcome(case), outcome_in_onnxruntime(case)) for name, case in wider_cases().items()}


def is_right(case, actual, wanted):
    """As ONNX's own runner judges it, but for integers, which must be exact."""
    if wanted is None or isinstance(wanted, list):
        is_alike = type(actual) is type(wanted) and len(actual or ()) == len(wanted or ())
        return is_alike and all(is_right(case, *pair) for pair in zip(actual or (), wanted or (), strict=True))
    if wanted.dtype.name == "bfloat16":  # the runner allows it two units in the last place
        wide = (array.astype(np.float32) for array in (actual, wanted))
        return actual.dtype == wanted.dtype and is_right(dataclasses.replace(case, rtol=max(case.rtol, 2**-6)), *wide)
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
        f"{totals['misses']} expect values that a correct engine need not give: "
        "two inverse DFTs have 1.9e-7 where the exact result is 0, "
        "at a tolerance of 1e-7,\nand one Bernoulli has NumPy's own draws. `make operators` runs the cases and "
        f"writes this section.\n\n| Result | Operators (cases) |\n|---|---|\n{rows}"
    )


def wider_table(results):
    engines = ("netconv", f"ONNX Runtime {onnxruntime.__version__}")
    counts = map(Counter, zip(*results.values(), strict=True))
    rows = "".join(
        f"| {engine} | {count['passes']:,} | {count['misses']} | {count['refused']} |\n"
        for engine, count in zip(engines, counts, strict=True)
    )
    return (
        f"\nThe {len(results):,} cases without strings add the other types and domains, subgraphs, and operators "
        "decomposed into their\ndefinitions. netconv's further misses are Bernoulli draws, and definitions that lose "
        "precision between their layers.\n\n"
        f"| Engine | Pass | Miss the tolerance | Refused |\n|---|---:|---:|---:|\n{rows}"
    )


if __name__ == "__main__":
    outcomes = wider_outcomes()
    tables = table({name: outcomes[name][0] for name in cases()}) + wider_table(outcomes)
    PAGE.write_text(PAGE.read_text().partition(operator_list.HEADING)[0] + operator_list.section() + tables)
    refused = sorted(name for name in cases() if outcomes[name][0] == "refused")
    (PAGE.parents[1] / "tests" / "runtime" / "refused_cases.txt").write_text("\n".join(refused) + "\n")
