"""Controls the placement of output-side nodes, for a vendor that places data movement according to its producers."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from passes.legalization.mixed_scales import find_mixed_scale_nodes, get_selected_channels
from passes.legalization.planner import Planner
from passes.partitioning.placement import place_nodes
from patterns import Builder, Editor, Op, Tensor
from patterns.graph.annotations import FREEZE_REASON, FreezeReason
from patterns.graph.editor import RewriteCandidate
from patterns.semantics.schemas import POINTWISE, RESHAPES

# The other operators that the vendor moves to the host only copy data, which the host does equally fast.
_KEPT_ON_ACCELERATOR_OPS = frozenset(["DepthToSpace", "GlobalMaxPool", "MaxPool", "Resize"])
_OUTPUT_MOVEMENT_OPS = RESHAPES | {"Concat", "Transpose"}
_LOOKUP_TABLE_OPS = POINTWISE - {"Relu"}  # a Relu is fused into its convolution

_NodeRewrite = Callable[[Builder, Op, Tensor], Tensor]


def _prepend_identity_activation(op: Builder, node: Op, x: Tensor) -> Tensor:
    return op.like(node, op.LeakyRelu(x, alpha=1.0))


def _append_identity_conv(op: Builder, node: Op, x: Tensor) -> Tensor:
    channels = node.output.dim(1)
    return op.Conv(op.like(node, x), np.ones((channels, 1, 1, 1)), np.zeros(channels), group=channels)


def _gather_selected_channels(op: Builder, node: Op, x: Tensor) -> Tensor:
    return op.Gather(x, get_selected_channels(node), axis=1)


def _move_final_activations_last(graph: ir.Graph) -> None:
    """Move the final activations, and the data movement after them, to the end of `graph`.

    The vendor then concatenates a detector's scores with the results of its box convolutions in float.
    """
    movement: dict[ir.Node, None] = {}
    activations = []
    for node in reversed(graph):
        consumers = node.successors()
        if all(consumer in movement for consumer in consumers):
            if node.op_type in _OUTPUT_MOVEMENT_OPS:
                movement[node] = None
            elif node.op_type in _LOOKUP_TABLE_OPS and consumers:
                activations.append(node)
    if activations:
        graph.extend([*reversed(activations), *reversed(movement)])


class AnchorTails(TargetPass):
    """Keep a final Resize or pool on the accelerator, and the concatenation of boxes and scores on the host.

    An identity layer that the accelerator must run, inserted beside the Resize or pool, keeps that node there too.
    """

    name = "anchor-tails"

    def run(self, context: PassContext) -> None:
        editor = context.editor
        if self.target.placement.find_host_fallbacks is None:
            return
        graph = editor.model.graph
        _move_final_activations_last(graph)
        if any(node.op_type in _KEPT_ON_ACCELERATOR_OPS for node in graph):
            self._insert_identity_layers(editor, self.get_planner(context))
        if find_mixed_scale_nodes(graph, ()):
            self._keep_mixed_scales_on_host(editor)

    def _insert_identity_layers(self, editor: Editor, planner: Planner) -> None:
        """Insert an identity layer beside each supported Resize or pool that the vendor would move to the host."""
        host_nodes = self._find_host_nodes(editor)
        for op in map(Op, host_nodes):
            is_supported = (
                op.type in _KEPT_ON_ACCELERATOR_OPS and not op.is_frozen and not planner.find_rejection_reason(op)
            )
            producer = op.input.producer if is_supported and op.output.rank == 4 else None
            if producer and producer.node not in host_nodes:
                for rewrite in _prepend_identity_activation, _append_identity_conv:
                    if self._is_offloaded_after_conv(planner, op, rewrite):
                        self._replace_node(editor, op, rewrite)
                        break
        editor.flush_commits()

    def _keep_mixed_scales_on_host(self, editor: Editor) -> None:
        """Freeze on the host the output-side nodes whose data cannot share one int8 scale."""
        for node in find_mixed_scale_nodes(editor.model.graph, self._find_host_nodes(editor)):
            is_conv = node.op_type == "Conv"  # a lowered Gather, which is faster on the host as a Gather
            for kept in self._replace_node(editor, Op(node), _gather_selected_channels) if is_conv else [node]:
                FREEZE_REASON.set(kept, FreezeReason.MIXED_SCALES)
        editor.flush_commits()

    def _find_host_nodes(self, editor: Editor) -> Collection[ir.Node]:
        return place_nodes(editor.model.graph, self.target).host_fallbacks

    def _replace_node(self, editor: Editor, node: Op, rewrite: _NodeRewrite) -> list[ir.Node]:
        """Replace `node` by the result of `rewrite`, and return the new nodes."""
        builder = editor.create_builder()
        result = rewrite(builder, Op(node.node, builder), Tensor(node.input.value, builder))
        editor.commit(RewriteCandidate(self.name, node.node, builder, {node.output.value: result.value}))
        return builder.nodes

    def _is_offloaded_after_conv(self, planner: Planner, node: Op, rewrite: _NodeRewrite) -> bool:
        """Return whether the vendor offloads all of `rewrite` of `node` when it follows a convolution."""
        trial = planner.editor.create_builder()
        channels = node.input.dim(1)
        rewrite(trial, node, trial.Conv(node.input, np.ones((channels, 1, 1, 1)), group=channels))
        find_host_fallbacks = self.target.placement.find_host_fallbacks
        assert find_host_fallbacks is not None
        is_supported = not any(planner.find_rejection_reason(Op(member)) for member in trial.nodes)
        is_offloaded = is_supported and not find_host_fallbacks(trial.nodes, ())
        trial.keep_only(())
        return is_offloaded
