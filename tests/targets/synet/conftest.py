import numpy as np
import onnx
import pytest

from compiler.testing import parse
from targets.synet import Activation as A

ACTIVATIONS = {
    A.IDENTITY: "{y} = Identity({x})",
    A.RELU: "{y} = Relu({x})",
    A.LEAKY_RELU: "{y} = LeakyRelu<alpha={p[0]:.9f}>({x})",
    A.RESTRICT_RANGE: "{y} = Clip({x}, {y}_p0, {y}_p1)",
    A.PRELU: "{y} = PRelu({x}, {y}_slopes)",
    A.ELU: "{y} = Elu<alpha={p[0]:.9f}>({x})",
    A.HSWISH: "{y} = HardSwish({x})",
    A.MISH: "{y} = Mish({x})",
    A.HARD_SIGMOID: "{y} = HardSigmoid<alpha={p[0]:.9f}, beta={p[1]:.9f}>({x})",
    A.SWISH: "{y}_z = Mul({x}, {y}_p0)\n{y}_s = Sigmoid({y}_z)\n{y} = Mul({x}, {y}_s)",
    A.GELU: "{y} = Gelu({x})",
}


@pytest.fixture
def build_chain_model():
    """Build a float model of consecutive convolutions. Its input is t0; conv0 and its activation produce t1; etc."""

    def build(convolutions, shape, also_output=()):
        lines, constants = [], {}
        for i, conv in enumerate(convolutions):
            y, params = f"t{i + 1}", np.float32(conv.params)
            group = conv.weight.shape[-1] if conv.depthwise else 1
            window = f"strides={[conv.stride] * 2}, pads={list(conv.pads)}, group={group}"
            lines.append(f"[conv{i}] c{i} = Conv<{window}>(t{i}, w{i}{f', b{i}' * (conv.bias is not None)})")
            lines.append(ACTIVATIONS[conv.activation].format(x=f"c{i}", y=y, p=params))
            constants |= {f"w{i}": conv.weight.transpose(3, 2, 0, 1), f"b{i}": conv.bias_or_zeros}
            constants |= {f"{y}_slopes": params.reshape(-1, 1, 1)} | {f"{y}_p{n}": p for n, p in enumerate(params[:2])}
        outputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in (y, *also_output))
        model = parse(f"chain (float{list(shape)} t0) => ({outputs}) {{ {chr(10).join(lines)} }}", 20)
        used_names = {name for node in model.graph.node for name in node.input}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array), name)
            for name, array in constants.items()
            if name in used_names
        )
        return model

    return build
