"""The losses. Their defaults and formulas are PyTorch's."""

import numpy as np
import onnx

from netconv.base.training_options import TrainingOptions
from netconv.ir.types import FLOAT32
from netconv.workflows.training.tape import TapeValue

# These keep binary cross-entropy and its gradient finite.
_LEAST_LOGARITHM = -100.0
_LEAST_VARIANCE = 1e-12


def loss_of(options: TrainingOptions, output: TapeValue, labels: TapeValue) -> TapeValue:
    """Adds the loss. Its Reshapes refuse labels that would only broadcast to the output, or cover a part of it."""
    if options.loss == "mse":
        difference = output - labels
        return _mean(difference.shaped_like(output) * difference.shaped_like(labels))
    if options.loss == "cross-entropy" and not options.soft_labels:
        return _of_classes(output, labels, options)
    if options.loss == "cross-entropy":
        terms = _soft_terms(output, labels, options)
    elif options.loss == "binary-cross-entropy":
        terms = -(labels * _logarithm(output) + (1.0 - labels) * _logarithm(1.0 - output)) + _range_check(output)
    else:
        terms = labels * (-output).then("Softplus") + (1.0 - labels) * output.then("Softplus")
    return _mean(terms.shaped_like(output).shaped_like(labels))


def probability_gradient(output: TapeValue, labels: TapeValue) -> TapeValue:
    """The gradient of binary cross-entropy. Unlike that of its layers, it is finite at 0 and 1."""
    return (output - labels) / (output * (1.0 - output)).then("Max", _LEAST_VARIANCE) / output.count()


def _mean(terms: TapeValue) -> TapeValue:
    return terms.then("ReduceMean", keepdims=0)


def _of_classes(scores: TapeValue, labels: TapeValue, options: TrainingOptions) -> TapeValue:
    axis = options.axis_of_classes % scores.rank
    labels = labels.then("Unsqueeze", [axis])
    is_ignored = labels.then("Equal", options.ignore_index)
    # A negative label must fail the gather, which would count it from the end.
    labels = labels.then("Less", 0).then("Where", scores.extent(axis), labels)
    logarithms = scores.then("LogSoftmax", axis=axis)
    picked = logarithms.then("GatherElements", is_ignored.then("Where", 0, labels), axis=axis)
    picked = picked.shaped_like(scores.then("Slice", [0], [1], [axis]))
    if smoothing := options.label_smoothing:
        picked = picked * (1 - smoothing) + logarithms.then("ReduceMean", [axis]) * smoothing
    total = is_ignored.then("Where", 0.0, picked).then("ReduceSum", keepdims=0)
    return -total / is_ignored.then("Not").as_float().then("ReduceSum", keepdims=0)


def _soft_terms(scores: TapeValue, labels: TapeValue, options: TrainingOptions) -> TapeValue:
    """The terms are scaled by the number of classes, so that their mean is a sum along that axis."""
    axis = options.axis_of_classes % scores.rank
    weights = labels * scores.extent(axis).then("Squeeze").as_float()
    if smoothing := options.label_smoothing:
        weights = weights * (1 - smoothing) + smoothing
    return -(scores.then("LogSoftmax", axis=axis) * weights)


def _logarithm(probabilities: TapeValue) -> TapeValue:
    return probabilities.then("Log").then("Max", _LEAST_LOGARITHM)


def _range_check(values: TapeValue) -> TapeValue:
    """Gives zeros, but fails the run with an index out of range unless all values are from 0 to 1."""
    is_wrong = values.then("GreaterOrEqual", 0.0).then("And", values.then("LessOrEqual", 1.0)).then("Not")
    zero = values.tape.add_constant(f"{values.tape.prefix}/zero", np.zeros(1, FLOAT32))
    return zero.then("Gather", is_wrong.then("Cast", to=onnx.TensorProto.INT32))
