"""Layout handlers by operator type.

A handler returns one view per output, or raises `MatchFailure` to have the node copied.
"""

from collections.abc import Callable

from passes.layout.operators import elementwise, matmul, movement, reductions
from passes.layout.rewriter import RegionRewriter
from passes.layout.view import View
from patterns import Op
from patterns.semantics.schemas import BROADCASTING, POINTWISE, REDUCTIONS, RESHAPES

HANDLERS: dict[str, Callable[[RegionRewriter, Op], View | list[View]]] = {
    **dict.fromkeys(RESHAPES, movement.rewrite_reshape),
    "Transpose": movement.rewrite_transpose,
    "Slice": movement.rewrite_slice,
    "Split": movement.rewrite_split,
    "Gather": movement.rewrite_gather,
    "Expand": movement.rewrite_expand,
    "Tile": movement.rewrite_tile,
    "Concat": movement.rewrite_concat,
    "Pad": movement.rewrite_pad,
    **dict.fromkeys(POINTWISE | BROADCASTING, elementwise.rewrite_elementwise),
    **dict.fromkeys(REDUCTIONS, reductions.rewrite_reduction),
    "BatchNormalization": elementwise.rewrite_batch_norm,
    "LayerNormalization": reductions.rewrite_layer_norm,
    "InstanceNormalization": reductions.rewrite_instance_norm,
    "GroupNormalization": reductions.rewrite_instance_norm,
    "RMSNormalization": reductions.rewrite_layer_norm,
    "Softmax": reductions.rewrite_softmax,
    "Conv": matmul.rewrite_conv,
    "Gemm": matmul.rewrite_gemm,
    "MatMul": matmul.rewrite_matmul,
}
