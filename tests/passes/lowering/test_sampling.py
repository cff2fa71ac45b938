"""Lowerings of GridSample, AffineGrid and DeformConv."""

import numpy as np
import pytest

from compiler import compile_model
from compiler.testing import rewrite
from passes import affine_grid_as_matmul, deform_conv_as_grid_sample, grid_sample_as_gathers
from patterns.semantics.runtime import Session
from tests.small_models import build_model_from_text, build_one_node_model


def make_random_floats(*shape, bound=1):
    return np.random.default_rng(0).uniform(-bound, bound, shape).astype(np.float32)


def build_grid_sample_model(attributes, grid):
    return build_model_from_text(f"a = Tanh(x); s = GridSample<{attributes}>(a, g); y = Tanh(s)", opset=20, g=grid)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_is_lowered_in_every_mode(mode, padding_mode, align_corners):
    def lower_to_op_types(input_shape, grid):
        attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        return set(
            rewrite(
                build_one_node_model("GridSample", [input_shape, grid], opset=20, **attributes), grid_sample_as_gathers
            ).ops
        )

    ties = np.stack(np.meshgrid(*[np.arange(-16, 17, dtype=np.float32) / 8] * 2), axis=-1)[None]
    for input_shape, grid in [
        ((2, 3, 5, 7), make_random_floats(2, 6, 9, 2, bound=4)),
        ((1, 2, 4, 8), ties),
        ((1, 2, 1, 5), ties),
    ]:
        assert lower_to_op_types(input_shape, grid) <= {
            "Pad",
            "Reshape",
            "Flatten",
            "Transpose",
            "Gather",
            "Mul",
            "Add",
        }
    assert "Cast" in lower_to_op_types((2, 3, 5, 7), (2, 6, 9, 2))


def test_3d_grid_sample_is_lowered():
    model = build_one_node_model("GridSample", [(2, 2, 3, 4, 5), (2, 4, 3, 6, 3)], opset=20)
    assert rewrite(model, grid_sample_as_gathers).ops.count("Gather") == 3 + 8


def test_float16_coordinates_are_computed_in_float32():
    model = build_one_node_model("GridSample", [(1, 1, 2, 3000), (1, 4, 4, 2)], opset=20, dtype="float16")
    assert rewrite(model, grid_sample_as_gathers).changed


def test_coordinates_outside_int32_range_read_zeros():
    model = build_one_node_model(
        "GridSample", [(1, 2, 3, 4), np.float32([[[[1e12, 0], [0, -1e12], [0, 0]]]])], opset=20
    )
    assert rewrite(model, grid_sample_as_gathers).changed


def test_zero_padding_is_unaffected_by_infinite_input():
    result = compile_model(
        build_one_node_model("GridSample", [(1, 1, 2, 2), np.float32([[[[3, 3]]]])], opset=20), "onnx", opset=11
    )
    feeds = {"in0": np.full((1, 1, 2, 2), np.inf, np.float32)}
    assert Session(result.to_proto().SerializeToString()).run(feeds)["out0"].item() == 0


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_dynamic_grid_converts_to_opset_11(padding):
    inputs = "float[n,c,h,w] x, float[n,p,q,2] g"
    result = compile_model(
        build_model_from_text(f'y = GridSample<padding_mode="{padding}">(x, g)', inputs), "onnx", opset=11
    )
    assert (result.report.opset, result.report.verification.status) == (11, "verified")


@pytest.mark.parametrize("target", ["tidl", "bayes-e"])
def test_constant_grid_is_fully_offloaded_as_standard_onnx(target):
    result = compile_model(build_grid_sample_model('padding_mode="border"', (1, 5, 6, 2)), target, require_offload=True)
    assert list(result.model.opset_imports) == [""]
    assert result.report.count_rewrites()["grid_sample_as_gathers"] == 1


def test_supported_grid_sample_is_unchanged():
    result = compile_model(build_grid_sample_model('padding_mode="zeros"', (1, 5, 6, 2)), "tidl", require_offload=True)
    assert [node.op_type for node in result.model.graph] == ["Tanh", "GridSample", "Tanh"]


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [[2, 3, 5, 4], [1, 1, 2, 7], [2, 1, 3, 4, 5]])
def test_affine_grid_is_lowered_to_matmul(size, align_corners):
    model = build_one_node_model(
        "AffineGrid", [(size[0], len(size) - 2, len(size) - 1), size], align_corners=align_corners
    )
    assert rewrite(model, affine_grid_as_matmul).ops == ["MatMul", "Transpose", "Reshape"]


@pytest.mark.parametrize("seed", range(12))
def test_random_deform_conv_is_lowered(seed):
    random = np.random.default_rng(seed)
    batch, group, offset_group = random.integers(1, 3, 3).tolist()
    (kernel, strides, dilations), pads = random.integers(1, 4, (3, 2)), random.integers(0, 3, 4)
    output_sizes = ((pads[:2] + np.array([8, 9]) + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1).tolist()
    tap_count = offset_group * int(kernel.prod())
    inputs = [(batch, 4, 8, 9), make_random_floats(6, 4 // group, *kernel), (batch, 2 * tap_count, *output_sizes)]
    inputs += [make_random_floats(6) if seed % 2 else None, (batch, tap_count, *output_sizes) if seed % 3 else None]
    window = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    model = build_one_node_model("DeformConv", inputs, group=group, offset_group=offset_group, **window)
    assert {"GridSample", "Conv"} <= set(rewrite(model, deform_conv_as_grid_sample).ops)


@pytest.mark.parametrize(
    ("rule", "model", "reason"),
    [
        (grid_sample_as_gathers, build_one_node_model("GridSample", [(1, 2, 3, 3), (1, 0, 2, 2)], opset=20), "empty"),
        (
            affine_grid_as_matmul,
            build_one_node_model("AffineGrid", [(1, 2, 3), [1, 1, 1, 4]], align_corners=1),
            "one pixel",
        ),
        (
            deform_conv_as_grid_sample,
            build_one_node_model("DeformConv", [(1, 2, 4, 4), (3, 2, 2, 2), (1, 8, 3, 3)]),
            "constant",
        ),
    ],
)
def test_near_miss_is_unchanged(rule, model, reason):
    assert reason in rewrite(model, rule).why_not(rule)
