"""The constants inside a float64 kernel have all of a double's digits."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import netconv
from tests.support.graphs import assert_close, convert, make_model

X = np.random.default_rng(0).standard_normal((2, 3, 5, 7))
LAYERS = {
    'y = Gelu<approximate="tanh">(x)': lambda x: functional.gelu(x, approximate="tanh"),
    "y = GlobalLpPool<p=3>(x)": lambda x: x.norm(3, [2, 3], True),
}


@pytest.mark.parametrize("body", LAYERS)
def test_a_constant_is_not_rounded(body):
    session = netconv.Session(convert(make_model("(double[2,3,5,7] x) => (y)", body, 21)))
    assert_close(session.run({"x": X})["y"], LAYERS[body](torch.tensor(X)).numpy(), 1e-13)
