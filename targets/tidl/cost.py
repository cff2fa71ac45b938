"""The cost model of the C7x and its matrix unit. TI publishes none, so this one only ranks alternatives."""

import math
from dataclasses import dataclass

from patterns import Op
from patterns.semantics.schemas import RESHAPES
from targets.cost import CostModel, count_moved_elements, count_multiply_adds
from targets.limits import is_weight
from targets.tidl.shapes import CHANNEL, get_6d_shape

_DEPTHWISE_SLOWDOWN = 16  # one filter at a time leaves most of the matrix unit idle


@dataclass(frozen=True)
class TidlCost(CostModel):
    """A roofline that includes the implicit layers and slow operators named in TI's importer and manuals."""

    mma_width: int = 64
    layer_us: float = 5.0
    basis: str = "a roofline ranked by TI's performance advice, not fitted to measurements"

    def compute_latency(self, op: Op) -> float:
        if op.type in RESHAPES:
            return self.layer_us / 5
        pass_latency = self.layer_us + count_moved_elements(op) / self.bytes_per_us
        return _estimate_memory_passes(op) * pass_latency + self._count_issued_multiply_adds(op) / self.macs_per_us

    def _count_issued_multiply_adds(self, op: Op) -> float:
        """Return the multiply-adds of `op`, including a penalty for idle lanes of the matrix unit."""
        multiply_adds = count_multiply_adds(op)
        if op.type != "Conv":
            return multiply_adds
        channels, *kernel = op.inputs[1].shape[1:]
        if channels == 1 and op.group > 1:
            return multiply_adds * _DEPTHWISE_SLOWDOWN
        depth = channels * math.prod(kernel)
        # Idle lanes count half, so that of two alternatives that fill the same blocks the smaller costs less.
        return (multiply_adds + op.output.size * math.ceil(depth / self.mma_width) * self.mma_width) / 2


def _estimate_memory_passes(op: Op) -> float:
    """Return the number of passes that `op` makes over its data."""
    match op.type:
        case "Sub" | "Div" if not any(map(is_weight, op.inputs)):
            return 2  # a negation or a reciprocal comes first
        case "ReduceMean" | "ReduceSum" | "Expand" | "ConvTranspose" | "LayerNormalization" | "InstanceNormalization":
            return 2
        case "Softmax":
            return 4 if get_6d_shape(op.input)[CHANNEL] > 1024 else 2
        case "Resize":
            return max(1, math.ceil(math.log(op.output.shape[-1] / op.input.shape[-1], 4)))  # steps of 4 and 2
        case "Transpose":
            return 1 if op.perm[-1] == op.input.rank - 1 else 2
        case "DepthToSpace":
            producer = op.input.producer
            return 1 if producer and producer.type == "Conv" and producer.kernel_shape == (1, 1) else 3
        case "Gather" | "ScatterElements" | "ScatterND" | "GridSample":
            return 3
    return 1
