"""Pools with a window. The global ones are reductions."""

from netconv.kernels.problems import Pool
from netconv.model.binding import Step
from netconv.model.errors import UnsupportedError
from netconv.model.windows import Window
from netconv.runtime.lowering.builder import Builder, Lowering
from netconv.runtime.lowering.convolution import SPATIAL_RANK, as_volume, volume_output


def _pool(builder: Builder, step: Step) -> None:
    if step.output(1):
        raise step.operation.error("its indices output is not supported.", UnsupportedError)
    x, output = builder.view(step.inputs[0]), volume_output(builder, step)
    window = Window.from_attributes(step.attrs, step.attrs["kernel_shape"], x.shape[2:]).with_rank(SPATIAL_RANK)
    if step.op == "MaxPool":
        builder.emit(Pool(output, as_volume(x), window, "max"))
    else:
        builder.emit(
            Pool(output, as_volume(x), window, "average_with_padding" if step.attrs["count_include_pad"] else "average")
        )


LOWERINGS: dict[str, Lowering] = {"AveragePool": _pool, "MaxPool": _pool}
