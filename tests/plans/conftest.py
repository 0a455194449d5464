import pytest

from tests.support.plans import CNN, CNN_SIZES, DECODER_SIZES, compiled
from tests.support.small_decoder import small_decoder


@pytest.fixture(scope="session")
def cnn_plan(tmp_path_factory):
    return compiled(CNN, tmp_path_factory.mktemp("cnn"), input_shape=CNN_SIZES)


@pytest.fixture(scope="session")
def decoder_plan(tmp_path_factory):
    return compiled(small_decoder(), tmp_path_factory.mktemp("decoder"), input_shape=DECODER_SIZES, state="auto")
