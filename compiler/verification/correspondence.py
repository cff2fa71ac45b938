"""Selects the compiled tensors to compare, and derives their expected values from the source's tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from patterns import Tensor
from patterns.graph.tensor_mapping import TensorMapping, get_tensor_mappings
from patterns.semantics.schemas import RANDOM

MAX_COMPARED_BYTES = 1 << 30  # of the intermediate tensors of one run
_DYNAMIC_TENSOR_BYTES = 1 << 20  # the assumed size of a tensor without a static shape


@dataclass(frozen=True)
class Correspondence:
    """A compiled tensor, and the `mappings` that compute it, in order, from the source tensor `source_name`."""

    value: ir.Value
    source_name: str
    mappings: tuple[TensorMapping, ...] = ()

    @property
    def is_random(self) -> bool:
        producer = self.value.producer()
        return producer is not None and producer.op_type in RANDOM

    @property
    def has_padding(self) -> bool:
        return any(mapping.index_map and mapping.index_map.is_mapped is not None for mapping in self.mappings)

    @property
    def byte_count(self) -> int:
        tensor = Tensor(self.value)
        return tensor.nbytes if tensor.is_static else _DYNAMIC_TENSOR_BYTES

    def compute_expected(self, source_values: Mapping[str, Any], padding_values: Any = 0) -> Any:
        """Return the values that the compiled tensor must have. Padding positions take `padding_values`."""
        expected = source_values[self.source_name]
        if not self.mappings:
            return expected
        with np.errstate(all="ignore"):
            for mapping in self.mappings:
                expected = mapping.apply(expected)
            if np.ma.isMaskedArray(expected):
                expected = np.where(expected.mask, padding_values, expected.data)
            return np.asarray(expected, Tensor(self.value).dtype.numpy())


def find_intermediate_correspondences(source: ir.Model, compiled: ir.Model) -> dict[str, Correspondence]:
    """Return, by name, the node outputs of `compiled` that have a source tensor, subsampled to fit in memory."""
    source_names = {value.name for node in source.graph for value in node.outputs if value.name}
    recorded = get_tensor_mappings(compiled)
    found = []
    for value in (value for node in compiled.graph for value in node.outputs):
        name, mappings = value.name or "", list[TensorMapping]()
        while name not in source_names and name in recorded and len(mappings) < len(recorded):
            mappings.insert(0, recorded[name])
            name = recorded[name].source
        if name in source_names and isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1:
            found.append(Correspondence(value, name, tuple(mappings)))
    stride = math.ceil(sum(entry.byte_count for entry in found) / MAX_COMPARED_BYTES) or 1
    return {entry.value.name or "": entry for i, entry in enumerate(found) if i % stride == 0 or entry.is_random}
