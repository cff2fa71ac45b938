"""Extends calibration ranges to inputs that differ from the calibration samples.

Attention that divides after the product with the values keeps its weights accurate in int8. Its sums then grow with
the number of keys that a query attends to, and saturate on an image that is more uniform than any sample. A zero query
attends to every key, so one at a padding position makes each sample produce the largest sum during calibration.
"""

import numpy as np

from passes.context import PassContext
from passes.layout.operators.reductions import PADDING_MASK
from passes.legalization.legalize import TargetPass
from patterns import Builder, MatchFailure, Op, RuleSet, Tensor, apply_rules, require, rule, x
from patterns.ops import Exp

_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


@rule(Exp(x).named("exp"))
def zero_spare_queries(op: Builder, x: Tensor, exp: Op) -> dict[Tensor, Tensor]:
    """Zero the queries at padding positions, whose results are unused, so that their attention is uniform."""
    is_padding = PADDING_MASK.get(exp.node)
    if is_padding is None:
        raise MatchFailure("the layout has no padding position")
    scores = _require_exclusive_producer(x, "Sub").input
    require(len(scores.consumers) == 2 and not scores.is_output, "the scores have a consumer outside the softmax")
    if (bias := scores.match_producer("Add")) and bias.inputs[1].is_constant:
        require(bias.input.has_one_consumer and bias.input.shape == scores.shape, "the product is shared")
        scores = bias.input
    to_nchw = scores.producer
    if to_nchw is None or to_nchw.type != "Transpose" or to_nchw.perm != _CHANNELS_FIRST:
        raise MatchFailure("the scores are not a transposed MatMul result")
    to_nhwc = _require_exclusive_producer(_require_exclusive_producer(to_nchw.input, "MatMul").input, "Transpose")
    queries = to_nhwc.input
    require(to_nhwc.perm == _CHANNELS_LAST, "the queries are not in NCHW layout")
    require((queries.shape[0], *queries.shape[2:]) == is_padding.shape, "the queries have another (N, H, W) shape")
    require(not queries.match_producer("Mul"), "the queries may be masked already")
    return {to_nhwc.output: op.like(to_nhwc, op.Mul(queries, (~is_padding[:, None]).astype(np.float32)))}


def _require_exclusive_producer(tensor: Tensor, op_type: str) -> Op:
    """Return the producer of `tensor`. Fail to match unless it is an `op_type` and `tensor` has one consumer."""
    producer = tensor.producer
    if producer is None or producer.type != op_type or not tensor.has_one_consumer:
        raise MatchFailure(f"{tensor.name} has several consumers, or its producer is not {op_type}")
    return producer


class AddHeadroom(TargetPass):
    """Extend the calibration ranges of softmax sums, given calibration samples and a target with int16."""

    name = "add-headroom"
    rules = RuleSet([zero_spare_queries])

    def run(self, context: PassContext) -> None:
        planner, spec = self.get_planner(context), self.target.quantization
        if context.has_calibration_samples and spec and spec.supports_int16:
            apply_rules(
                context.editor,
                self.rules,
                lambda new: not any(planner.find_rejection_reason(Op(n)) for n in new.builder.nodes),
            )
