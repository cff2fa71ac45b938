"""The `assign-layout` pass: rewrites each region on NCHW tensors and commits the result if its cost is lower."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from passes.context import PassContext
from passes.layout.builder import LayoutBuilder, estimate_cost
from passes.layout.operators import HANDLERS
from passes.layout.regions import find_regions
from passes.layout.rewriter import RegionRewriter
from passes.layout.tensor_mappings import record_tensor_mappings
from passes.legalization.legalize import TargetPass
from passes.legalization.planner import Planner
from patterns import MatchFailure, Op
from patterns.graph.annotations import FREEZE_REASON, ORIGIN, FreezeReason
from patterns.graph.editor import RewriteCandidate
from patterns.semantics.schemas import POINTWISE

_MIN_AVOIDABLE_COST_FRACTION = 0.3  # of a region's cost, spent on data movement and unsupported nodes
_COMPOSITE_OP_TYPES = frozenset(["Attention", "Einsum", "RotaryEmbedding", "ScatterND"])
_MOVEMENT_OP_TYPES = frozenset(["Reshape", "Transpose", "Slice", "Gather"])


class AssignLayout(TargetPass):
    """Compute tokens as the pixels of NCHW tensors, one attention head at a time, with minimal data movement."""

    name = "assign-layout"

    def run(self, context: PassContext) -> None:
        """Replace each region of the model in `editor` by its NCHW rewrite, if that has a lower cost."""
        editor = context.editor
        if not self.target.is_accelerator:
            return
        planner = self.get_planner(context)
        _lower_composites(planner)
        host_fallbacks = _find_host_fallbacks(planner)
        for region in find_regions(list(editor.model.graph)):
            if _is_avoidable_work_on_host(planner, region, host_fallbacks):
                continue
            if selected := self._select_candidate(planner, region):
                candidate, rewriter = selected
                record_tensor_mappings(candidate.builder, rewriter.views)
                for node in candidate.builder.nodes:
                    if node.op_type in _MOVEMENT_OP_TYPES and not planner.find_rejection_reason(Op(node)):
                        FREEZE_REASON.set(node, FreezeReason.LAYOUT)  # a shorter movement chain need not cost less
                editor.commit(candidate)
        editor.flush()

    def _select_candidate(self, planner: Planner, region: list[Op]) -> tuple[RewriteCandidate, RegionRewriter] | None:
        """Return the lowest-cost rewrite of `region` and its rewriter, or None if no rewrite improves enough on it."""
        needs_host, total_cost = estimate_cost(planner, [op.node for op in region])
        avoidable_cost = planner.estimate_cost(
            [op.node for op in region if _is_avoidable(planner, op)], host_allowed=True
        )
        if any(op.type == "MatMul" and not any(tensor.is_constant for tensor in op.inputs) for op in region):
            unmodeled_cost = (self.target.cost.attention_cost_multiplier - 1) * avoidable_cost
            avoidable_cost, total_cost = avoidable_cost + unmodeled_cost, total_cost + unmodeled_cost
        if not needs_host and avoidable_cost < _MIN_AVOIDABLE_COST_FRACTION * total_cost:
            return None
        best, lowest_cost = None, (needs_host, total_cost * (1 - self.target.cost.min_relative_improvement))
        for adopt_window_order in False, True:
            rewriter = RegionRewriter(LayoutBuilder(planner), set(region), adopt_window_order=adopt_window_order)
            if candidate := self._build_candidate(rewriter, region):
                if (cost := estimate_cost(planner, candidate.builder.nodes, lowest_cost[1])) >= lowest_cost:
                    candidate.discard()
                else:
                    if best:
                        best[0].discard()
                    best, lowest_cost = (candidate, rewriter), cost
            if not rewriter.has_repeated_window_order:
                break
        return best

    def _build_candidate(self, rewriter: RegionRewriter, region: list[Op]) -> RewriteCandidate | None:
        """Rewrite every node of `region` with `rewriter` and return the uncommitted result, or None on failure."""
        builder, replacements = rewriter.op, {}
        try:
            for op in region:
                first_new_index = len(builder.nodes)
                _rewrite_node(rewriter, op)
                for tensor in op.outputs:
                    if tensor.is_output or not all(
                        rewriter.is_produced_in_region(consumer.output) for consumer in tensor.consumers
                    ):
                        replacements[tensor.value] = rewriter.get_source_layout(tensor).value
                for node in builder.nodes[first_new_index:]:
                    ORIGIN.set(node, op.origin)
        except MatchFailure:
            builder.keep_only(())
            return None
        builder.keep_only(replacements.values())
        builder.nodes = _sort_depth_first(builder.nodes, replacements.values())
        return RewriteCandidate(self.name, region[0].node, builder, replacements)


def _find_host_fallbacks(planner: Planner) -> Collection[ir.Node]:
    """Return the data movement nodes that the vendor runs on the host in any layout.

    Accelerator costs do not apply to these nodes.
    """
    if planner.target.placement.find_host_fallbacks is None:
        return ()
    ops = [Op(node) for node in planner.editor.model.graph]
    dynamic_nodes = {op.node for op in ops if not all(tensor.is_static for tensor in (*op.inputs, *op.outputs))}
    return planner.target.placement.find_host_fallbacks([op.node for op in ops], dynamic_nodes)


def _is_avoidable_work_on_host(planner: Planner, region: list[Op], host_fallbacks: Collection[ir.Node]) -> bool:
    """Return whether `region` contains nodes of `host_fallbacks` and none of its other nodes is avoidable."""
    accelerator_ops = [op for op in region if op.node not in host_fallbacks]
    return len(accelerator_ops) < len(region) and not any(_is_avoidable(planner, op) for op in accelerator_ops)


def _is_avoidable(planner: Planner, op: Op) -> bool:
    """Return whether a new layout may remove `op`: data movement, rank above 4, or unsupported and not pointwise."""
    return (
        op.type in _MOVEMENT_OP_TYPES
        or op.input.rank > 4
        or (op.type not in POINTWISE and bool(planner.find_rejection_reason(op)))
    )


def _rewrite_node(rewriter: RegionRewriter, op: Op) -> None:
    """Record the output views of `op` in `rewriter`, or copy `op` unchanged if its handler fails to match."""
    try:
        views = HANDLERS[op.type](rewriter, op)
        rewriter.views.update(zip(op.outputs, views if isinstance(views, list) else [views]))
    except MatchFailure:
        rewriter.copy_node(op)


def _sort_depth_first(nodes: list[ir.Node], results: Iterable[ir.Value]) -> list[ir.Node]:
    """Return `nodes` in depth-first topological order from `results`.

    Each attention head then completes before the next starts, so its scores can stay in on-chip memory. A MatMul's
    second operand (keys or values) comes first, because vendor compilers tile only consecutive layers together.
    """
    unvisited, order = set(nodes), []
    pending = [(value.producer(), False) for value in reversed(list(results))]
    while pending:
        node, is_ready = pending.pop()
        if node is not None and is_ready:
            order.append(node)
        elif node is not None and node in unvisited:
            unvisited.remove(node)
            predecessors = node.predecessors()[:: 1 if node.op_type == "MatMul" else -1]
            pending += [(node, True), *((predecessor, False) for predecessor in predecessors)]
    return order


def _is_composite(op: Op) -> bool:
    """Return whether the lowering of `op` contains data movement that a region can absorb."""
    return op.type in _COMPOSITE_OP_TYPES or (len(op.attrs.get("kernel_shape", ())) == 1 and op.kernel_shape != (1,))


def _lower_composites(planner: Planner) -> None:
    """Lower every unsupported composite node, recursively, so that regions include its data movement."""
    pending = list(planner.editor.model.graph)
    while pending:
        node = pending.pop()
        if _is_composite(Op(node)) and planner.find_rejection_reason(Op(node)) and (candidate := planner.lower(node)):
            planner.editor.commit(candidate)
            pending += candidate.builder.nodes
    planner.editor.flush()
