"""Trained networks, quantized by netconv and by ONNX Runtime's tools on the same data."""

import numpy as np
import pytest

import netconv
from tests.support import calibration_cases as cases
from tests.support import fashion
from tests.support.optimum_models import exported
from tests.support.quantized_models import quantize_static, smollm2_in_4_bits

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3", "distilbert_sst2", "fashion_mobile", "fashion_vit"])
def test_int8_is_closer_than_onnxruntimes_and_runs_as_it_is_written(name, tmp_path):
    source, (samples, others) = cases.trained_path(name), cases.calibration_and_test_inputs(name)
    others = others[:200]
    folded, ours, theirs = (tmp_path / f"{each}.onnx" for each in ("float", "ours", "theirs"))
    netconv.save(netconv.convert(source, opset="source"), folded)
    netconv.save(netconv.convert(source, quantize="int8", calibration=samples, opset="source"), ours)
    quantize_static(folded, theirs, samples, signed=False)
    expected = cases.log_probabilities(source, others)
    own, peer = (cases.divergence(expected, cases.log_probabilities(file, others)) for file in (ours, theirs))
    assert own < min(0.4 * peer, 0.1)
    assert ours.stat().st_size < 1.15 * theirs.stat().st_size
    assert netconv.validate(ours, inputs=others[0]).passed


def test_a_calibrated_decoder_is_smaller_and_closer_than_with_plain_rounding(tmp_path):
    source, (samples, others) = exported("smollm2") / "model.onnx", cases.prose()
    netconv.save(
        netconv.convert(source, quantize_weights="int4", calibration=samples, opset=21), ours := tmp_path / "m.onnx"
    )
    expected = cases.log_probabilities(source, others[:3])
    own, peer = (
        cases.divergence(expected, cases.log_probabilities(file, others[:3])) for file in (ours, smollm2_in_4_bits())
    )
    assert own < 0.6 * peer
    assert ours.stat().st_size < 105 * 2**20


def test_the_budget_holds_on_other_images(tmp_path):
    source, (pictures, classes) = fashion.trained_path("fashion_mobile"), fashion.labelled_images("t10k")
    folder = fashion.write_labelled_folder(tmp_path, pictures[:2000], classes[:2000])
    result = netconv.optimize(source, inputs=folder, max_drop=1, goal="size")
    assert result.winner.bytes < 0.3 * source.stat().st_size
    batches = np.split(fashion.as_input(pictures[2000:]), 80)
    before, after = (
        np.mean(
            np.concatenate([next(iter(session.run(batch).values())) for batch in batches]).argmax(1) == classes[2000:]
        )
        for session in map(netconv.Session, (source, result.model))
    )
    assert before - after < 0.013
