"""Simd's INT8 merged convolution, and Synet, the framework that calls it."""

from targets.synet.kernel import Activation, Convolution, Quantizer, merged_convolution
from targets.synet.table import SYNET
from targets.target import Family

FAMILIES = [Family("synet", "Synet and Simd's INT8 merged convolution, on a CPU", lambda *_: SYNET, aliases=["simd"])]

__all__ = ["FAMILIES", "Activation", "Convolution", "Quantizer", "merged_convolution"]
