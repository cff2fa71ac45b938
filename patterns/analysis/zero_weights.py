"""Keeps rewrites sound around a Conv or MatMul that may see infinities, where a zero weight gives NaN."""

from collections.abc import Iterable

import onnx_ir as ir

from patterns.analysis.assumptions import DERIVED, LINEAR_LAYERS, is_learned_layer
from patterns.analysis.value_range import compute_value_range


def _has_zero_weight(node: ir.Node) -> bool:
    operands = node.inputs[:2] if node.op_type in LINEAR_LAYERS else ()
    return any(
        not operand.const_value.numpy().all() for operand in operands if operand and operand.const_value is not None
    )


def may_spread_nan(root: ir.Node, replacement: Iterable[ir.Node]) -> bool:
    """Return whether `replacement` adds zero weights to the linear layer `root`, whose result may not be finite."""
    if root.op_type not in LINEAR_LAYERS or compute_value_range(root.outputs[0]).is_finite:
        return False
    return any(map(_has_zero_weight, replacement)) and not _has_zero_weight(root)


def mark_derived_layers(root: ir.Node, replacement: Iterable[ir.Node]) -> None:
    """Mark the linear layers that lower `root`, if its operand may not be finite, so that none is assumed finite."""
    layers = [node for node in replacement if node.op_type in LINEAR_LAYERS]
    if layers and not is_learned_layer(root) and not compute_value_range(root.inputs[0] or root.outputs[0]).is_finite:
        for layer in layers:
            DERIVED.set(layer, True)
