import json
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest

import netconv
from netconv.runtime.inspection.peaks import Peaks
from tests.support.graphs import make_model, norm_weights
from tests.support.optimum_models import exported
from tests.support.shipped_models import shipped_path

HOSTILE = "</script><b>[/x]"
SCREEN = {"width": 1366, "height": 768}
NO_PLOTS = "const Plotly = { newPlot: (id) => (document.getElementById(id).on = () => {}) };"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # here, so that the other tests run without it

    program = shutil.which("chromium")
    assert program, "install Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path, cli, request, monkeypatch):
    """Opens a model's report offline, and afterwards requires that it had no error and fetched nothing.

    Plotly takes most of a page's time, so a quick test gets it only if it asks for the plots.
    """
    page, troubles = browser.new_context(offline=True, viewport=SCREEN).new_page(), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda fetch: "m.html" in fetch.url or troubles.append(fetch.url))

    def open_report(*arguments, plots=False):
        with monkeypatch.context() as patch:
            if not plots and not request.node.get_closest_marker("slow"):
                patch.setattr("netconv.workflows.report.page.get_plotlyjs", lambda: NO_PLOTS)
            cli("report", *arguments, "-o", tmp_path / "m.html")
        page.goto((tmp_path / "m.html").as_uri())
        return page

    yield open_report
    page.context.close()
    assert troubles == []


@pytest.fixture(autouse=True)
def brief_measurements(request, monkeypatch):
    """Measuring the peaks and the runs takes longer than the rest of a small report."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("netconv.workflows.report.content.measure_peaks", lambda _: Peaks(100, 10))
        monkeypatch.setattr("netconv.workflows.report.timing._SECONDS", 0)


def content_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def assert_on_first_screen(locator):
    """Requires that each element lies whole in the window, uncovered, and without overflowing."""
    assert locator.count()
    for element in locator.all():
        box = element.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= SCREEN["width"]
        assert 0 <= box["y"] < box["y"] + box["height"] <= SCREEN["height"]
        centre = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
        assert element.evaluate("(e, [x, y]) => e.contains(document.elementFromPoint(x, y))", centre)
        assert element.evaluate("e => e.scrollWidth <= e.clientWidth + 1")


def assert_opens_on_what_matters(page, content):
    assert_on_first_screen(page.locator(".verdict, #total"))
    shown = page.locator("#total strong").inner_text().removesuffix(" ms").replace(",", "")
    assert float(shown) == pytest.approx(content["run_ms"], rel=0.01, abs=0.001)
    slowest = sorted(content["layers"], key=lambda layer: -layer["device_ms"])[:5]
    for layer, row in zip(slowest, page.locator("#slowest tbody tr").all()[:5], strict=True):
        assert_on_first_screen(row.locator("td"))
        name, _, time, *_ = row.locator("td").all_inner_texts()
        assert name == layer["name"]
        assert float(time.strip("< ms")) == pytest.approx(layer["device_ms"], rel=0.01, abs=0.001)


def blocks(path, prefix="/net"):
    """Three blocks of two modules, named as PyTorch does. Each computes a shape, and has a layer that nothing reads."""
    body = " ".join(
        f"m{i} = MatMul(t{i}, w{i}) r{i} = Relu(m{i}) s{i} = Shape(r{i}) d{i} = Neg(r{i}) f{i} = Flatten<axis=0>(r{i}) "
        f"g{i} = Softmax(f{i}) t{i + 1} = Reshape(g{i}, s{i})"
        for i in range(3)
    )
    weights = {f"w{i}": (128, 128) for i in range(3)}
    model = make_model("(float[n,length,128] t0) => (y)", f"{body} y = MatMul(t3, w0)", **weights)
    for number, node in enumerate(model.graph.node[:-1]):
        node.name = f"{prefix}/h.{number // 7}/{'fc' if number % 7 < 2 else 'norm'}/{node.op_type}"
    onnx.save(model, path)
    return path


def test_a_hostile_name_stays_text_and_its_flag_works(opened, tmp_path, cli):
    body = "a = Conv(x, w) n = BatchNormalization(a, gamma, beta, mean, variance) r = Relu(n) b = Conv(r, w)"
    body += " y = Concat<axis=1>(r, b)"
    model = make_model("(float[1,8,6,6] x) => (float[1,16,6,6] y)", body, w=(8, 8, 1, 1), **norm_weights(8))
    model.graph.node[0].name = HOSTILE
    onnx.save(model, tmp_path / "<i>.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((8, 8, 1, 1), np.float32), "w"))
    onnx.save(model, tmp_path / "other.onnx")
    page = opened(tmp_path / "<i>.onnx", "--onnx", tmp_path / "other.onnx", plots=True)
    assert HOSTILE in page.locator(".verdict.fail").inner_text()
    assert page.locator("h1").inner_text() == "<i>.onnx"
    assert page.locator(".node.fused").count() == page.locator(".node.in-place").count() == 1
    assert page.locator(".edge.in-place").count() == 2
    for plot, marks in (("time", 3), ("roofline", 2)):
        assert page.locator(f"#{plot} .cartesianlayer .point").count() == marks
    assert page.locator("#errors .cartesianlayer .point").count()
    assert "differs alone" in page.locator("#errors").text_content()

    page.locator("#time").scroll_into_view_if_needed()
    bar = page.locator("#time .point").first.bounding_box()
    page.mouse.move(bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2)
    assert HOSTILE in page.locator("#time .hovertext").text_content()

    page.locator(".node.in-place").click()
    assert page.locator("#details code").all_inner_texts() == ["--disable-fusing=y", "--disable-pass concat-in-place=y"]
    page.fill("#search", "<B>[/")
    page.locator("#table tbody tr:visible").click()
    assert page.locator("#details h2").inner_text() == HOSTILE
    assert page.locator("b, i").count() == 0
    for flag in page.locator("#details code").all_inner_texts():
        cli("convert", tmp_path / "<i>.onnx", *shlex.split(flag))
        (layer,) = cli("inspect", tmp_path / "<i>.json", "--layer", HOSTILE, "--json").json["layers"]
        assert "disabled" in [decision["outcome"] for decision in layer["decisions"]]


@pytest.mark.parametrize("count", [18, pytest.param(400, marks=pytest.mark.slow)])
def test_a_deep_model_with_long_names_a_guessed_size_and_no_source(count, opened, tmp_path, cli):
    body = " ".join(
        f"m{i} = MatMul(t{i}, w) s{i} = Softmax(m{i}) t{i + 1} = Add(s{i}, t{i // 9 * 9})" for i in range(count)
    )
    model = make_model(f"(float[n,length,8] t0) => (t{count})", body, w=(8, 8))
    for node in model.graph.node:
        node.name = f"/{HOSTILE.replace('/', '')}{'W' * 300}/{node.name}"
    onnx.save(model, tmp_path / "m.onnx")
    converted = tmp_path / f"{'long' * 50}.json"
    cli("convert", tmp_path / "m.onnx", "-o", converted)
    (tmp_path / "m.onnx").unlink()
    page = opened(converted)
    assert_opens_on_what_matters(page, content_of(tmp_path / "m.html"))
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREEN["width"]
    assert page.locator("b").count() == 0
    assert_on_first_screen(page.locator("#guess"))
    assert re.search(r"size was guessed: t0 1.64.8", page.locator("#guess").inner_text())
    assert page.locator("#count").inner_text() == f"{3 * count:,} of {3 * count:,}"
    assert page.locator(".verdict strong").inner_text() == "NOT CHECKED"
    assert "has moved or is gone" in page.locator(".verdict").inner_text()
    page.fill("#search", f"s{count - 1}")
    page.locator("#table tbody tr:visible").click()
    box = page.locator(".node.selected").bounding_box()
    assert 0 < box["y"] < SCREEN["height"]
    assert box["width"] >= 150
    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")


def test_the_graph_folds_and_hides_shape_arithmetic(opened, tmp_path):
    page = opened(blocks(tmp_path / "m.onnx"), "--input-shape", "t0=2,2,128")
    assert page.locator("#guess").is_hidden()
    labels = page.locator(".node .name")
    assert labels.all_inner_texts() == ["t0", "net.h.0-2", "y"]
    assert "197 kB" in page.locator(".node.repeated").inner_text()  # three matrices
    assert "197 kB" in page.locator("#figures").inner_text()  # the last layer shares one of them
    content = content_of(tmp_path / "m.html")
    run = next(node["totals"] for node in content["graph"]["nodes"] if node["repeats"] == 3)
    inside = [layer for layer in content["layers"] if layer["name"] != "y"]
    assert (run["layers"], run["flops"]) == (9, sum(layer["flops"] for layer in inside))
    assert run["flops"] >= 3 * 2 * 4 * 128 * 128
    assert run["ms"] == pytest.approx(sum(layer["device_ms"] for layer in inside))

    page.locator(".node.repeated").click()
    page.locator(".node", has_text="net.h.1").click()
    assert labels.all_inner_texts() == ["/net/h.1/fc/MatMul", "/net/h.1/norm/Softmax"]
    assert page.locator(".edge").count() == 1  # through the hidden Flatten
    rows = page.locator("#table tbody tr:visible")
    assert rows.count() == 10
    page.check("#shapes")
    assert "/net/h.1/norm/Flatten" in labels.all_inner_texts()
    shown = page.locator("#table").inner_text()
    assert ("/net/h.0/norm/Shape" in shown, "Neg" in shown) == (True, False)
    page.check("#unused")
    assert rows.count() == 22

    page.locator("#path > span").first.click()
    assert page.locator(".node.repeated").count() == 1
    page.locator("#slowest tr", has_text="/net/h.2/fc/MatMul").click()
    assert page.locator(".node.selected .name").inner_text() == "/net/h.2/fc/MatMul"


def test_loops_branches_and_parallel_layers_open(opened, tmp_path):
    columns = " ".join(f"a{i} = MatMul(z, w{i}) b{i} = Softmax(a{i})" for i in range(9))
    body = f"""z = Loop(count, "", x) <body = g (int64 i, bool go, float[2,8] v) => (bool on, float[2,8] u) {{
        on = Identity(go) p = MatMul(v, w0) total = ReduceSum<keepdims=0>(p) c = Greater(total, zero)
        u = If(c) <then_branch = t () => (float[2,8] high) {{ high = Softmax(p) }},
                   else_branch = e () => (float[2,8] low) {{ low = Identity(p) }}>
    }}> {columns} y = Sum({", ".join(f"b{i}" for i in range(9))})"""
    weights = {f"w{i}": (8, 8) for i in range(9)}
    onnx.save(make_model("(float[2,8] x) => (y)", body, count=3, zero=-1e9, **weights), tmp_path / "m.onnx")
    page = opened(tmp_path / "m.onnx")
    assert page.locator(".node.repeated .name").all_inner_texts() == ["MatMul", "Softmax"]
    for fold in ("Loop", "If", "then_branch"):
        page.locator(".node.fold", has_text=fold).click()
    assert re.search(r"Softmax\s+\S+ ms", page.locator(".node").inner_text())


def verdict_against(tmp_path, body, ours, theirs, *, passes=(), **keywords):
    """The verdict on a model whose reference has other weights."""
    for name, weights in (("ours", ours), ("theirs", theirs)):
        onnx.save(make_model("(float[2,8] x) => (y)", body, **weights), tmp_path / f"{name}.onnx")
    model = netconv.convert(tmp_path / "ours.onnx", passes=passes)
    netconv.save(model, tmp_path / "m.json")
    netconv.report(model, tmp_path / "m.html", onnx=tmp_path / "theirs.onnx", **keywords)
    verdict = content_of(tmp_path / "m.html")["verdict"]
    return verdict["status"], [each["kind"] for each in verdict["explanations"]], verdict


def test_a_wrong_output_fails_at_the_top(tmp_path, caplog):
    status, _, verdict = verdict_against(tmp_path, "a = Mul(x, k) y = Add(a, x)", {"k": 2.0}, {"k": 2.1})
    assert status == "fail"
    assert "Layer 'a' is the first to diverge" in verdict["detail"]
    assert "is FAIL" in caplog.text


def test_a_wrong_layer_fails_although_the_outputs_agree(opened, tmp_path):
    verdict_against(tmp_path, "a = Mul(x, k) y = Div(a, k)", {"k": 2.0}, {"k": 4.0})
    assert netconv.validate(tmp_path / "m.json", onnx=tmp_path / "theirs.onnx")
    page = opened(tmp_path / "m.json", "--onnx", tmp_path / "theirs.onnx")
    assert page.locator(".verdict strong").inner_text() == "FAIL"
    assert "Layer 'a' differs" in page.locator(".verdict").inner_text()
    assert page.locator("#details h2").inner_text() == "a"


def test_an_error_that_grows_and_fades_is_explained_beside_the_curve(opened, tmp_path):
    found = verdict_against(tmp_path, "a = Mul(x, k) b = Sub(a, x) y = Add(b, x)", {"k": 1.0002}, {"k": 1.0001})
    assert found[:2] == ("explained", ["inherited-error"])
    page = opened(tmp_path / "m.json", "--onnx", tmp_path / "theirs.onnx")
    assert "Some layers differ" in page.locator(".verdict").inner_text()
    assert "explained beside the curve" in page.locator(".verdict").inner_text()
    assert "the layer 'b' (Sub)" in page.locator("#explanations .accepted").inner_text()
    assert_on_first_screen(page.locator("#errors, #explanations .accepted"))


def test_scores_that_swap_without_moving_the_outputs_are_explained(tmp_path):
    body = "s = Add(x, bias) top, at = TopK(s, k) picked = Gather(table, at) y = ReduceSum<keepdims=0>(picked, axis)"
    shared = {"k": [2], "axis": [1], "table": (8, 8)}
    ours, theirs = ({"bias": np.eye(8, dtype=np.float32)[i] * 1e-5, **shared} for i in (6, 7))
    x = np.float32([[0, 1, 2, 3, 4, 5, 9, 9]] * 2)
    status, kinds, verdict = verdict_against(tmp_path, body, ours, theirs, inputs={"x": x})
    assert (status, kinds) == ("explained", ["equal-scores"])
    assert max(layer["cumulative"]["error"] for layer in verdict["layers"]) < 1e-3


def test_two_conversions_stand_side_by_side(opened, tmp_path, cli):
    source = blocks(tmp_path / "m.onnx")
    cli("convert", source, "-o", tmp_path / "a.json")
    cli("convert", source, "-o", tmp_path / "b.json", "--precision", "fp16", "--disable-fusing", "net.h.1")
    page = opened(tmp_path / "a.json", tmp_path / "b.json")
    assert_on_first_screen(page.locator(".verdict, #both-totals td, #both-layers tbody tr:nth-child(-n+5)"))
    content = content_of(tmp_path / "m.html")
    parts = content["comparison"]["layers"]
    for number, side in enumerate((content, content["other"])):
        assert sum(part["figures"][number]["ms"] for part in parts) == pytest.approx(side["totals"]["ms"])
    # The Relu has a kernel of its own in B, and counts for the product that it is fused into in A.
    (apart,) = (part for part in parts if "/net/h.1/fc/Relu" in (part["name"], *part["with"]))
    assert {apart["name"], *apart["with"]} == {"/net/h.1/fc/MatMul", "/net/h.1/fc/Relu"}
    assert ["fuse-activation", "applied", "disabled"] in apart["decisions"]
    (first,) = (part["figures"] for part in parts if part["name"] == "/net/h.0/fc/MatMul")
    assert [side["bytes"] for side in first] == [65536, 32768]
    assert first[0]["error"] < 1e-5 < first[1]["error"]

    assert "--precision" in page.locator("#both-decisions").inner_text()
    page.locator("#both-decisions tr", has_text="fuse-activation").click()
    assert page.locator("#both-layers tbody tr:visible").count() == 1
    page.locator("#both-modules tr", has_text="net.h.2").first.click()
    assert all("/net/h.2/" in text for text in page.locator("#both-layers tbody tr:visible").all_inner_texts())
    page.get_by_text("Report on B").click()
    page.wait_for_selector("#slowest table")
    assert page.locator("h1").inner_text() == "b.json"
    assert_opens_on_what_matters(page, content["other"])


def test_a_lossy_model_fails_until_its_error_is_accepted(tmp_path):
    source = blocks(tmp_path / "m.onnx")
    lossy = netconv.convert(source, quantize_weights="int8")
    netconv.report(source, tmp_path / "m.html", compare=lossy)
    content = content_of(tmp_path / "m.html")
    verdict = content["other"]["verdict"]
    assert (content["verdict"]["status"], verdict["status"]) == ("pass", "fail")
    assert "--tolerance" in verdict["detail"]
    netconv.report(lossy, tmp_path / "m.html", tolerance=1.1 * verdict["error"])
    accepted = content_of(tmp_path / "m.html")["verdict"]
    assert accepted["status"] in ("pass", "explained")
    assert "rounded on purpose" in str(accepted["notes"] + accepted["explanations"])


def test_what_cannot_be_compared_is_one_error(tmp_path, cli):
    first, second = blocks(tmp_path / "a.onnx"), blocks(tmp_path / "b.onnx", prefix="/other")
    assert "have different sources" in cli("report", first, second, status=2).err
    assert "takes no plan and no times" in cli("report", first, first, "--times", second, status=2).err
    cli("convert", first, "-o", tmp_path / "two.json")
    assert "would overwrite" in cli("report", first, tmp_path / "two.json", "-o", tmp_path / "two.h5", status=2).err
    with pytest.raises(netconv.NetconvError, match=r"name ends in \.html"):
        netconv.report(first, second)
    assert not list(tmp_path.glob("*.html"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ssdlite", "distilgpt2"])
def test_a_large_model_opens_on_what_matters(name, opened, tmp_path):
    if name == "ssdlite":
        page = opened(shipped_path("ssdlite"), "--input-shape", "x=3,320,320")
    else:
        page = opened(exported(name) / "model.onnx")
    content = content_of(tmp_path / "m.html")
    assert_opens_on_what_matters(page, content)
    verdict = content["verdict"]
    assert verdict["status"] != "fail"
    if any((layer["cumulative"]["error"] or 0) > verdict["tolerance"] for layer in verdict["layers"]):
        assert_on_first_screen(page.locator("#explanations .accepted"))
    assert 3 < page.locator(".node").count() < 15
    assert "Identity" not in page.locator("#table").inner_text()
