"""Small models in ONNX's text syntax, and their check against ONNX Runtime."""

import hashlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import onnx
import onnx.parser
import onnxruntime

import netconv
from netconv.analysis.signature import checked_inputs


def make_model(signature, body, opset=17, **weights):
    """A weight is an array, or a shape tuple for seeded random values. A layer is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {signature} {{ {body} }}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.standard_normal(value).astype(np.float32)
        elif not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def norm_weights(channels):
    """For `BatchNormalization(x, gamma, beta, mean, variance)`."""
    variance = np.linspace(0.5, 2, channels, dtype=np.float32)
    return {"gamma": (channels,), "beta": (channels,), "mean": (channels,), "variance": variance}


def random_feeds(model, seed=1, **sizes):
    """`sizes` gives the named dimensions; the default is 3."""
    random = np.random.default_rng(seed)
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for info in model.graph.input:
        if info.name not in weights:
            kind = info.type.tensor_type
            shape = [dim.dim_value if dim.dim_value > 0 else sizes.get(dim.dim_param, 3) for dim in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds[info.name] = np.asarray(2 * random.standard_normal(shape), dtype)
    return feeds


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * float(scale))
    else:
        np.testing.assert_array_equal(actual, expected)


def convert(model, **options):
    """Through the files, so that every test also covers saving and loading."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "model.onnx"), Path(folder, "model.json")
        onnx.save(model, source)
        netconv.save(netconv.convert(source, **options), target)
        return netconv.load(target)


def assert_agrees(session, model, feeds, tolerance=1e-5):
    expected, actual = run_onnxruntime(model, feeds), session.run(feeds)
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)


def checked(model, feeds=None, tolerance=1e-5, device=None, **options):
    """Converts the model, requires ONNX Runtime's outputs from it, and returns it."""
    converted = convert(model, **options)
    session = netconv.Session(converted, device=device and device.index)
    assert_agrees(session, model, feeds or random_feeds(model), tolerance)
    return converted


def operators(converted):
    """One entry for each layer, such as "Conv+Relu"."""
    return ["+".join(node.op for node in group) for group in converted.layers()]


def decisions(converted, pass_name, outcome):
    return [each for each in converted.decisions if (each.pass_name, each.outcome) == (pass_name, outcome)]


def scheduled(converted, feeds, **session_options):
    """The runtime's layers by name."""
    schedule = plan_facts(netconv.Session(converted, **session_options), feeds).schedule
    return {layer.work.name: layer for layer in schedule.layers}


def plan_facts(session, feeds):
    """What the plan behind `session.run(feeds)` says. The replay itself must not leave the session's lock."""
    from netconv.runtime.inspection.inspector import inspecting

    with inspecting(session) as inspector:
        run = inspector.replay(checked_inputs(inspector.model, feeds, optional=inspector.pairs))
        return SimpleNamespace(schedule=run.schedule, activation_bytes=run.activation_bytes)


def edit_weights(path, name, change):
    """Changes one tensor of a converted model, in the way that the manual describes."""
    document = json.loads(path.read_text())
    (entry,) = [entry for entry in document["constants"] if entry["name"] == name]
    with h5py.File(weights := path.with_name(document["weights"]["file"]), "r+") as file:
        file[entry["dataset"]][...] = change(file[entry["dataset"]][()])
    document["weights"]["sha256"] = hashlib.sha256(weights.read_bytes()).hexdigest()
    path.write_text(json.dumps(document))
