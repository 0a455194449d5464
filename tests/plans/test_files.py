"""The plan's format: what both readers refuse, what they must go on reading, and the C loader under fuzzing."""

import random
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash

import netconv
from netconv.runtime.device.devices import find_device
from netconv.runtime.plan.files import read_plan
from netconv.runtime.plan.serialization import from_bytes, to_bytes
from netconv.runtime.plan.specialization import PackedConstant
from tests.support.c_runner import LIBRARY_SOURCES, SANITIZERS, CError, CSession, build, netconv_run
from tests.support.graphs import assert_close
from tests.support.plans import rewritten, with_sources
from tests.support.round_trips import assert_same_bits

HERE = Path(__file__).parent
RELEASED = HERE / "version_1"  # never write these files again


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


def with_digest(data):
    return data[:16] + struct.pack("<Q", xxhash.xxh64_intdigest(data[24:])) + data[24:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a netconv plan"),
        (lambda data: b"\x08\x07 some other file" * 9, "not a netconv plan"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "cut short: it has"),
        (lambda data: flipped(data, 200), "does not match its digest"),
        (lambda data: flipped(data, len(data) - 300), "does not match its digest"),
        (lambda data: data + b"\n", "does not match its digest"),
        (lambda data: data[:12] + b"\2" + data[13:], "format version 2"),
        (lambda data: with_digest(data[:48] + b"\xff\xff\xff\x7f" + data[52:]), "tables are damaged"),
    ],
)
def test_a_bad_file_gets_one_error(damage, message, cnn_plan, tmp_path, cli):
    (path := tmp_path / "bad.plan").write_bytes(damage(cnn_plan.read_bytes()))
    for error in (cli("run", path, status=2).err, netconv_run(path, status=2).stderr):
        (line,) = error.splitlines()
        assert line.startswith(f"Error: {path}: ")
        assert message in line


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "a GPU of ARM with exact division", "identity": ""}, "compiled for a GPU of ARM.*is a CPU.*--target"),
        ({"needs_identity": True, "identity": ""}, "integer kernels were written for the driver.*--target"),
    ],
)
def test_a_plan_for_another_device_is_refused(change, message, cnn_plan, tmp_path):
    path = rewritten(cnn_plan, tmp_path / "m.plan", lambda plan: replace(plan, device=plan.device._replace(**change)))
    with pytest.raises(netconv.NetconvError, match=message):
        netconv.Session(path, device="cpu")
    with pytest.raises(CError, match=message):
        CSession(path, find_device("cpu"))


def test_the_first_format_is_still_read(tmp_path):
    """That plan has a state, a count, a branch, a Loop and a Scan. Only the kind of its device is changed here."""
    here = find_device().description.kind
    released = read_plan(RELEASED / "model.plan")
    data = (RELEASED / "model.plan").read_bytes()
    assert to_bytes(released) == data, "the format has changed, and needs a new version"
    path = rewritten(
        RELEASED / "model.plan", tmp_path / "m.plan", lambda p: replace(p, device=p.device._replace(kind=here))
    )
    session, in_c, recorded = netconv.Session(path), CSession(path), np.load(RELEASED / "runs.npz")
    for run in range(3):
        feeds = {"x": recorded[f"x{run}"]}
        assert_same_bits(in_c.run(feeds), outputs := session.run(feeds))
        assert_close(outputs["y"], recorded[f"y{run}"], 1e-4)
    assert in_c.check() > 5


def test_python_survives_changed_tables():
    data, generator = (RELEASED / "model.plan").read_bytes(), random.Random(0)
    (word_bytes,), refused = struct.unpack_from("<Q", data, 32), 0
    for _ in range(150):
        changed = bytearray(data)
        word = generator.choice([-1, 0, 2, 2**31 - 1, -(2**31), 77])
        struct.pack_into("<i", changed, 48 + 4 * generator.randrange(word_bytes // 4), word)
        try:
            from_bytes(with_digest(bytes(changed)))
        except netconv.NetconvError:
            refused += 1
    assert refused > 30


@pytest.fixture(scope="module")
def fuzzing_seeds(decoder_plan, tmp_path_factory):
    """Without their programs, which the loader does not look into, so that most of a file is tables."""
    paths = []
    for path in (RELEASED / "model.plan", decoder_plan):
        plan = with_sources(read_plan(path), lambda source, layer: "source")
        segments = tuple(each._replace(specializations=each.specializations[:2]) for each in plan.plan.segments)
        samples = tuple(
            each._replace(fingerprints=tuple(f for f in each.fingerprints if f.specialization < 2)[:4])
            for each in plan.samples[:2]
        )
        binaries = {"source": PackedConstant(np.zeros(9, np.uint8))}
        paths.append(tmp_path_factory.mktemp("seeds") / "seed.plan")
        small = replace(plan, plan=replace(plan.plan, segments=segments), samples=samples, binaries=binaries)
        paths[-1].write_bytes(to_bytes(small))
    return paths


def fuzz(sources, count, seeds):
    fuzzer = build([HERE / "fuzz_loader.c", *sources], "-O1" if count > 50_000 else "-O0", *SANITIZERS)
    return subprocess.run([fuzzer, "1", str(count), *seeds], capture_output=True, text=True)


@pytest.mark.parametrize("count", [3000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_the_c_loader_under_fuzzing(count, fuzzing_seeds):
    finished = fuzz(LIBRARY_SOURCES, count, fuzzing_seeds)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert count / 20 < int(finished.stdout) < count / 2  # both outcomes are common


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "without"),
    [
        ("optional(r, s->buffers.count);\n            argument", "optional(r, INT_MAX);\n            argument"),
        ("(size_t)text->length < size && ", "size + 1 && "),
        ("require(r, contents <= size);", ""),
    ],
)
def test_fuzzing_finds_a_missing_check(check, without, fuzzing_seeds, tmp_path):
    sources = [Path(shutil.copy(source, tmp_path)) for source in LIBRARY_SOURCES]
    text = (loader := tmp_path / "netconv_load.c").read_text()
    assert check in text
    loader.write_text(text.replace(check, without))
    assert "Sanitizer" in (error := fuzz(sources, 20_000, fuzzing_seeds).stderr) or "runtime error" in error
