from npufit import rule
from patterns import Builder, Tensor, x
from patterns.ops import Exp, Log


@rule(Log(Exp(x) + 1))
def fuse_softplus_by_hand(op: Builder, x: Tensor) -> Tensor:
    """Replace log(exp(x) + 1) by Softplus."""
    return op.Softplus(x)
