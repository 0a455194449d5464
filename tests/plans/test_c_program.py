"""`netconv runner`, and the program netconv-run that it writes."""

import json
import re
import shlex
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import netconv
from netconv.runtime.device.devices import list_devices
from netconv.runtime.plan.files import read_plan
from tests.support.c_runner import PROGRAM_SOURCES, SANITIZERS, SOURCES, build, netconv_run, run_program
from tests.support.graphs import make_model, random_feeds
from tests.support.plans import CNN, SEARCH, assert_all_agree, compiled, rewritten, with_sources
from tests.support.round_trips import assert_same_bits
from tests.support.small_decoder import step_feeds

X = random_feeds(CNN, N=1, H=6, W=8)["x"]


def test_the_sources_are_written_and_no_other_file_is_replaced(tmp_path, cli):
    assert "/*.c -ldl -lm -o netconv-run" in cli("runner", tmp_path / "a b").out
    written = {path.name: path.read_bytes() for path in (tmp_path / "a b").iterdir()}
    assert written == {path.name: path.read_bytes() for path in SOURCES.iterdir()}
    cli("runner", tmp_path / "a b")
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    assert "--force" in cli("runner", tmp_path, status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["CMakeLists.txt", "a b"]


def test_runs_follow_each_other_with_the_state(decoder_plan, tmp_path):
    runs, session = [step_feeds(3, 0), step_feeds(1, 3), step_feeds(1, 4)], netconv.Session(decoder_plan)
    assert_same_bits(run_program(decoder_plan, runs, tmp_path), [[*session.run(feeds).values()] for feeds in runs])
    assert "state past_key_values.0.key float32[1, 2, 0:140, 8]" in netconv_run(decoder_plan).stdout


@pytest.mark.parametrize("stored", [np.asfortranarray(X), X.astype(">f4")], ids=["transposed", "big-endian"])
def test_arrays_as_numpy_saves_them(stored, cnn_plan, tmp_path):
    with open(tmp_path / "a=b.npy", "wb") as file:
        np.lib.format.write_array(file, stored, version=(2, 0))
    netconv_run(cnn_plan, "--input", tmp_path / "a=b.npy", f"--output={tmp_path}/new/folder")
    assert_same_bits(np.load(tmp_path / "new/folder/0.npy"), netconv.Session(cnn_plan).run(X)["y"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input missing.npy", "missing.npy: No such file"),
        ("--input z=0.npy", "There is no input 'z'"),
        ("--input cut.npy", "cut.npy is cut short"),
        ("--input text.npy", "a type that no plan takes"),
        ("--input arrays.npz", "is not a .npy file"),
        ("--input 0.npy --output .", "would overwrite an input"),
        ("--input 0.npy --output cut.npy", "cannot be made"),
        ("--input", "--input needs a value"),
        ("--bench 0", "--bench takes a whole number"),
        ("--bench 1", "times.json exists, and netconv-run did not write it"),
        ("--device 99", "No device matches '99'. The devices are 0: "),
        ("--chekc", "'--chekc' is no option"),
    ],
)
def test_bad_arguments(flags, message, cnn_plan, tmp_path):
    np.save(tmp_path / "0.npy", X)
    np.save(tmp_path / "text.npy", ["a"])
    np.savez(tmp_path / "arrays.npz", x=X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "0.npy").read_bytes()[:-4])
    (tmp_path / "times.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (line,) = netconv_run(cnn_plan, *flags.split(), status=2, cwd=tmp_path).stderr.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_driver(cnn_plan, tmp_path):
    assert "No OpenCL device" in netconv_run(cnn_plan, status=3, environment={"OCL_ICD_VENDORS": str(tmp_path)}).stderr


def test_a_description_is_what_python_finds(device, tmp_path):
    flags = ["--opencl", device.unlisted_library] if device.unlisted_library else ["--device", device.platform]
    found = json.loads(printed := netconv_run("--describe", *flags).stdout)
    expected = vars(device.description) | {"identity": device.exact_identity, "has_float64": device.has_float64}
    assert found.items() >= json.loads(json.dumps(expected)).items()
    (tmp_path / "here.json").write_text(printed, encoding="utf-8-sig", newline="\r\n")
    plan = read_plan(compiled(CNN, tmp_path, input_shape={"H": 8, "W": 8}, target=tmp_path / "here.json", check=False))
    assert plan.binaries
    assert plan.device.identity == device.exact_identity


def test_another_driver_builds_the_sources_once_and_passes_the_check(cnn_plan, tmp_path):
    path = rewritten(cnn_plan, tmp_path / "m.plan", lambda plan: replace(plan, binaries={}))
    flags = ["--check", "--device", list_devices()[-1].platform]
    environment = {"NETCONV_CACHE_DIR": str(tmp_path)}
    assert "PASS" in netconv_run(path, *flags, environment=environment).stdout
    first, *others = files = sorted((tmp_path / "runner").iterdir())
    inodes = [file.stat().st_ino for file in others]
    first.write_bytes(damaged := first.read_bytes()[:-9])
    assert "PASS" in netconv_run(path, *flags, environment=environment).stdout
    assert sorted((tmp_path / "runner").iterdir()) == files
    assert [file.stat().st_ino for file in others] == inodes
    assert first.read_bytes() != damaged


def test_only_a_source_that_asks_for_it_gets_the_newest_language(device, tmp_path):
    def change(source, layer):
        if layer == "a":
            return f"#if __OPENCL_C_VERSION__ != 120\n#error not 1.2\n#endif\n{source}"
        return f"#define NEEDS_NEWEST_OPENCL_C\n#if __OPENCL_C_VERSION__ < 300\n#error too old\n#endif\n{source}"

    model = make_model("(float[4] x) => (a, b)", "a = Neg(x) b = Abs(x)")
    path = compiled(model, tmp_path, device=device.index, check=False)
    rewritten(path, tmp_path / "new.plan", lambda plan: replace(with_sources(plan, change), binaries={}))
    assert_all_agree(tmp_path / "new.plan", model, [random_feeds(model)], device)


def planted(layer, fault):
    """Makes one layer's kernel store something else."""

    def change(source, own):
        if own != layer:
            return source
        changed = re.sub(r"\btanh\(", f"{fault} * tanh(", source)
        assert changed != source
        return changed

    return lambda plan: with_sources(plan, change)


SLIGHTLY_WRONG = "1.002f"
WRONG_AT_ONE_EDGE = "(get_global_id(0) + 1 == get_global_size(0) ? 0.9f : 1.0f)"


@pytest.mark.parametrize("fault", [SLIGHTLY_WRONG, pytest.param(WRONG_AT_ONE_EDGE, marks=pytest.mark.slow)])
def test_the_check_names_a_wrong_kernel_and_a_flag_that_avoids_it(fault, cnn_plan, tmp_path, cli):
    assert "PASS" in netconv_run(cnn_plan, "--check").stdout
    wrong = rewritten(cnn_plan, tmp_path / "wrong.plan", planted("second", fault))
    message = netconv_run(wrong, "--check", status=1).stderr
    kernel, flag = re.fullmatch(
        r"FAIL: Layer 'second': (\w+)\S* gives a wrong result.*compile with (.*)\n", message
    ).groups()
    sizes = ["--input-shape", "x=1,3,8,8", "--no-check"]
    cli("compile", cnn_plan.with_suffix(".onnx"), "-o", tmp_path / "m.plan", *sizes, *shlex.split(flag))
    (used,) = read_plan(tmp_path / "m.plan").specializations()
    assert kernel not in [
        task.kernel.partition(":")[0] for task in used.tasks if used.layers[task.layer].name == "second"
    ]


def test_a_refused_kernel_is_named_with_its_flag(cnn_plan, tmp_path, cli):
    broken = rewritten(cnn_plan, tmp_path / "m.plan", planted("second", "undeclared"))
    for error in (netconv_run(broken, "--check", status=3).stderr, cli("run", broken, status=3).err):
        assert re.search(r"Layer 'second': \S+ failed to build.*undeclared.*compile with --kernel second=\w+", error)


def test_times_by_layer_reach_the_report(tmp_path, cli):
    model = make_model("(float[64,64] x) => (y)", "p = MatMul(x, w) r = Relu(p) y = Softmax(r)", w=(64, 64))
    model.graph.node[0].name = name = 'a "b"\\ \x1b[31m</script>é'
    path = compiled(model, tmp_path)
    printed = netconv_run(path, "--bench", 3, "--output", tmp_path).stdout
    assert "\x1b" not in printed
    times = json.loads((tmp_path / "times.json").read_text())
    assert [layer["name"] for layer in times["layers"] if layer["device_ms"]] == [name, "y"]
    for arguments in ([tmp_path / "times.json"], [tmp_path / "m.onnx", "--times", tmp_path / "times.json"], [path]):
        cli("report", *arguments, "-o", tmp_path / "r.html")
        content = json.loads(re.search(r'type="application/json">(.*?)</script>', (tmp_path / "r.html").read_text())[1])
        rows = {row["name"]: row for row in content["layers"]}
        assert rows["r"]["absorbed_by"] == name
        assert len(content["graph"]["nodes"]) == 3
        assert arguments == [path] or rows[name]["device_ms"] == times["layers"][0]["device_ms"]
    path.unlink()
    assert "the report has no graph" in cli("report", tmp_path / "times.json").err


@pytest.mark.slow
def test_running_gives_no_sanitizer_report(decoder_plan, tmp_path):
    options = {
        "executable": build(PROGRAM_SOURCES, "-O1", *SANITIZERS),
        "environment": {"ASAN_OPTIONS": "detect_leaks=0"},
    }
    runs = [step_feeds(1, past) for past in range(70)]
    assert len(run_program(decoder_plan, runs, tmp_path, "--check", "--device", "portable", **options)[-1]) == 1
    path = compiled(SEARCH, tmp_path, input_shape={"N": (1, 9)})
    runs = [random_feeds(SEARCH, N=rows) | {"n": np.array(rows)} for rows in (3, 9, 1)]
    run_program(path, runs, tmp_path, "--check", "--device", "portable", **options)
    netconv_run(path, "--bench", 2, "--device", "portable", cwd=tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["OFF", "ON"])
def test_cmake_builds_it(shared, cnn_plan, tmp_path, cli):
    cli("runner", tmp_path)
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DBUILD_SHARED_LIBS={shared}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    assert "PASS" in netconv_run(cnn_plan, "--check", executable=tmp_path / "build" / "netconv-run").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "libraries", "start"), [("x86_64-w64-mingw32-gcc", (), b"MZ"), ("clang", ("-ldl", "-lm"), b"\x7fELF")]
)
def test_other_compilers(compiler, libraries, start):
    assert build(PROGRAM_SOURCES, "-O2", compiler=compiler, libraries=libraries).read_bytes().startswith(start)
