"""NumPy implementations of ONNX operators, so that one formula gives constants for static sizes and nodes otherwise."""

from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from patterns import Builder, Tensor

Operand: TypeAlias = Any  # a NumPy array, or a tensor of the graph
Backend: TypeAlias = Builder | SimpleNamespace

NUMPY = SimpleNamespace(
    Abs=np.abs,
    Cast=lambda data, to: data.astype(to.numpy()),
    Ceil=np.ceil,
    Concat=lambda *parts, axis: np.concatenate(parts, axis),
    CumSum=np.cumsum,
    Equal=np.equal,
    Floor=np.floor,
    Gather=np.take,
    Less=np.less,
    Max=np.maximum,
    Min=np.minimum,
    Range=lambda start, end, step: np.arange(start, end, step, dtype=end.dtype),
    ReduceMax=lambda data, keepdims: np.max(data, keepdims=keepdims),
    Sign=np.sign,
    Unsqueeze=np.expand_dims,
    Where=np.where,
)


def select_backend(op: Builder, *tensors: Tensor) -> tuple[Backend, list[Operand]]:
    """Return `NUMPY` and the arrays of `tensors` if all are constant, and otherwise `op` and `tensors`."""
    if all(tensor.is_constant for tensor in tensors):
        return NUMPY, [tensor.array for tensor in tensors]
    return op, list(tensors)
