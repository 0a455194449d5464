"""`netconv devices`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from netconv.base.errors import DeviceError, NetconvError
from netconv.cli import common
from netconv.cli.output import notice, print_json, print_table, say, say_wrapped
from netconv.cli.runtime_flags import Device
from netconv.display.progress import progress_bar


class FamilyChoice(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


def devices(
    check: Annotated[
        bool, typer.Option("--check", help="Test every kernel on one device, and measure its peak speed.")
    ] = False,
    device: Device = None,
    kernel_family: Annotated[
        FamilyChoice | None, typer.Option(help="For --check. Default: a GPU's own family, or both on a CPU.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """List the OpenCL devices. Number 0 is the default."""
    from netconv.runtime.device.devices import device_refusals, require_devices

    if (device or kernel_family) and not check:
        raise NetconvError("--device chooses the device for --check, and --kernel-family its kernels.")
    rows = [
        {
            "index": found.index,
            "name": found.name,
            "type": found.kind,
            "platform": found.platform,
            "driver": found.handle.driver_version,
            "compute_units": found.handle.max_compute_units,
            "memory_mib": found.handle.global_mem_size >> 20,
        }
        for found in require_devices()
    ]
    if not as_json:
        keys = ("index", "type", "platform", "compute_units", "memory_mib")
        print_table(
            ["number>", "type", "platform", "units>", "MiB>", "name"],
            ([*(row[key] for key in keys), f"{row['name']}, driver {row['driver']}"] for row in rows),
        )
    for refusal in device_refusals():
        notice(f"Notice: {refusal}")
    report = _check(device, kernel_family and kernel_family.value) if check else None
    if as_json:
        print_json({"devices": rows} | ({"check": report} if report else {}))
    elif report:
        _print_check(report)
    if report and not report["passed"]:
        is_wrong = any(result["problem"] and not result["is_fault"] for result in report["kernels"])
        raise typer.Exit(1 if is_wrong else DeviceError.exit_status)


def _check(wanted: str | None, family: Any) -> dict[str, Any]:
    from netconv.runtime.device.devices import find_device
    from netconv.workflows.validation.device_check import CASES, check_kernels

    device = find_device(wanted)
    results = []
    with progress_bar("Checking kernels") as advance:
        for number, case in enumerate(CASES, 1):
            results += [asdict(result) for result in check_kernels(device, case, family)]
            advance(number / len(CASES))
    passed = not any(result["problem"] for result in results)
    return {"device": str(device), "passed": passed, "kernels": results, **_peaks(device)}


def _peaks(device: Any) -> dict[str, Any]:
    """A driver that refuses these kernels must not cost the user the results of the check."""
    from netconv.runtime.inspection.peaks import measure_peaks

    try:
        peaks = measure_peaks(device)
    except DeviceError as error:
        notice(f"Notice: the peak could not be measured. {error}")
        return {"gflops": None, "gigabytes_per_second": None, "noisy": False}
    if peaks.noisy:
        notice("Notice: the measured peak is too noisy to trust. Measure again when the machine is idle.")
    return asdict(peaks)


def _print_check(report: dict[str, Any]) -> None:
    by_variant: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in report["kernels"]:
        runs = by_variant.setdefault((result["family"], result["kernel"].partition(":")[0]), [])
        if not result["largest_group"]:
            runs.append(result)

    def worst(results: list[dict[str, Any]], precision: str) -> str:
        errors = [result["max_error"] for result in results if result["precision"] == precision]
        return f"{max(errors):.1e}" if errors and None not in errors else ""

    def verdict(results: list[dict[str, Any]]) -> str:
        if not results:
            return "skipped"
        return "FAIL" if any(result["problem"] for result in results) else "ok"

    say()
    print_table(
        ["family", "kernel", "runs>", "fp32 error>", "fp16 error>", "result"],
        (
            [*key, len(runs), worst(runs, "fp32"), worst(runs, "fp16"), verdict(runs)]
            for key, runs in sorted(by_variant.items())
        ),
    )
    for result in report["kernels"]:
        if result["problem"]:
            say(f"{result['kernel']} in {result['precision']}, on the {result['case']}: {result['problem']}")
    if limits := [result["largest_group"] for result in report["kernels"] if result["largest_group"]]:
        say_wrapped(
            f"Skipped {len(limits)} of {len(report['kernels'])} runs, whose tiles need larger work-groups than the "
            f"driver allows their kernels (as few as {min(limits)} work-items). Models get other tiles there."
        )
    if report["gflops"] is not None:
        gflops, bandwidth = report["gflops"], report["gigabytes_per_second"]
        say(f"Measured peak: {gflops:,.0f} GFLOP/s in float32, and {bandwidth:,.1f} GB/s.")
    say_wrapped(f"{'PASS' if report['passed'] else 'FAIL'} on {report['device']}.")
