"""The docs' examples run, their links resolve, and the generated pages are current.

A page's blocks run in order, in one namespace, in a directory with model.onnx, photos/ and examples/. A block that
begins with a comment such as `# my_rules.py` is saved under that name. `<!-- not run -->` before a block skips it.
"""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from compiler.cli import main
from compiler.testing import parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASE = "b5f7c63"
RELEASED_TOPICS = """
    adding-a-target axera benchmarks command-line horizon library partitioning preparing quantization reports resize
    synet tidl writing-rules
"""
RELEASED_PAGES = ["README.md", *(f"docs/{topic}.md" for topic in RELEASED_TOPICS.split())]
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```", re.M | re.S)
MODEL = """
net (float[1, 3, 32, 32] image) => (float[1, 10] logits) {
    [stem] a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, w1)
    b = Relu(a)
    [depthwise] c = Conv<pads = [1, 1, 1, 1], group = 8>(b, w2)
    gate = Sigmoid(c)
    d = Mul(c, gate)
    [pool] features = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(d)
    e = GlobalAveragePool(features)
    f = Flatten(e)
    [classifier] logits = Gemm(f, w3)
}"""

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model, rng = parse(MODEL, 17), np.random.default_rng(0)
    for name, shape in {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 10)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f"), name))
    onnx.save(model, "model.onnx")
    shutil.copytree(ROOT / "examples", "examples")
    Path("photos").mkdir()
    for index in range(3):
        Image.fromarray(rng.integers(0, 256, (40, 48, 3), np.uint8)).save(f"photos/{index}.png")


def parse_commands(block):
    lines = (line.removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines())
    matches = (re.match(r"(?:\S*/)?(?:npufit |(?=compile ))(.*)", line) for line in lines)
    return [shlex.split(command[1], comments=True) for command in matches if command]


def run_examples(markdown):
    namespace = {"__name__": "example"}
    for skipped, language, block in BLOCK.findall(markdown):
        if skipped:
            continue
        if file := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)
        elif language in ("sh", "bash", "shell", "console"):
            for arguments in parse_commands(block):
                assert main(arguments) == 0, arguments


@parametrize_pages
def test_examples_run(page, working_directory):
    run_examples(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", RELEASED_PAGES)
def test_examples_of_the_released_docs_still_run(page, working_directory):
    stored = subprocess.run(["git", "-C", ROOT, "show", f"{RELEASE}:{page}"], capture_output=True, encoding="utf-8")
    if stored.returncode:
        pytest.skip(f"needs commit {RELEASE} in the git history")
    run_examples(stored.stdout)


@parametrize_pages
def test_links_resolve(page):
    links = re.findall(r"\]\((?!\w+://)([^)#]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["generate_pages"]()
    assert [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text] == [], (
        "run make docs"
    )
