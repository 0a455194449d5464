import shlex
import shutil

import onnx
import pytest

from tests.support.graphs import make_model, norm_weights

HOSTILE = "</script><b>[/x]"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # here, so that the other tests run without it

    program = shutil.which("chromium")
    assert program, "install Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path, cli):
    """Opens a model's report offline, and afterwards requires that it had no error and fetched nothing."""
    page, troubles = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}).new_page(), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda request: request.url.endswith("m.html") or troubles.append(request.url))

    def open_report(path):
        cli("report", path, "-o", tmp_path / "m.html")
        page.goto((tmp_path / "m.html").as_uri())
        return page

    yield open_report
    page.context.close()
    assert troubles == []


def test_a_hostile_name_stays_text_and_its_flag_works(opened, tmp_path, cli):
    body = "a = Conv(x, w) n = BatchNormalization(a, gamma, beta, mean, variance) r = Relu(n) b = Conv(r, w)"
    body += " y = Concat<axis=1>(r, b)"
    model = make_model("(float[1,8,6,6] x) => (float[1,16,6,6] y)", body, w=(8, 8, 1, 1), **norm_weights(8))
    model.graph.node[0].name = HOSTILE
    onnx.save(model, tmp_path / "<i>.onnx")
    page = opened(tmp_path / "<i>.onnx")
    assert page.locator("h1").inner_text() == "<i>.onnx"
    assert page.locator(".node.fused").count() == page.locator(".node.in-place").count() == 1
    assert page.locator(".edge.in-place").count() == 2
    for plot, marks in (("time", 3), ("roofline", 2), ("errors", 3)):
        assert page.locator(f"#{plot} .cartesianlayer .point").count() == marks

    bar = page.locator("#time .point").first.bounding_box()
    page.mouse.move(bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2)
    assert HOSTILE in page.locator("#time .hovertext").text_content()

    page.locator(".node.in-place").click()
    assert page.locator("#details code").all_inner_texts() == ["--disable-fusing=y", "--disable-pass concat-in-place=y"]
    page.fill("#search", "<B>[/")
    page.locator("tbody tr:visible").click()
    assert page.locator("#details h2").inner_text() == HOSTILE
    assert page.locator("b, i").count() == 0
    for flag in page.locator("#details code").all_inner_texts():
        cli("convert", tmp_path / "<i>.onnx", *shlex.split(flag))
        (layer,) = cli("inspect", tmp_path / "<i>.json", "--layer", HOSTILE, "--json").json["layers"]
        assert "disabled" in [decision["outcome"] for decision in layer["decisions"]]


def test_a_thousand_layers_and_no_source(opened, tmp_path, cli):
    body = " ".join(
        f"m{i} = MatMul(t{i}, w) s{i} = Softmax(m{i}) t{i + 1} = Add(s{i}, t{i // 9 * 9})" for i in range(400)
    )
    onnx.save(make_model("(float[2,8] t0) => (float[2,8] t400)", body, w=(8, 8)), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    page = opened(tmp_path / "m.json")
    assert page.locator("#count").inner_text() == "1200 of 1200"
    assert "has moved or is gone" in page.locator("#plots").inner_text()
    page.fill("#search", "s399")
    page.locator("tbody tr:visible").click()
    box = page.locator(".node.selected").bounding_box()
    assert 0 < box["y"] < 900
    assert box["width"] >= 200
