import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from netconv.kernels.core.view import View, merge_axes


@st.composite
def strided(draw):
    """Draws a view, and the NumPy array that the same steps give."""
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    array = np.arange(math.prod(shape)).reshape(shape)
    view = View.constant(array)
    axes = draw(st.permutations(range(len(shape))))
    view, array = view.permute(axes), array.transpose(axes)
    step = draw(st.sampled_from([1, 1, 2, -1]))
    part = array[::step]
    return view.slice(0, 0 if step > 0 else len(array) - 1, len(part), step), part


@given(strided(), st.data())
def test_reshape_is_a_view_exactly_when_numpy_needs_no_copy(pair, data):
    view, array = pair
    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
    shape = (first, 1, array.size // first)
    reshaped = view.try_reshape(shape)
    assert (reshaped is not None) == np.shares_memory(array.reshape(shape), array)
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.values(), array.reshape(shape))


@given(strided())
def test_merging_axes_keeps_the_order_of_elements(pair):
    view, array = pair
    merged, _ = merge_axes([view, View.empty(view.shape)])
    np.testing.assert_array_equal(merged.values().ravel(), array.ravel())
