"""The record of runtime options, the keywords of Session and the commands' flags stay one list."""

import inspect

import onnx
import pytest

import netconv
from netconv.runtime.engine import Engine
from netconv.runtime.options import RuntimeOptions
from tests.support.graphs import convert, make_model

SOURCE = make_model("(float[1,3,4,4] x) => (float[] y)", "c = Conv(x, w) y = Relu(c)", w=(4, 3, 1, 1))


def test_each_option_is_a_keyword_of_session_with_the_same_default():
    keywords = dict(inspect.signature(netconv.Session).parameters)
    del keywords["model"]
    defaults = {name: None if default == {} else default for name, default in vars(RuntimeOptions()).items()}
    assert {name: keyword.default for name, keyword in keywords.items()} == defaults


@pytest.mark.parametrize("function", ["Session", "validate", "bench"])
def test_every_keyword_is_handed_on(function, monkeypatch):
    def stop(**given):
        received.update(given)
        raise netconv.NetconvError("far enough")

    received = set()
    monkeypatch.setattr(RuntimeOptions, "from_keywords", stop)
    with pytest.raises(netconv.NetconvError, match="far enough"):
        getattr(netconv, function)(convert(SOURCE))
    assert received == set(vars(RuntimeOptions()))


def test_keywords_may_take_looser_forms_than_the_fields():
    given = RuntimeOptions.from_keywords(kernels=None, local_sizes={"c": [2, 2]}, precision="fp16", keep_fp32="conv")
    assert given == RuntimeOptions(local_sizes={"c": (2, 2)}, precision="fp16", keep_fp32=["conv"])


def test_an_unknown_keyword_is_refused():
    with pytest.raises(netconv.NetconvError, match="precission"):
        netconv.Session(convert(SOURCE), precission="fp16")


@pytest.mark.parametrize("command", ["run", "validate", "bench", "tune", "report"])
def test_every_flag_reaches_the_engine(command, tmp_path, cli, monkeypatch):
    def stop(engine, compiler, device, settings, options):
        received.append(options)
        raise netconv.NetconvError("far enough")

    received = []
    monkeypatch.setattr(Engine, "__init__", stop)
    onnx.save(SOURCE, tmp_path / "m.onnx")
    flags = "--device 0 --kernel-family gpu --kernel c=conv_plain --local-size c=2,2 --precision fp16 --keep-fp32 y"
    cli(command, tmp_path / "m.onnx", *flags.split(), status=2)
    (options,) = received
    assert options == RuntimeOptions(
        device="0",
        kernel_family="gpu",
        kernels={"c": "conv_plain"},
        local_sizes={"c": (2, 2)},
        precision="fp16",
        keep_fp32=("y",),
        progress=options.progress,
    )
