"""Clip nodes that make a vendor's maximum calibration use thresholds of our choice."""

from collections.abc import Mapping

from passes.base import Pass
from passes.context import PassContext
from patterns import MatchFailure, Op, Tensor
from patterns.graph.editor import RewriteCandidate

_ARITHMETIC_OPS = frozenset(["Add", "Conv", "GlobalAveragePool", "MatMul", "Mul", "Sub"])


def is_saturating_clip(op: Op) -> bool:
    """Return whether `op` is a Clip to a symmetric range, and the only consumer of an arithmetic node."""
    try:
        is_symmetric = op.type == "Clip" and op.max is not None and op.min == -op.max
    except MatchFailure:
        return False
    producer = op.input.producer
    return is_symmetric and op.input.has_one_consumer and producer is not None and producer.type in _ARITHMETIC_OPS


def can_clip(tensor: Tensor) -> bool:
    """Return whether the producer of `tensor`, unless it is part of a look-up table, can saturate at no cost."""
    op = tensor.producer
    if op and op.type == "Relu" and op.input.has_one_consumer:
        op = op.input.producer
        return op is not None and op.type in ("Add", "Conv") and tensor.rank == 4
    return op is not None and op.type in _ARITHMETIC_OPS and tensor.rank == 4


class ClipActivations(Pass):
    """With samples, clip rare large values, so that the others get a finer int8 scale. It changes values.

    `thresholds` has the greatest magnitude of each tensor to clip, by name.
    """

    name = "clip-activations"

    def __init__(self, thresholds: Mapping[str, float] | None = None) -> None:
        self.thresholds = thresholds or {}

    def run(self, context: PassContext) -> None:
        editor = context.editor
        for op in [op for op in map(Op, editor.model.graph) if op.output.name in self.thresholds]:
            builder, threshold = editor.create_builder(), self.thresholds[op.output.name]
            if op.type == "Relu":
                result = builder.Clip(op.input, 0, threshold)
            else:
                result = builder.Clip(builder.like(op), -threshold, threshold)
            editor.commit(RewriteCandidate(self.name, op.node, builder, {op.output.value: result.value}))
        editor.flush_commits()
