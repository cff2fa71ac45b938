"""The execution plan of a model as it was exported, before any rewrite."""

from dataclasses import replace

import onnx_ir as ir

from passes.partitioning.placement import clear_missing_parameters
from passes.partitioning.planning import create_plan
from patterns.graph.annotations import SOURCE_OPSET
from targets import ExecutionPlan, Target


def create_source_plan(model: ir.Model, target: Target) -> ExecutionPlan:
    """Return the plan of a `model` that was canonicalized after `mark_missing_parameters`, and clear the marks.

    The opset of the source file, not that of `target`, decides which vendor fusion patterns match.
    """
    opset = SOURCE_OPSET.get(model) or model.opset_imports[""]
    if any(opset > newest for newest in target.fused_until_opset.values()):
        target = replace(target, opset=opset)
    plan = create_plan(model, target)
    clear_missing_parameters(model.graph)
    return plan
