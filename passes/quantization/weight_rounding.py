"""Replaces convolution weights by values that a vendor's nearest rounding leaves unchanged."""

from collections.abc import Mapping

from passes.base import Pass
from passes.context import PassContext
from patterns import Array, Op
from patterns.graph.editor import RewriteRecord


class RoundWeights(Pass):
    """With samples, round weights so that their errors cancel, and correct each bias. It changes values.

    `parameters` has the new weight and bias of each Conv, by node name.
    """

    name = "round-weights"

    def __init__(self, parameters: Mapping[str, tuple[Array, Array]] | None = None) -> None:
        self.parameters = parameters or {}

    def run(self, context: PassContext) -> None:
        editor = context.editor
        convs = [op for op in map(Op, editor.model.graph) if op.name in self.parameters]
        for conv in convs:
            for name, array in zip("WB", self.parameters[conv.name]):
                editor.constants.set_parameter(conv.node, name, array)
        editor.flush()
        if convs:
            editor.record(RewriteRecord(self.name, tuple(conv.origin for conv in convs)))
