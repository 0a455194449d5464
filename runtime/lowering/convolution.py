"""Convolutions in one to three dimensions, all as three-dimensional channels-last problems."""

from netconv.kernels.formula import RESULT, Output
from netconv.kernels.problems import Conv
from netconv.kernels.view import ShapeError, View
from netconv.model.binding import Step
from netconv.model.errors import UnsupportedError
from netconv.model.windows import Window
from netconv.runtime.layout import channels_last
from netconv.runtime.lowering.builder import Builder, Lowering
from netconv.runtime.lowering.elementwise import apply

SPATIAL_RANK = 3


def as_volume(view: View) -> View:
    """[batch, channel, spatial...] as [batch, depth, height, width, channel]."""
    return view.move(1, -1).unsqueeze(1, SPATIAL_RANK + 2 - view.rank)


def volume_output(builder: Builder, step: Step) -> Output:
    rank = len(step.result.shape)
    if rank > SPATIAL_RANK + 2:
        raise step.operation.error(f"at most {SPATIAL_RANK} spatial dimensions are supported.", UnsupportedError)
    return builder.output(step.result, channels_last(rank)).map(as_volume)


def _biased_output(builder: Builder, step: Step) -> Output:
    output = volume_output(builder, step)
    if step.input(2) is None:
        return output
    bias = builder.view(step.input(2))
    if bias.shape != output.shape[-1:]:
        raise ShapeError(f"the bias {list(bias.shape)} does not fit {output.shape[-1]} channels")
    return output.of(apply("Add", RESULT, bias))


def _conv(builder: Builder, step: Step) -> None:
    x, w, groups = builder.view(step.inputs[0]), builder.view(step.inputs[1]), step.attrs["group"]
    size = tuple(step.attrs.get("kernel_shape", w.shape[2:]))
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups or size != w.shape[2:]:
        raise ShapeError(f"the weights {list(w.shape)} do not fit the input {list(x.shape)} and its options")
    output = _biased_output(builder, step)
    window = Window.from_attributes(step.attrs, size, x.shape[2:]).with_rank(SPATIAL_RANK)
    builder.emit(Conv(output, as_volume(x), as_volume(w), window, groups))


LOWERINGS: dict[str, Lowering] = {"Conv": _conv}
