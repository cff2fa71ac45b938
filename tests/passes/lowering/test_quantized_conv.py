import numpy as np
import onnx_ir as ir
import pytest

from compiler import compile_model
from compiler.testing import rewrite
from passes import quantized_conv_with_square_kernel, quantized_patches_as_product
from tests.small_models import build_model_from_text


def build_quantized_conv(kernel, attributes="", filters=6, channels=4, per_filter=True, axis=0):
    random, scale_shape = np.random.default_rng(0), (filters, channels)[axis : axis + per_filter]
    return build_model_from_text(
        f"""q = QuantizeLinear(x, step, origin); a = DequantizeLinear(q, step, origin)
            w = DequantizeLinear<axis={axis}>(integers, scale, zero); b = DequantizeLinear(offsets, step)
            y = Conv{attributes}(a, w, b)""",
        step=0.03,
        origin=np.int8(0),
        integers=random.integers(-100, 100, (filters, channels, *kernel), np.int8),
        scale=np.asarray(random.uniform(0.01, 0.02, scale_shape)),
        zero=random.integers(-5, 5, scale_shape, np.int8),
        offsets=random.integers(-50, 50, filters, np.int32),
    )


@pytest.mark.parametrize("per_filter", [True, False])
@pytest.mark.parametrize(
    ("kernel", "attributes", "options"),
    [
        ((4, 4), "<pads=[1,1,2,2]>", {}),
        ((6, 6), "<strides=[2,2], pads=[2,2,2,2]>", {}),
        ((2, 4), "<dilations=[2,1]>", {}),
        ((3, 1), "<group=4, pads=[1,0,1,0]>", {"filters": 4, "channels": 1}),
        ((4, 4), "<strides=[4,4]>", {}),
        ((12, 12), "<strides=[12,12]>", {}),
    ],
)
def test_unsupported_kernel_is_offloaded_with_int8_weights(kernel, attributes, options, per_filter):
    result = compile_model(
        build_quantized_conv(kernel, attributes, per_filter=per_filter, **options), require_offload=True
    )
    assert result.report.verification.status == "verified"
    weights = [value for value in result.model.graph.initializers.values() if len(value.shape) > 1]
    assert [value.dtype for value in weights] == [ir.DataType.INT8]


@pytest.mark.parametrize(
    ("rule", "near_miss"),
    [
        (quantized_conv_with_square_kernel, build_quantized_conv((3, 3))),
        (quantized_conv_with_square_kernel, build_quantized_conv((4, 4), axis=1)),
        (quantized_patches_as_product, build_quantized_conv((4, 4), "<strides=[2,2]>")),
        (quantized_patches_as_product, build_quantized_conv((5, 5), "<strides=[5,5]>")),
    ],
)
def test_near_miss_is_unchanged(rule, near_miss):
    assert rewrite(build_quantized_conv((4, 4), "<strides=[4,4]>"), rule).changed
    assert not rewrite(near_miss, rule).changed
