import numpy as np
import onnx
import pytest
from PIL import Image

from netconv.inputs import InputRequest, gather_inputs
from tests.support.graphs import assert_close, convert, make_model

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture
def run(tmp_path, cli, monkeypatch):
    """Runs a model that returns its input."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")

    def run(declared, *flags, status=0):
        kind = declared.partition("[")[0]
        onnx.save(make_model(f"({declared} x) => ({kind}[] y)", "y = Identity(x)"), "m.onnx")
        finished = cli("run", "m.onnx", "--output", "y.npy", *flags, status=status)
        return finished if status or "--json" in flags else np.load("y.npy")

    return run


def test_an_image_is_scaled_and_laid_out_for_the_model(run):
    expected = ((PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5).astype(np.float32)[None]
    flags = ["--input", "a.png", "--mean", "0.1,0.2,0.3", "--std", "0.5"]
    assert_close(run("float[N,3,H,W]", *flags), expected.transpose(0, 3, 1, 2))
    assert_close(run("float[1,4,6,3]", *flags), expected)
    assert_close(run("uint8[N,H,W,3]", "--input", "x=a.png", "--input", "x=a.png"), np.stack([PIXELS] * 2))


def test_an_image_is_resized(run):
    assert run("float[1,1,8,5]", "--input", "a.png").shape == (1, 1, 8, 5)
    assert run("float[1,3,H,W]", "--input", "a.png", "--resize", "7x9").shape == (1, 3, 7, 9)


def test_a_photo_is_turned_upright(run):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("turned.png", exif=exif)
    assert_close(run("uint8[N,H,W,3]", "--input", "turned.png")[0], np.rot90(PIXELS, -1))


def test_top_classes(run, tmp_path):
    np.save("x.npy", np.array([[0.1, 0.7, 0.2]], np.float32))
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\nbird\r\n")
    report = run("float[N,3]", "--input", "x.npy", "--top", 2, "--labels", "labels.txt", "--json").json
    assert report["top"] == [[{"class": 1, "label": "dog", "score": 0.7}, {"class": 2, "label": "bird", "score": 0.2}]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "x.npy"], "is float64[2, 3]. The model expects 'x' float32[N, 3]"),
        (["--input", "z=x.npy"], "no input 'z'"),
        (["--input", "a.png"], "no axis of 1, 3 or 4 channels"),
        (["--input", "m.onnx"], "not a .npy or .npz"),
        (["--mean", "0.5"], "apply to images"),
        (["--std", "0"], "--std takes numbers"),
    ],
)
def test_a_wrong_input(run, flags, message):
    np.save("x.npy", np.zeros((2, 3)))
    assert message in run("float[N,3]", *flags, status=2).err


def test_random_inputs_suit_their_use(caplog):
    signature = "(int64[N,L] ids, int64[N,L] mask) => (float[] y, int64[] z)"
    model = convert(
        make_model(signature, "u = Unsqueeze(ids, axes) y = Gather(table, u) z = Neg(mask)", table=(50, 2), axes=[0])
    )
    inputs = gather_inputs(model, InputRequest(shapes={"ids": (2, 300)}))
    assert (inputs["ids"].min(), inputs["ids"].max()) == (0, 49)
    assert_close(inputs["mask"], np.ones((2, 300), np.int64))
    assert not caplog.text
    gather_inputs(model, InputRequest())
    assert "Assuming --input-shape ids=1,64" in caplog.text
