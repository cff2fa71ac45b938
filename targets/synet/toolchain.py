"""Writes the kernel's arguments for each chain: a JSON file, and a data file of float32 arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from patterns import Array, Tensor
from targets.quantization import Range
from targets.synet.chains import Chain, find_planned_chains
from targets.synet.stages import Stage
from targets.toolchain import ConfigRequest, FileContent, Toolchain

FORMAT_VERSION = 1
_DATA_SUFFIX = ".bin"
_FLOAT32, _NHWC, _NARROWED = 0, 1, 8  # in Simd's enumerations
_ALIGNMENT = 64


class _DataFile(bytearray):
    def append_array(self, array: Array | Sequence[float] | None) -> dict[str, Any] | None:
        """Append `array` as aligned float32, and return its offset and shape. None stands for a NULL pointer."""
        if array is None or not len(array):
            return None
        self.extend(bytes(-len(self) % _ALIGNMENT))
        location = {"offset": len(self), "shape": list(np.shape(array))}
        self.extend(np.asarray(array, "<f4").tobytes())
        return location


@dataclass(frozen=True, kw_only=True)
class SimdKernelConfig(Toolchain):
    """The arguments of `SimdSynetMergedConvolution8i` for each chain."""

    accepts_ranges = True

    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        data, chains = _DataFile(), find_planned_chains(request.model, request.plan)
        config = {
            "format_version": FORMAT_VERSION,
            "kernel": "SimdSynetMergedConvolution8i",
            "model": request.model_path.as_posix(),
            "data": f"{request.config_name}{_DATA_SUFFIX}",
            "chains": [_describe_chain(chain, request.ranges, data) for chain in chains],
        }
        return {_DATA_SUFFIX: bytes(data), "": json.dumps(config, indent=2) + "\n"}


def _describe_chain(chain: Chain, ranges: Mapping[str, Range], data: _DataFile) -> dict[str, Any]:
    source, _, output = chain.statistics_tensors
    is_calibrated = all(tensor.name in ranges for tensor in chain.quantized_tensors)
    statistics = (
        bound for tensor in chain.statistics_tensors for bound in ranges.get(tensor.name, np.zeros((2, tensor.dim(1))))
    )
    return {
        "kind": chain.kind,
        "input": source.name,
        "output": output.name,
        "batch": source.dim(0),
        "compatibility": _NARROWED,
        "convolutions": [_describe_convolution(stage, data) for stage in chain.stages],
        "stats_tensors": [tensor.name if tensor.name in ranges else None for tensor in chain.statistics_tensors],
        "stats": [data.append_array(bound) for bound in statistics] if is_calibrated else None,
        "buffer_bytes": {
            "src": source.nbytes,
            "dst": output.nbytes,
            "inner": [stage.output.nbytes // source.dim(0) for stage in chain.stages[:-1]],
            "weights": [stage.conv.inputs[1].size * (4 if stage.is_depthwise else 1) for stage in chain.stages],
        },
    }


def _describe_convolution(stage: Stage, data: _DataFile) -> dict[str, Any]:
    op, conv = stage.conv, stage.to_convolution()
    window = [*op.kernel_shape, *op.dilations, *op.strides, *op.pads]
    fields = "kernelY kernelX dilationY dilationX strideY strideX padY padX padH padW"
    return {
        "node": op.name,
        "parameters": {  # SimdConvolutionParameters, in its order
            **_describe_tensor("src", op.input),
            **_describe_tensor("dst", op.output),
            **dict(zip(fields.split(), window)),
            "group": op.group,
            "activation": int(conv.activation),
        },
        "weight": data.append_array(conv.weight),
        "bias": data.append_array(conv.bias),
        "params": data.append_array(conv.params),
    }


def _describe_tensor(prefix: str, tensor: Tensor) -> dict[str, int]:
    return {prefix + letter: size for letter, size in zip("CHWTF", (*tensor.shape[1:], _FLOAT32, _NHWC))}
