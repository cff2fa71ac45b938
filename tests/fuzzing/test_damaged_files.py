import json
import math

import onnx
import pytest

from benchmarks.fuzzing.commands import FILE_TYPES, run_damaged_command
from compiler import InputError, compile_model
from patterns import rule, x
from patterns.ops import Relu
from tests.small_models import build_model_from_text


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_damaged_file_gives_a_result_or_one_error_message(file_type):
    assert {run_damaged_command(file_type, seed) for seed in range(60)} == {True, False}


def test_infinite_dimension_in_manifest_is_rejected():
    def set_infinite_dimension(data, _):
        manifest = json.loads(data)
        manifest["inputs"][0]["shape"][0] = math.inf
        return json.dumps(manifest).encode()

    assert run_damaged_command("manifest", 0, lambda data, _: data)
    assert not run_damaged_command("manifest", 0, set_infinite_dimension)


@pytest.mark.parametrize(
    ("offset", "value"), [(6, 255), (8, 1), (8, 32), (10, 99)], ids=["version", "encrypted", "patched", "compression"]
)
def test_unsupported_zip_header_in_ranges_is_rejected(offset, value):
    def overwrite_central_directory_header(data, _):
        index = data.rindex(b"PK\x01\x02") + offset
        return data[:index] + bytes([value]) + data[index + 1 :]

    assert not run_damaged_command("ranges", 0, overwrite_central_directory_header)


def test_axis_that_overflows_int32_is_rejected():
    with pytest.raises(InputError, match="has the axis"):
        compile_model(build_model_from_text(f"y = LogSoftmax<axis = {-(2**40) - 1}>(x)"), "ax630c", verify=False)


def _set_string_axes(model):
    model.graph.node[1].attribute[0].CopyFrom(onnx.helper.make_attribute("axes", "a"))


def _truncate_weights(model):
    model.graph.initializer[0].raw_data = bytes(12)


def _remove_weights(model):
    del model.graph.node[0].input[1:]


@pytest.mark.parametrize("damage", [_set_string_axes, _truncate_weights, _remove_weights])
def test_malformed_model_raises_input_error(damage):
    model = build_model_from_text("c = Conv(x, w); m = ReduceMean<axes = [2]>(c); y = Mul(m, w)", w=(4, 4, 1, 1))
    damage(model)
    with pytest.raises(InputError):
        compile_model(model, "tidl", verify=False)


def test_internal_error_on_valid_model_is_not_an_input_error():
    @rule(Relu(x))
    def raise_internal_error(op, x):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        compile_model(build_model_from_text("y = Relu(x)"), "onnx", rules=[raise_internal_error])
