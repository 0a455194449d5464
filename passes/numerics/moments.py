"""The mean and the second moments of what a layer multiplies by its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netconv.ir.types import FLOAT32, Array

# Inputs further apart than this count as unrelated. It bounds the memory, and more would need far more data.
_LONGEST_PART = 1536


@dataclass
class Moments:
    """Sums over rows. A row has K values for each group of a convolution: a patch of its input, or a product's row."""

    rows: int
    sums: Array  # [groups, K]
    products: Sequence[Array]  # [groups, length, length] for each part of K

    @classmethod
    def empty(cls, groups: int, k: int) -> Self:
        lengths = map(len, np.array_split(np.arange(k), -(-k // _LONGEST_PART)))
        return cls(0, np.zeros((groups, k)), [np.zeros((groups, length, length), FLOAT32) for length in lengths])

    @property
    def parts(self) -> list[slice]:
        ends = np.cumsum([products.shape[1] for products in self.products]).tolist()
        return list(map(slice, [0, *ends], ends))

    @property
    def mean(self) -> Array:
        return self.sums / max(self.rows, 1)

    @property
    def energy(self) -> Array:
        """Each input's sum of squares, as [groups, K]."""
        return np.concatenate([np.diagonal(products, axis1=1, axis2=2) for products in self.products], 1)

    def add(self, rows: Array) -> None:
        """Counts further rows, which are [groups, rows, K]."""
        self.rows += rows.shape[1]
        self.sums += rows.sum(1)
        for part, products in zip(self.parts, self.products, strict=True):
            products += rows[:, :, part].swapaxes(1, 2) @ rows[:, :, part]

    def scaled(self, factors: Array) -> Self:
        """Returns the moments of the inputs multiplied by `factors`, which are [groups, K]."""
        pairs = zip(self.parts, self.products, strict=True)
        products = [products * factors[:, part, None] * factors[:, None, part] for part, products in pairs]
        return type(self)(self.rows, self.sums * factors, products)

    def __add__(self, other: Self) -> Self:
        products = [a + b for a, b in zip(self.products, other.products, strict=True)]
        return type(self)(self.rows + other.rows, self.sums + other.sums, products)
