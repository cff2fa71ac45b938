"""The `partition` pass: creates the execution plan, and stores the nodes in its order."""

from collections.abc import Collection

import onnx_ir as ir

from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from passes.partitioning.placement import place_nodes
from passes.partitioning.planning import create_plan
from passes.partitioning.record import record_partitions
from passes.partitioning.supernodes import SupernodeGraph
from patterns import Editor
from targets import ExecutionPlan, Target


class PartitionGraph(TargetPass):
    """Order the nodes into the fewest subgraphs, cut at small tensors, and record each node's partition.

    A component whose transfers cost more than it saves moves to the host, unless the model is fully offloaded.
    """

    name = "partition"

    def run(self, context: PassContext) -> None:
        context.plan = partition_model(context.editor, self.target)


def partition_model(editor: Editor, target: Target, float_nodes: Collection[str] = ()) -> ExecutionPlan:
    """Reorder the editor's model by its optimized plan, and return the plan. See `create_plan` for `float_nodes`."""
    model = editor.model
    plan = create_plan(model, target, optimize=True, float_nodes=float_nodes)
    if len(plan.partitions) > 1 and _duplicate_shared_dequantizers(editor, target, plan):
        plan = create_plan(model, target, optimize=True, float_nodes=float_nodes)
    partitions = plan.partitions if target.is_accelerator else ()
    by_name = {node.name: node for node in model.graph}
    model.graph.extend(by_name[name] for partition in partitions for name in partition.nodes)
    record_partitions(model, partitions)
    return plan


def _duplicate_shared_dequantizers(editor: Editor, target: Target, plan: ExecutionPlan) -> bool:
    """Give each partition its own copy of a DequantizeLinear, and return whether any node was added.

    Tensors are then transferred as integers, and every operator has its scales in its own partition.
    """
    graph = editor.model.graph
    if not any(node.op_type in ("DequantizeLinear", "QuantizeLinear") for node in graph):
        return False
    partition_of = {name: partition.name for partition in plan.partitions for name in partition.nodes}
    node_count = len(partition_of)
    for node in reversed(SupernodeGraph(place_nodes(graph, target)).floating_nodes):
        original = node.outputs[0]
        copies = {partition_of[node.name or ""]: original}
        for consumer, index in original.uses():
            if (partition := partition_of[consumer.name or ""]) not in copies:
                value = ir.Value(
                    name=editor.create_unique_name(original.name or ""), type=original.type, shape=original.shape
                )
                name = editor.create_unique_name(node.name or "")
                copy = ir.Node("", node.op_type, node.inputs, node.attributes.values(), outputs=[value], name=name)
                node.append(copy)
                copies[partition], partition_of[name] = value, partition
            consumer.replace_input_with(index, copies[partition])
    return len(partition_of) > node_count
