"""Work that is cut into parts, so that one long row keeps the whole device busy."""

import numpy as np
import pytest

import netconv
from netconv.runtime.device.devices import find_device
from netconv.runtime.targets import target_of
from tests.support.graphs import assert_agrees, convert, make_model, scheduled

WORDS = 151_936
CASES = {
    "arg max": "y = ArgMax<axis=1, select_last_index=1>(x)",
    "top k": "v, y = TopK(x, fifty)",
    "sort": "v, y = TopK<largest=0>(x, all)",
    "running sum": "y = CumSum(x, one)",
    "sum": "t = Tile(x, thrice)  s = Abs(t)  y = ReduceSum(s)",
    "non-zero": "r = Relu(x)  y = NonZero(r)",
    "scatter": """f = Squeeze(x, zeros)  a = Abs(f)  c = Cast<to=7>(a)  i = Unsqueeze(c, ones)
        y = ScatterND<reduction="add">(f, i, a)""",
}


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("name", CASES)
def test_one_row_of_a_vocabulary(name, family):
    weights = {"fifty": [50], "all": [WORDS + 1], "one": 1, "thrice": [1, 3], "zeros": [0], "ones": [1]}
    model = make_model(f"(float[1,{WORDS + 1}] x) => (y)", CASES[name], 18, **weights)
    feeds = {"x": np.float32(np.random.default_rng(0).integers(-500, 500, (1, WORDS + 1)))}  # with many ties
    converted = convert(model)
    assert_agrees(netconv.Session(converted, kernel_family=family), model, feeds, 1e-4)
    layer = scheduled(converted, feeds, kernel_family=family)["v" if "TopK" in CASES[name] else "y"]
    launches = [launch for launch in layer.launches if launch.name != "elementwise"]
    assert max(np.prod(launch.extents) for launch in launches) >= min(2, target_of(find_device()).cores)
