"""Nodes that TI's importer accepts and its host reference kernels compute wrongly."""

import json

import pytest

from npufit import check_model, compile_model
from tests.small_models import build_model_from_text


def create_padded_conv(pads):
    return build_model_from_text(f"y = Conv<pads={list(pads)}>(x, w)", "float[1,8,12,12] x", w=(8, 8, 3, 3))


def create_concat(shape, axis):
    return build_model_from_text(f"r = Relu(x); y = Concat<axis={axis}>(r, x)", f"float{list(shape)} x")


@pytest.mark.parametrize(
    "model",
    [create_padded_conv([0, 0, 2, 2]), create_padded_conv([1, 1, 1, 2]), create_concat([5, 1, 1, 4], 1)],
    ids=["end pad larger by 2", "uneven pads enlarge the output", "batched channel concat"],
)
def test_miscompiled_node_is_rejected_and_lowered(model):
    (rejected,) = check_model(model, "tidl").survey.host_nodes
    assert "computes wrongly" in rejected.reason
    result = compile_model(model, "tidl", require_offload=True)
    assert check_model(result.model, "tidl").survey.host_nodes == []


@pytest.mark.parametrize(
    "model",
    [create_padded_conv([0, 0, 1, 1]), create_padded_conv([2, 2, 2, 2]), create_concat([1, 3, 2, 4], 1)],
    ids=["end pad larger by 1", "even pads", "channel concat of one image"],
)
def test_similar_correct_node_is_accepted(model):
    assert check_model(model, "tidl").survey.host_nodes == []


def test_config_adds_conversion_layers(tmp_path):
    compile_model(create_padded_conv([1] * 4), "tidl").save_vendor_config(tmp_path / "c.json", tmp_path / "m.onnx")
    assert json.loads((tmp_path / "c.json").read_text())["advanced_options:add_data_convert_ops"] == 3
