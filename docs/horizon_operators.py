"""Writes horizon-operators.md: the placement of a sample model for each operator in the vendor's torch table."""

import re
from pathlib import Path

import numpy as np
import onnx

from compiler import check_model, compile_model
from compiler.testing import parse

PAGE = Path(__file__).with_name("horizon-operators.md")
TARGETS = ("bayes-e", "bayes", "bernoulli2")


def format_unary_chain(*op_types: str) -> str:
    """Return ONNX text that applies the unary `op_types` in sequence, from a to b."""
    names = ["a", *(f"t{index}" for index in range(1, len(op_types))), "b"]
    return "; ".join(f"{result} = {op}({source})" for op, source, result in zip(op_types, names, names[1:]))


def format_shuffle(split_shape: str, perm: str, merged_shape: str) -> str:
    """Return ONNX text for a Reshape, a Transpose by `perm`, and another Reshape."""
    return f"s = Reshape(a, I({split_shape})); t = Transpose<perm=[{perm}]>(s); b = Reshape(t, I({merged_shape}))"


def format_comparison(op_type: str) -> str:
    return f"t = {op_type}(a, z); b = Cast<to=1>(t)"


_COLOR_CONVERSION = "b = Conv(a, W(8,8,1,1), W(8))"
_TOKENS = "r = Reshape(a, I(1,8,16)); q = Transpose<perm=[0,2,1]>(r)"

# Each sample computes b from a and z, two [1,8,4,4] tensors. W(shape) is a weight, F a float and I a list of integers.
SAMPLES = {
    "add": "b = Add(a, z)",
    "sub": "b = Sub(a, z)",
    "mul": "b = Mul(a, z)",
    "div, reciprocal": "t = Div(a, z); b = Reciprocal(t)",
    "sum": "b = ReduceSum(a, I(1))",
    "mean": "b = ReduceMean(a, I(1))",
    "matmul": "b = MatMul(a, z)",
    "Linear": "f = Flatten(a); g = Gemm(f, W(128,8), W(8)); b = Reshape(g, I(1,8,1,1))",
    "cat": "b = Concat<axis=1>(a, z)",
    "maximum, minimum": "t = Max(a, z); b = Min(t, a)",
    "max": "b = ReduceMax(a, I(1))",
    "min": "b = ReduceMin(a, I(1))",
    "argmax": "y = ArgMax<axis=1>(a)",
    "argmin": "y = ArgMin<axis=1>(a)",
    "clamp, clip": "b = Clip(a, F(-1), F(2))",
    "eq": format_comparison("Equal"),
    "gt, greater": format_comparison("Greater"),
    "lt, less": format_comparison("Less"),
    "ge, greater_equal": format_comparison("GreaterOrEqual"),
    "le, less_equal": format_comparison("LessOrEqual"),
    "masked_fill, with a constant mask": "m = Greater(W(1,8,4,4), F(0.5)); b = Where(m, F(-4), a)",
    "sqrt, pow": "t = Sqrt(a); b = Pow(t, F(1.5))",
    "sin, cos, tan, atan, acos, asin": format_unary_chain("Sin", "Cos", "Tan", "Atan", "Acos", "Asin"),
    "acosh, asinh, atanh, cosh, sinh, erf": format_unary_chain("Acosh", "Asinh", "Atanh", "Cosh", "Sinh", "Erf"),
    "selu, ELU, Softplus, HardSigmoid, LeakyReLU": format_unary_chain(
        "Selu", "Elu", "Softplus", "HardSigmoid", "LeakyRelu"
    ),
    "log (HardLog)": format_unary_chain("Log"),
    "abs, ceil, floor": format_unary_chain("Abs", "Ceil", "Floor"),
    "Sigmoid, Tanh, SiLU": "s = Sigmoid(a); t = Mul(a, s); b = Tanh(t)",
    "GELU": format_unary_chain("Gelu"),
    "GLU": "l, r = Split<axis=1>(a, I(4,4)); s = Sigmoid(r); b = Mul(l, s)",
    "PReLU": "b = PRelu(a, W(8,1,1))",
    "ReLU, F.relu, F.relu6": "t = Relu(a); b = Clip(t, F(0), F(6))",
    "Softmax": "b = Softmax<axis=1>(a)",
    "LayerNorm": "t = Transpose<perm=[0,2,3,1]>(a); n = LayerNormalization(t, W(8), W(8)); "
    "b = Transpose<perm=[0,3,1,2]>(n)",
    "MultiheadAttention": f"{_TOKENS}; s = MatMul(q, r); p = Softmax(s); o = MatMul(p, q); "
    "u = Transpose<perm=[0,2,1]>(o); b = Reshape(u, I(1,8,4,4))",
    "LSTMCell": "f = Flatten(a); h = Gemm(f, W(128,32), W(32)); i, k, g, o = Split<axis=1>(h, I(8,8,8,8)); "
    "si = Sigmoid(i); sk = Sigmoid(k); tg = Tanh(g); so = Sigmoid(o); kept = Mul(sk, W(1,8)); new = Mul(si, tg); "
    "c = Add(kept, new); tc = Tanh(c); m = Mul(so, tc); b = Reshape(m, I(1,8,1,1))",
    "Conv2d": "b = Conv<pads=[1,1,1,1]>(a, W(8,8,3,3))",
    "Conv3d": "r = Reshape(a, I(1,2,4,4,4)); c = Conv(r, W(4,2,3,3,3)); b = Reshape(c, I(1,8,2,2))",
    "ConvTranspose2d": "b = ConvTranspose<strides=[2,2]>(a, W(8,8,2,2))",
    "BatchNorm2d, BatchNorm3d, SyncBatchNorm": "b = BatchNormalization(a, W(8), W(8), W(8), W(8))",
    "AvgPool2d": "b = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)",
    "MaxPool2d": "b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)",
    "ZeroPad2d, ConstantPad2d, F.pad": "b = Pad(a, I(0,0,1,1,0,0,1,1), F(2))",
    "ReplicationPad2d": 'b = Pad<mode="edge">(a, I(0,0,1,1,0,0,1,1))',
    "Upsample, UpsamplingNearest2d": 'b = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    "(a, , , I(1,8,8,8))",
    "UpsamplingBilinear2d, F.interpolate": 'b = Resize<mode="linear">(a, , , I(1,8,6,6))',
    "F.grid_sample": "g = Reshape(z, I(1,8,8,2)); b = GridSample(a, g)",
    "reshape": "b = Reshape(a, I(1,8,2,8))",
    "transpose": "b = Transpose<perm=[0,1,3,2]>(a)",
    "split, `__getitem__` with slices": "l, r = Split<axis=2>(a, I(1,3)); b = Slice(r, I(0), I(4), I(3), I(2))",
    "`__getitem__` with a list": "b = Gather<axis=2>(a, I(2,0,3))",
    "expand, repeat, tile": "b = Tile(a, I(1,1,2,2))",
    "gather": "i = Reshape(I(3,0,1,1), I(1,1,1,4)); b = GatherElements<axis=3>(a, i)",
    "topk": "b, i = TopK<axis=1>(a, I(4))",
    "ChannelShuffle": format_shuffle("1,2,4,4,4", "0,2,1,3,4", "1,8,4,4"),
    "PixelShuffle": 'b = DepthToSpace<blocksize=2, mode="CRD">(a)',
    "PixelUnshuffle": format_shuffle("1,8,2,2,2,2", "0,1,3,5,2,4", "1,32,2,2"),
    "Dropout, Dropout2d, Identity": format_unary_chain("Dropout", "Identity"),
    "Correlation": "p = Pad(z, I(0,0,0,1,0,0,0,0)); s = Slice(p, I(0), I(4), I(3)); m = Mul(a, s); n = Mul(a, z); "
    "u = ReduceMean(m, I(1)); v = ReduceMean(n, I(1)); b = Concat<axis=1>(u, v)",
    "PointPillarsScatter": "f = Reshape(a, I(16,8)); i = ArgMax<axis=1>(f); s = ScatterND(W(16,8), i, f); "
    "b = Reshape(s, I(1,8,4,4))",
    "MultiScaleDeformableAttention": "g = Reshape(z, I(1,8,8,2)); s = GridSample(a, g); m = Mul(s, W(1,1,8,8)); "
    "b = ReduceSum(m, I(3))",
    "RoIAlign, MultiScaleRoIAlign": "b = RoiAlign<output_height=2, output_width=2>(a, W(1,4), I(0))",
    "AnchorGenerator": "b = Add(a, W(1,8,4,4))",
    "RcnnPostProcess": "r = Reshape(a, I(1,32,4)); s = Reshape(z, I(1,4,32)); y = NonMaxSuppression(r, s, I(4))",
    "rgb2bgr, bgr2rgb": "b = Slice(a, I(-1), I(-9), I(1), I(-1))",
    "rgb2yuv, bgr2yuv, rgb2centered_yuv, bgr2centered_yuv": _COLOR_CONVERSION,
    "rgb2gray, bgr2gray, rgb2centered_gray, bgr2centered_gray": _COLOR_CONVERSION,
    "centered_yuv2rgb, centered_yuv2bgr": _COLOR_CONVERSION,
}

_INTRODUCTION = """\
# Torch operators on the BPU

<!-- Written by docs/horizon_operators.py. -->

The placement of each operator in the torch table of Horizon's OpenExplorer manual (section 4.2.4.3), after export
to ONNX. Each result is npufit's prediction for one small sample between BPU layers. Other sizes and axes can differ:
run `npufit check` on the real model.

- **native**: the BPU supports the sample unchanged.
- **lowered**: npufit rewrites the sample into supported operators. GridSample, whose grid is computed here,
  moves to the vendor's domain.
- **host**: the named operators stay on the CPU.

QuantStub and DeQuantStub have no ONNX equivalent: `hb_mapper` inserts its own.

"""


def build_sample_model(body: str) -> onnx.ModelProto:
    """Return a model with the ONNX text `body` between BPU layers. If `body` defines y, that is the output."""
    constants: list[onnx.TensorProto] = []
    rng = np.random.default_rng(0)

    def add_constant(match: re.Match[str]) -> str:
        numbers = np.array(match[2].split(","), np.float32 if match[1] == "F" else np.int64)
        data = {"F": numbers[0], "I": numbers}.get(match[1])
        array = rng.uniform(0.1, 1, numbers).astype(np.float32) if data is None else np.asarray(data)
        constants.append(onnx.numpy_helper.from_array(array, f"k{len(constants)}"))
        return constants[-1].name

    defines_output = "y = " in body
    text = f"ca = Conv(x, W(8,8,1,1)); a = Tanh(ca); cz = Conv(x, W(8,8,1,1)); z = Sigmoid(cz); {body}"
    text += "" if defines_output else "; e = Exp(b); y = GlobalAveragePool(e)"
    text = re.sub(r"\b([WFI])\(([^()]*)\)", add_constant, text).replace(";", "\n")
    model = parse(f"sample (float[1,8,4,4] x) => () {{ {text} }}", opset=20)
    model.graph.initializer.extend(constants)
    model.graph.output.extend(v for v in onnx.shape_inference.infer_shapes(model).graph.value_info if v.name == "y")
    return model


def classify_support(model: onnx.ModelProto, target: str) -> str:
    """Return "native", "lowered", or "host" with the unsupported operators, for `model` on `target`."""
    if not check_model(model, target)[0].host_nodes:
        return "native"
    host_nodes = compile_model(model, target, verify=False).report.after.host_nodes
    unsupported = sorted({node.op for node in host_nodes if not node.cause.is_forced})
    return f"host ({', '.join(unsupported)})" if host_nodes else "lowered"


def generate_page() -> str:
    rows = [["torch", *TARGETS], ["---"] * (len(TARGETS) + 1)]
    for name, body in SAMPLES.items():
        model = build_sample_model(body)
        rows.append([name, *(classify_support(model, target) for target in TARGETS)])
    return _INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(generate_page())
