"""Patterns and accessors for ONNX Runtime's own operators, which have no schema in the onnx package."""

from patterns import MatchFailure, Op, Tensor, any_of, require
from patterns.expression import Call

RUNTIME_DOMAIN = "com.microsoft"


def match_runtime_op(*op_types: str) -> Call:
    """Return a pattern for these operators of ONNX Runtime's domain, which captures the match as `node`."""
    return any_of(*(f"{RUNTIME_DOMAIN}.{op_type}" for op_type in op_types))(...).named("node")


def find_operand(node: Op, index: int) -> Tensor | None:
    """Return input `index` of `node`, or None if it is absent."""
    slots = node.slots
    return slots[index] if index < len(slots) else None


def get_operand(node: Op, index: int) -> Tensor:
    """Return input `index` of `node`. Fail to match if it is absent."""
    if (operand := find_operand(node, index)) is None:
        raise MatchFailure(f"input {index} of {node} is absent")
    return operand


def add_optional(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term


def require_known_parameters(node: Op, input_count: int, *attributes: str) -> None:
    """Fail to match if `node` uses an input from index `input_count` on, or a nonzero attribute not in `attributes`.

    ONNX Runtime extends its operators without changing their version.
    """
    require(not any(node.slots[input_count:]), f"it has more than {input_count} inputs")
    for name, value in node.attrs.items():
        require(name in attributes or not value, f"{name} is {value}")
