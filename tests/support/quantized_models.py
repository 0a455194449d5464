"""Models as ONNX Runtime's own tools quantize them."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import netconv
from tests.support.optimum_models import exported
from tests.support.public_models import cached, model_path


def quantize_static(source, path, feeds, form="QDQ", signed=True, per_channel=True, bits=8, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter(feeds)

        def get_next(self):
            return next(self.batches, None)

    activations = quantization.QuantType[f"QInt{bits}" if signed else f"QUInt{bits}"]
    logging.disable(logging.WARNING)  # it advises on every call
    try:
        quantization.quantize_static(
            source,
            path,
            Reader(),
            quantization.QuantFormat[form],
            None,
            per_channel,
            activation_type=activations,
            **options,
        )
    finally:
        logging.disable(logging.NOTSET)
    return path


def static_path(name, form="QDQ"):
    """An image network, per channel. Activations are signed in QDQ, which is the default, and unsigned in QOperator."""

    def make(path):
        with tempfile.TemporaryDirectory() as folder:
            netconv.save(netconv.convert(model_path(name), opset="source"), folded := Path(folder, "float.onnx"))
            images = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)
            quantize_static(folded, path, [{"x": images}], form, signed=form == "QDQ")

    return cached(f"{name}_{form.lower()}_by_channel", make)


def dynamic_minilm():
    return cached("minilm_dynamic", lambda path: quantization.quantize_dynamic(model_path("minilm"), path))


def with_narrow_weights(model, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, **{"block_size": 32, "is_symmetric": True} | options)
    quantizer.process()
    return quantizer.model.model


def smollm2_in_4_bits():
    def make(path):
        onnx.save(with_narrow_weights(onnx.load(exported("smollm2") / "model.onnx")), path, "protobuf")

    return cached("smollm2_4_bits", make)
