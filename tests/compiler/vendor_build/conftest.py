import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.small_models import build_model_from_text

MOCKS = Path(__file__).with_name("mocks")
RECORDED = Path(__file__).parents[2] / "targets" / "recorded"


@pytest.fixture(autouse=True)
def install_tool(tmp_path, monkeypatch):
    """Change to a directory with m.onnx, x.npy and mock tools on PATH. Return a function that replaces a tool."""
    monkeypatch.chdir(tmp_path)
    for name in ("sdk/bin", "runs", "tmp"):
        Path(name).mkdir(parents=True)
    model = build_model_from_text("a = Conv(x, w); y = Sigmoid(a)", "float[1,3,8,8] x", w=(8, 3, 3, 3))
    model.graph.node[1].name = "negate"  # as in the recorded log
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.random.default_rng(0).normal(size=(10, 3, 8, 8)).astype("f"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    environment = {
        "PATH": f"{tmp_path / 'sdk/bin'}{os.pathsep}{os.defpath}",
        "PYTHONPATH": MOCKS / "horizon",
        "XDG_CACHE_HOME": tmp_path / "cache",
        "TMPDIR": tmp_path / "tmp",
        "MOCK_RUNS": tmp_path / "runs",
        "MOCK_LOG": RECORDED / "hb_mapper_build.log",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))

    def write_tool(name, script, interpreter="/bin/sh"):
        path = tmp_path / "sdk/bin" / name
        path.write_text(f"#!{interpreter}\n{script}\n")
        path.chmod(0o755)

    for name in ("hb_mapper", "pulsar2"):
        write_tool(name, (MOCKS / f"{name}.py").read_text(), sys.executable)
    write_tool("python3", f'exec "{sys.executable}" "$@"')
    return write_tool
