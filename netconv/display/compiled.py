"""What `compile` prints, and `inspect` for a plan's file."""

from collections.abc import Mapping
from typing import Any

from netconv.base.errors import abridged
from netconv.display.blocks import Blocks, Line, Wrapped


def compiled_blocks(plan: Mapping[str, Any]) -> Blocks:
    def listed(types: Mapping[str, str]) -> str:
        return abridged((f"{name} {kind}" for name, kind in types.items()), 8) or "none"

    yield Line(f"{plan['file']}: {plan['bytes'] / 2**20:,.1f} MiB")
    yield Wrapped(
        f"It is for {plan['device']}, which is {plan['device_kind']}, with the {plan['kernel_family']} family of "
        f"kernels in {plan['precision']}."
    )
    yield Wrapped(f"Inputs: {listed({n: kind for n, kind in plan['inputs'].items() if n not in plan['state']})}")
    yield Wrapped(f"Outputs: {listed(plan['outputs'])}")
    if plan["state"]:
        states = (f"{name} {kind}" for name, kind in plan["inputs"].items() if name in plan["state"])
        yield Wrapped(f"State: {abridged(states, 2)}")
    if plan["ranges"]:
        yield Wrapped(f"Sizes: {', '.join(f'{name}={span}' for name, span in plan['ranges'].items())}")
    for name, terms in plan["sums"].items():
        if name != (total := " + ".join(map(str, terms))):
            yield Wrapped(f"{name} must be {total}.")
    binaries = "with their binaries" if plan["has_binaries"] else "which the device builds at its first run"
    yield Wrapped(
        f"Segments: {len(plan['specializations'])}. Specializations: {sum(plan['specializations'])}. "
        f"Programs: {plan['programs']}, {binaries}."
    )
    if coverage := _coverage(plan):
        yield Wrapped(coverage)
    if plan["checked_layers"]:
        verdict = "agreed with ONNX Runtime" if plan["is_validated"] else "was not confirmed by ONNX Runtime"
        yield Wrapped(f"`netconv-run --check` has {plan['checked_layers']:,} fingerprints. Their run {verdict}.")


def _coverage(plan: Mapping[str, Any]) -> str:
    sentences = []
    if (count := plan.get("combinations", 1)) > 1:
        tried = "All" if plan["is_exhaustive"] else "A random sample of the"
        sentences.append(f"{tried} {count:,} combinations of sizes {'were' if tried == 'All' else 'was'} tried.")
    if plan.get("refused_combinations"):
        sentences.append(f"The model itself refuses {plan['refused_combinations']:,} of them.")
    if plan.get("depends_on_data"):
        sentences.append("The counts and conditions that depend on data were drawn at random.")
    return " ".join(sentences)
