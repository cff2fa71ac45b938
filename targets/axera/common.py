"""The constraints and fusion patterns that Pulsar and Pulsar2 share."""

from onnx_ir import DataType

from patterns import Op, any_of, x
from patterns.ops import HardSigmoid, Sigmoid, Softplus, Tanh
from targets.limits import attr, constant, is_weight, needs, one_of, static_shape
from targets.placement import PlacementModel
from targets.quantization import QuantizationSpec
from targets.target import Target

explicit_pads = attr("auto_pad", one_of("NOTSET"))
no_dilation = attr("dilations", one_of(1))

spatial_resize = [
    constant("scales", "sizes"),
    attr("mode", one_of("nearest", "linear")),
    attr("antialias", one_of(0)),
    attr("coordinate_transformation_mode", one_of("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")),
    needs(
        "a rank-4 input with unchanged batch and channels",
        lambda op: op.input.rank == 4 and op.input.shape[:2] == op.output.shape[:2],
    ),
]


def _has_float_conv_producer(op: Op) -> bool:
    return op.input.dtype == DataType.FLOAT and op.input.producer is not None and op.input.producer.type == "Conv"


AXERA = Target(
    name="axera",
    every_tensor=[static_shape],
    every_node=[needs("a variable input", lambda op: not all(map(is_weight, op.inputs)))],
    # The efficiency guide calls these efficient, though the AX620 has no operator for them.
    fused={
        "Swish": x * Sigmoid(x).where(lambda op: op.input.dtype == DataType.FLOAT),
        "HardSwish": x * HardSigmoid(x).where(_has_float_conv_producer),
        "Mish": x * Tanh(Softplus(x).where(_has_float_conv_producer)),
    },
    layers={"Conv+ReLU": any_of("Relu", "Clip")(any_of("Conv", "ConvTranspose", "Gemm")(x, ...), ...)},
    placement=PlacementModel(host_tail_only=True),
    quantization=QuantizationSpec(symmetric=False),
)
