"""Gives a plan the model that the commands need, to read or draw its inputs, and to find its references."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.data.inputs import InputRequest
from netconv.formats.files import blaming, sha256_of
from netconv.formats.writing.companions import recorded_file, recorded_name
from netconv.ir.assembly import assemble
from netconv.ir.editing import fix_input_shapes
from netconv.ir.graph import Model
from netconv.ir.node import Variable
from netconv.ir.records import Source
from netconv.ir.types import TensorType
from netconv.runtime.compiler.ownership import hand_over
from netconv.runtime.options import FLAGGED, RuntimeOptions
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan.files import read_plan
from netconv.runtime.plan.origin import PlanOrigin
from netconv.runtime.plan.signature import Signature
from netconv.workflows.compiling.ranges import given_ranges, with_batch
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import is_converted, open_model, reconvert

log = logging.getLogger(__name__)


def origin_of(model: Model, file: Path | None, plan: Path, options: RuntimeOptions, family: str) -> PlanOrigin:
    """`file` is what the model was read from, and `options` have their states as pairs."""
    origin = PlanOrigin({name: getattr(options, name) for name in FLAGGED if name != "device"}, family)
    if file and is_converted(file):
        origin = replace(origin, model=recorded_name(file.resolve(), plan), model_sha256=sha256_of([file]))
    if (source := model.source) and not source.keeper:
        name = recorded_name(source.path, plan)
        origin = replace(origin, source=name, source_sha256=source.sha256, source_options=source.options)
    return origin


def stand_in_for(signature: Signature, *, has_fixed_sizes: bool = True) -> Model:
    """A model with the signature's inputs and outputs, and with no layer."""
    dims = signature.input_dims(has_fixed_sizes=has_fixed_sizes)
    inputs = {each.name: TensorType(each.dtype, dims[each.name]) for each in signature.inputs}
    graph = assemble(21, inputs, {}, {}, [])
    graph.outputs = [Variable(name, dtype) for name, dtype, _ in signature.outputs]
    return Model(graph)


class PlanFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.compiled: CompiledPlan = read_plan(path)
        self.origin = PlanOrigin.from_text(self.compiled.origin)
        self.pairs = self.compiled.plan.pairs

    def stand_in(self, *, has_fixed_sizes: bool = True) -> Model:
        """A model with the plan's inputs, outputs and source, and with no layer."""
        model, origin = stand_in_for(self.compiled.signature, has_fixed_sizes=has_fixed_sizes), self.origin
        if origin.source:
            model.source = Source(recorded_file(origin.source, self.path), origin.source_sha256)
        return model

    def recorded_files(self) -> list[Path | None]:
        """The converted model and its source, each of which may be unknown or gone."""
        return [recorded_file(name, self.path) if name else None for name in (self.origin.model, self.origin.source)]

    def model(self, onnx: Path | None = None) -> Model:
        """The model that the plan was compiled from, at the plan's fixed sizes. It may have to be converted again."""
        origin, signature = self.origin, self.compiled.signature
        file, source = self.recorded_files()
        if file and file.is_file() and sha256_of([file]) == origin.model_sha256:
            model = open_model(file)
        elif source := source if source and source.is_file() else onnx:
            model = hand_over(reconvert(source, ConvertOptions.model_validate(origin.source_options)))
            if model.source and origin.source_sha256 not in ("", model.source.sha256):
                log.warning(f"{source} is not the file that {self.path} was compiled from, or it has changed since.")
        else:
            known = os.path.normpath(self.path.parent / origin.source) if origin.source else "of the plan"
            raise NetconvError(f"{self.path}: the source {known} has moved or is gone. Give its place with --onnx.")
        if [tensor.name for tensor in model.graph.inputs] != [planned.name for planned in signature.inputs]:
            raise NetconvError(f"{self.path} has other inputs than its source. Give the right one with --onnx.")
        fixed = signature.input_dims()
        sizes = {(n, axis): range(d, d + 1) for n in fixed for axis, d in enumerate(fixed[n]) if isinstance(d, int)}
        with blaming(self.path):
            model = with_batch(model, sizes)
        fix_input_shapes(model, fixed)
        return model

    def model_or_stand_in(self) -> Model:
        with contextlib.suppress(NetconvError):
            return self.model()
        return self.stand_in()

    def fitted(self, request: InputRequest, *, starts_empty: bool = False) -> InputRequest:
        """Gives random inputs the plan's typical sizes, except where the request has its own."""
        signature = self.compiled.signature
        given = given_ranges(self.stand_in(has_fixed_sizes=False), request.shapes, request.batch)
        typical = self.compiled.samples[0].inputs if self.compiled.samples else ()
        sizes = signature.sizes_in({p.name: each.shape for p, each in zip(signature.inputs, typical, strict=False)})
        for planned in signature.inputs if starts_empty else ():
            firsts = zip(planned.axes, planned.first_axes or (), strict=False)
            sizes |= {~axis: 0 for axis, first in firsts if axis < 0 and first == 0}
        axes = {planned.name: planned.axes for planned in signature.inputs}
        asked = {~axes[name][axis]: own[0] for (name, axis), own in given.items() if axes[name][axis] < 0}
        sizes = {n: asked.get(n, sizes.get(n, each.sizes[-1])) for n, each in enumerate(signature.dimensions)}
        for number, each in enumerate(signature.dimensions):
            if each.terms and number not in asked:
                sizes[number] = each.total(sizes)
        for (name, axis), own in given.items():
            if 0 <= axes[name][axis] != own[0]:
                raise NetconvError(f"{self.path} was compiled for {axes[name][axis]} on the axis {axis} of {name!r}.")
        signature.sizes_in({name: signature.shape_of(own, sizes) for name, own in axes.items()})
        if request.is_given:
            return request
        varying = (n for n, each in enumerate(signature.dimensions) if each.low < each.high)
        return replace(request, shapes={signature.dimensions[n].name: (sizes[n],) for n in varying}, batch=None)
