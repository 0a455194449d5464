"""Writes a description and its weights."""

import json
from contextlib import ExitStack
from pathlib import Path

from netconv.analysis.binding import Binder
from netconv.analysis.signature import concrete_shapes
from netconv.base.limits import MOST_ELEMENTS
from netconv.formats.dlprim.description import Description
from netconv.formats.dlprim.weights import write_dlp
from netconv.formats.files import blaming, sha256_of
from netconv.formats.native.hdf5 import write_weights
from netconv.formats.writing.companions import recorded_name
from netconv.formats.writing.replacing import replacing
from netconv.ir.graph import Model


def write_dlprim(model: Model, js: Path, dlp: Path | None, h5: Path | None) -> None:
    """Writes the model at fixed sizes. A dynamic batch becomes 1, which DLPrimitives can change after loading."""
    every_operator = {node.op for node in model.graph.nodes}
    binding = Binder(model, every_operator).bind(concrete_shapes(model, {}), host_limit=MOST_ELEMENTS)
    description = Description(model, binding)
    digests = {}
    with blaming(js), ExitStack() as renames:
        # The description is renamed first: an earlier one without digests would take the new weights for its own.
        if h5:
            digests[h5] = write_weights(renames.enter_context(replacing(h5, like=js)), description.weights, dataset=str)
        if dlp:
            write_dlp(new_dlp := renames.enter_context(replacing(dlp, like=js)), description.weights)
            digests[dlp] = sha256_of([new_dlp])
        listed = {recorded_name(path, js): digests[path] for path in (dlp, h5) if path}
        network = {"inputs": description.inputs, "outputs": description.outputs, "operators": description.operators}
        text = json.dumps(network | {"netconv_weights": listed}, indent=1, ensure_ascii=False, allow_nan=False)
        renames.enter_context(replacing(js)).write_text(text + "\n", encoding="utf-8")
