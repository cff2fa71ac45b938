"""Each lowering of Resize compared with ONNX Runtime, on seeded random nodes and on edge cases."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import passes
from compiler import compile_model
from compiler.testing import rewrite
from patterns import RuleSet, Tensor
from patterns.semantics.runtime import Session
from tests.near_misses import get_match_failure, parametrize_near_misses

RULES = list(RuleSet.from_package("passes.lowering.resize"))
COORDINATES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]
BICUBIC = {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}


def build_resize_model(shape, dtype=np.float32, roi=None, scales=None, sizes=None, **attributes):
    operands = {"roi": (roi, np.float32), "scales": (scales, np.float32), "sizes": (sizes, np.int64)}
    weights = [numpy_helper.from_array(np.array(v, t), name) for name, (v, t) in operands.items() if v is not None]
    inputs = ["x", *(name * (values is not None) for name, (values, _) in operands.items())]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(n, element, s) for n, s in (("x", shape), ("y", [None] * len(shape))))
    graph = helper.make_graph([helper.make_node("Resize", inputs, ["y"], **attributes)], "resize", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def run_model(model, x):
    proto = model if isinstance(model, onnx.ModelProto) else ir.to_proto(model)
    return Session(proto.SerializeToString(), threads=1).run({"x": x})["y"]


def build_random_resize(rng, dtype=np.float32, **fixed):
    def choose(*options):
        return options[rng.integers(len(options))]

    mode = fixed.get("mode") or choose("nearest", "linear", "cubic")
    attributes = {"mode": mode, "coordinate_transformation_mode": choose("half_pixel", *COORDINATES)}
    if mode == "nearest":
        attributes["nearest_mode"] = choose("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        antialias = fixed.get("antialias", choose(0, 1))
        attributes |= {"antialias": antialias, "cubic_coeff_a": choose(-0.5, -0.75)}
        attributes["exclude_outside"] = choose(0, 1) if antialias or mode == "cubic" else 0
    small, factors = rng.integers(1, 9, 2), np.array([choose(1, 2, 3, 4, 6), choose(2, 3, 4)])
    uneven = rng.integers(2, 40, 2), rng.integers(1, 40, 2)
    wide = (20, choose(160, 192)), (7, choose(12, 20, 40))
    input_sizes, output_sizes = map(
        np.array, choose((small, small * factors), (small * factors, small), uneven, uneven, wide)
    )
    input_sizes, output_sizes = input_sizes.tolist(), output_sizes.tolist()
    shape, axes = choose(*[([1, 2, *input_sizes], [2, 3])] * 4, (input_sizes, [0, 1]), ([2, *input_sizes, 3], [1, 2]))
    if mode == "cubic" and axes == [1, 2]:
        shape, axes = input_sizes, [0, 1]
    name = choose("sizes", "scales")
    values = (
        output_sizes
        if name == "sizes"
        else [(new + choose(0.01, 0.6)) / old for new, old in zip(output_sizes, input_sizes)]
    )
    if rng.random() < 0.25:
        attributes |= {"axes": axes[::-1], name: values[::-1]}
        if name == "sizes" and min(output_sizes) > 8 and min(input_sizes) > 8:
            attributes["keep_aspect_ratio_policy"] = choose("stretch", "not_larger", "not_smaller")
    else:
        defaults = shape if name == "sizes" else [1] * len(shape)
        attributes[name] = [*defaults[: axes[0]], *values, *defaults[axes[1] + 1 :]]
    return build_resize_model(shape, dtype, **attributes | fixed)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_lowering_preserves_values(rule):
    rng, fired_count = np.random.default_rng(0), 0
    fixed = {
        "resize_in_float32": {"dtype": np.float16},
        "resize_in_fixed_point": {"dtype": np.uint8, "mode": "cubic", "antialias": 1},
    }.get(rule.name, {"mode": "nearest"} if rule.name.startswith("nearest") else {})
    for _ in range(300):
        fired_count += rewrite(build_random_resize(rng, **fixed), rule).changed
        if fired_count == 5:
            break
    assert fired_count >= 2


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("rule", ["resize_as_matmuls", "resize_as_bands"])
def test_crop_outside_input_is_extrapolated(rule, mode):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    model = build_resize_model([1, 2, 9, 11], roi=[0, 0, -0.2, 0.1, 1, 1, 0.8, 1.3], sizes=[1, 2, 6, 20], **crop)
    assert rewrite(model, getattr(passes, rule)).changed


def build_6x_resize(shape=(1, 2, 4, 4), scales=(1, 1, 6, 6), **attributes):
    return build_resize_model(shape, scales=scales, **attributes)


def build_linear_resize(coordinates="half_pixel", **options):
    return build_6x_resize(mode="linear", coordinate_transformation_mode=coordinates, **options)


CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": [0, 0.1, 0.2, 0, 1, 0.8, 0.9, 1]}
NEAR_MISSES = [
    ("nearest_from_the_corner", build_6x_resize(nearest_mode="floor"), "other positions"),
    ("nearest_in_stages", build_6x_resize(nearest_mode="ceil"), "does not repeat pixels"),
    ("nearest_evenly_then_slice", build_6x_resize(scales=[1, 1, 2, 6]), "not twice"),
    ("nearest_by_overshooting", build_6x_resize(dtype=np.uint8), "integers"),
    ("nearest_as_depth_to_space", build_6x_resize(scales=[1, 1, 2, 3]), "factors differ"),
    ("nearest_as_depth_to_space", build_6x_resize([1, 2, 4, 0], [1, 1, 2, 2]), "empty"),
    ("nearest_as_gathers", build_linear_resize(), "mode"),
    ("resize_from_the_centre", build_linear_resize("asymmetric"), "other positions"),
    ("resize_as_convolution", build_linear_resize("align_corners"), "not repeat"),
    ("resize_as_windows", build_linear_resize(dtype=np.uint8), "not in float32"),
    ("resize_in_fixed_point", build_linear_resize(dtype=np.uint8), "does not antialias"),
    ("resize_in_float32", build_linear_resize(dtype=np.uint8), "16-bit"),
    ("resize_as_matmuls", build_linear_resize(dtype=np.uint8), "not in float32"),
    ("resize_as_large_matmuls", build_linear_resize(shape=[1, 1, 1, 1024]), "too large"),
    ("resize_as_bands", build_linear_resize(shape=[1, 2, "h", 4]), "not static"),
    (
        "resize_by_periods",
        build_linear_resize("align_corners", shape=[1, 1, 4, 256], scales=[1, 1, 1, 0.25]),
        "not repeat",
    ),
    ("resize_by_phases", build_linear_resize(shape=[1, 4, 4, 2], scales=[1, 6, 6, 1]), "not H or W"),
    ("resize_as_image", build_6x_resize([1, 4, 4, 2], [1, 6, 6, 1], **CROP), "crops"),
    (
        "resize_naming_every_axis",
        build_resize_model([1, 2, 4, 6], sizes=[8, 8], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        "keeps the aspect",
    ),
]


@parametrize_near_misses(NEAR_MISSES)
def test_near_miss_is_unchanged(name, model, reason):
    assert reason in get_match_failure(name, model)


def test_nearest_breaks_ties_like_onnx_runtime():
    ties = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    assert rewrite(build_resize_model([2, 21], sizes=[2, 22], **ties), passes.nearest_as_gathers).changed


def compile_to_opset_11(model):
    result = compile_model(model, "onnx", opset=11, verify=False).model
    assert result.opset_imports[""] == 11
    return result


@pytest.mark.parametrize("shape", [[1, 2, 61, 83], ["n", 2, "h", "w"]], ids=["static", "dynamic"])
@pytest.mark.parametrize("size", [(16, 24), (61, 100)])
def test_nan_and_inf_reach_same_outputs_as_resize(shape, size):
    model = build_resize_model(shape, sizes=size, axes=[2, 3], **BICUBIC)
    x = np.random.default_rng(0).random((1, 2, 61, 83), np.float32)
    x[0, 0, 30, 40], x[0, 1, 0, 82] = np.nan, np.inf
    np.testing.assert_allclose(run_model(compile_to_opset_11(model), x), run_model(model, x), atol=2e-6)


@pytest.mark.parametrize(
    "operands", [{"sizes": [1, 3, 13, 20]}, {"scales": [1, 1, 0.37, 1.5]}], ids=["sizes", "scales"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_lowered_model_supports_dynamic_height_and_width(operands, dtype, exclude_outside):
    model = build_resize_model([1, 3, "h", "w"], dtype, **operands, **BICUBIC | {"exclude_outside": exclude_outside})
    lowered, rng = compile_to_opset_11(model), np.random.default_rng(0)
    for height, width in [(13, 20), (13, 7), (3, 1), (97, 211)]:
        x = rng.integers(0, 256, (1, 3, height, width)).astype(dtype)
        np.testing.assert_allclose(run_model(lowered, x), run_model(model, x), atol=1e-3, rtol=0)


def test_float16_is_rounded_once():
    x = np.random.default_rng(0).standard_normal((1, 2, 40, 30)).astype(np.float16)
    half, full = (build_resize_model(x.shape, t, sizes=[1, 2, 9, 11], **BICUBIC) for t in (np.float16, np.float32))
    expected = run_model(compile_to_opset_11(full), x.astype(np.float32)).astype(np.float16)
    np.testing.assert_array_equal(run_model(compile_to_opset_11(half), x), expected)


@pytest.mark.parametrize("target", ["onnx", "tidl"])
def test_full_hd_resize_has_bounded_error_and_memory(target):
    model = build_resize_model([1, 3, 1080, 1920], sizes=[1, 3, 224, 224], **BICUBIC)
    result = compile_model(model, target, opset=17, verify=False)
    x = np.random.default_rng(0).random((1, 3, 1080, 1920), np.float32)
    assert not result.report.after.host_nodes or target == "onnx"
    assert np.abs(run_model(result.model, x) - run_model(model, x)).max() < 2e-5
    assert max(Tensor(value).nbytes for node in result.model.graph for value in node.outputs) < 25 << 20
    assert sum(math.prod(weight.shape) for weight in result.model.graph.initializers.values()) < 224 * 1080
