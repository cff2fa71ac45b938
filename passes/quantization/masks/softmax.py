"""Builds the Softmax of masked scores without a large negative value in any tensor that carries the scores."""

from dataclasses import dataclass

import numpy as np

from passes.quantization.masks import constants
from passes.quantization.masks.analysis import MaskedScores, MaskTerm, clamp_infinite_scores, get_scalar, sum_terms
from passes.shared.masks import complement_indicator, expand_to_shape
from patterns import Builder, MatchFailure, Tensor, require


@dataclass(frozen=True)
class MaskClasses:
    """The sum of the terms of each magnitude. A key that an earlier class masks stays masked in the later ones."""

    infinite: MaskTerm | None
    absorbing: MaskTerm | None  # any nonzero level absorbs the score
    additive: MaskTerm | None  # the score may survive the addition
    inner: MaskTerm | None  # the part of `absorbing` that is added to the scores first, if the rest can be positive


class MaskedSoftmax:
    """A Softmax along `axis` of `masked`, whose shape is `shape`."""

    def __init__(self, op: Builder, masked: MaskedScores, shape: tuple[int, ...], axis: int) -> None:
        require(masked.terms, "the scores have no mask with a large negative value")
        if masked.scores is None or masked.scores.is_constant:
            raise MatchFailure("the scores are constant")
        self._op, self._axis = op, axis
        self.score_range = masked.scores.value_range
        self._scores = expand_to_shape(op, clamp_infinite_scores(op, masked.scores), shape)
        aligned = masked.map_tensors(lambda x: op.reshape(x, (1,) * (len(shape) - x.rank) + x.shape))
        self.classes = _classify_terms(op, aligned.terms)

    def build_weights(self) -> Tensor:
        """Return the Softmax. A row in which the source has NaN gets finite values."""
        return self._op.Softmax(self._build_logits(), axis=self._axis)

    def _build_logits(self) -> Tensor:
        infinite, absorbing, additive = self.classes.infinite, self.classes.absorbing, self.classes.additive
        visible = unabsorbed = complement_indicator(infinite.level) if infinite else None
        if absorbing and absorbing.is_binary and not (infinite or additive):
            visible = unabsorbed = complement_indicator(absorbing.level)
        elif absorbing:
            # The keys at the lowest level of a row share its weight, and equally unless that level is zero.
            lowest = self._find_lowest_level(absorbing, visible)
            is_lowest = complement_indicator(
                self._build_positive_indicator(absorbing.level - lowest, absorbing.resolution)
            )
            visible = is_lowest if visible is None else is_lowest * visible
            unabsorbed = visible * self._build_zero_indicator(lowest, absorbing.resolution)
            if inner := self.classes.inner:  # a positive mask value can cancel it, but the score is lost by then
                unabsorbed = unabsorbed * self._build_zero_indicator(inner.level, inner.resolution)
        scores = self._add_clamped_term(additive, visible) if additive else self._scores
        if visible and unabsorbed:
            scores = fill_below_row_minimum(self._op, scores * unabsorbed, complement_indicator(visible), self._axis)
        return scores

    def build_guarded_weights(self, *, excludes_lowest: bool = False) -> Tensor:
        """Return the Softmax with zeros in each row whose largest mask value is infinite.

        With `excludes_lowest`, a row whose largest mask value is the lowest float32 is zero too.
        """
        op, infinite = self._op, self.classes.infinite
        visible = complement_indicator(infinite.level) if infinite else None
        is_valid = op.ReduceMax(visible, [self._axis]) if visible else op.constant(1, self._scores.dtype)
        finite = self.classes.absorbing or self.classes.additive
        if finite and (finite.is_huge or finite.is_opaque):
            max_level = np.float32(constants.FLOAT_MAX / -finite.scale)
            max_level = np.nextafter(max_level, np.float32(0)) if excludes_lowest else max_level
            if max_level < 1 or not finite.is_binary:
                magnitude = op.Abs(self._find_lowest_level(finite, visible))
                if finite.resolution == 1:
                    overflows = self._build_positive_indicator(magnitude + -np.floor(max_level), 1.0)
                else:
                    excess = op.Relu(magnitude + -max_level)
                    overflows = self._build_positive_indicator(excess, float(max_level) * constants.UNIT_ROUNDOFF)
                is_valid = is_valid * complement_indicator(overflows)
        logits = self._build_logits()
        if self.score_range.may_be_infinite:
            excess = op.Relu(op.Abs(op.ReduceMax(logits, [self._axis])) + -constants.MAX_SCORE / 2)
            is_valid = is_valid * complement_indicator(self._build_positive_indicator(excess, 1.0))
        weights = op.Softmax(logits, axis=self._axis)
        return weights if get_scalar(is_valid) == 1 else weights * is_valid

    def _build_positive_indicator(self, x: Tensor, resolution: float) -> Tensor:
        """Return the indicator of `x > 0`, for an `x` without values between 0 and `resolution`."""
        return self._op.Clip(x if resolution == 1 else x * (1 / resolution), 0.0, 1.0)

    def _build_zero_indicator(self, x: Tensor, resolution: float) -> Tensor:
        """Return the indicator of `x == 0`, for an `x` without magnitudes between 0 and `resolution`."""
        return complement_indicator(self._build_positive_indicator(self._op.Abs(x), resolution))

    def _find_lowest_level(self, term: MaskTerm, visible: Tensor | None) -> Tensor:
        """Return the minimum of `term.level` over the `visible` keys of each row."""
        level = term.level
        if visible is not None:
            level = level * visible + self._op.ReduceMax(level, [self._axis]) * complement_indicator(visible)
        return self._op.ReduceMin(level, [self._axis])

    def _add_clamped_term(self, term: MaskTerm, visible: Tensor | None) -> Tensor:
        """Return the scores plus `term`, which is shifted to a row maximum of 0 and clamped where it has no effect."""
        op, scores, level = self._op, self._scores, term.level
        lowest = self._find_lowest_level(term, visible)
        if get_scalar(lowest) != 0:
            # In a row with every key masked, the source rounds the scores to the spacing of the mask value.
            max_level = constants.MAX_SCORE / -term.scale
            offset = op.Clip(lowest, -max_level, max_level) * term.scale
            shifted = scores + offset
            if offset.is_constant:  # the Clip changes no value, but keeps two constant biases from being merged
                shifted = op.Clip(shifted, -2 * constants.MAX_SCORE, 2 * constants.MAX_SCORE)
            rounding_error = shifted - offset - scores
            scores = scores + rounding_error * op.Clip(op.Abs(offset), 0.0, 1.0)
            level = level - lowest
        maximum = op.ReduceMax(scores, [self._axis])
        margin = op.Abs(maximum) * -constants.RELATIVE_MARGIN + -constants.SCORE_MARGIN
        bound = (op.ReduceMin(scores, [self._axis]) - maximum) * (1 + constants.RELATIVE_MARGIN) + margin
        if term.is_binary:
            return scores + op.Clip(bound, term.scale, 0.0) * level
        # max(level * scale, bound), without an operator that has to align two very different quantization scales.
        return scores + op.Clip(op.Reciprocal(bound) * term.scale * level, 0.0, 1.0) * bound


def fill_below_row_minimum(op: Builder, scores: Tensor, masked: Tensor, axis: int, fill: float | None = None) -> Tensor:
    """Return `scores`, which are zero where `masked` is 1, with a value below the row's minimum in those elements.

    That value is no lower than `fill`.
    """
    floor = op.ReduceMin(scores, [axis]) * (1 + constants.RELATIVE_MARGIN) + -constants.SCORE_MARGIN
    return scores + (floor if fill is None else op.Clip(floor, fill, 0.0)) * masked


def _classify_terms(op: Builder, terms: tuple[MaskTerm, ...]) -> MaskClasses:
    infinite = [term for term in terms if term.is_infinite]
    finite = [term for term in terms if not term.is_infinite]
    absorbing = [term for term in finite if term.is_huge or term.is_opaque]
    if len({term.scale for term in absorbing}) > 1 or not all(term.resolution for term in absorbing):
        absorbing = []
    additive = [term for term in finite if not (absorbing and term.is_huge)]
    inner = [] if all(term.is_binary for term in absorbing) else [term for term in absorbing if term.is_inner]
    return MaskClasses(*(sum_terms(op, group) if group else None for group in (infinite, absorbing, additive, inner)))
