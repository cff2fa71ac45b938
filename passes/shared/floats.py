"""Preconditions and casts that depend on the bit width of a float type."""

import onnx_ir as ir

from patterns import Builder, Tensor, require


def require_single_precision(x: Tensor) -> None:
    """Fail to match unless `x` is a float tensor of at most 32 bits.

    Fused operators store their parameters in float32, and ONNX Runtime implements few of them for float64.
    """
    require(x.is_float and x.dtype.bitwidth <= 32, "needs floats of at most 32 bits")


def promote_to_float32(op: Builder, x: Tensor) -> Tensor:
    """Return the float tensor `x` in at least 32 bits, because squares and long sums overflow 16 bits."""
    require(x.is_float, "needs floats")
    return op.cast(x, ir.DataType.FLOAT) if x.dtype.bitwidth < 32 else x
