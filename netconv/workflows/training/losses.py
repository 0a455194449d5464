"""The losses. Their defaults and formulas are PyTorch's."""

import numpy as np
import onnx

from netconv.base.training_options import TrainingOptions
from netconv.ir.types import FLOAT32
from netconv.workflows.training.tape import TapeValue

_LEAST_LOGARITHM, _LEAST_VARIANCE = -100.0, 1e-12  # of binary cross-entropy


def loss_of(options: TrainingOptions, output: TapeValue, labels: TapeValue) -> TapeValue:
    """Adds the loss. Its Reshapes refuse labels that would only broadcast to the output, or cover a part of it."""
    if options.loss == "mse":
        difference = output - labels
        return _mean(difference.shaped_like(output) * difference.shaped_like(labels))
    if options.loss == "cross-entropy" and not options.soft_labels:
        return _of_classes(output, labels, options.axis_of_classes % output.rank, options.ignore_index)
    if options.loss == "cross-entropy":
        axis = options.axis_of_classes % output.rank
        terms = output.then("LogSoftmax", axis=axis) * labels * -output.extent(axis).then("Squeeze").as_float()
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


def _of_classes(scores: TapeValue, labels: TapeValue, axis: int, ignored: int) -> TapeValue:
    labels = labels.then("Unsqueeze", [axis])
    is_ignored = labels.then("Equal", ignored)
    labels = labels.then("Less", 0).then("Where", scores.extent(axis), labels)  # out of range, and not from the end
    picked = scores.then("LogSoftmax", axis=axis).then("GatherElements", is_ignored.then("Where", 0, labels), axis=axis)
    terms = is_ignored.then("Where", 0.0, picked).shaped_like(scores.then("Slice", [0], [1], [axis]))
    return -terms.then("ReduceSum", keepdims=0) / is_ignored.then("Not").as_float().then("ReduceSum", keepdims=0)


def _logarithm(probabilities: TapeValue) -> TapeValue:
    return probabilities.then("Log").then("Max", _LEAST_LOGARITHM)


def _range_check(values: TapeValue) -> TapeValue:
    """Gives zeros, but fails the run with an index out of range unless all values are from 0 to 1."""
    is_wrong = values.then("GreaterOrEqual", 0.0).then("And", values.then("LessOrEqual", 1.0)).then("Not")
    zero = values.tape.add_constant(f"{values.tape.prefix}/zero", np.zeros(1, FLOAT32))
    return zero.then("Gather", is_wrong.then("Cast", to=onnx.TensorProto.INT32))
