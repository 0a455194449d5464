"""ONNX's node cases of every type, from ONNX to ONNX. Where an engine gets the source right, it must the export."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import netconv
from tests.support import conformance
from tests.support.graphs import run_onnxruntime

ENGINES = {
    "onnxruntime": lambda model, feeds: list(run_onnxruntime(model, feeds).values()),
    "reference": lambda model, feeds: ReferenceEvaluator(model).run(None, feeds),
}


def plain(value):
    if isinstance(value, onnx.SequenceProto):
        return onnx.numpy_helper.to_list(value)
    return value if isinstance(value, list | None) else conformance.as_array(value)


def matches(case, actual, wanted):
    if isinstance(wanted, list):
        return len(actual) == len(wanted) and all(matches(case, *pair) for pair in zip(actual, wanted, strict=True))
    if wanted is None or wanted.dtype.kind in "OU":
        return np.array_equal(actual, wanted)
    return actual.shape == wanted.shape and np.allclose(
        actual.astype(complex), wanted.astype(complex), case.rtol, case.atol, equal_nan=True
    )


def gets_right(engine, model, case):
    inputs, expected = case.data_sets[0]
    feeds = {info.name: plain(value) for info, value in zip(case.model.graph.input, inputs, strict=True)}
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        return matches(case, ENGINES[engine](model, feeds), list(map(plain, expected)))
    return False


def passes_checker(model):
    with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return onnx.checker.check_model(model, full_check=True) is None
    return False


def faults(case, folder, *, through_json=False, engines=ENGINES, **options):
    """The engines that fail on the written model, and whether any engine gets the source right."""
    onnx.save(case.model, source := folder / "source.onnx")
    if through_json:
        netconv.save(netconv.convert(source), source := folder / "converted.json")
    netconv.save(netconv.convert(source, **options), folder / "written.onnx")
    written = onnx.load(folder / "written.onnx")
    capable = [engine for engine in engines if gets_right(engine, case.model, case)]
    found = [engine for engine in capable if not gets_right(engine, written, case)]
    if not passes_checker(written) and passes_checker(case.model):
        found.append("checker")
    return found, bool(capable)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow, id="all"), pytest.param(23, id="some")])
@pytest.mark.parametrize("options", [{}, {"opset": "source"}, {"through_json": True}], ids=str)
def test_every_case(options, step, tmp_path):
    names = sorted(conformance.all_cases())[len(str(options)) % step :: step]
    results = {name: faults(conformance.all_cases()[name], tmp_path, **options) for name in names}
    assert {name: found for name, (found, _) in results.items() if found} == {}
    assert sum(is_compared for _, is_compared in results.values()) > 0.9 * len(names)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow, id="all"), pytest.param(23, id="some")])
@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 17])
def test_an_older_opset_gives_the_same_or_is_refused(opset, step, tmp_path):
    wrong, written = {}, 0
    for name in (names := sorted(conformance.cases())[opset % step :: step]):
        case = conformance.with_structure_as_weights(conformance.cases()[name])
        try:
            found, _ = faults(case, tmp_path, engines=["onnxruntime"], opset=opset)
        except netconv.NetconvError as error:
            found = [] if f"opset {opset} cannot express" in str(error) else [str(error)]
        else:
            written += 1
            found = [fault for fault in found if fault == "checker" or loads(tmp_path / "written.onnx")]
        wrong |= {name: found} if found else {}
    assert wrong == {}
    assert written > len(names) / 4


def loads(path):
    """ONNX Runtime has kernels for fewer types in old opsets."""
    try:
        onnxruntime.InferenceSession(path)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return False
    return True
