import errno
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from compiler import InputError, compile_model, run_model
from compiler.testing import parse

WEIGHTS = np.random.default_rng(0).standard_normal((8, 8), np.float32)
SNAPSHOT = Path("hub/models--owner--name/snapshots/0123/onnx")
BLOBS = Path("hub/models--owner--name/blobs")
HEADER = '<ir_version: 8, opset_import: ["": 17, "f": 1]> g (float[8, 8] x) => (float[8, 8] y)'
FUNCTION = '<domain: "f", opset_import: ["": 17]> F'
PLACEHOLDER = "float[1] {0}"
# Each model multiplies by one external constant.
MODELS = {
    "initializer": f"{HEADER} <float[1] w = {{0}}> {{ y = MatMul(x, w) }}",
    "constant node": f"{HEADER} {{ w = Constant<value = {PLACEHOLDER}>()  y = MatMul(x, w) }}",
    "function body": f"""{HEADER} {{ y = f.F(x) }}
        {FUNCTION} (a) => (b) {{ w = Constant<value = {PLACEHOLDER}>()  b = MatMul(a, w) }}""",
    "function argument": f"""{HEADER} {{ y = f.F<k = {PLACEHOLDER}>(x) }}
        {FUNCTION} <k> (a) => (b) {{ w = Constant<value: tensor = @k>()  b = MatMul(a, w) }}""",
    "function default": f"""{HEADER} {{ y = f.F(x) }}
        {FUNCTION} <k: tensor = {PLACEHOLDER}> (a) => (b) {{ w = Constant<value: tensor = @k>()  b = MatMul(a, w) }}""",
}


@pytest.fixture(autouse=True)
def working_directory(npufit):
    SNAPSHOT.mkdir(parents=True)
    BLOBS.mkdir()


def save_model(path, location, storage="initializer"):
    model = onnx.parser.parse_model(MODELS[storage])
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    attributes = [
        *(a for node in nodes for a in node.attribute),
        *(a for f in model.functions for a in f.attribute_proto),
    ]
    (tensor,) = [*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]
    tensor.CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=WEIGHTS.shape, data_location=1))
    tensor.external_data.add(key="location", value=str(location))
    Path(path).write_bytes(model.SerializeToString())


def create_symlink(path, target):
    os.symlink(os.path.relpath(target, Path(path).parent), path)


def assert_compiles(source):
    result = compile_model(source, "onnx")
    assert result.report.verification.status == "verified"
    result.save("build/out.onnx")
    np.testing.assert_array_equal(run_model("build/out.onnx", np.eye(8)).outputs["y"], WEIGHTS)


@pytest.mark.parametrize("storage", MODELS)
def test_external_constant_compiles(storage):
    save_model(SNAPSHOT / "model.onnx", "weights.bin", storage)
    WEIGHTS.tofile(SNAPSHOT / "weights.bin")
    assert_compiles(SNAPSHOT / "model.onnx")


@pytest.mark.parametrize("storage", MODELS)
@pytest.mark.parametrize("location", ["../secret.bin", "link.bin", "{cwd}/secret.bin"])
def test_constant_outside_the_directory_is_rejected(assert_rejected, storage, location):
    WEIGHTS.tofile("secret.bin")
    create_symlink("hub/link.bin", "secret.bin")
    save_model("hub/model.onnx", location.format(cwd=Path.cwd()), storage)
    assert_rejected("compile hub/model.onnx -t onnx -o out.onnx", "outside its own directory")


@pytest.mark.parametrize("load", [str, ir.load])
@pytest.mark.parametrize("has_shared_store", [False, True])
def test_hugging_face_cache_compiles(load, has_shared_store):
    save_model(BLOBS / "aa", "model.onnx_data")
    if has_shared_store:
        Path("hub/blobs/cc").mkdir(parents=True)
        create_symlink(BLOBS / "bb", "hub/blobs/cc/ccdd")
    WEIGHTS.tofile(BLOBS / "bb")
    create_symlink(SNAPSHOT / "model.onnx", BLOBS / "aa")
    create_symlink(SNAPSHOT / "model.onnx_data", BLOBS / "bb")
    assert_compiles(load(SNAPSHOT / "model.onnx"))


@pytest.mark.parametrize("load", [str, ir.load])
@pytest.mark.parametrize("location", ["model.onnx_data", "../../../blobs/bb"])
def test_cache_link_to_another_directory_is_rejected(load, location):
    save_model(BLOBS / "aa", location)
    WEIGHTS.tofile("hub/token")
    create_symlink(BLOBS / "bb", "hub/token")
    create_symlink(SNAPSHOT / "model.onnx", BLOBS / "aa")
    create_symlink(SNAPSHOT / "model.onnx_data", BLOBS / "bb")
    with pytest.raises(InputError, match="outside its own directory"):
        compile_model(load(SNAPSHOT / "model.onnx"), "onnx")


def test_linked_model_finds_the_weights_beside_its_target():
    save_model("hub/model.onnx", "weights.bin")
    WEIGHTS.tofile("hub/weights.bin")
    create_symlink("latest.onnx", "hub/model.onnx")
    assert_compiles("latest.onnx")


def test_hard_linked_weights_compile():
    save_model("hub/model.onnx", "weights.bin")
    WEIGHTS.tofile("hub/weights.bin")
    os.link("hub/weights.bin", "backup.bin")
    assert_compiles("hub/model.onnx")


def test_large_tensor_is_read_at_its_offset():
    model = parse("g (int64[2] x) => (float[2, 1024] y) { y = Gather(w, x) }")
    table = np.arange(4100 * 1024, dtype=np.float32).reshape(-1, 1024)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=table.shape, data_location=1)
    for key, value in {"location": "weights.bin", "offset": "6"}.items():
        tensor.external_data.add(key=key, value=value)
    Path("weights.bin").write_bytes(b"header" + table.tobytes())
    Path("model.onnx").write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(run_model("model.onnx", np.array([0, 4099])).outputs["y"], table[[0, -1]])


@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory"), RuntimeError("std::bad_alloc")]
)
@pytest.mark.parametrize("line", ["compile model.onnx -t onnx -o out.onnx --no-verify", "run model.onnx"])
def test_exhausted_memory_is_reported_as_such(npufit, monkeypatch, error, line):
    def fail_to_allocate(*_, **__):
        raise error

    save_model("model.onnx", "weights.bin")
    WEIGHTS.tofile("weights.bin")
    monkeypatch.setattr(ir.ExternalTensor, "_load", fail_to_allocate)
    status, _, err = npufit(line)
    assert (status, err.count("\n"), "out of memory" in err) == (1, 1, True)


def test_session_without_memory_is_not_reported_as_unverified(npufit, monkeypatch):
    def fail_to_allocate(*_, **__):
        raise RuntimeError("Exception during initialization: std::bad_alloc")

    monkeypatch.setattr("onnxruntime.InferenceSession", fail_to_allocate)
    status, _, err = npufit("compile model.onnx -t onnx -o out.onnx")
    assert (status, "out of memory" in err) == (1, True)


def test_run_without_memory_is_not_attributed_to_a_rule(npufit, monkeypatch):
    original = onnxruntime.InferenceSession.run

    def fail_on_compiled_model(session, *arguments):
        if session.get_modelmeta().producer_name == "npufit":
            raise RuntimeError("Failed to allocate memory for requested buffer of size 4096")
        return original(session, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail_on_compiled_model)
    status, _, err = npufit("compile model.onnx -t onnx -o out.onnx")
    assert (status, "out of memory" in err, "--skip" in err) == (1, True, False)
