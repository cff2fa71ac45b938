import math

import numpy as np
import onnx
import pytest

import passes
from compiler.testing import parse, rewrite

SHAPES = {
    "w": (4, 2, 3, 3),
    "full": (4, 4, 1, 1),
    "m": (4, 4),
    "tall": (6, 4),
    "b": (4,),
    "channels": (4, 1, 1),
    "rows": (4, 1),
}
INTEGER_CONSTANTS = {
    "spatial_pads": [0, 0, 1, 2, 0, 0, 1, 0],
    "crop": [0, 0, -1, 0, 0, 0, 0, 0],
    "features": [0, 1, 0, 1],
    "shuffle": [2, 0, 3, 1],
    "repeat": [0, 0, 1, 2],
}
NCHW, MATRIX = "float[1, 4, 4, 4]", "float[4, 4]"
CONV, TRANSPOSED = "Conv<group=2>({}, w, b)", "ConvTranspose<group=2, pads=[2, 2, 2, 2]>({}, w, b)"
PADDED = "Conv<group=2, pads=[1, 1, 1, 1]>({}, w, b)"
GEMM = "Gemm<alpha=0.5, beta=2.0, transB=1>({}, m, b)"
NORM = "BatchNormalization({}, b, b, b, b)"

# Rule name, input type, first node, second node, and whether the rule is expected to fire.
CASES = [
    ("fold_affine_into_conv", NCHW, PADDED, NORM, True),
    ("fold_affine_into_conv", NCHW, CONV, "Sub(channels, {})", True),
    ("fold_affine_into_conv", NCHW, PADDED, "Add({}, b)", False),
    ("fold_affine_into_conv", NCHW, CONV, "Div(channels, {})", False),
    ("fold_affine_into_conv_transpose", NCHW, TRANSPOSED, NORM, True),
    ("fold_affine_into_conv_transpose", NCHW, "ConvTranspose({}, full)", "Mul({}, rows)", False),
    ("fold_affine_into_gemm", MATRIX, GEMM, NORM, True),
    ("fold_affine_into_gemm", MATRIX, GEMM, "Mul({}, rows)", False),
    ("fold_affine_into_matmul", MATRIX, "MatMul({}, m)", "Div({}, b)", True),
    ("fold_affine_into_matmul", MATRIX, "MatMul({}, m)", "Mul({}, rows)", False),
    ("fold_affine_before_conv", NCHW, NORM, CONV, True),
    ("fold_affine_before_conv", NCHW, "Mul({}, channels)", PADDED, True),
    ("fold_affine_before_conv", NCHW, NORM, PADDED, False),
    ("fold_scale_before_conv_transpose", NCHW, "Mul({}, channels)", TRANSPOSED, True),
    ("fold_scale_before_conv_transpose", NCHW, "Add({}, channels)", TRANSPOSED, False),
    ("fold_affine_before_gemm", MATRIX, NORM, GEMM, True),
    ("fold_affine_before_gemm", MATRIX, "Add({}, rows)", GEMM, False),
    ("fold_affine_before_matmul", MATRIX, NORM, "MatMul({}, m)", True),
    ("fold_affine_before_matmul", MATRIX, "Mul({}, rows)", "MatMul({}, m)", False),
    ("merge_scales", MATRIX, "Mul({}, b)", "Mul(m, {})", True),
    ("merge_scales", MATRIX, "Mul({}, b)", "Mul({}, rows)", False),
    ("fold_pad_into_conv", NCHW, "Pad({}, spatial_pads)", PADDED, True),
    ("fold_pad_into_conv", NCHW, 'Pad<mode="edge">({}, spatial_pads)', CONV, False),
    ("fold_pad_into_conv", NCHW, "Pad({}, crop)", CONV, False),
    ("fold_pad_into_conv_transpose", NCHW, "Pad({}, spatial_pads)", TRANSPOSED, True),
    ("fold_pad_into_conv_transpose", NCHW, "Pad({}, spatial_pads)", "ConvTranspose({}, full)", False),
    ("fold_pad_into_matmul", MATRIX, "Pad({}, features)", "MatMul({}, tall)", True),
    ("fold_pad_into_matmul", NCHW, "Pad({}, spatial_pads)", "MatMul({}, tall)", False),
    ("fold_shuffle_before_conv", NCHW, "Gather<axis=1>({}, shuffle)", "Conv({}, full)", True),
    ("fold_shuffle_before_conv", NCHW, "Gather<axis=1>({}, repeat)", "Conv({}, full)", False),
    ("fold_shuffle_before_matmul", MATRIX, "Gather<axis=1>({}, shuffle)", "MatMul({}, m)", True),
    ("fold_shuffle_before_matmul", MATRIX, "Gather<axis=0>({}, shuffle)", "MatMul({}, m)", False),
]


@pytest.mark.parametrize(("name", "input_type", "first", "second", "folds"), CASES)
def test_rule_folds_only_valid_node_pairs(name, input_type, first, second, folds):
    output_type = "float[?, ?, ?, ?]" if input_type == NCHW else "float[?, ?]"
    model = parse(f"g ({input_type} x) => ({output_type} y) {{ t = {first.format('x')} y = {second.format('t')} }}")
    random = np.random.default_rng(0)
    arrays = {key: random.uniform(0.5, 2, math.prod(s)).astype(np.float32).reshape(s) for key, s in SHAPES.items()}
    for key, array in (arrays | INTEGER_CONSTANTS).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), key))
    assert rewrite(model, getattr(passes, name)).changed == folds


@pytest.mark.parametrize(("factor", "folds"), [(0.1, True), (1e-4, False)])
@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("merge_scales", "Mul(t, w)"),
        ("fold_affine_before_conv", "Conv(t, w)"),
        ("fold_scale_before_conv_transpose", "ConvTranspose(t, w)"),
    ],
)
def test_scales_are_not_folded_on_float16_underflow(name, second, factor, folds):
    model = parse(f"g (float16[1, 1, 2, 2] x) => (float16[1, 1, 2, 2] y) {{ t = Mul(x, k) y = {second} }}")
    for key in "kw":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1,) * 4, factor, np.float16), key))
    assert rewrite(model, getattr(passes, name)).changed == folds


@pytest.mark.parametrize(
    ("shape", "rank", "ops"),
    [("6, 4", 2, ["MatMul", "Add", "Reshape"]), ("3, 4, 2", 3, ["MatMul", "Reshape", "BatchNormalization"])],
)
def test_batch_norm_folds_through_reshape_that_keeps_last_axis(shape, rank, ops):
    text = f"""g (float[2, 3, 2] x) => (float[{shape}] y)
    <float[2, 4] w = {{1, -2, 3, 4, 0.5, 6, -7, 8}}, float[4] k = {{1, 2, 3, 4}}, int64[{rank}] s = {{{shape}}}> {{
        p = MatMul(x, w) r = Reshape(p, s) y = BatchNormalization(r, k, k, k, k) }}"""
    result = rewrite(text, *passes.fold_weights.rules)
    assert result.ops == ops
    assert ("fold_affine_through_reshape" in result.fired) == (rank == 2)
