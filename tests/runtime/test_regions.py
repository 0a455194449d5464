"""RoiAlign, MaxRoiPool, DeformConv, Col2Im and MaxUnpool, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import ops

import netconv
from tests.support.graphs import assert_close, convert, make_model

pytestmark = pytest.mark.parametrize("family", ["cpu", "gpu"])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def check(family, body, inputs, expected, **weights):
    kinds = {torch.float32: "float", torch.int64: "int64"}
    signature = ", ".join(f"{kinds[x.dtype]}[{','.join('?' * x.ndim)}] {name}" for name, x in inputs.items())
    model = make_model(f"({signature}) => (y)", body, 21, **{name: np.asarray(w) for name, w in weights.items()})
    session = netconv.Session(convert(model), kernel_family=family)
    assert_close(session.run({name: x.numpy() for name, x in inputs.items()})["y"], expected.numpy())


@pytest.mark.parametrize(("count", "samples", "is_aligned"), [(9, 0, True), (9, 2, False), (0, 2, True)])
def test_roi_align(count, samples, is_aligned, family):
    x, corners = normal(2, 133, 11, 9), 9 + 8 * normal(count, 2, 2)  # some lie outside
    boxes, images = corners.sort(1).values.reshape(count, 4), torch.arange(count) % 2
    expected = ops.roi_align(x, torch.cat([images[:, None], boxes], 1), (3, 4), 0.5, samples, is_aligned)
    options = f'coordinate_transformation_mode="{"" if is_aligned else "output_"}half_pixel", sampling_ratio={samples}'
    body = f"y = RoiAlign<output_height=3, output_width=4, spatial_scale=0.5, {options}>(x, boxes, images)"
    check(family, body, {"x": x, "boxes": boxes, "images": images}, expected)


def test_roi_pool(family):
    x, corners = normal(2, 133, 11, 9), 9 + 8 * normal(9, 2, 2)
    regions = torch.cat([torch.arange(9)[:, None] % 2, corners.sort(1).values.reshape(9, 4)], 1)
    body = "y = MaxRoiPool<pooled_shape=[3,4], spatial_scale=0.5>(x, regions)"
    check(family, body, {"x": x, "regions": regions}, ops.roi_pool(x, regions, (3, 4), 0.5))


@pytest.mark.parametrize(("groups", "sets"), [(1, 1), (2, 3)])
def test_deformable_convolution(groups, sets, family):
    x, w, b = normal(2, 6, 9, 8), normal(10, 6 // groups, 3, 2), normal(10)
    shifts, mask = 2 * normal(2, 12 * sets, 5, 6), normal(2, 6 * sets, 5, 6)
    expected = ops.deform_conv2d(x, shifts, w, b, (2, 1), (1, 0), (1, 2), mask)
    options = f"group={groups}, offset_group={sets}, strides=[2,1], pads=[1,0,1,0], dilations=[1,2]"
    inputs = {"x": x, "shifts": shifts, "mask": mask}
    check(family, f"y = DeformConv<{options}>(x, w, shifts, b, mask)", inputs, expected, w=w, b=b)


def test_overlapping_columns_add_up(family):
    x = normal(2, 5 * 6, 5 * 6)
    expected = functional.fold(x, (9, 8), (3, 2), (1, 2), (1, 0), (2, 1))
    body = "y = Col2Im<strides=[2,1], pads=[1,0,1,0], dilations=[1,2]>(x, image, block)"
    check(family, body, {"x": x}, expected, image=[9, 8], block=[3, 2])


def test_unpooling_to_the_shape_that_was_pooled(family):
    x = normal(2, 3, 6, 8)
    body = """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)"""
    check(family, body, {"x": x}, functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2))
