from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from compiler.cli import main
from compiler.reporting import progress
from compiler.testing import parse

MODEL = """
net (float[N, 3, 8, 8] image) => (float[N, 3, 8, 8] y) <float[3, 1, 1, 1] w = {1, 2, 3}> {
    [first] a = Conv<group = 3>(image, w)
    [odd] b = Hardmax<axis = 1>(a)
    [wave] c = Sin(b)
    [last] y = Add(c, a)
}"""
TARGET_FILE = "opset = 13\n[ops]\nConv = true\nAdd = true\nMul = true\nSin = true\n"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def npufit(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command beside model.onnx and custom.toml, a target without its Hardmax."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 3600)  # stderr must not depend on the machine's load
    onnx.save(parse(MODEL), "model.onnx")
    Path("custom.toml").write_text(TARGET_FILE)

    def run_command(line, *extra_arguments):
        status = main([*line.split(), *extra_arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def assert_rejected(npufit):
    """Return a function that asserts exit status 2, one error line containing `cause`, and unchanged files."""

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def assert_command_is_rejected(line, cause):
        before = read_files()
        status, out, err = npufit(line)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert cause in err
        assert read_files() == before

    return assert_command_is_rejected
