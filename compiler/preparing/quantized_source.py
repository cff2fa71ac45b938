"""Handles a source model that is already quantized."""

import onnx_ir as ir

from compiler.options import Options
from compiler.preparing.cutting import find_nodes
from compiler.suggestions import format_list
from passes import fold_constants, normalise
from passes.context import PassContext
from passes.importing.detection import find_quantized_layer, is_quantized_op
from passes.importing.stage import Dequantize, accepts_quantize_pairs
from patterns import Editor, InputError
from patterns.graph.annotations import FREEZE_REASON, FreezeReason
from targets import Target


class QuantizedModelError(InputError):
    """The target needs `--dequantize` for this model."""


def dequantize_model(model: ir.Model, options: Options) -> list[str]:
    """Convert `model` to float, except the nodes in `options.keep_on_host`, and return notes for the report."""
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    if not any(is_quantized_op(node) for body in bodies for node in body.all_nodes()):
        return ["--dequantize has no effect: the model is not quantized."]
    context = PassContext(Editor(model, frozenset(options.skip), options.approximate))
    normalise.run(context)
    for node in find_nodes(model.graph, options.keep_on_host):
        FREEZE_REASON.set(node, FreezeReason.KEPT_ON_HOST)
    Dequantize().run(context)
    fold_constants.run(context)
    notes = ["--dequantize removed the rounding of activations. The reference for verification is that float model."]
    if any(rewrite.approximate for rewrite in context.editor.rewrite_log):
        notes.append("--approximate also removed their saturation, except where it can stand for a Relu or Clip.")
    if remaining := [f"{node.op_type} {node.name}" for node in model.graph.all_nodes() if is_quantized_op(node)]:
        notes.append(f"These nodes still use quantized tensors: {format_list(remaining)}.")
    return notes


def require_supported_quantization(model: ir.Model, target: Target, options: Options) -> None:
    """Raise `QuantizedModelError` if the canonical `model` has a quantized layer that `target` needs in float."""
    if options.dequantize or not target.quantizes_activations:
        return
    takes_pairs = accepts_quantize_pairs(target)
    if layer := find_quantized_layer(model.graph, dynamic_only=takes_pairs):
        raise QuantizedModelError(
            f"the model is {'dynamically' if takes_pairs else 'already'} quantized ({layer}), and the toolchain of "
            f"{target.name} quantizes float models itself. Add --dequantize, or compile the float export"
        )
