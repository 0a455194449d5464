"""Polynomials with integer coefficients. They give equal sizes one form, such as 64 s for (384 s) // 6."""

import math
from collections.abc import Sequence

Monomial = tuple[int, ...]  # the numbers of its factors, sorted
Polynomial = dict[Monomial, int]  # without coefficients of 0
Bounds = tuple[float, float]


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor * b."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, factor in a.items():
        total = add(total, {tuple(sorted(left + right)): coefficient for right, coefficient in b.items()}, factor)
    return total


def quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """a / b, if that leaves no remainder whatever the factors' values are."""
    leader, result = _leader(b), Polynomial()
    while a:
        top = _leader(a)
        rest = list(top)
        for factor in leader:
            if factor not in rest:
                return None
            rest.remove(factor)
        if a[top] % b[leader]:
            return None
        term = {tuple(rest): a[top] // b[leader]}
        a, result = add(a, multiply(term, b), -1), result | term
    return result


def _leader(a: Polynomial) -> Monomial:
    return max(a, key=lambda monomial: (len(monomial), monomial[::-1]))


def bounds(a: Polynomial, of_factors: Sequence[Bounds]) -> Bounds:
    """A lower and an upper bound of the polynomial's value, which need not be tight."""
    low = high = 0.0
    for monomial, coefficient in a.items():
        if any(of_factors[factor][0] < 0 for factor in monomial) and len(monomial) > 1:
            return -math.inf, math.inf
        ends = [coefficient * math.prod(of_factors[factor][end] for factor in monomial) for end in (0, 1)]
        low, high = low + min(ends), high + max(ends)
    # Beyond this, floats round.
    return low if abs(low) < 2**52 else -math.inf, high if abs(high) < 2**52 else math.inf
