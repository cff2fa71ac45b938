"""Separates the input of a Softmax into the scores and the mask terms that are added to them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from passes.quantization.masks import constants
from passes.shared.masks import (
    DATA_MOVEMENT_OPS,
    apply_data_movement,
    build_broadcastable_indicator,
    complement_indicator,
    convert_integers_to_float,
)
from patterns import Builder, Op, Tensor, require

_PRODUCT_OPS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


@dataclass(frozen=True)
class MaskTerm:
    """The term `level * scale`, where `scale` is negative. If it is infinite, level 0 stands for 0."""

    level: Tensor
    scale: float
    resolution: float = 1.0  # the smallest nonzero magnitude of `level`: 1 for integers, 0 if unknown
    is_binary: bool = True
    is_opaque: bool = False  # whether the term may have any magnitude, whatever `scale` is
    is_inner: bool = False  # whether it is added to the scores before another term is

    @property
    def is_infinite(self) -> bool:
        return self.scale == -math.inf

    @property
    def is_huge(self) -> bool:
        """Whether level 1 absorbs any score."""
        return self.scale <= constants.MAX_ABSORBING_VALUE


@dataclass(frozen=True)
class MaskedScores:
    """The sum of `scores`, where None is zero, and `terms`. It broadcasts to the tensor that it stands for."""

    scores: Tensor | None
    terms: tuple[MaskTerm, ...] = ()

    def __add__(self, other: "MaskedScores") -> "MaskedScores":
        scores = self.scores + other.scores if self.scores and other.scores else self.scores or other.scores
        terms = (
            replace(term, is_inner=True) if later.terms and side.scores and not side.scores.is_constant else term
            for side, later in ((self, other), (other, self))
            for term in side.terms
        )
        return MaskedScores(scores, tuple(terms))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "MaskedScores":
        """Return the result of applying `function` to the scores and to each level."""
        terms = tuple(replace(term, level=function(term.level)) for term in self.terms)
        return MaskedScores(self.scores and function(self.scores), terms)


def sum_terms(op: Builder, terms: list[MaskTerm]) -> MaskTerm:
    """Return one term for `terms`, which are all finite or all infinite."""
    if len(terms) == 1:
        return terms[0]
    if terms[0].is_infinite:
        return MaskTerm(op.Clip(reduce(op.Add, (term.level for term in terms)), 0.0, 1.0), -math.inf)
    is_opaque = any(term.is_opaque for term in terms)
    scale = constants.OPAQUE_SCALE if is_opaque else min(term.scale for term in terms)
    level = reduce(op.Add, (term.level if term.scale == scale else term.level * (term.scale / scale) for term in terms))
    resolution = min(term.resolution * (term.scale == scale) for term in terms)
    return MaskTerm(level, scale, resolution, is_binary=False, is_opaque=is_opaque)


def get_scalar(x: Tensor) -> float | None:
    """Return the value of a constant whose elements are all equal, or None for any other tensor."""
    return float(x.array.flat[0]) if x.is_constant and x.size and (x.array == x.array.flat[0]).all() else None


def clamp_infinite_scores(op: Builder, scores: Tensor) -> Tensor:
    """Return `scores` with infinities replaced by `MAX_SCORE`, so that a product with zero is zero."""
    return op.Clip(scores, -constants.MAX_SCORE, constants.MAX_SCORE) if scores.value_range.may_be_infinite else scores


def _iterate_ancestors(x: Tensor) -> Iterator[Tensor]:
    """Yield `x` and its nearest float ancestors, without passing a matrix product or a convolution."""
    queue = [x]
    for tensor, _ in zip(queue, range(constants.MAX_ANALYZED_NODES)):
        yield tensor
        if (producer := tensor.producer) and producer.type not in _PRODUCT_OPS:
            queue += [operand for operand in producer.inputs if operand.is_float and operand not in queue]


def depends_on_product(x: Tensor) -> bool:
    """Return whether a matrix product or a convolution is among the nearest producers of `x`, as it is for scores."""
    return any(tensor.producer and tensor.producer.type in _PRODUCT_OPS for tensor in _iterate_ancestors(x))


def _is_moved_graph_input(x: Tensor) -> bool:
    while producer := x.match_producer("Cast", *DATA_MOVEMENT_OPS):
        x = producer.input
    return x.value.is_graph_input()


class MaskAnalysis:
    """Decomposes `logits` and its operands. The nodes that it adds to `op` are dropped unless a rule uses them."""

    def __init__(self, op: Builder, logits: Tensor) -> None:
        self._op, self._logits = op, logits
        self._remaining_nodes = constants.MAX_ANALYZED_NODES

    def decompose(self, x: Tensor) -> MaskedScores:
        """Return `x` as scores and mask terms. A tensor without a mask is returned unchanged."""
        self._remaining_nodes -= 1
        if x.dtype != ir.DataType.FLOAT or self._remaining_nodes < 0:
            return MaskedScores(x)
        if x.is_constant:
            return self._decompose_constant(x)
        producer = x.producer
        result = self._decompose_node(producer) if producer and not producer.is_frozen else None
        return result if result and result.terms else MaskedScores(x)

    def decompose_addend(self, x: Tensor) -> MaskedScores:
        """Return `decompose(x)`, or one opaque term if the addend `x` is a mask of unknown structure."""
        result = self.decompose(x)
        if result.terms or x.is_constant or not self._is_opaque_mask(x):
            return result
        level = self._op.Clip(x * (1 / constants.OPAQUE_SCALE), -constants.MAX_OPAQUE_LEVEL, constants.MAX_OPAQUE_LEVEL)
        return MaskedScores(None, (MaskTerm(level, constants.OPAQUE_SCALE, 0.0, is_binary=False, is_opaque=True),))

    def _can_be_mask(self, x: Tensor) -> bool:
        """Return whether the float tensor `x` can be told apart from the scores."""
        return not depends_on_product(x) and (x.size < self._logits.size or depends_on_product(self._logits))

    def _is_opaque_mask(self, x: Tensor) -> bool:
        constant_arrays = (tensor.array for tensor in _iterate_ancestors(x) if tensor.is_constant)
        return self._can_be_mask(x) and (
            _is_moved_graph_input(x) or any((array <= constants.MAX_MASK_VALUE).any() for array in constant_arrays)
        )

    def _decompose_constant(self, x: Tensor) -> MaskedScores:
        is_masked = x.array <= constants.MAX_MASK_VALUE
        is_infinite, is_huge = x.array == -np.inf, x.array <= constants.MAX_ABSORBING_VALUE
        terms = []
        for selected in (is_infinite, is_huge & ~is_infinite, is_masked & ~is_huge):
            if selected.any():
                scale = float(x.array[selected].min())
                is_binary = bool((x.array[selected] == scale).all())
                level = selected if is_binary else np.where(selected, x.array, 0) / scale
                terms.append(MaskTerm(self._op.constant(level, x.dtype), scale, float(is_binary), is_binary))
        bias = np.where(is_masked, 0, x.array)
        return MaskedScores((self._op.constant(bias) if terms else x) if bias.any() else None, tuple(terms))

    def _decompose_node(self, node: Op) -> MaskedScores | None:
        match node.type:
            case "Add" | "Sum":
                return reduce(MaskedScores.__add__, map(self.decompose_addend, node.inputs))
            case "Sub":
                return self.decompose(node.input) + self._decompose_scaled(node.inputs[1], -1.0)
            case "Neg":
                return self._decompose_scaled(node.input, -1.0)
            case "Mul" | "Div":
                return self._decompose_product(node)
            case "Where":
                return self._decompose_where(*node.inputs)
            case "Max" | "Clip":
                return self._decompose_lower_bound(node)
            case "Log":
                return self._decompose_logarithm(node.input)
        if node.type in DATA_MOVEMENT_OPS and (source := self.decompose(node.input)).terms:
            return source.map_tensors(lambda tensor: apply_data_movement(self._op, node, tensor))
        return None

    def _decompose_product(self, node: Op) -> MaskedScores | None:
        x, other = node.inputs if node.type == "Div" else sorted(node.inputs, key=lambda operand: operand.is_constant)
        if factor := get_scalar(other):
            return self._decompose_scaled(x, 1 / factor if node.type == "Div" else factor)
        return None

    def _decompose_scaled(self, x: Tensor, factor: float) -> MaskedScores:
        """Return the decomposition of `x * factor`."""
        if x.is_constant:
            return self.decompose(x * factor)
        if factor > 0 and (source := self.decompose(x)).terms:
            terms = tuple(replace(term, scale=term.scale * factor) for term in source.terms)
            return MaskedScores(source.scores and source.scores * factor, terms)
        if -math.inf < -abs(factor) <= constants.MAX_MASK_VALUE:
            integers = convert_integers_to_float(self._op, x)
            if integers or self._can_be_mask(x):
                level = (integers or x) * -1 if factor > 0 else integers or x
                resolution = 1.0 if integers else constants.UNIT_ROUNDOFF * _is_offset_by_one(x)
                return MaskedScores(None, (MaskTerm(level, -abs(factor), resolution, is_binary=False),))
        if factor < 0 and (product := x.match_producer("Mul")):  # the subtraction of a positive mask
            operand, other = sorted(product.inputs, key=lambda operand: operand.is_constant)
            if inner_factor := get_scalar(other):
                return self._decompose_scaled(operand, factor * inner_factor)
        return MaskedScores(x * factor)

    def _decompose_where(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> MaskedScores | None:
        branches = [self.decompose(if_true), self.decompose(if_false)]
        if not any(branch.terms for branch in branches):
            return None
        if (cast := condition.match_producer("Cast")) and cast.input == if_false:
            branches[1] = MaskedScores(None)  # selected only where it is zero
        selected = build_broadcastable_indicator(self._op, condition)
        result = MaskedScores(None)
        for branch, other, weight in zip(branches, branches[::-1], (selected, complement_indicator(selected))):
            # A huge fill value absorbs the scores, so they need not be zeroed where it is selected.
            is_absorbed = any(term.is_huge and get_scalar(term.level) == 1 for term in other.terms)
            if scores := branch.scores:
                require(not scores.value_range.may_be_nan, f"{scores.name} may be NaN where it is not selected")
                scores = scores if is_absorbed else clamp_infinite_scores(self._op, scores) * weight
            terms = (replace(t, level=weight if get_scalar(t.level) == 1 else t.level * weight) for t in branch.terms)
            result += MaskedScores(scores, tuple(terms))
        return result

    def _decompose_lower_bound(self, node: Op) -> MaskedScores | None:
        """Return the decomposition of `max(x, lowest float32)`, which keeps a sum of two masks finite."""
        x, *bounds = sorted(node.inputs, key=lambda operand: operand.is_constant)
        limits = [-constants.FLOAT_MAX, constants.FLOAT_MAX] if node.type == "Clip" else [-constants.FLOAT_MAX]
        if not bounds or list(map(get_scalar, bounds)) != limits[: len(bounds)]:
            return None
        source = self.decompose(x)
        terms = [replace(term, scale=max(term.scale, -constants.FLOAT_MAX)) for term in source.terms]
        if not terms:
            return None
        total = sum_terms(self._op, terms)
        max_level = min(constants.FLOAT_MAX / -total.scale, constants.FLOAT_MAX)
        level = total.level if total.is_binary else self._op.Clip(total.level, -constants.FLOAT_MAX, max_level)
        return MaskedScores(source.scores, (replace(total, level=level),))

    def _decompose_logarithm(self, x: Tensor) -> MaskedScores | None:
        """Return the decomposition of `log(x)` for an integer mask `x`."""
        if (integers := convert_integers_to_float(self._op, x)) is None:
            return None
        is_zero = complement_indicator(self._op.Clip(integers, 0.0, 1.0))
        return MaskedScores(self._op.Log(self._op.Clip(integers, 1.0)), (MaskTerm(is_zero, -math.inf),))


def _is_offset_by_one(x: Tensor) -> bool:
    """Return whether `x` is a sum or difference with 1, which is zero or at least `UNIT_ROUNDOFF` in magnitude."""
    while movement := x.match_producer(*DATA_MOVEMENT_OPS):
        x = movement.input
    producer = x.match_producer("Add", "Sub")
    return producer is not None and any(get_scalar(operand) in (1, -1) for operand in producer.inputs)
