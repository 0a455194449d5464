"""The package's shape: who imports whom, what is public, and what gets installed."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import netconv

ROOT = Path(__file__).parents[1]
BELOW = {"base", "ir", "analysis"}
MAY_IMPORT = {
    "netconv/base": {"base"},
    "netconv/ir": {"base", "ir"},
    "netconv/analysis": BELOW,
    "netconv/formats": {"formats", *BELOW},
    "passes": {"passes", *BELOW},
    "kernels": {"kernels", *BELOW},
    "runtime": {"runtime", "kernels", *BELOW},
}
# What each folder of kernels may use, besides itself.
MAY_USE_BESIDE = {
    "kernels/core": set(),
    "kernels/elementwise": {"core"},
    "kernels/pool": {"core"},
    "kernels/reduce": {"core", "elementwise"},
    "kernels/search": {"core", "elementwise"},
    "kernels/gemm": {"core", "elementwise", "reduce"},
    "kernels/attention": {"core", "elementwise", "gemm"},
    "kernels/conv": {"core", "elementwise", "reduce", "gemm"},
}
SOURCES = [path for folder in ("netconv", "passes", "kernels", "runtime") for path in (ROOT / folder).rglob("*.py")]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_import_directions():
    assert len(SOURCES) > 50
    for path in SOURCES:
        name = path.resolve().relative_to(ROOT.resolve()).as_posix()
        allowed = next((parts for folder, parts in MAY_IMPORT.items() if name.startswith(f"{folder}/")), None)
        for package, *rest in imports_of(path):
            if package == "netconv":
                assert allowed is None or rest[0] in allowed, f"{name} imports {rest}"
                assert rest[0] != "cli" or name.startswith(("netconv/cli/", "netconv/__main__")), name
            assert package != "pyopencl" or name.startswith("runtime/device/"), name
            assert package not in ("onnxruntime", "openvino", "torch") or name.startswith("netconv/peers/"), name


@pytest.mark.parametrize("top", ["kernels"])
def test_import_directions_between_sub_folders(top):
    for folder in {path.parent for path in (ROOT / top).glob("*/*.py")}:
        allowed = {folder.name, *MAY_USE_BESIDE[f"{top}/{folder.name}"]}
        for path in folder.rglob("*.py"):
            used = {parts[2] for parts in imports_of(path) if parts[:2] == ["netconv", top]}
            assert used <= allowed, path


def test_templates_include_as_modules_import():
    templates = list((ROOT / "kernels").glob("*/*.cl"))
    homes = {path.name: path.parent.name for path in templates}
    assert len(homes) == len(templates) > 20  # they are found by name alone
    for path in templates:
        used = {homes[name] for name in re.findall(r'{%-? (?:include|import|from) "(.+?)"', path.read_text())}
        assert used <= {path.parent.name, *MAY_USE_BESIDE[f"kernels/{path.parent.name}"]}, path


def test_the_compiler_loads_no_driver():
    paths = [path.relative_to(ROOT).with_suffix("") for path in (ROOT / "runtime" / "compiler").rglob("[!_]*.py")]
    modules = ", ".join(".".join(["netconv", *path.parts]) for path in paths)
    script = f"import sys, {modules}; print('pyopencl' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "False"


def test_the_public_names():
    assert netconv.__all__ == [
        "Model",
        "NetconvError",
        "Session",
        "Trainer",
        "bench",
        "convert",
        "load",
        "save",
        "validate",
    ]
    assert all(callable(getattr(netconv, name)) for name in netconv.__all__)


def test_help_imports_no_heavy_library():
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "netconv", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "pyopencl", "h5py", "pydantic"}


@pytest.mark.parametrize(
    ("system", "machine", "has_wheels"),
    [
        ("linux", "x86_64", True),
        ("win32", "AMD64", True),
        ("darwin", "x86_64", False),
        ("darwin", "arm64", False),
        ("linux", "aarch64", False),
        ("win32", "ARM64", False),
    ],
)
def test_the_cpu_extra_asks_only_for_wheels_that_exist(system, machine, has_wheels):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cpu"]
    environment = {"sys_platform": system, "platform_machine": machine}
    assert {Requirement(line).marker.evaluate(environment) for line in extra} == {has_wheels}


@pytest.fixture
def checkout(tmp_path):
    skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=skipped)


def replace_links_by_text(checkout):
    """As git does with core.symlinks=false."""
    for name in ("kernels", "passes", "runtime"):
        (checkout / "netconv" / name).unlink()
        (checkout / "netconv" / name).write_text(f"../{name}")


def test_a_clone_without_symbolic_links_runs(checkout, vovnet):
    replace_links_by_text(checkout)
    command = [sys.executable, "-v", "-m", "netconv", "validate", vovnet]
    finished = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert "PASS" in finished.stdout
    assert str(checkout / "kernels" / "core" / "launch.py") in finished.stderr  # and not an installed netconv's


@pytest.mark.parametrize("has_links", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_wheel_installs_one_package_that_works_elsewhere(has_links, checkout, vovnet, tmp_path):
    if not has_links:
        replace_links_by_text(checkout)
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, checkout], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if "dist-info" not in name} == {"netconv"}
        assert sum(name.endswith(".py") for name in archive.namelist()) == len({path.resolve() for path in SOURCES})
        archive.extractall(tmp_path / "site")
    script = "import netconv.kernels.core.launch as m, netconv.cli.app as a; assert 'site' in m.__file__; a.main()"
    command = [sys.executable, "-c", script, "convert", vovnet, "-o", tmp_path / "m.json", "--validate"]
    assert "PASS" in subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True).stdout
