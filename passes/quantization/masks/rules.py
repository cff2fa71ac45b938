"""The rules for masks before a Softmax, and the pass that applies them."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from passes.canonicalization.duplicates import MergeDuplicates
from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from passes.lowering.matrix.attention import decompose_attention
from passes.quantization.masks import constants
from passes.quantization.masks.analysis import MaskAnalysis, clamp_infinite_scores, depends_on_product, get_scalar
from passes.quantization.masks.softmax import MaskedSoftmax, fill_below_row_minimum
from passes.shared.masks import MASK_ARITHMETIC, build_broadcastable_indicator, complement_indicator
from patterns import Array, Builder, Op, RuleSet, Tensor, apply_rules, const, require, rule, var, x
from patterns.graph.editor import RewriteCandidate
from patterns.ops import Attention, IsNaN, Softmax, Where

_softmax = Softmax(x).named("softmax")
_softmax_with_constant_mask = Softmax(x + const.mask).named("softmax")
_shared_softmax = Softmax(x).named("softmax").shared()


def _find_masked_elements(mask: Array, softmax: Op) -> Array:
    """Return where the constant `mask` is large and negative. Fail to match unless each row has another element."""
    is_masked = mask <= np.float32(constants.MAX_MASK_VALUE)
    require(is_masked.any(), "the mask has no large negative value")
    require(not np.array(is_masked, ndmin=softmax.input.rank).all(softmax.axis).any(), "it masks a whole row")
    return np.asarray(is_masked)


@rule(_softmax_with_constant_mask, approximate=True)
def moderate_mask(op: Builder, x: Tensor, mask: Array, softmax: Op) -> Tensor:
    """Clamp a constant mask to -100, which is equivalent unless the scores of a row are almost that far apart."""
    return op.like(softmax, x + np.where(_find_masked_elements(mask, softmax), constants.CLAMPED_MASK_VALUE, mask))


@rule(_softmax_with_constant_mask)
def moderate_constant_mask(op: Builder, x: Tensor, mask: Array, softmax: Op) -> Tensor:
    """Clamp a constant mask to just beyond the value range of the scores, where that range is known and narrow."""
    is_masked, scores = _find_masked_elements(mask, softmax), x.value_range
    clamped = float(mask[~is_masked].min()) + scores.lower - scores.upper - constants.SCORE_MARGIN
    require(clamped >= constants.CLAMPED_MASK_VALUE, "the value range of the scores is too wide")
    return op.like(softmax, x + np.where(is_masked, clamped, mask))


def _analyze_softmax(op: Builder, softmax: Op) -> tuple[MaskedSoftmax, Callable[[Tensor], Tensor]]:
    """Return `softmax` before any Reshape that keeps its rows, and a function that gives a result its shape."""
    logits, axis = softmax.input, softmax.axis
    if axis == logits.rank - 1:
        while (reshape := logits.match_producer("Reshape")) and reshape.input.shape[-1:] == logits.shape[-1:]:
            logits, axis = reshape.input, reshape.input.rank - 1
    masked = MaskedSoftmax(op, MaskAnalysis(op, logits).decompose(logits), logits.shape, axis)
    return masked, lambda weights: op.reshape(weights, softmax.output.shape)


def _require_no_nan_test(softmax: Op) -> None:
    require(all(consumer.type != "IsNaN" for consumer in softmax.output.consumers), "the model tests for empty rows")


def _fill_selected_scores(op: Builder, softmax: Op) -> Tensor | None:
    """Return `softmax` of one or more Where nodes with the same fill value and no other mask. Otherwise None."""
    scores, visible, fills = softmax.input, None, set[float]()
    while where := scores.match_producer("Where"):
        fill, selected = sorted(where.inputs[1:], key=lambda branch: not branch.is_constant)
        value = get_scalar(fill)
        if value is None or value > constants.MAX_MASK_VALUE or selected.shape != scores.shape:
            break
        condition = build_broadcastable_indicator(op, where.input)
        condition = condition if selected == where.inputs[1] else complement_indicator(condition)
        scores, visible, fills = selected, condition if visible is None else visible * condition, fills | {value}
    if visible is None or len(fills) > 1 or MaskAnalysis(op, scores).decompose(scores).terms:
        return None
    require(scores.dtype == ir.DataType.FLOAT, "needs float32")
    require(not scores.value_range.may_be_nan, "the scores may be NaN")
    bound = min(fills) if min(fills) > constants.MAX_ABSORBING_VALUE else None
    zeroed = clamp_infinite_scores(op, scores) * visible
    filled = fill_below_row_minimum(op, zeroed, complement_indicator(visible), softmax.axis, bound)
    return op.like(softmax, filled)


@rule(_softmax)
def fill_just_below_scores(op: Builder, softmax: Op) -> Tensor:
    """Set the scores that a mask replaces or absorbs to 24 below the minimum of their row."""
    _require_no_nan_test(softmax)
    if weights := _fill_selected_scores(op, softmax):
        return weights
    masked, restore_shape = _analyze_softmax(op, softmax)
    require(masked.classes.additive is None, "a score may survive the addition of the mask")
    return restore_shape(masked.build_weights())


@rule(_softmax)
def mask_by_spread_of_scores(op: Builder, softmax: Op) -> Tensor:
    """Clamp an additive mask to 24 more than the difference between the maximum and the minimum score of each row."""
    _require_no_nan_test(softmax)
    masked, restore_shape = _analyze_softmax(op, softmax)
    require(masked.classes.additive, "the mask replaces or absorbs the scores")
    return restore_shape(masked.build_weights())


@rule(Where(IsNaN(_shared_softmax), 0, _shared_softmax))
def zero_hidden_weights(op: Builder, softmax: Op) -> Tensor:
    """Replace PyTorch's NaN test after a masked Softmax by a product with the indicator of the non-empty rows."""
    masked, restore_shape = _analyze_softmax(op, softmax)
    require(not masked.score_range.may_be_nan, "the scores may be NaN")
    return restore_shape(masked.build_guarded_weights())


def _build_attention_weights(op: Builder, scores: Tensor, mask: Tensor) -> Tensor:
    analysis = MaskAnalysis(op, scores)
    masked = analysis.decompose(scores) + analysis.decompose_addend(mask)
    return MaskedSoftmax(op, masked, scores.shape, scores.rank - 1).build_guarded_weights(excludes_lowest=True)


@rule(Attention(x, var.key, var.value, ...).named("node"))
def attend_with_indicator(op: Builder, x: Tensor, node: Op) -> list[Tensor | None]:
    """Decompose a masked or causal Attention, with the mask in the form that the other rules give it."""
    require(node.is_causal or node.operand("attn_mask"), "it has no mask")
    require(x.dtype == ir.DataType.FLOAT, "needs float32")
    return decompose_attention(op, node, _build_attention_weights)


def _mark_mask_arithmetic(nodes: list[ir.Node]) -> None:
    """Mark the `nodes` that are independent of the scores, which layout assignment would otherwise split by key."""
    independent = [node for node in nodes if not depends_on_product(Op(node).output)]
    if len(independent) < len(nodes):
        for node in independent:
            MASK_ARITHMETIC.set(node, True)


class ShrinkMasks(TargetPass):
    """Remove large negative attention mask values, which would set the quantization scale of the scores."""

    name = "shrink-masks"
    rules = RuleSet(
        [
            moderate_mask,
            moderate_constant_mask,
            fill_just_below_scores,
            mask_by_spread_of_scores,
            zero_hidden_weights,
            attend_with_indicator,
        ]
    )

    def run(self, context: PassContext) -> None:
        editor = context.editor
        planner, start = self.get_planner(context), len(editor.rewrite_log)

        rebuilt = set[ir.Node]()  # the bounds of a rebuilt Softmax input can look like another mask

        def is_beneficial(candidate: RewriteCandidate) -> bool:
            if candidate.root.graph is not editor.model.graph or candidate.root in rebuilt:
                return False
            if candidate.rule not in (moderate_mask.name, moderate_constant_mask.name):
                rebuilt.update(candidate.builder.nodes)
            _mark_mask_arithmetic(candidate.builder.nodes)
            if self.target.quantizes_activations:  # even at the cost of a host node: the mask would destroy the scores
                return True
            return (
                planner.estimate_cost(candidate.builder.nodes)
                < math.inf
                == planner.estimate_cost(candidate.find_replaced_nodes()[::-1])
            )

        if self.target.is_accelerator:
            apply_rules(editor, self.rules, is_beneficial)
            if len(editor.rewrite_log) > start and MergeDuplicates.name not in editor.skip:
                MergeDuplicates().run(context)  # each layer has built its own copy of the mask arithmetic
