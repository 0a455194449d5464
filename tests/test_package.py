"""The package's shape: who imports whom, what is public, and what gets installed."""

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
from tests.support.imports import ImportGraph, imports_of

ROOT = Path(__file__).parents[1]
# The sub-packages of each package, from the lowest up. Each may import those before it, but not those that "|" joins it
# to. A module that stands beside sub-packages may import any of them, as long as that makes no cycle.
ORDER = {
    "netconv": "base < ir < analysis < formats | passes | kernels < runtime < data | peers < workflows"
    " < display < api | onnxruntime < cli",
    "netconv.ir": "sizes < ops < opsets",
    "netconv.analysis": "partition",
    "netconv.formats": "writing | protos < native < dlprim | pytorch < onnx",
    "netconv.passes": "numerics < clean | expand | fold | fuse | quantize",
    "netconv.kernels": "core < elementwise | merged | pool < reduce | search < gemm < attention | conv",
    "netconv.runtime": "plan < device | compiler < execution | coverage < checking < inspection",
    "netconv.runtime.compiler": "lowering",
    "netconv.runtime.compiler.lowering": "operators < patterns",
    "netconv.workflows": "calibration | training < conversion < benchmark | validation < tuning | report | compiling"
    " | optimization",
    "netconv.workflows.training": "rules",
}
# What a package must not import, although the order would allow it.
COMPILER = ["onnx", "netconv.ir", "netconv.analysis", "netconv.kernels", "netconv.runtime.compiler"]
FORBIDDEN = {
    "netconv.base": ["onnx"],
    "netconv.runtime": ["netconv.formats", "netconv.passes"],
    "netconv.runtime.plan": COMPILER,
    "netconv.runtime.device": COMPILER,
    "netconv.runtime.execution": COMPILER,
    "netconv.runtime.coverage": ["netconv.runtime.device"],
}
# The only packages that may import each of these libraries.
LIBRARY_USERS = {
    "pyopencl": ["netconv.runtime.device"],
    "onnxruntime": ["netconv.peers", "netconv.onnxruntime"],
    "openvino": ["netconv.peers"],
    "torch": ["netconv.peers", "netconv.formats.pytorch"],
}


def modules_below(folder, *package):
    return {(*package, *path.relative_to(folder).with_suffix("").parts): path for path in folder.rglob("*.py")}


MODULES = modules_below(ROOT / "netconv", "netconv")
for top in ("passes", "kernels", "runtime"):
    MODULES |= modules_below(ROOT / top, "netconv", top)


@pytest.fixture(scope="module")
def graph():
    assert len(MODULES) > 50
    return ImportGraph(MODULES)


def rank(package):
    """Returns the place of a sub-package among its siblings."""
    *parent, name = package
    layers = [layer.split() for layer in ORDER.get(".".join(parent), "").split("<")]
    places = [place for place, layer in enumerate(layers) if name in layer]
    assert places, f"{'.'.join(package)} has no place in ORDER"
    return places[0]


def is_inside(name, package):
    return f"{'.'.join(name)}.".startswith(f"{package}.")


def test_no_package_is_in_an_import_cycle(graph):
    assert graph.cycles() == []


def test_packages_import_in_the_stated_order(graph):
    for package in graph.packages - {("netconv",)}:
        place = rank(package)
        for imported, path in graph.edges[package].items():
            if imported in graph.packages:
                assert rank(imported) < place, f"{path} imports {'.'.join(imported)}"


def test_forbidden_imports():
    for module, path in MODULES.items():
        forbidden = [name for package, names in FORBIDDEN.items() if is_inside(module, package) for name in names]
        forbidden += [name for name, users in LIBRARY_USERS.items() if not any(is_inside(module, u) for u in users)]
        for imported in imports_of(path):
            assert not any(is_inside(imported, name) for name in forbidden), f"{path} imports {'.'.join(imported)}"


@pytest.mark.parametrize(
    ("planted", "cycle"),
    [
        ("import os", None),
        ("import top.low.other", None),
        ("import top.high.user", "top.high -> top.low -> top.high"),
        ("from top.high import user", "top.high -> top.low -> top.high"),
        ("def late():\n    from top.high.user import name", "top.high -> top.low -> top.high"),
        ("if TYPE_CHECKING:\n    from top.high.user import name", "top.high -> top.low -> top.high"),
        ("from top.beside import name", "top.low -> top.beside -> top.high -> top.low"),
        ("from top.low.inner.deep import name", "top.low.inner -> top.low.planted -> top.low.inner"),
    ],
)
def test_a_planted_cycle_is_found(planted, cycle, tmp_path):
    sources = {
        "beside.py": "import top.high.user",
        "high/user.py": "from top.low.planted import name",
        "low/inner/deep.py": "from top.low import planted",
        "low/other.py": "",
        "low/planted.py": planted,
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    cycles = ImportGraph(modules_below(tmp_path, "top")).cycles()
    assert cycle in cycles if cycle else not cycles


def test_templates_include_as_modules_import():
    templates = list((ROOT / "kernels").glob("*/*.cl"))
    homes = {path.name: path.parent.name for path in templates}
    assert len(homes) == len(templates) > 20  # they are found by name alone
    for path in templates:
        used = {homes[name] for name in re.findall(r'{%-? (?:include|import|from) "(.+?)"', path.read_text())}
        for home in used - {path.parent.name}:
            assert rank(("netconv", "kernels", home)) < rank(("netconv", "kernels", path.parent.name)), path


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
        "compile",
        "convert",
        "load",
        "optimize",
        "report",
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
        assert sum(name.endswith(".py") for name in archive.namelist()) == len(MODULES)
        assert sum("/runtime/c/" in name for name in archive.namelist()) == len(list(ROOT.glob("runtime/c/*")))
        archive.extractall(tmp_path / "site")
    script = "import netconv.kernels.core.launch as m, netconv.cli.app as a; assert 'site' in m.__file__; a.main()"
    command = [sys.executable, "-c", script, "convert", vovnet, "-o", tmp_path / "m.json", "--validate"]
    assert "PASS" in subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True).stdout
