"""Measures and tests a GPU on a machine without a network, and writes one file of results for a bug report.

make gpu-kit GPU_PYTHON=3.12       # with a network: gathers the wheels. Then copy the whole checkout.
python3 benchmarks/gpu_kit.py      # without: run it again until it says that all is done

It needs only Python and pip. It installs nothing outside build/gpu-kit, and uses the PyTorch that is there, if any.
"""

import argparse
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "build" / "gpu-kit"
FIVE = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")
TESTS = ("kernels/test_convolution.py", "kernels/test_general_kernels.py", "quantized/test_integer_kernels.py")
TESTS += ("networks/test_gpu_family.py", "runtime/test_gpu_drivers.py", "training/test_rules.py")
TUNING_SECONDS = 40
KEPT_CHARACTERS = 6000


def has_torch():
    return all(map(importlib.util.find_spec, ("torch", "torchvision")))


def default_networks():
    return FIVE if has_torch() else ["vovnet"]


def steps(options):
    """Each is a name, and Python's arguments or why it cannot run. Timing comes first, since a GPU may be rented."""
    device = ["--device", options.device]
    method = ["--rounds", options.rounds, "--iters", options.iters, "--timeout", 60 * options.minutes, *device]

    def timing(label, batch, mode, *flags):
        """One job at a time, which a GPU with little memory can hold."""
        for name in options.networks:
            arguments = ["-m", "benchmarks.gpu", name, "--batch", batch, "--modes", mode, "--json", *method, *flags]
            yield f"{name}, batch {batch}{label}", arguments

    yield "drivers", ["-m", "netconv", "devices", "--json"]
    yield from timing("", options.batch, "fp32")
    yield from timing(", half", options.batch, "fp16")
    yield from timing(", training", options.batch, "train")
    if options.batch > 1:
        yield from timing("", 1, "fp32")
        yield from timing(", half", 1, "fp16")
    yield "device check", ["-m", "netconv", "devices", "--check", "--kernel-family", "gpu", *device]
    for file in TESTS:
        yield file, ["-m", "pytest", "-q", "--tb=short", f"tests/{file}"] if has_torch() else "it needs PyTorch"
    yield from timing(", tuned", options.batch, "fp32", "--tune", options.tuning_seconds)


def run(arguments, seconds, site):
    """None if it ran out of time."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, site)))}
    environment |= {"NETCONV_CACHE_DIR": str(KIT / "cache")}
    command, started = [sys.executable, *map(str, arguments)], time.monotonic()
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its helpers
    try:
        output = json.loads(out)
    except ValueError:
        output = out[-KEPT_CHARACTERS:].splitlines()
    status = f"failed with status {process.returncode}" if process.returncode else "passed"
    messages = err[-KEPT_CHARACTERS:].splitlines()
    return {"status": status, "seconds": round(time.monotonic() - started), "output": output, "messages": messages}


def install(site, seconds):
    wheels = sorted(KIT.glob("wheels/*.whl"))
    if not wheels:
        sys.exit(
            f"There are no wheels in {KIT}. Run `make gpu-kit` where there is a network, and copy that folder too."
        )
    result = run(
        ["-m", "pip", "install", "--no-index", "--no-deps", "--upgrade", "--target", site, *wheels], seconds, site
    )
    if not result or result["status"] != "passed":
        version = ".".join(platform.python_version_tuple()[:2])
        details = "\n".join(result["messages"]) if result else "It took too long."
        sys.exit(f"{details}\nThe wheels cannot be installed. Gather them with `make gpu-kit GPU_PYTHON={version}`.")
    (site / "installed").touch()


def summary(result):
    match result.get("output"):
        case [{"resident_ms": times}]:
            speed = f", {times['PyTorch'] / times['netconv']:.0%} of PyTorch's speed" if "PyTorch" in times else ""
            return f"{result['status']}, {times['netconv']:.2f} ms without copies{speed}"
    return result["status"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu", help="as for netconv; a CPU rehearses the kit")
    parser.add_argument("--minutes", type=float, default=9, help="the longest that one call takes")
    parser.add_argument("--output", type=Path, default=KIT / "results.json", help="delete it to start again")
    parser.add_argument("--networks", nargs="+", default=default_networks())
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--iters", type=int, default=30)
    parser.add_argument("--tuning-seconds", type=float, default=TUNING_SECONDS)
    options = parser.parse_args()
    deadline, site = time.monotonic() + 60 * options.minutes, KIT / f"site-{platform.python_version()}"
    if not (site / "installed").exists():
        install(site, 60 * options.minutes)
    report = {"machine": f"{platform.platform()}, Python {platform.python_version()}", "steps": {}}
    report = json.loads(options.output.read_text()) if options.output.exists() else report
    left = [(name, arguments) for name, arguments in steps(options) if name not in report["steps"]]
    for number, (name, arguments) in enumerate(left):
        skipped = isinstance(arguments, str) and {"status": f"skipped, since {arguments}"}
        result = skipped or run(arguments, max(deadline - time.monotonic(), 0), site)
        if not result and number:  # it gets a whole call of its own next
            print(f"Steps left: {len(left) - number}. Run this again to go on.")
            sys.exit(3)
        report["steps"][name] = result = result or {"status": "failed, as it ran out of time"}
        (partial := options.output.with_suffix(".partial")).write_text(json.dumps(report, indent=1))
        partial.replace(options.output)
        print(f"{name}: {summary(result)}", flush=True)
    failed = [name for name, result in report["steps"].items() if result["status"].startswith("failed")]
    print(
        f"All is done, and {len(failed)} of {len(report['steps'])} steps failed. The results are in {options.output}."
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
