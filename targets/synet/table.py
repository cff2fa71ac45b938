"""The operators of Synet's ONNX importer: src/Cvt/OnnxRuntime of Synet 1.0.7."""

from patterns import Op
from targets.cost import CostModel
from targets.limits import Constraint, attr, constant, one_of
from targets.placement import PlacementModel
from targets.quantization import QuantizationSpec
from targets.synet.placement import MergedConvolutions
from targets.synet.quantization import MergedConvolutionArithmetic
from targets.synet.stages import DECOMPOSED_ACTIVATIONS
from targets.synet.toolchain import SimdKernelConfig
from targets.target import Target

_UNCONSTRAINED_OPS = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape ConvTranspose Cos
    DequantizeLinear Div Dropout Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm
    GlobalAveragePool Greater GridSample HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LSTM MatMul MaxPool Mod Mul Neg NonMaxSuppression NonZero Not Pad Pow
    PRelu QLinearConv QLinearMatMul QuantizeLinear Range ReduceL2 ReduceMax ReduceMean ReduceSum Relu Reshape Round
    ScatterElements ScatterND Shape Sigmoid Sign Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose
    Unsqueeze Where com.microsoft.QLinearAdd com.microsoft.QLinearAveragePool com.microsoft.QLinearConcat
    com.microsoft.QLinearGlobalAveragePool
"""
_OPS: dict[str, list[Constraint[Op]]] = {
    **{name: [] for name in _UNCONSTRAINED_OPS.split()},
    "Conv": [constant("W", "B")],
    "Resize": [attr("mode", one_of("nearest", "linear")), attr("antialias", one_of(0))],  # it would drop the filter
}

SYNET = Target(
    name="synet",
    opset=17,
    ops=_OPS,
    fused={name: activation.pattern for name, activation in DECOMPOSED_ACTIVATIONS.items()},
    placement=PlacementModel(required_parameters={"Conv": ["strides"]}, kernel_library=MergedConvolutions()),
    quantization=QuantizationSpec(supports_int16=False, kernel=MergedConvolutionArithmetic()),
    # The kernel and everything else share one CPU, so the call overhead is negligible and there are no transfers.
    cost=CostModel(
        macs_per_us=5e4,
        bytes_per_us=5e3,
        layer_us=1e-3,
        crossing_us=0,
        basis="a rough roofline of one x86 core, not fitted to measurements",
    ),
    evidence="the source of Simd 7.1.162 and Synet 1.0.7, and outputs of the real kernel; Synet has not been run",
    toolchain=SimdKernelConfig(),
)
