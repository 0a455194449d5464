"""Small compiled plans, and the comparison of their runs in Python, in C and in ONNX Runtime."""

import json
from dataclasses import replace

import onnx

import netconv
from netconv.runtime.plan.files import read_plan
from netconv.runtime.plan.serialization import to_bytes
from netconv.runtime.plan.specialization import PlannedDispatch
from tests.support.c_runner import CSession
from tests.support.gpus import GPUS
from tests.support.graphs import assert_close, make_model, run_onnxruntime
from tests.support.round_trips import assert_same_bits

CNN = make_model(
    "(float[N,3,H,W] x) => (y)",
    """first = Conv<pads=[1,1,1,1]>(x, w1) r = Relu(first) second = Conv(r, w2) t = Tanh(second)
    pooled = GlobalAveragePool(t) y = Flatten(pooled)""",
    w1=(8, 3, 3, 3),
    w2=(5, 8, 1, 1),
)
CNN_SIZES = {"H": (4, 20), "W": 8}
DECODER_SIZES = {"length": (1, 8), "past": (0, 140)}
SEARCH = make_model(
    "(float[N,4] x, int64 n) => (y)",
    """r = ReduceMax<axes=[1], keepdims=0>(x)  k = Greater(r, zero)  c = Compress<axis=0>(x, k)
    y = Loop(n, yes, c) <body = b (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] u) {
        p = MatMul(v, w)  u = Tanh(p)  on = Identity(go) }>""",
    zero=0.0,
    yes=True,
    w=(4, 4),
)


def compiled(model, folder, name="m", **options):
    """Saves the model, compiles it, and returns the plan's path."""
    onnx.save(model, folder / f"{name}.onnx")
    netconv.compile(folder / f"{name}.onnx", path := folder / f"{name}.plan", **options)
    return path


def assert_all_agree(path, model, runs, device=None, tolerance=1e-4):
    """Python gives ONNX Runtime's outputs, and C gives Python's bits. Returns the two sessions."""
    session, in_c = netconv.Session(path, device=device and device.index), CSession(path, device)
    for feeds in runs:
        outputs = session.run(feeds)
        assert_same_bits(in_c.run(feeds), outputs)
        for name, expected in run_onnxruntime(model, feeds).items():
            assert_close(outputs[name], expected, tolerance)
    return session, in_c


def with_sources(plan, change):
    """Returns the plan with `change(source, layer's name)` for each launch, and with no merged ones."""

    def changed(specialization):
        launches = (
            launch._replace(source=change(launch.source, specialization.layer_of(number).name))
            for number, launch in enumerate(specialization.launches)
        )
        return replace(specialization, launches=tuple(launches), dispatch=PlannedDispatch())

    segments = (s._replace(specializations=tuple(map(changed, s.specializations))) for s in plan.plan.segments)
    return replace(plan, plan=replace(plan.plan, segments=tuple(segments)))


def rewritten(path, target, change):
    target.write_bytes(to_bytes(change(read_plan(path))))
    return target


def described(gpu, path):
    """Writes what `netconv-run --describe` would print on that GPU."""
    own = {"format": "netconv device", "version": 1, "name": gpu, "identity": gpu, "has_float64": False}
    path.write_text(json.dumps(own | vars(GPUS[gpu])))
    return path
