import numpy as np
import onnx_ir as ir
import pytest

from compiler.quantization.analysis.gradients import backpropagate
from compiler.quantization.calibration import segments
from compiler.quantization.calibration.segments import SegmentedModel
from compiler.testing import parse
from compiler.verification.sessions import create_session
from passes import normalise
from patterns import Op
from tests.compiler.quantization.models import build_model

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((1, 8, 6, 6), np.float32)
CONSTANTS = {
    "dense": RANDOM.standard_normal((8, 8, 3, 3)),
    "pointwise": RANDOM.standard_normal((4, 8, 1, 1)),
    "depthwise": RANDOM.standard_normal((8, 1, 3, 3)),
    "matrix": RANDOM.standard_normal((6, 5)),
    "wide": RANDOM.standard_normal((5, 288)),
    "row": RANDOM.uniform(1, 2, 6),
    "channel": RANDOM.uniform(1, 2, 8),
    "two": 2,
}
INTEGERS = "i = Constant<value_ints=[%s]>()"


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, pointwise)",
        "y = Conv<pads=[1, 0, 1, 2], strides=[2, 2]>(x, dense)",
        "y = Conv<pads=[2, 2, 2, 2], dilations=[2, 2], group=8>(x, depthwise)",
        "y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]>(x, dense)",
        "y = MatMul(x, matrix)",
        "t = Transpose<perm=[0, 1, 3, 2]>(x) y = MatMul(x, t)",
        f"f = Flatten(x) g = Gemm<transB=1, alpha=0.5>(f, wide) {INTEGERS % '0, 1'} y = Unsqueeze(g, i)",
        "m = GlobalAveragePool(x) s = Sigmoid(m) y = Mul(x, s)",
        f"{INTEGERS % 1} m = ReduceMax(x, i) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, i) y = Div(e, s)",
        "p = Pow(x, two) a = Add(p, row) s = Sqrt(a) y = Reciprocal(s)",
        "y = Softmax<axis=1>(x)",
        'd = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2, mode="CRD">(d)',
        "y = LayerNormalization(x, row)",
        "y = InstanceNormalization(x, channel, channel)",
        "y = BatchNormalization(x, channel, channel, channel, channel)",
        "g = Gelu(x) t = Tanh(g) y = Erf(t)",
        "r = Relu(x) y = HardSigmoid(r)",
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(x)",
        "y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
        "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=2>(b, a, b)",
        f"{INTEGERS % '0, 0, 1, 2, 0, 0, 2, 1'} y = Pad(x, i, two)",
        f"{INTEGERS % '3, 0, 3'} y = Gather<axis=2>(x, i)",
        f"{INTEGERS % '0, 1'} e = Constant<value_ints=[1, 5]>() y = Slice(x, i, e)",
        f"{INTEGERS % '1, 8, 12, 12'} y = Resize(x, , , i)",
    ],
)
def test_gradient_matches_central_difference(body):
    model = normalise(build_model(body, **CONSTANTS)).model
    session, direction = create_session(model), RANDOM.standard_normal(X.shape, np.float32)
    high, low = (session.run({"x": X + sign * 2e-4 * direction})["y"] for sign in (1, -1))
    change = (high - low) / 4e-4
    gradients = {"y": change}
    for op, tensors in SegmentedModel(model).iterate_backward({"x": X}):
        if not op.inputs:
            continue
        inputs = [t and (t.array if t.is_constant else tensors[t.name]) for t in op.slots]
        outputs = [tensors[t.name] for t in op.outputs]
        found = backpropagate(op, inputs, outputs, [gradients.get(t.name) for t in op.outputs])
        for tensor, gradient in zip(op.slots, found):
            if gradient is not None:
                gradients[tensor.name] = gradients.get(tensor.name, 0) + gradient
    assert np.vdot(gradients["x"], direction) == pytest.approx(np.vdot(change, change), rel=0.02)


def test_operator_without_rule_preserves_relative_error():
    op = Op(normalise(build_model("y = LRN<size=3>(x)")).model.graph[0])
    (gradient,) = backpropagate(op, [X], [3 * X], [np.ones_like(X)])
    np.testing.assert_allclose(np.abs(gradient), 3, rtol=1e-5)


@pytest.mark.parametrize("checkpoint_bytes", [0, 1 << 20])
def test_segments_compute_the_tensors_of_the_whole_model(monkeypatch, checkpoint_bytes):
    monkeypatch.setattr(segments, "MAX_SEGMENT_BYTES", 3 * X.nbytes)
    monkeypatch.setattr(segments, "MAX_CHECKPOINT_BYTES", checkpoint_bytes)
    blocks = " ".join(f"s{i} = Sigmoid(t{i}) t{i + 1} = Add(s{i}, t{i})" for i in range(10))
    model = normalise(build_model(f"t0 = Relu(x) {blocks} y = Mul(t10, x)")).model
    names = [node.outputs[0].name for node in model.graph]
    expected, segmented = create_session(model, read=names).run({"x": X}), SegmentedModel(model)
    np.testing.assert_equal(dict(segmented.iterate_tensors({"x": X})), expected | {"x": X})
    visited = []
    for op, tensors in segmented.iterate_backward({"x": X}):
        visited.append(op.output.name)
        np.testing.assert_array_equal(tensors[op.output.name], expected[op.output.name])
        assert len(tensors) <= 6
    assert visited == names[::-1]


def test_segment_receives_the_tensors_that_a_branch_captures(monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENT_BYTES", 1)
    source = parse("""g (float[4] x, bool c) => (float[4] y) {
        a = Exp(x)  b = Neg(x)
        y = If(c) <then_branch = t () => (float[4] p) { p = Add(a, b) },
                   else_branch = e () => (float[4] q) { q = Mul(a, b) }>
    }""")
    x = np.arange(4, dtype=np.float32)
    tensors = dict(SegmentedModel(ir.from_proto(source)).iterate_tensors({"x": x, "c": np.array(True)}))
    np.testing.assert_allclose(tensors["y"], np.exp(x) - x, rtol=1e-6)
