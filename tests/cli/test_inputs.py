import numpy as np
import onnx
import pytest
from PIL import Image

from netconv.data.inputs import InputRequest, gather_inputs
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


@pytest.mark.parametrize("kind", ["uint8", "int16", "uint16", "int32", "int64"])
def test_an_integer_input_gets_the_pixels(kind, run):
    assert_close(run(f"{kind}[H,W,3]", "--input", "a.png"), PIXELS.astype(kind))


def test_a_half_input(run):
    assert_close(run("float16[H,W,3]", "--input", "a.png"), (PIXELS / 255).astype(np.float16))
    assert "overflows the float16" in run("float16[H,W,3]", "--input", "a.png", "--std", "1e-6", status=2).err


@pytest.mark.parametrize(("kind", "problem"), [("int8", "cannot hold"), ("bool", "takes a mask")])
def test_a_type_that_cannot_hold_the_pixels_is_refused(kind, problem, run):
    message = run(f"{kind}[H,W,3]", "--input", "a.png", status=2).err
    assert all(part in message for part in ("a.png", problem, ".npy"))


@pytest.mark.parametrize("white", [1, 255])
def test_a_mask_does_not_grow_when_it_is_resized(white, run):
    mask = PIXELS[..., :1] > 128
    Image.fromarray(mask[..., 0] * np.uint8(white)).save("mask.png")
    assert_close(run("bool[8,12,1]", "--input", "mask.png"), mask.repeat(2, 0).repeat(2, 1))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize(
    ("name", "mode", "stored", "options", "rgba"),
    [
        ("b.png", "RGBA", (200, 100, 50, 0), {}, (200, 100, 50, 0)),
        ("b.png", "RGBA", (200, 100, 50, 3), {}, (200, 100, 50, 3)),
        ("b.png", "LA", (200, 0), {}, (200, 200, 200, 0)),
        ("b.png", "RGB", (200, 100, 50), {"transparency": (200, 100, 50)}, (200, 100, 50, 0)),
        ("b.png", "L", 200, {"transparency": 200}, (200, 200, 200, 0)),
        ("b.png", "P", (200, 100, 50), {"transparency": bytes([7])}, (200, 100, 50, 7)),
        ("b.gif", "P", (200, 100, 50), {"transparency": 0}, (200, 100, 50, 0)),
        ("b.tif", "CMYK", (55, 155, 205, 0), {}, (200, 100, 50, 255)),
    ],
)
def test_resizing_keeps_the_colour_under_any_alpha(name, mode, stored, options, rgba, channels, run):
    Image.new(mode, (3, 2), stored).save(name, **options)
    assert_close(run(f"uint8[5,7,{channels}]", "--input", name), np.full((5, 7, channels), rgba[:channels], np.uint8))


def test_colours_blend_across_an_edge_of_alpha(run):
    Image.fromarray(np.uint8([[[200, 0, 40, 0], [0, 100, 80, 254]]])).save("b.png")
    assert run("uint8[N,H,W,4]", "--input", "b.png", "--resize", 1).ravel().tolist() == [100, 50, 60, 127]


def test_16_bit_grey_is_refused(run):
    Image.fromarray(np.full((2, 2), 40_000, np.uint16)).save("deep.png")
    assert "deep.png: it has more than 8 bits" in run("float[1,1,H,W]", "--input", "deep.png", status=2).err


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


@pytest.mark.parametrize("command", ["run", "report", "validate"])
def test_a_guessed_size_that_the_model_refuses_names_the_way_out(command, tmp_path, cli):
    model = make_model("(float[1,3,H,W] x) => (y)", "y = Reshape(x, shape)", shape=[1, 3, 5, 5])
    onnx.save(model, tmp_path / "m.onnx")
    assert "guessed. Give the right ones with --input-shape" in cli(command, tmp_path / "m.onnx", status=2).err
    assert "guessed" not in cli(command, tmp_path / "m.onnx", "--input-shape", "x=1,3,6,6", status=2).err


def test_random_inputs_suit_their_use(caplog):
    signature = "(int64[N,L] ids, int64[N,L] mask) => (float[] y, int64[] z)"
    model = convert(
        make_model(signature, "u = Unsqueeze(ids, axes) y = Gather(table, u) z = Neg(mask)", table=(50, 2), axes=[0])
    )
    _, inputs = gather_inputs(model, InputRequest(shapes={"ids": (2, 300)}))
    assert (inputs["ids"].min(), inputs["ids"].max()) == (0, 49)
    assert_close(inputs["mask"], np.ones((2, 300), np.int64))
    assert not caplog.text
    gather_inputs(model, InputRequest())
    assert "Assuming --input-shape ids=1,64" in caplog.text
