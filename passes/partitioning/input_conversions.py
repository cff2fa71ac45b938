"""Finds the nodes at a model's inputs that the vendor config replaces."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from patterns import Tensor
from patterns.graph.annotations import FREEZE_REASON, FreezeReason
from targets import Target, Toolchain
from targets.input_format import InputFormat, InputStage, read_input_formats, read_input_stages

_MAX_STAGE_NODE_COUNT = 64  # far more than any format needs; it bounds the search if the stage's tensor is gone


class InputConversions(NamedTuple):
    """The input stages that the toolchain applies, by input name, and every node that its config replaces."""

    stages: dict[str, InputStage]
    stage_nodes: list[ir.Node]
    casts: list[ir.Node]  # of the inputs that have no stage


def find_input_conversions(model: ir.Model, target: Target) -> InputConversions:
    """Return the input conversions of `model` that the toolchain of `target` can replace."""
    conversions = InputConversions({}, [], [])
    if toolchain := target.toolchain:
        formats, stages = read_input_formats(model), read_input_stages(model)
        for tensor in map(Tensor, model.graph.inputs):
            stage = stages.get(tensor.name)
            if stage and toolchain.supports_input_stage(stage.format) and (nodes := _find_stage_nodes(tensor, stage)):
                conversions.stages[tensor.name] = stage
                conversions.stage_nodes.extend(nodes)
            else:
                conversions.casts.extend(_find_absorbed_casts(tensor, formats.get(tensor.name), toolchain))
    return conversions


class FreezeInputStages(TargetPass):
    """Keep the preprocessing that the vendor config will replace from being rewritten or folded into the network."""

    name = "freeze-input-stages"

    def run(self, context: PassContext) -> None:
        for node in find_input_conversions(context.editor.model, self.target).stage_nodes:
            FREEZE_REASON.set(node, FreezeReason.INPUT_STAGE)


def _find_stage_nodes(frames: Tensor, stage: InputStage) -> list[ir.Node]:
    """Return the nodes between `frames` and the stage's tensor, or an empty list if anything else depends on them."""
    nodes: dict[ir.Node, None] = {}
    pending, is_reached = [frames], False
    while pending:
        tensor = pending.pop()
        if tensor.is_output or len(nodes) > _MAX_STAGE_NODE_COUNT:
            return []
        if tensor.name == stage.tensor:
            is_reached = True
            continue
        for op in tensor.consumers:
            if op.node not in nodes:
                nodes[op.node] = None
                pending += op.outputs
    return list(nodes) if is_reached else []


def _find_absorbed_casts(tensor: Tensor, input_format: InputFormat | None, toolchain: Toolchain) -> Iterator[ir.Node]:
    """Yield the Casts of the input `tensor`, if it has no other consumer and `toolchain` replaces them."""
    dtype, casts = tensor.value.dtype, tensor.consumers
    if not dtype or tensor.is_output or any(op.type != "Cast" or op.output.is_output for op in casts):
        return
    result_types = {op.to for op in casts}
    is_absorbed = result_types == {ir.DataType.FLOAT} and toolchain.can_absorb_cast(dtype, input_format)
    if is_absorbed or (dtype == ir.DataType.INT64 and result_types == {toolchain.get_input_dtype(dtype)}):
        yield from (op.node for op in casts)
