"""Float16 versions of test models."""

import copy

import numpy as np
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from netconv.formats.native.document import stored_arrays


def in_float16(model, *, keep_io_types=False, **options):
    return convert_float_to_float16(copy.deepcopy(model), keep_io_types=keep_io_types, **options)


def all_in_float16(model):
    """Changes every float32 to float16. ONNX Runtime's tool writes invalid graphs for nested loops."""

    def change_tensor(tensor):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float16(onnx.numpy_helper.to_array(tensor)), tensor.name))

    def change(graph):
        for kind in (info.type.tensor_type for info in (*graph.input, *graph.output, *graph.value_info)):
            if kind.elem_type == onnx.TensorProto.FLOAT:
                kind.elem_type = onnx.TensorProto.FLOAT16
        for tensor in graph.initializer:
            change_tensor(tensor)
        for position in reversed(range(len(graph.node))):
            if (node := graph.node[position]).op_type == "NonMaxSuppression":  # which takes only float32
                for index, name in enumerate(node.input):
                    if name and index != 2:
                        node.input[index] = wide = f"{node.output[0]}.{index}"
                        graph.node.insert(position, onnx.helper.make_node("CastLike", [name, "a float"], [wide]))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("value_float", "value_floats"):
                values = np.float16(onnx.helper.get_attribute_value(attribute))
                attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(values)))
            change_tensor(attribute.t)
            if attribute.HasField("g"):
                change(attribute.g)
            if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
                attribute.i = onnx.TensorProto.FLOAT16

    change((model := copy.deepcopy(model)).graph)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((), np.float32), "a float"))
    return model


def half_feeds(feeds):
    return {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds.items()}


def half_weights(converted):
    """The names of the constants that a file holds as half."""
    return {name for name, values in stored_arrays(converted).items() if values.dtype == np.float16}


def without_casts(converted):
    """Each layer's operators, in subgraphs too, apart from Casts."""
    layers = ("+".join(layer.op for layer in group if layer.op != "Cast") for group in converted.all_layers())
    return sorted(filter(None, layers))
