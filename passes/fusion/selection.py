"""Fuses masked assignments into Where, and a Where that compares its own branches into one operator."""

import onnx_ir as ir

from passes.shared.elementwise import ELEMENTWISE, get_data_operands
from passes.shared.shapes import can_broadcast_to
from patterns import NOT_NAN, Builder, MatchFailure, Op, Tensor, any_of, require, rule, var, x, y
from patterns.ops import ArgMax, NonZero, ScatterND, Transpose, Where

_MAX_UPDATE_DEPTH = 16  # of the elementwise nodes between the selected elements and their assignment
_ORDERING = any_of("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _get_indexed_mask(indices: Tensor) -> Tensor | None:
    """Return `mask` if `indices` is `Transpose(NonZero(mask))`, otherwise None."""
    transpose = indices.match_producer("Transpose")
    non_zero = transpose.input.match_producer("NonZero") if transpose and transpose.perm == (1, 0) else None
    return non_zero.input if non_zero else None


def _is_selected_count(count: Tensor, mask: Tensor) -> bool:
    """Return whether `count` holds only the number of true elements of `mask`, read from the shape of its indices."""
    while reshape := count.match_producer("Reshape", "Unsqueeze"):
        count = reshape.input
    gather = count.match_producer("Gather")
    shape = gather.input.match_producer("Shape") if gather and gather.indices in (0, (0,)) else None
    return shape is not None and not shape.start and _get_indexed_mask(shape.input) == mask


def _is_no_op_on_selection(node: Op, mask: Tensor) -> bool:
    """Return whether `node` flattens a vector, or slices it to the number of true elements of `mask`."""
    if node.type == "Reshape":
        return node.input.rank == node.output.rank == 1
    return (
        node.type == "Slice"
        and (node.starts, node.axes or (0,), node.steps or (1,)) == ((0,), (0,), (1,))
        and _is_selected_count(node.inputs[2], mask)
    )


def _build_unmasked_updates(op: Builder, updates: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor of `shape` whose elements at `mask` are `updates`, by applying their function everywhere."""
    row_rank, built = len(shape) - mask.rank, dict[Tensor, Tensor]()

    def build_operand(tensor: Tensor, depth: int) -> Tensor:
        if tensor not in built:
            built[tensor] = build_producer(tensor, depth)
        return built[tensor]

    def build_producer(tensor: Tensor, depth: int) -> Tensor:
        if tensor.is_static and (tensor.rank <= row_rank or (tensor.rank == row_rank + 1 and tensor.dim(0) == 1)):
            return tensor  # it is the same for every selected row
        producer = tensor.match_producer("GatherND", "Reshape", "Slice", *ELEMENTWISE)
        if producer is None or depth > _MAX_UPDATE_DEPTH or not tensor.is_float:
            raise MatchFailure("the updates are not an elementwise float function of the selected elements")
        if producer.type == "GatherND":
            is_same_selection = _get_indexed_mask(producer.inputs[1]) == mask and producer.input.shape == shape
            require(is_same_selection and not producer.batch_dims, "the updates are selected by another mask")
            return producer.input
        if producer.type in ELEMENTWISE:
            return op.like(producer, *(build_operand(operand, depth + 1) for operand in get_data_operands(producer)))
        require(_is_no_op_on_selection(producer, mask), f"the {producer.type} may move the selected elements")
        return build_operand(producer.input, depth + 1)

    return build_operand(updates, 0)


@rule(ScatterND(x, Transpose(NonZero(var.mask).shared(), perm=(1, 0)).shared(), var.updates, reduction="none"))
def fuse_masked_assignment(op: Builder, x: Tensor, mask: Tensor, updates: Tensor) -> Tensor:
    """Replace `x[mask] = f(y[mask])`, for an elementwise `f`, by `Where(mask, f(y), x)`, which has static shapes."""
    require(mask.rank and mask.shape == x.shape[: mask.rank], "the mask does not cover the leading axes")
    condition = op.reshape(op.cast(mask, ir.DataType.BOOL), mask.shape + (1,) * (x.rank - mask.rank))
    return op.Where(condition, _build_unmasked_updates(op, updates, mask, x.shape), x)


def _is_same_value(first: Tensor, second: Tensor) -> bool:
    """Return whether `first` and `second` are one tensor, or constants that are filled with the same number."""
    if not (first.is_constant and second.is_constant):
        return first == second
    return bool(first.size and second.size) and all((t.array == first.array.flat[0]).all() for t in (first, second))


def _order_operands(comparison: Op) -> tuple[Tensor, Tensor]:
    """Return the operands of `comparison`, first the one that is larger if it holds."""
    left, right = comparison.inputs
    return (left, right) if comparison.type.startswith("Greater") else (right, left)


_selection = Where(_ORDERING(x, y).named("comparison").shared(), var.if_true, var.if_false).named("where")


@rule(_selection, requires={"x": NOT_NAN, "y": NOT_NAN})
def fuse_selected_extremum(op: Builder, comparison: Op, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Replace `Where(a > b, a, b)` by Max, and `Where(a > b, b, a)` by Min."""
    require(if_true.dtype == ir.DataType.FLOAT, "needs float32")
    larger, smaller = _order_operands(comparison)
    first, second = sorted((if_true, if_false), key=lambda branch: branch.is_constant)
    if _is_same_value(if_true, larger) and _is_same_value(if_false, smaller):
        is_rectifier = second.is_constant and not second.array.any() and can_broadcast_to(second.shape, first)
        return op.Relu(first) if is_rectifier else op.Max(first, second)
    require(_is_same_value(if_true, smaller) and _is_same_value(if_false, larger), "the branches are not compared")
    return op.Min(first, second)


@rule(_selection)
def fuse_selected_leaky_relu(op: Builder, comparison: Op, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Replace `Where(x > 0, x, x * slope)` by LeakyRelu."""
    larger, smaller = _order_operands(comparison)
    zero, data, positive, negative = (
        (smaller, larger, if_true, if_false) if smaller.is_constant else (larger, smaller, if_false, if_true)
    )
    require(not zero.array.any() and positive == data, "the positive branch is not the tensor that is compared with 0")
    product = negative.match_producer("Mul")
    slopes = [factor for factor in product.inputs if factor != data] if product and data in product.inputs else []
    require(slopes and slopes[0].size == 1, "the negative branch is not a product with a scalar")
    require(data.dtype == ir.DataType.FLOAT, "needs float32")
    return op.LeakyRelu(data, alpha=slopes[0].array.item())


_softmax = any_of("Softmax", "LogSoftmax")(x).named("softmax").shared()


@rule(ArgMax(_softmax | Transpose(_softmax).named("transpose").shared()).named("search"))
def remove_softmax_before_argmax(op: Builder, x: Tensor, softmax: Op, transpose: Op | None, search: Op) -> Tensor:
    """Apply ArgMax to the logits of a Softmax along the same axis, which preserves their order."""
    require(softmax.axis == (transpose.perm[search.axis] if transpose else search.axis), "the axes differ")
    require(x.value_range.is_finite, f"{x.name} may not be finite")
    return op.like(search, op.like(transpose, x) if transpose else x)
