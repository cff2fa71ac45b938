import numpy as np
import pytest

from compiler import InputError, check_model
from targets import find_target
from tests.small_models import build_model_from_text


def get_rejection_reasons(model, target="tidl", **variant):
    return "; ".join(node.reason for node in check_model(model, target, **variant).survey.host_nodes)


def build_conv(kernel, stride=1, group=1, attributes="", op="Conv"):
    body = f"y = {op}<strides=[{stride},{stride}], group={group}, kernel_shape={list(kernel)} {attributes}>(x, w, b)"
    return build_model_from_text(body, w=(4, 4 // group, *kernel), b=(4,))


def build_resize(attributes, scale=2.0):
    return build_model_from_text(f"y = Resize<{attributes}>(x, , s)", s=[1, 1, scale, scale])


def build_slice(axes, steps=1, dtype=np.int64):
    bounds = {"a": [0] * len(axes), "b": [2] * len(axes), "c": axes, "d": [steps] * len(axes)}
    return build_model_from_text(
        "s = Slice(x, a, b, c, d); y = Relu(s)", **{k: np.array(v, dtype) for k, v in bounds.items()}
    )


CASES = [
    (build_conv((7, 1)), ""),
    (build_conv((2, 2), 2), ""),
    (build_conv((6, 6), 6), ""),
    (build_conv((3, 3), attributes=", dilations=[2,2]"), ""),
    (build_conv((4, 4)), "kernel is 4x4 at stride 1x1"),
    (build_conv((5, 5), 5), "kernel is 5x5 at stride 5x5"),
    (build_conv((11, 11), 4), "kernel is 11x11"),
    (build_conv((3, 3), 2, attributes=", dilations=[2,2]"), "strided: dilations"),
    (build_conv((1, 3), group=4), ""),
    (build_conv((3, 1), group=2), ""),
    (build_conv((3, 1), group=4), "depthwise: kernel is 3x1"),
    (build_conv((3, 3), attributes=", pads=[0,0,1,1]"), ""),
    (build_conv((3, 3), attributes=", pads=[1,1,0,0]"), "padded more at the start"),
    (build_conv((4, 4), 2, attributes=", pads=[1,1,1,1]", op="ConvTranspose"), ""),
    (build_conv((4, 4), 2, op="ConvTranspose"), "pad 1"),
    (build_model_from_text("v = Identity(w); y = Conv(x, v)", w=(4, 4, 1, 1)), "stored constant W"),
    (build_model_from_text("y = MaxPool<kernel_shape=[1,1], strides=[1,3]>(x)"), ""),
    (build_model_from_text("y = MaxPool<kernel_shape=[2,2]>(x)"), "kernel is 2x2 at stride 1x1"),
    (build_model_from_text("y = AveragePool<kernel_shape=[12,12]>(x)"), ""),
    (build_model_from_text("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"), "count_include_pad"),
    (build_model_from_text("y = GlobalAveragePool(x)", "float[1,2,32,32] x"), ""),
    (build_model_from_text("y = GlobalAveragePool(x)", "float[1,2,32,33] x"), "height x width is 1056"),
    (build_model_from_text("y = Sub(k, x)", k=(4, 1, 1)), ""),
    (build_model_from_text("y = Sub(k, x)", k=(12,)), "operands TIDL swaps"),
    (build_model_from_text("y = Div(k, x)", k=2.0), "operands TIDL swaps"),
    (build_model_from_text("y = Add(x, x)", "int64[4] x"), "float32"),
    (build_model_from_text("y = Relu(x)", "float16[4] x"), "float16"),
    (build_model_from_text("y = Relu(x)", "float x"), "rank 1 to 6"),
    (build_model_from_text("y = Pow(x, k)", k=2), "float32 exponent"),
    (build_model_from_text("y = Clip(x, k)", k=1e-6), "min <= 0 < max"),
    (build_model_from_text("y = Clip(x, k)", "float[4] x, float[1] k"), "stored constant min"),
    (build_model_from_text("y = MatMul(x, x)", "float[1,2,2,3,3] x"), ""),
    (build_model_from_text("y = MatMul(x, x)", "float[2,1,1,3,3] x"), "rank at most 4"),
    (build_model_from_text("y = Gemm<alpha=2.0>(x, w)", "float[2,3] x", w=(3, 3)), "alpha"),
    (build_model_from_text("y = Softmax<axis=2>(x)"), ""),
    (build_model_from_text("y = Softmax<axis=1>(x)"), "axis is -3"),
    (build_model_from_text("y = LayerNormalization(x, s)", s=(12,)), "optional input B"),
    (build_model_from_text("y = LayerNormalization<epsilon=0.0>(x, s, s)", s=(12,)), "epsilon"),
    (build_model_from_text("y = ReduceMean<axes=[2,3]>(x)"), "single axis"),
    (build_model_from_text("y = ReduceMax<axes=[2]>(x)"), ""),
    (build_model_from_text("y = ReduceMax<axes=[3]>(x)"), "must be -2"),
    (build_model_from_text("y = ArgMax<axis=1>(x)"), ""),
    (build_model_from_text("y = Concat<axis=0>(x, x)"), "axis is -4"),
    (build_model_from_text(f"y = Concat<axis=1>(x{', x' * 24})"), "at most 24"),
    (build_slice([0]), ""),
    (build_slice([2, 3]), "single axis"),
    (build_slice([2], dtype=np.int32), "int64"),
    (build_model_from_text("y = Transpose<perm=[0,4,1,2,3]>(x)", "float[2,3,4,5,6] x"), ""),
    (build_model_from_text("y = Transpose<perm=[4,0,1,2,3]>(x)", "float[2,3,4,5,6] x"), "last axis"),
    (build_model_from_text("y = Gather<axis=1>(x, i)", i=[3, 0]), ""),
    (build_model_from_text("y = Gather<axis=2>(x, i)", i=[3, 4]), ""),
    (build_model_from_text("y = Gather<axis=2>(x, i)", i=[3, 0]), "consecutive"),
    (build_model_from_text("y = Gather(t, x)", "int64[3] x", t=(9, 4)), "variable data"),
    (build_resize('mode="linear"', 4.0), ""),
    (build_resize('mode="linear"', 3.0), "power of two"),
    (build_resize('mode="linear"', 0.5), "power of two"),
    (build_resize('mode="linear", coordinate_transformation_mode="align_corners"'), "align_corners"),
    (build_resize('nearest_mode="floor", coordinate_transformation_mode="asymmetric"'), ""),
    (build_resize('nearest_mode="floor"'), "must be asymmetric"),
    (build_model_from_text("y = Pad(x, p)", p=[0, 0, 1, 1, 0, 0, 1, 1]), ""),
    (build_model_from_text("y = Pad(x, p)", p=[0, 0, 0, 0, 0, 1, 0, 0]), "last two axes"),
    (build_model_from_text('y = Pad<mode="reflect">(x, p)', p=[0, 0, 1, 1, 0, 0, 1, 1]), "reflect"),
    (build_model_from_text("c = Cast<to=1>(x); y = Relu(c)", "uint8[4] x"), ""),
    (build_model_from_text("y = Reshape(x, s)", s=[-1]), "reshapes and casts alone"),
]


@pytest.mark.parametrize(("model", "reason"), CASES, ids=[model.graph.node[-1].op_type for model, _ in CASES])
def test_constraint_gives_the_expected_rejection_reason(model, reason):
    assert reason in get_rejection_reasons(model) if reason else not get_rejection_reasons(model)


@pytest.mark.parametrize(
    ("model", "accepting"),
    [
        (build_model_from_text("y = Erf(x)"), "11.2"),
        (build_model_from_text("y = ReduceMean<axes=[1]>(x)"), "11.2"),
        (build_model_from_text("y = Softmax<axis=2>(x)"), "11.2 11.0"),
        (build_model_from_text("y = Div(x, x)"), "11.2 11.0"),
        (build_model_from_text("y = Sqrt(x)"), "11.2 11.0 10.1"),
        (build_model_from_text("y = Transpose<perm=[0,2,1,3,4]>(x)", "float[2,3,4,5,6] x"), "11.2 11.0 10.1 10.0"),
        (build_model_from_text("y = Transpose<perm=[0,1,2,4,3]>(x)", "float[2,3,4,5,6] x"), "11.2 11.0 10.1"),
        (build_model_from_text("y = LayerNormalization(x, s, s)", s=(12,)), "11.2 11.0 10.1 10.0"),
        (build_model_from_text("y = Mul(x, g)", "float[1,4,6,6] x, float[1,4,1,1] g"), "11.2 11.0 10.1 10.0"),
        (build_model_from_text("y = Mul(x, g)", "float[1,4,6,6] x, float[1,4,6,1] g"), "11.2 11.0"),
        (build_conv((5, 5), 2, group=4), "11.2 11.0 10.1 10.0"),
        (build_conv((3, 3), 2, op="ConvTranspose"), "11.2 10.1 10.0"),
        (build_model_from_text("y = Mul(x, g)", g=(4, 1, 1)), "11.2 11.0 10.1 10.0 9.2"),
    ],
)
def test_support_depends_on_the_sdk(model, accepting):
    assert [
        sdk for sdk in ("11.2", "11.0", "10.1", "10.0", "9.2") if not get_rejection_reasons(model, sdk=sdk)
    ] == accepting.split()


@pytest.mark.parametrize("device", ["am68a", "am62a", "am67a", "am68pa"])
@pytest.mark.parametrize(
    ("model", "rejecting", "accepting"),
    [
        (build_model_from_text("y = Add(x, g)", "float[1,4,6,6] x, float[1,1,6,6] g"), "09_02_06_00", "09_02_07_00"),
        (build_model_from_text("y = Mul(x, g)", "float[1,4,6,6] x, float[1,1,6,6] g"), "9.2.0", "9.2"),
        (build_model_from_text("y = Concat<axis=2>(x, x)"), "09_02_06_00", "09_02_09_00"),
        (build_model_from_text("y = Concat<axis=3>(x, x)"), "09_02_06_00", "09_02_09_00"),
        (
            build_model_from_text("y = Transpose<perm=[0,1,2,4,3]>(x)", "float[2,3,4,5,6] x"),
            "10_01_00_02",
            "10_01_04_00",
        ),
    ],
)
def test_early_patch_release_supports_fewer_nodes(model, rejecting, accepting, device):
    assert get_rejection_reasons(model, device, sdk=rejecting)
    assert not get_rejection_reasons(model, device, sdk=accepting)


@pytest.mark.parametrize(
    "body", ["y = Add(x, x)", "y = Concat<axis=1>(x, x)", "f = Flatten(x) c = Concat<axis=1>(f, f) y = Relu(c)"]
)
def test_first_9_2_release_accepts_equal_shapes_and_channel_concat(body):
    assert not get_rejection_reasons(build_model_from_text(body), sdk="09_02_06_00")


def test_small_matrix_unit_rejects_stride_3():
    assert not get_rejection_reasons(build_conv((3, 3), 3), "am68a", sdk="11.0")
    assert "stride 3" in get_rejection_reasons(build_conv((3, 3), 3), "am67a", sdk="11.0")


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("tidl", "AM68A, SDK 11.2"),
        ("TDA4VM", "AM68PA, SDK 11.2"),
        ("am62a", "AM62A, SDK 11.1"),
        ("j722s", "AM67A, SDK 11.1"),
    ],
)
def test_device_name_selects_its_newest_sdk(name, variant):
    assert find_target(name).variant == variant


def test_unavailable_sdk_for_a_device_is_an_input_error():
    with pytest.raises(InputError, match=r"no SDK 11\.2 for am62a\. Choose from 11\.1, 10\.1"):
        find_target("am62a", sdk="11.2")


def test_a_parameter_without_a_default_must_be_written():
    model = build_model_from_text("y = Slice(x, a, b)", "float[8,4] x", a=[1], b=[3])
    assert get_rejection_reasons(model) == "needs axes written out"
