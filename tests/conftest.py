import importlib.util
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The reference material beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def zoo(shared, tmp_path_factory):
    """`zoo("deit_tiny_patch16_224.ts14")` is the path of that export, unpacked on first use."""
    spec = importlib.util.spec_from_file_location("unpack", shared / "zoo" / "unpack.py")
    unpack = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(unpack)
    directory = tmp_path_factory.mktemp("zoo")
    return lambda name: unpack.unpack(shared / "zoo" / f"{name}.onnx.xz", directory)


@pytest.fixture
def without_backtracking(monkeypatch):
    """Keeps every lowering, also where the model is so small that the host alone would be faster."""
    monkeypatch.setattr("compiler.driver.find_better_options", lambda *_: None)
