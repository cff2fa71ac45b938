"""A convolution and the activation after it, as one stage of the kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from patterns import Array, Op, Pattern, Tensor, const, near, x
from patterns.graph.views import get_array
from patterns.matcher import Matcher, can_match, get_dispatch_key, get_matched_nodes
from patterns.ops import Clip, Erf, Exp, HardSigmoid, HardSwish, LeakyRelu, Log, PRelu, Relu, Sigmoid, Tanh
from targets import limits as L
from targets.limits import attr, needs, one_of, when
from targets.synet.kernel import Activation, Convolution

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MISH_THRESHOLD = 20.0


class ActivationPattern(NamedTuple):
    """An activation as a pattern of ONNX operators.

    `get_params` computes the kernel's activation parameters from the root node and the captured constants.
    """

    activation: Activation
    pattern: Pattern
    get_params: Callable[..., Any] = lambda op: ()
    is_known_to_synet: bool = True  # otherwise only a direct call of the kernel can merge it


def _has_channel_slopes(op: Op) -> bool:
    shape = (1, 1, 1, 1, *op.inputs[1].shape)[-4:]
    return math.prod(shape) == shape[1] and shape[1] in (1, op.output.dim(1))


_hard_swish_gate = HardSigmoid(x, alpha=lambda alpha: math.isclose(alpha, 1 / 6, rel_tol=1e-6), beta=0.5)
_elu_negative_part = Exp(Relu(x * -1) * -1) + -1
DECOMPOSED_ACTIVATIONS = {
    "GELU": ActivationPattern(Activation.GELU, x * (Erf(x / near(math.sqrt(2))) + 1) * 0.5),
    "Mish": ActivationPattern(Activation.MISH, x * Tanh(Log(Exp(x) + 1)), lambda op: [_MISH_THRESHOLD]),
    "SiLU": ActivationPattern(Activation.SWISH, x * Sigmoid(x), lambda op: [1]),
    "Swish": ActivationPattern(
        Activation.SWISH, x * Sigmoid(x * const.alpha), lambda op, alpha: alpha, is_known_to_synet=False
    ),
    "HardSwish": ActivationPattern(Activation.HSWISH, x * _hard_swish_gate, lambda op: [3, 1 / 6]),
    "ELU": ActivationPattern(
        Activation.ELU,
        Relu(x) + (_elu_negative_part | _elu_negative_part * const.alpha),
        lambda op, alpha=1: alpha,
        is_known_to_synet=False,
    ),
}
_ACTIVATION_PATTERNS = [
    *DECOMPOSED_ACTIVATIONS.values(),
    ActivationPattern(Activation.RELU, Relu(x)),
    ActivationPattern(Activation.LEAKY_RELU, LeakyRelu(x), lambda op: [op.alpha]),
    ActivationPattern(
        Activation.RESTRICT_RANGE,
        Clip(x, const.low.default(None), const.high.default(None)),
        lambda op, low=-_FLOAT32_MAX, high=_FLOAT32_MAX: np.clip(np.append(low, high), -_FLOAT32_MAX, _FLOAT32_MAX),
    ),
    ActivationPattern(
        Activation.PRELU,
        PRelu(x, const.slope).where(_has_channel_slopes),
        lambda op, slope: np.broadcast_to(slope.ravel(), op.output.dim(1)),
    ),
    ActivationPattern(Activation.HSWISH, HardSwish(x), lambda op: [3, 1 / 6]),
    ActivationPattern(Activation.HARD_SIGMOID, HardSigmoid(x), lambda op: [op.alpha, op.beta]),
]


def _is_depthwise(op: Op) -> bool:
    return bool(1 < op.group == op.input.dim(1) == op.output.dim(1))


def _has_aligned_last_window(op: Op) -> bool:
    """Return whether each axis of the 3x3 Conv `op` has a trailing pad, or a last window that ends at the edge."""
    axes = zip(op.input.shape[2:], op.pads[:2], op.pads[2:], op.strides)
    return all(
        trailing_pad or (size + leading_pad - 3) % stride == 0 for size, leading_pad, trailing_pad, stride in axes
    )


# Synet checks these before it merges a convolution.
_MERGE_CONSTRAINTS = [
    L.input_rank(one_of(4)),
    needs("static float32 data", lambda op: op.input.dtype == ir.DataType.FLOAT and op.input.size and op.output.size),
    needs("constant weights", lambda op: all(tensor.is_constant for tensor in op.inputs[1:])),
    needs("a square kernel", lambda op: len(set(op.kernel_shape)) == 1),
    needs("one group, or one for each channel", lambda op: op.group == 1 or _is_depthwise(op)),
    when("ordinary", lambda op: op.group == 1, attr("kernel_shape", one_of(1, 3))),
    when("depthwise", _is_depthwise, attr("kernel_shape", one_of(3, 5, 7)), attr("dilations", one_of(1))),
]
# The kernel's Init also checks these.
_INIT_CONSTRAINTS = [
    attr("dilations", one_of(1)),
    attr("strides", one_of(1, 2, 3)),
    needs("equal strides", lambda op: len(set(op.strides)) == 1),
]
# Init does not check these, but the scalar or the AVX2 code gives wrong results if one is violated.
_CORRECTNESS_CONSTRAINTS = [
    when("1x1", lambda op: op.kernel_shape[0] == 1, attr("pads", one_of(0))),
    when(
        "depthwise",
        _is_depthwise,
        needs("pads of at most half the kernel", lambda op: max(op.pads) <= op.kernel_shape[0] // 2),
    ),
    when(
        "3x3 depthwise",
        lambda op: _is_depthwise(op) and op.kernel_shape[0] == 3,
        needs("a last window that ends at the edge, or a trailing pad", _has_aligned_last_window),
    ),
]


@dataclass(frozen=True, eq=False)
class Stage:
    """A convolution that Synet would consider for merging, with its activation."""

    conv: Op
    activation_nodes: Sequence[ir.Node] = ()  # in reverse topological order
    activation_pattern: ActivationPattern = ActivationPattern(Activation.IDENTITY, x)  # noqa: RUF009
    params: Array | Sequence[float] = ()

    @property
    def nodes(self) -> list[ir.Node]:
        """The activation's nodes and the convolution, in reverse topological order."""
        return [*self.activation_nodes, self.conv.node]

    @property
    def output(self) -> Tensor:
        return Op(self.nodes[0]).output

    @property
    def is_depthwise(self) -> bool:
        return bool(self.conv.group > 1)

    @property
    def rejection_reason(self) -> str | None:
        """Why the kernel's Init rejects this stage, or None."""
        return _find_first_violation(_INIT_CONSTRAINTS, self.conv)

    @property
    def miscompilation_reason(self) -> str | None:
        """Why the kernel would compute a wrong result for this stage, or None."""
        return _find_first_violation(_CORRECTNESS_CONSTRAINTS, self.conv)

    def to_convolution(self) -> Convolution:
        """Return this stage as an argument of `merged_convolution`."""
        conv, bias = self.conv, self.conv.operand("B")
        return Convolution(
            weight=conv.inputs[1].array.transpose(2, 3, 1, 0),
            bias=bias.array if bias else None,
            stride=conv.strides[0],
            pads=tuple(conv.pads),
            depthwise=self.is_depthwise,
            activation=self.activation_pattern.activation,
            params=self.params,
        )


def find_stages(nodes: Sequence[ir.Node]) -> list[Stage]:
    """Return a stage for each mergeable Conv among the topologically sorted `nodes`."""
    convs = (op for op in map(Op, nodes) if op.type == "Conv" and not _find_first_violation(_MERGE_CONSTRAINTS, op))
    stages = {conv.output.value: Stage(conv) for conv in convs}
    position = {node: index for index, node in enumerate(nodes)}
    for node in nodes if stages else ():
        for activation, source, members, params in _match_activations(node):
            is_sole_consumer = source in stages and not source.is_graph_output() and {*source.consumers()} <= {*members}
            if is_sole_consumer and all(member in position for member in members):
                members.sort(key=position.__getitem__, reverse=True)
                stages[source] = Stage(stages[source].conv, members, activation, params)
    return list(stages.values())


def _match_activations(node: ir.Node) -> Iterator[tuple[ActivationPattern, ir.Value, list[ir.Node], Array]]:
    """Yield the pattern, input, nodes and parameters of each activation whose root is `node`."""
    for activation in _ACTIVATION_PATTERNS:
        if not can_match(activation.pattern, get_dispatch_key(node)):
            continue
        for bindings, _ in Matcher(node, match_frozen=True).iterate_matches(activation.pattern):
            constants = {
                key: get_array(value) for key, value in bindings.items() if isinstance(key, str) and key != "x"
            }
            if np.size(constants.get("alpha", 1)) == 1 and node.outputs[0].shape == bindings["x"].shape:
                params = np.ravel(activation.get_params(Op(node), **constants)).astype(np.float32)
                yield activation, bindings["x"], get_matched_nodes(bindings), params


def _find_first_violation(constraints: Sequence[L.Constraint[Op]], op: Op) -> str | None:
    return next(filter(None, (constraint.find_rejection_reason(op) for constraint in constraints)), None)
