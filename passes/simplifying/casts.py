"""Removes Casts that preserve every value."""

import numpy as np
import onnx_ir as ir

from patterns import Builder, Op, Tensor, require, rule, var, x
from patterns.ops import Cast, CastLike


@rule(Cast(x).named("cast"))
def drop_cast(op: Builder, x: Tensor, cast: Op) -> Tensor:
    """Remove a Cast to the type that its input already has."""
    require(x.dtype == cast.to, "the type changes")
    return x


@rule(CastLike(x, var.example).named("cast"))
def resolve_cast_like(op: Builder, x: Tensor, example: Tensor, cast: Op) -> Tensor:
    """Replace a CastLike by a Cast once the target type is known."""
    return op.Cast(x, to=example.dtype, **cast.attrs)


@rule(Cast(Cast(x).named("first_cast").shared()).named("cast"))
def skip_lossless_cast(op: Builder, x: Tensor, first_cast: Op, cast: Op) -> Tensor:
    """Bypass a lossless Cast whose result is cast again."""
    intermediate = first_cast.output
    is_same_kind = (
        x.is_float == intermediate.is_float and x.dtype.numpy().isbuiltin == intermediate.dtype.numpy().isbuiltin == 1
    )
    is_wider = is_same_kind and np.can_cast(x.dtype.numpy(), intermediate.dtype.numpy())
    require(is_wider or x.dtype == ir.DataType.BOOL, "the first Cast is lossy")
    require(ir.DataType.STRING not in (intermediate.dtype, cast.to), "string formatting depends on the source type")
    return op.like(cast, x)
