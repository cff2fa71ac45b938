"""Constructors for the constraints of an operator support table.

Each constraint has a description for the docs, and generates the rejection reason of a node that violates it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, TypeVar

import onnx_ir as ir

from patterns import MatchFailure, Op, Pattern, Tensor
from patterns.graph.views import get_qualified_op_type, is_constant
from patterns.matcher import can_match, get_dispatch_key, match_pattern

_Subject = TypeVar("_Subject")
_MAX_QUANTIZER_CHAIN_NODES = 8  # bounds the recursion depth, and the time on a long chain of Q/DQ nodes


@dataclass(frozen=True)
class ValueConstraint:
    """A condition on a number or a string. Every element of a tuple must satisfy it."""

    text: str
    predicate: Callable[[Any], bool]

    def is_satisfied_by(self, value: Any) -> bool:
        return all(map(self.predicate, value)) if isinstance(value, tuple) else self.predicate(value)


def one_of(*allowed: Any) -> ValueConstraint:
    return ValueConstraint(" or ".join(map(str, allowed)), allowed.__contains__)


def at_most(maximum: float) -> ValueConstraint:
    return ValueConstraint(f"at most {maximum}", lambda value: value <= maximum)


def at_least(minimum: float) -> ValueConstraint:
    return ValueConstraint(f"at least {minimum}", lambda value: value >= minimum)


def between(minimum: float, maximum: float) -> ValueConstraint:
    """Constrain a value to the closed interval from `minimum` to `maximum`."""
    return ValueConstraint(f"{minimum} to {maximum}", lambda value: minimum <= value <= maximum)


@dataclass(frozen=True)
class Constraint(Generic[_Subject]):
    """A condition on a node or a tensor. `text` describes it; `check` returns a rejection reason or None."""

    text: str
    check: Callable[[_Subject], str | None]

    def find_rejection_reason(self, subject: _Subject) -> str | None:
        """Return why `subject` violates the constraint, or None. An unknown shape or value is a violation."""
        try:
            return self.check(subject)
        except MatchFailure as failure:
            return str(failure)


def needs(text: str, predicate: Callable[[Op], object]) -> Constraint[Op]:
    """Require that `predicate` is true for the node. The rejection reason is "needs `text`"."""
    return Constraint(text, lambda op: None if predicate(op) else f"needs {text}")


def measure(name: str, get_value: Callable[[Op], Any], allowed: ValueConstraint) -> Constraint[Op]:
    """Constrain the quantity `name`, which `get_value` computes from the node. None satisfies the constraint."""

    def check(op: Op) -> str | None:
        value = get_value(op)
        return None if value is None or allowed.is_satisfied_by(value) else f"{name} is {value}, must be {allowed.text}"

    return Constraint(f"{name} {allowed.text}", check)


def attr(name: str, allowed: ValueConstraint) -> Constraint[Op]:
    """Constrain the attribute `name`, or the value of the input `name`, which must then be constant."""
    return measure(name, lambda op: getattr(op, name), allowed)


def input_rank(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("input rank", lambda op: op.input.rank, allowed)


def input_count(allowed: ValueConstraint) -> Constraint[Op]:
    return measure("number of inputs", lambda op: len(op.inputs), allowed)


def axis_from_end(allowed: ValueConstraint, name: str = "axis") -> Constraint[Op]:
    """Constrain the `axis` or `axes` parameter `name`, counted from the end: the last axis is -1."""

    def get_negative_axes(op: Op) -> Any:
        axes, rank = getattr(op, name), op.input.rank
        return tuple(axis - rank for axis in axes) if isinstance(axes, tuple) else axes - rank

    return measure(name, get_negative_axes, allowed)


last_axis = axis_from_end(one_of(-1))
one_axis = needs("a single axis", lambda op: op.axes and len(op.axes) == 1)
one_output = needs(
    "a single output", lambda op: not any(output.consumers or output.is_output for output in op.outputs[1:])
)


def is_weight(tensor: Tensor) -> bool:
    """Return whether `tensor` is a constant, or a constant passed through a DequantizeLinear or a Q/DQ pair."""
    return _is_weight(tensor.value, _MAX_QUANTIZER_CHAIN_NODES)


def _is_weight(value: ir.Value, remaining_depth: int) -> bool:
    if is_constant(value):
        return True
    producer = value.producer()
    if (
        producer is None
        or not remaining_depth
        or get_qualified_op_type(producer) not in ("DequantizeLinear", "QuantizeLinear")
    ):
        return False
    return all(source is None or _is_weight(source, remaining_depth - 1) for source in producer.inputs)


def _constrain_present_inputs(text: str, names: tuple[str, ...], predicate: Callable[[Tensor], bool]) -> Constraint[Op]:
    """Require that `predicate` is true for each of the inputs `names` that the node has."""

    def is_satisfied(op: Op) -> bool:
        return all(operand is None or predicate(operand) for operand in map(op.operand, names))

    return needs(f"{text} {', '.join(names)}", is_satisfied)


def constant(*names: str) -> Constraint[Op]:
    """Require that the inputs `names`, where present, are constant."""
    return _constrain_present_inputs("constant", names, is_weight)


def stored(*names: str) -> Constraint[Op]:
    """Like `constant`, for an importer without constant folding: a value computed from constants is rejected."""

    def is_stored(tensor: Tensor) -> bool:
        producer = tensor.producer
        return is_weight(tensor) and (not tensor.is_constant or producer is None or producer.type == "Constant")

    return _constrain_present_inputs("stored constant", names, is_stored)


def given(name: str) -> Constraint[Op]:
    """Require that the optional input `name` is present."""
    return needs(f"its optional input {name}", lambda op: op.operand(name))


def any_constant(*names: str) -> Constraint[Op]:
    """Require that at least one of the inputs `names` is constant."""

    def has_constant_input(op: Op) -> bool:
        return any(operand is not None and is_weight(operand) for operand in map(op.operand, names))

    return needs(f"constant {' or '.join(names)}", has_constant_input)


def follows(*op_types: str) -> Constraint[Op]:
    """Require that the producer of the first input has one of `op_types`."""
    return needs(
        f"to follow {' or '.join(op_types)}", lambda op: (producer := op.input.producer) and producer.type in op_types
    )


def never(pattern: Pattern, text: str) -> Constraint[Op]:
    """Reject the root node of `pattern`, a subgraph that the vendor's tool accepts but miscompiles."""
    can_be_root = cache(partial(can_match, pattern))

    def check(op: Op) -> str | None:
        is_match = can_be_root(get_dispatch_key(op.node)) and match_pattern(pattern, op.node)
        return f"is {text}" if is_match else None

    return Constraint(f"not {text}", check)


def when(text: str, condition: Callable[[Op], object], *constraints: Constraint[Op]) -> Constraint[Op]:
    """Apply `constraints` only to nodes for which `condition` is true. `text` names that case."""

    def check(op: Op) -> str | None:
        reasons = (constraint.find_rejection_reason(op) for constraint in constraints) if condition(op) else ()
        return next((f"{text}: {reason}" for reason in reasons if reason), None)

    return Constraint(f"{text}: {', '.join(constraint.text for constraint in constraints)}", check)


def either(*constraints: Constraint[Op]) -> Constraint[Op]:
    """Require that at least one of `constraints` is satisfied."""
    return needs(
        ", or ".join(constraint.text for constraint in constraints),
        lambda op: any(not option.find_rejection_reason(op) for option in constraints),
    )


def each_tensor(text: str, predicate: Callable[[Tensor], object]) -> Constraint[Tensor]:
    """Require that `predicate` is true for every variable input and output. It may read only the type and shape."""
    return Constraint(
        text, lambda tensor: None if predicate(tensor) else f"needs {text}, but {_describe_tensor(tensor)}"
    )


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.name} is {tensor.dtype.name.lower()}{list(tensor.dims)}"


static_shape = each_tensor("static, non-empty shapes", lambda tensor: tensor.size)


def rank(allowed: ValueConstraint) -> Constraint[Tensor]:
    return each_tensor(f"rank {allowed.text}", lambda tensor: allowed.is_satisfied_by(tensor.rank))


def element_type(*dtypes: ir.DataType) -> Constraint[Tensor]:
    return each_tensor(" or ".join(dtype.name.lower() for dtype in dtypes), lambda tensor: tensor.dtype in dtypes)
