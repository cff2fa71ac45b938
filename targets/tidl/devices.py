"""The five TIDL devices, and the constraints that each adds to an SDK's operator table."""

from collections.abc import Sequence
from dataclasses import dataclass

from targets.limits import is_weight, needs, when
from targets.tidl import miscompilations, windows
from targets.tidl.sdks import SDKS, restrict_table
from targets.tidl.table import OperatorTable


@dataclass(frozen=True)
class Device:
    aliases: Sequence[str]
    sdks: Sequence[str] = tuple(SDKS)
    has_small_mma: bool = False  # the matrix unit
    is_symmetric_only: bool = False


_SDKS_BEFORE_11 = ["10.1", "10.1.3", "10.0", "9.2", "9.2.6"]
DEVICES = {
    "am68a": Device(["j721s2", "tda4vl", "tda4al"]),
    "am62a": Device([], ["11.1", *_SDKS_BEFORE_11], has_small_mma=True),
    "am67a": Device(["j722s", "tda4aen"], ["11.1", "11.0", *_SDKS_BEFORE_11], has_small_mma=True),
    "am68pa": Device(["j721e", "tda4vm"], is_symmetric_only=True),
    "am69a": Device(["j784s4", "tda4vh", "tda4ah", "tda4vp", "tda4ap"]),
}

_SMALL_MMA_CONV = [
    needs("a kernel other than 3x3 at stride 3", lambda op: not op.kernel_shape == op.strides == (3, 3)),
    needs("left and right pads within the input's width", lambda op: max(op.pads[1::2]) <= op.input.shape[-1]),
    windows.constrain_depthwise_side_pads(32),
]
# Signedness is known only in a pre-quantized model. In a float model TIDL selects it.
_SAME_SIGNEDNESS = needs(
    "inputs both signed or both unsigned", lambda op: len(set(miscompilations.get_unsigned_flags(op))) == 1
)
_SIGNED_VARIABLES = when(
    "of two variables",
    lambda op: not any(map(is_weight, op.inputs)),
    needs("signed inputs", lambda op: not any(miscompilations.get_unsigned_flags(op))),
)


def get_operator_table(device: Device, sdk: str) -> OperatorTable:
    """Return the operator table of `sdk`, restricted to what `device` supports."""
    ops = SDKS[sdk].ops
    if device.has_small_mma:
        return restrict_table(ops, without="DepthToSpace" if sdk in _SDKS_BEFORE_11 else "", Conv=_SMALL_MMA_CONV)
    if device.is_symmetric_only and sdk.startswith("9.2"):
        return restrict_table(ops, MatMul=[_SAME_SIGNEDNESS, _SIGNED_VARIABLES])
    if device.is_symmetric_only and sdk == "10.0":
        return restrict_table(ops, MatMul=[_SAME_SIGNEDNESS])
    return ops
