"""Writes a description and its weights."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

from netconv.formats.dlprim.description import Description
from netconv.formats.dlprim.weights import write_dlp
from netconv.formats.files import blaming, replacing, sha256_of
from netconv.formats.weights import write_weights
from netconv.model.binding import Binder
from netconv.model.graph import Model
from netconv.model.limits import MOST_ELEMENTS
from netconv.model.signature import concrete_shapes


def write_dlprim(model: Model, js: Path, dlp: Path | None, h5: Path | None) -> list[Path]:
    """The format has fixed sizes. A dynamic batch becomes 1, which DLPrimitives can change after loading."""
    every_operator = {node.op for node in model.graph.nodes}
    binding = Binder(model, every_operator).bind(concrete_shapes(model, {}), host_limit=MOST_ELEMENTS)
    description, digests = Description(model, binding), {}
    with blaming(js), ExitStack() as renames:
        # The description is renamed first: an earlier one without digests would take the new weights for its own.
        partial = {}
        for path in filter(None, (h5, dlp, js)):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial[path] = renames.enter_context(replacing(path))
        if dlp:
            write_dlp(partial[dlp], description.weights)
        if h5:
            write_weights(partial[h5], description.weights, dataset=str)
        for path in filter(None, (dlp, h5)):
            digests[Path(os.path.relpath(path, js.parent)).as_posix()] = sha256_of([partial[path]])
        network = {"inputs": description.inputs, "outputs": description.outputs, "operators": description.operators}
        text = json.dumps(network | {"netconv_weights": digests}, indent=1, ensure_ascii=False, allow_nan=False)
        partial[js].write_text(text + "\n", encoding="utf-8")
    return list(reversed(partial))
