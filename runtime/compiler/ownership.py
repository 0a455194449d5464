"""Marks the models that no user holds. A session packs their weights in place, and works on a copy of any other."""

from weakref import WeakSet

from netconv.ir.graph import Model

_HANDED_OVER: WeakSet[Model] = WeakSet()


def hand_over(model: Model) -> Model:
    _HANDED_OVER.add(model)
    return model


def is_handed_over(model: Model) -> bool:
    return model in _HANDED_OVER
