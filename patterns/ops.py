"""A pattern constructor for every ONNX operator: `from patterns.ops import Conv, Relu`."""

from collections.abc import Callable

from patterns.expression import Call, any_of
from patterns.semantics.schemas import get_signature


def __getattr__(op_type: str) -> Callable[..., Call]:
    get_signature(op_type)
    return any_of(op_type)
