from compiler.testing import rewrite
from passes.fusion.group_norm import fold_affine_into_group_norm, fuse_group_norm
from tests.near_misses import get_match_failure

RULES = fuse_group_norm, fold_affine_into_group_norm


def format_exported_group_norm(grouped_shape="0, 2, -1", scale_shape="4, 1, 1"):
    return f"""
    g (float[2, 4, 3, 4] x) => (float[2, 4, 3, 4] y) <
        int64[3] rows = {{{grouped_shape}}}, int64[4] shape = {{2, 4, 3, 4}},
        float[2] scale = {{1, 3}}, float[2] bias = {{0, 2}},
        float[{scale_shape}] affine_scale = {{1, 2, 3, 4}}, float[4, 1, 1] affine_bias = {{5, 6, 7, 8}}
    > {{
        groups = Reshape(x, rows)
        normalized = InstanceNormalization<epsilon = 0.1>(groups, scale, bias)
        restored = Reshape(normalized, shape)
        scaled = Mul(restored, affine_scale)
        y = Add(scaled, affine_bias)
    }}"""


def test_exported_group_norm_becomes_one_node():
    assert rewrite(format_exported_group_norm(), *RULES).ops == ["GroupNormalization"]


def test_statistics_across_batch_are_not_fused():
    result = rewrite(format_exported_group_norm(grouped_shape="1, 2, -1"), *RULES)
    assert not result.changed
    assert "not groups of channels" in result.why_not(fuse_group_norm)


def test_scale_along_width_is_not_folded():
    assert rewrite(format_exported_group_norm(scale_shape="4"), *RULES).ops == ["GroupNormalization", "Mul", "Add"]


def test_empty_input_is_not_fused():
    text = (
        format_exported_group_norm()
        .replace("float[2, 4, 3, 4]", "float[2, 4, 3, 0]")
        .replace("{2, 4, 3, 4}", "{2, 4, 3, -1}")
    )
    assert "empty" in get_match_failure("fuse_group_norm", text)
