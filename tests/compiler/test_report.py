import json
import math
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from compiler import Options, compile_model
from compiler.reporting.html.blocks import Block, find_blocks
from compiler.reporting.html.charts import Axis, render_latency_charts
from compiler.reporting.provenance import Provenance
from compiler.reporting.survey import GraphNode
from compiler.testing import parse
from patterns import lowering, x
from patterns.ops import Sin
from targets import Target

ROOT = Path(__file__).parents[2]
INJECTION = '"></code></title></svg><img src=x onerror=alert(1)><script>alert(2)</script>'
TARGET = Target(name="custom", opset=13, ops={"Relu": [], "Conv": []})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def build_chain(*ops):
    body = " ".join(f"[n{i}] t{i + 1} = {op}(t{i})" for i, op in enumerate(ops))
    return parse(f"g (float[1, 64, 256, 256] t0) => (float[1, 64, 256, 256] t{len(ops)}) {{ {body} }}")


@pytest.fixture(scope="module")
def report():
    model = parse("""g (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) <float[1, 1, 1, 1] w = {2}, float k = {3}> {
        a = Conv(x, w) [scale] b = Mul(a, k) y = Sin(b) }""")
    model.graph.node[0].name, model.graph.node[2].name = INJECTION, f"sine {INJECTION}"
    samples = np.random.default_rng(0).normal(size=(2, 1, 4, 4)).astype(np.float32)
    return compile_model(model, "ax620", calibrate=samples, keep_on_host=[f"sine {INJECTION}"]).report


def test_html_has_all_sections_and_escapes_names(report):
    page = Page(report.to_html(INJECTION))
    for text in (
        f"sine {INJECTION}",
        "kept on the host",
        "--keep-on-host",
        "fold_affine_into_conv",
        "scale",
        "Verified",
    ):
        assert text in page.text
    assert all(heading in page.text for heading in ("Graph", "Latency per layer", "Quantized accuracy"))
    assert not {"script", "img"} & page.tags
    assert not {"src", "onerror"} & page.attributes


def test_accuracy_precedes_the_graph(report):
    headings = re.findall(r"<h2>(.*?)</h2>", report.to_html())
    assert headings.index("Quantized accuracy") < headings.index("Graph")


def test_latency_charts_share_their_axes(report):
    estimate = report.after.estimate
    halved = replace(
        estimate, layers=[replace(layer, microseconds=layer.microseconds / 2) for layer in estimate.layers]
    )
    charts = render_latency_charts([estimate, halved])
    labels = [re.findall(r">([^<]+)</text>", chart)[1:] for chart in charts]  # the first is the total
    heights = [max(map(float, re.findall(r' height="([\d.]+)"', chart))) for chart in charts]
    assert labels[0] == labels[1]
    assert "layer index" in labels[0]
    assert heights[1] == pytest.approx(heights[0] / 2, rel=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_axis_covers_its_range_with_few_ticks(seed):
    random = np.random.default_rng(seed)
    low = random.normal() * (seed % 2)
    high = low + 10 ** random.uniform(-4, 6) * (seed > 1)
    ticks = Axis.from_range("x", low, high).ticks
    assert ticks[0] <= low <= high <= ticks[-1]
    assert 2 <= len(ticks) <= 7


def test_chromium_loads_html_without_console_errors(report, tmp_path):
    """The page's security policy turns any request or script into a console error."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    report.save(tmp_path / "report.html")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = ["--headless", "--no-sandbox", "--enable-logging=stderr", f"--user-data-dir={tmp_path}", *offline]
    command = [chromium, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    browser = subprocess.run(command, capture_output=True, text=True, check=True)
    page = Page(browser.stdout)
    assert ":CONSOLE" not in browser.stderr
    assert INJECTION in page.text
    assert "svg" in page.tags
    assert not {"script", "img"} & page.tags


def test_the_json_is_strict_and_versioned(report, tmp_path):
    replace(report, verification=replace(report.verification, inner_error=math.inf)).save(tmp_path / "r.json")
    data = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (data["format"], data["version"], data["verification"]["inner_error"]) == ("npufit-report", 1, None)
    assert data["after"]["host_nodes"][0]["name"] == f"sine {INJECTION}"


def test_every_key_of_the_json_is_documented(report):
    def collect_keys(item):
        children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return {*(item if isinstance(item, dict) else ()), *(key for child in children for key in collect_keys(child))}

    data = report.to_dict() | {"options": {}}
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text()))
    assert collect_keys(data) - documented <= {*data["before"]["layers"], *data["after"]["layers"]}


@lowering(Sin(x), approximate=True)
def sine_as_relu(op, x):
    return op.Relu(x)


@pytest.mark.parametrize(
    ("ops", "options", "expected_fix"),
    [
        (["Relu", "Atanh"], {}, "--outputs"),
        (["Atanh", "Relu"], {}, "--inputs"),
        (["Relu", "Atanh", "Relu"], {}, "--rules"),
        (["Relu"], {"input_format": "uint8"}, "--inputs"),
        (["Relu", "Sin"], {"rules": [sine_as_relu]}, "--approximate"),
        (["Relu", "Sin"], {"rules": [sine_as_relu], "approximate": True, "skip": ["sine_as_relu"]}, "--skip"),
    ],
)
def test_host_node_gets_matching_suggested_fix(ops, options, expected_fix):
    free_transfers = replace(TARGET, cost=replace(TARGET.cost, crossing_us=0, crossing_bytes_per_us=1e9))
    (node,) = compile_model(build_chain(*ops), free_transfers, verify=False, **options).report.after.host_nodes
    assert expected_fix in node.remedy


def build_nodes(letters):
    return [GraphNode(str(i), op, "", [str(i - 1)][: min(i, 1)], "1", "0", True) for i, op in enumerate(letters)]


def test_repeats_collapse_and_a_near_repeat_does_not():
    assert find_blocks(build_nodes("xy" + "abcd" * 5 + "z")) == [Block(0, 2), Block(2, 4, 5), Block(22, 1)]
    assert find_blocks(build_nodes("abcdefghij" + "abcdeXghij")) == [Block(0, 20)]


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_the_graph(seed):
    random = np.random.default_rng(seed)
    segments = (
        "".join(random.choice(list("abc"), random.integers(1, 90))) * random.integers(1, 4) for _ in range(seed)
    )
    letters = "".join(segments)
    assert (
        "".join(letters[b.start :][: b.length] * b.repeat_count for b in find_blocks(build_nodes(letters))) == letters
    )


def test_example_collapses_to_few_blocks():
    survey = compile_model(ROOT / "examples" / "windowed_transformer.onnx", "onnx", verify=False).report.before
    blocks = find_blocks(survey.graph)
    assert len(blocks) < 10
    assert max(blocks, key=lambda block: block.end - block.start).repeat_count == 3


def test_frozenset_option_is_recorded_in_sorted_order():
    names = [f"node{index:02}" for index in range(20)]
    assert Provenance.capture(None, Options(keep_on_host=frozenset(names))).options["keep_on_host"] == names
