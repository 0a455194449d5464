"""The ranges that `compile` takes, what it refuses, and the other commands on a plan."""

import json
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import netconv
from netconv.base.size_program import Instruction, SizeOp, SizeProgram
from netconv.runtime.compiler.tuning_cache import TunedConfig, problem_key
from netconv.runtime.coverage.columns import ColumnProgram
from netconv.runtime.device.programs import ProgramCache
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.plan.files import read_plan
from netconv.runtime.plan.specialization import PackedConstant
from netconv.runtime.plan_engine import PlanEngine
from netconv.runtime.session import Session
from tests.support.graphs import make_model, random_feeds
from tests.support.plans import CNN, CNN_SIZES, assert_all_agree, compiled, described, rewritten, with_sources
from tests.support.small_decoder import small_decoder

NEGATE = make_model("(float[N,A,B] x) => (y)", "y = Neg(x)")


def ranges_of(model, tmp_path, **options):
    return netconv.compile(model, tmp_path / "m.plan", check=False, **options).ranges


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"input_shape": {"A": 2, "B": (2, 9)}}, {"N": "1", "A": "2", "B": "2:9"}),
        ({"input_shape": {"x": [(1, 2), 2, (2, 10, 4)]}}, {"N": "1:2", "A": "2", "B": "2:10:4"}),
        ({"input_shape": {"x[1]": [2], "B": range(2, 9, 3)}, "batch": (2, 3)}, {"N": "2:3", "A": "2", "B": "2:8:3"}),
    ],
)
def test_the_forms_of_a_range(options, expected, tmp_path):
    assert ranges_of(NEGATE, tmp_path, **options) == expected


def test_a_name_that_an_input_repeats_stands_for_sizes_of_their_own(tmp_path):
    model = make_model("(float[1,size,size] x) => (y)", "y = Neg(x)")
    path = compiled(model, tmp_path, input_shape={"size": (2, 6)})
    assert_all_agree(path, model, [{"x": np.ones((1, 3, 5), "f")}, {"x": np.ones((1, 4, 4), "f")}])


@pytest.mark.parametrize("mask", ['"past + length"', "total", '"past + 1"'])
def test_a_mask_covers_the_past_and_the_new_tokens(mask, tmp_path):
    ranges = ranges_of(small_decoder(mask), tmp_path, input_shape={"length": (1, 2), "past": 9}, state="auto")
    assert ranges == {"batch": "1", "length": "1:2", "past": "0:9", mask.strip('"'): "1:11"}


def test_a_fixed_batch_is_changed(tmp_path):
    model = make_model("(float[1,2,3] x) => (y)", "r = Reshape(x, s) y = Neg(r)", s=[1, 6])
    path = compiled(model, tmp_path, batch=4)
    assert netconv.Session(path).run(np.ones((4, 2, 3), "f"))["y"].shape == (4, 6)
    assert netconv.validate(path)


def test_sizes_that_the_model_refuses_are_counted_and_explained(tmp_path):
    model = make_model(
        "(float[1,1,H,W] x) => (y)",
        "p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(x) u = Resize(p, , s) y = Add(u, x)",
        s=[1.0, 1, 4, 4],
    )
    result = netconv.compile(model, path := tmp_path / "m.plan", input_shape={"H": (8, 400), "W": (8, 400)})
    assert (result.combinations, result.refused_combinations, result.is_exhaustive) == (393**2, 393**2 - 99**2, True)
    session, _ = assert_all_agree(
        path, model, [random_feeds(model, H=h, W=w) for h, w in [(8, 400), (8, 8), (396, 12)]]
    )
    with pytest.raises(netconv.NetconvError, match=r"not compiled for 'x' as \[1, 1, 9, 8\].*Layer 'y' \(Add\)"):
        session.run(random_feeds(model, H=9, W=8))


def test_a_single_odd_size_among_many_gets_its_specialization(tmp_path):
    """No sample of the sizes would find it."""
    model = make_model(
        "(float[1,A] x, float[1,B] z) => (y)",
        """a = Shape<start=1>(x) b = Shape<start=1>(z) m = Mul(a, large) n = Add(m, b) e = Equal(n, odd)
        y = If(e) <then_branch = t () => (float[1,?] p) { p = Neg(x) },
        else_branch = f () => (float[1,?] q) { q = Abs(x) }>""",
        large=[1000],
        odd=[613_347],
    )
    path = compiled(model, tmp_path, input_shape={"A": (2, 900), "B": (2, 900)})
    assert_all_agree(path, model, [random_feeds(model, A=613, B=347), random_feeds(model, A=613, B=348)])


OPERANDS = st.lists(st.tuples(st.integers(-70_000, 70_000), st.integers(-9, 40)), min_size=1, max_size=20)


@given(st.sampled_from([opcode for opcode in SizeOp if opcode >= SizeOp.ADD]), OPERANDS)
def test_many_cases_at_once_give_what_each_gives_alone(opcode, pairs):
    class Inputs:
        def length(self, key):
            return 2

        def number(self, key, position):
            return np.array(pairs)[:, position]

    start = [(SizeOp.GUARD_LENGTH, 0, 2), (SizeOp.READ, 0, 0), (SizeOp.READ, 0, 1), (SizeOp.TO_FLOAT, 0)]
    start += [(SizeOp.TO_FLOAT, 1), (SizeOp.FLOAT_DIVIDE, 2, -1), (SizeOp.GUARD_LESS, -2, 1)]
    takes_floats = opcode > SizeOp.SELECT and opcode != SizeOp.TO_FLOAT
    last = (opcode, 4, 3) if takes_floats else (opcode, 1, 1) if opcode == SizeOp.POWER_OF_TWO else (opcode, 0, 1, 0)
    least = 0 if opcode in (SizeOp.POWER_OF_TWO, SizeOp.FLOOR_DIVIDE, SizeOp.MODULO) else -9  # as the tracer guards
    program = SizeProgram(tuple(Instruction(*each) for each in (*start, last)), (8.0, least), ("x",))
    holds, registers = ColumnProgram(program, [5]).run(Inputs(), np.ones(len(pairs), bool))
    for case, pair in enumerate(pairs):
        alone = program.run({"x": pair})
        assert holds[case] == (alone is not None)
        assert alone is None or registers[5][case] == pytest.approx(alone[5], rel=1e-15)


SEQUENCE = make_model("(float[4] x) => (y)", "s = SplitToSequence(x) y = ConcatFromSequence<axis=0>(s)")
SCALED = make_model("(float[1,1,4,4] x, float[4] s) => (y)", "y = Resize(x, , s)")
FOURIER = make_model("(float[1,T,1] x) => (y)", "y = DFT(x)")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (NEGATE, "--input-shape A=2", "needs the size or the range of 'B', as in --input-shape B=32:128"),
        (NEGATE, "--input-shape A=9:2", "a range from the least to the largest"),
        (NEGATE, "--input-shape A=1:x", "takes a name with sizes or ranges"),
        (NEGATE, "--input-shape C=1:4", "no input 'C', nor such a dimension"),
        (NEGATE, "--input-shape x=1,2", "gives 'x' 2 axes"),
        (NEGATE, "--input-shape x=2,2,2 --batch 3", "two ranges"),
        (NEGATE, "--input-shape x=1,1:99999,1:99999", "more than 2,147,483,647 elements"),
        (NEGATE, "--input-shape x=1,2,2 -o m.json", "name ends in .plan"),
        (NEGATE, "--input-shape x=1,2,2 --kernel y=conv_direct", "cannot run 'conv_direct'"),
        (NEGATE, "--input-shape x=1,2,2 --target m.onnx", "m.onnx"),
        (SCALED, "--batch 1:4", "is fixed at 1"),
        (SCALED, "", "Layer 'y' (Resize): its sizes depend on the floats in 's'"),
        (SEQUENCE, "", "which these layers use: 's' (SplitToSequence), 'y' (ConcatFromSequence)"),
        (FOURIER, "--input-shape T=2:300", "'y' (DFT) need more than 64 specializations"),
    ],
)
def test_refusals(model, flags, message, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    assert message in cli("compile", "m.onnx", *flags.split(), status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_plan_replaces_only_a_plan(tmp_path, cli):
    onnx.save(NEGATE, source := tmp_path / "m.onnx")
    command = ["compile", source, "--input-shape", "x=1,2,2"]
    (tmp_path / "m.plan").write_text("my plans for the summer")
    assert "netconv did not write it" in cli(*command, status=2).err
    cli(*command, "--force")
    assert "Planning segment 0 for [1, 2, 2]" in cli(*command).err


def test_a_kernel_that_the_driver_refuses_is_replaced(tmp_path, monkeypatch, caplog):
    def get(cache, source):
        return original(cache, source + ("#error planted" if "void conv_stem" in source else ""))

    original = ProgramCache.get
    monkeypatch.setattr(ProgramCache, "get", get)
    monkeypatch.setattr(ProgramCache, "__contains__", lambda cache, source: False)
    path = compiled(CNN, tmp_path, input_shape={"H": 8, "W": 8}, kernel_family="cpu")
    assert "Trying the next kernel for 'first'" in caplog.text
    assert_all_agree(path, CNN, [random_feeds(CNN, N=1, H=8, W=8)])


def test_a_plan_that_differs_from_its_source_says_so(tmp_path, caplog):
    model = make_model("(float[4,9] x) => (y)", "m = Mul(x, k) y = Clip(m, low, high)", k=9.0, low=0.0, high=6.0)
    assert netconv.compile(model, tmp_path / "m.plan").is_validated
    converted = netconv.convert(model)
    converted.graph.nodes[0].inputs[1].values = np.array(8, np.float32)
    assert not netconv.compile(converted, tmp_path / "m.plan").is_validated
    assert "The plan's outputs differ from ONNX Runtime's. In 'y', its error is above" in caplog.text


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_quantized_plan_is_held_to_its_own_export(is_wrong, tmp_path, monkeypatch, caplog):
    def run(session, *arguments, **keywords):
        outputs = original(session, *arguments, **keywords)
        return (
            {name: 1.1 * array for name, array in outputs.items()}
            if isinstance(session._engine, PlanEngine) and is_wrong
            else outputs
        )

    original = Session.run
    monkeypatch.setattr(Session, "run", run)
    model = make_model("(float[4,32] x) => (y)", "m = MatMul(x, w) r = Relu(m) y = MatMul(r, v)", w=(32, 32), v=(32, 8))
    quantized = netconv.convert(model, quantize="int8", calibration=[random_feeds(model)])
    assert netconv.compile(quantized, tmp_path / "m.plan").is_validated != is_wrong
    assert ("The plan's outputs differ" in caplog.text) == is_wrong


def test_a_plan_for_another_device_is_tried_here_and_then_refused_here(tmp_path, cli):
    onnx.save(CNN, source := tmp_path / "m.onnx")
    target = described("Mali-G71", tmp_path / "board.json")
    made = cli("compile", source, "--input-shape", "x=1,3,8,8", "--target", target, "--json").json
    assert (made["kernel_family"], made["has_binaries"], made["is_validated"]) == ("gpu", False, True)
    assert "compiled for a GPU of ARM" in cli("run", tmp_path / "m.plan", status=2).err
    assert cli("inspect", tmp_path / "m.plan", "--json").json.items() <= made.items()


def test_run_bench_and_inspect_take_a_plan(cnn_plan, tmp_path, cli):
    np.save(tmp_path / "x.npy", x := random_feeds(CNN, N=1, H=5, W=8)["x"])
    cli("run", cnn_plan, "--input", tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), netconv.Session(cnn_plan).run(x)["y"])
    assert cli("run", cnn_plan, "--input", tmp_path, "--json", status=2).err.count("y.npy") == 1
    assert "compiled for --input-shape H=4:20" in cli("run", cnn_plan, "--input-shape", "H=21", status=2).err
    assert "compiled for --input-shape N=1" in cli("bench", cnn_plan, "--batch", 2, status=2).err
    assert "--precision cannot change a plan" in cli("run", cnn_plan, "--precision", "fp16", status=2).err
    assert "overwrite the source" in cli("run", cnn_plan, "-o", cnn_plan.with_suffix(".onnx"), status=2).err
    assert "It is a compiled plan" in cli("convert", cnn_plan, status=2).err
    report = cli("bench", cnn_plan, "--per-layer", "--iters", 2, "--json").json
    rows = {row["name"]: row for row in report["layers"]}
    assert rows["first"]["device_ms"] > 0
    assert rows["r"]["absorbed_by"] == "first"
    assert "conv_" in cli("bench", cnn_plan, "--per-layer", "--iters", 2).out
    assert cli("bench", cnn_plan, "--sweep", "H=4:20", "--iters", 3, "--json").json["total_ms"] > 0
    assert "x float32[1, 3, 4:20, 8]" in cli("inspect", cnn_plan).out
    assert "Give --plan" in cli("inspect", cnn_plan, "--full", status=2).err
    (segment,) = cli("inspect", cnn_plan, "--plan", "--json").json["segments"]
    assert [each["outputs"] for each in segment["specializations"]] == [{"y": [1, 5]}]
    assert "fuse-activation applied" in cli("inspect", cnn_plan, "--layer", "r").out


def test_a_decoders_plan_is_timed_and_validated(decoder_plan, cli):
    report = netconv.bench(decoder_plan, decode=6, warmup=0)
    assert len(report.tokens) == 7
    assert "6 steps" in str(report)
    assert netconv.validate(decoder_plan, input_shape={"length": 3, "past": 100}, per_layer=True)
    assert [port.name for port in netconv.Session(decoder_plan, state="auto").outputs] == ["logits"]


def test_validate_judges_the_plan_itself(cnn_plan, tmp_path):
    assert netconv.validate(cnn_plan, per_layer=True).layers
    plan = read_plan(cnn_plan)
    constants = (b.constant for s in plan.specializations() for b in s.buffers if b.constant and b.dtype.kind == "f")
    weights = [constant for constant in constants if constant.array.size > 39]
    for constant in set(weights):
        object.__setattr__(constant, "array", PackedConstant(constant.array * np.float32(1.05)).array)
    result = netconv.validate(rewritten(cnn_plan, cnn_plan.with_name("wrong.plan"), lambda _: plan), per_layer=True)
    assert not result.passed
    assert "differ from its model's" in result.notices[-1]


def test_a_plan_finds_its_model_or_asks_for_the_source(tmp_path, cli):
    onnx.save(CNN, tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx", "--disable-fusing", "r")
    cli("compile", tmp_path / "m.json", "--input-shape", "x=1,3,8,8")
    (tmp_path / "m.json").unlink()
    assert "disabled" in cli("inspect", tmp_path / "m.plan", "--layer", "r").out  # converted again, as it was
    shutil.move(tmp_path / "m.onnx", tmp_path / "moved.onnx")
    assert "Give its place with --onnx" in cli("validate", tmp_path / "m.plan", status=2).err
    cli("validate", tmp_path / "m.plan", "--onnx", tmp_path / "moved.onnx")
    assert json.loads(cli("bench", tmp_path / "m.plan", "--iters", 2, "--json").out)["median_ms"] > 0


def test_a_plan_builds_no_program_where_it_was_compiled(device, tmp_path, monkeypatch):
    """Its sources are replaced by some that cannot be built, so only its binaries can give the answer."""
    path = compiled(CNN, tmp_path, input_shape=CNN_SIZES, device=device.index)

    def spoilt(plan):
        binaries = {f"#error planted\n{source}": binary for source, binary in plan.binaries.items()}
        plan = with_sources(plan, lambda source, layer: f"#error planted\n{source}")
        return type(plan)(**vars(plan) | {"binaries": binaries})

    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path / "empty"))
    assert_all_agree(rewritten(path, tmp_path / "spoilt.plan", spoilt), CNN, [random_feeds(CNN, N=1, H=7, W=8)])
    assert not (tmp_path / "empty" / "programs").exists()


def test_a_mask_of_something_else_is_no_sum(tmp_path):
    model = make_model(
        "(float[1,S] x, float[1,E] src_mask, float[1,P] past) => (y, present)",
        "present = Concat<axis=1>(past, x) a = ReduceSum(present) y = Mul(src_mask, a)",
    )
    path = compiled(model, tmp_path, input_shape={"S": (1, 2), "P": (0, 4), "E": (1, 9)}, state="auto", check=False)
    assert netconv.Session(path).run({"x": np.ones((1, 1), "f"), "src_mask": np.ones((1, 7), "f")})["y"].size == 7


def test_a_cache_with_the_name_of_another_size_still_starts_empty(tmp_path):
    model = make_model(
        "(float[1,S] x, float[1,S] past) => (y, present)", "present = Concat<axis=1>(past, x) y = Neg(present)"
    )
    session = netconv.Session(compiled(model, tmp_path, input_shape={"S": (1, 8)}, state="auto", check=False))
    assert [session.run(np.ones((1, n), "f"))["y"].size for n in (3, 1, 2)] == [3, 4, 6]


def test_inputs_whose_sizes_have_names_of_their_own(tmp_path):
    """There are too many combinations to try, and the ones that matter have equal shapes."""
    model = make_model("(float[a,b] x, float[c,d] z) => (y)", "y = Add(x, z)")
    path = compiled(model, tmp_path, input_shape=dict.fromkeys("xz", ((1, 8), (1, 512))), check=False)
    runs = [dict.fromkeys("xz", np.ones((batch, length), "f")) for batch in (1, 2, 8) for length in (1, 2, 8, 512)]
    assert_all_agree(path, model, runs)
    assert ranges_of(model, tmp_path, batch=(1, 3), input_shape={"b": 2, "d": 2}) == {"a": "1:3", "b": "2", "d": "2"}
    assert ranges_of(model, tmp_path, batch=2, input_shape={"b": 2, "c": 1, "d": 2})["c"] == "1"


def test_bounds_that_are_inputs(tmp_path):
    model = make_model("(float[6,6] x, int64[2] a, int64[2] b) => (y)", "y = Slice(x, a, b)")
    x = random_feeds(model)["x"]
    bounds = [([0, 0], [6, 6]), ([1, 2], [2, 99]), ([3, 1], [3, 4]), ([1, 0], [-1, 1]), ([-4, -100], [-1, -2])]
    rare = {"x": x, "a": np.array([-3, 1]), "b": np.array([5, -1])}
    path = compiled(model, tmp_path, inputs=rare)
    assert_all_agree(path, model, [rare, *({"x": x, "a": np.array(a), "b": np.array(b)} for a, b in bounds)])


def test_a_sample_is_read_at_the_plans_sizes(tmp_path, cli):
    onnx.save(CNN, source := tmp_path / "m.onnx")
    Image.effect_noise((30, 20), 50).convert("RGB").save(tmp_path / "photo.png")
    command = ["compile", source, "--input-shape", "x=1,3,8,8", "--input"]
    assert "is a folder" in cli(*command, tmp_path, status=2).err
    assert cli(*command, tmp_path / "photo.png", "--json").json["is_validated"]


@pytest.mark.parametrize("height", [13, (4, 20)])
def test_tuning_results_are_applied(height, tmp_path, monkeypatch):
    feeds = random_feeds(CNN, N=1, H=13, W=8)
    with inspecting(netconv.Session(CNN)) as inspector:
        task = inspector.replay(feeds).schedule.tasks[0]
        other = task.choice.ranked[1]
        tuned = {
            problem_key(task.problem, inspector.selector.target): TunedConfig(other.name, None, other.variant.version)
        }
    monkeypatch.setattr("netconv.workflows.compiling.workflow.read_tuned", lambda identity: tuned)
    for use_tuning in (True, False):
        options = {"input_shape": {"H": height, "W": 8}, "inputs": feeds, "use_tuning": use_tuning, "check": False}
        first = next(read_plan(compiled(CNN, tmp_path, **options)).specializations()).tasks[0]
        assert ((first.kernel, first.reason) == (other.name, "tuned")) == use_tuning


def test_values_that_no_guess_fits_need_a_sample(tmp_path):
    model = make_model(
        "(float[300003] x, int64[1] n) => (y)",
        "z = ConstantOfShape(n) zeros = Concat<axis=0>(z, z, z) flat = Reshape(x, all) y = Add(flat, zeros)",
        all=[-1],
    )
    with pytest.raises(netconv.NetconvError, match=r"none that were tried fit\. Give an --input"):
        compiled(model, tmp_path)
    feeds = random_feeds(model) | {"n": np.array([100001])}
    assert_all_agree(compiled(model, tmp_path, inputs=feeds), model, [feeds])
