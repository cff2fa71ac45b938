"""Seeded model inputs: nominal values, and edge cases within each input's domain."""

from __future__ import annotations  # so that numpy.random is imported only when it is used

import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.verification.domains import InputDomain, infer_input_domains
from compiler.verification.memory import require_memory
from patterns import Array
from patterns.semantics.runtime import NotRunnable

# Candidate sizes for a symbolic first dimension and for the other ones. Many models run only at some sizes.
_SYMBOLIC_SIZES = [(2, 7), (1, 32), (1, 64), (1, 224), (1, 3), (1, 1)]
_BYTE_RANGES = {"uint8": (0, 256), "int8": (-128, 128)}


class Distribution(Enum):
    """How input values are drawn. The value is the phrase that a mismatch message uses."""

    NOMINAL = "random inputs"
    UNIT_INTERVAL = "inputs in [0, 1)"
    LARGE = "large inputs with runs of zeros"
    ZEROS = "zero inputs"
    SMALL_INTEGERS = "small integer inputs"
    VERY_LARGE = "very large inputs"
    SMALL = "small inputs"


_STANDARD_DEVIATIONS = {Distribution.LARGE: 50, Distribution.VERY_LARGE: 1e4, Distribution.SMALL: 0.03}


def generate_feeds(model: ir.Model, seed: int = 0, source: ir.Model | None = None) -> Iterator[dict[str, Any]]:
    """Yield nominal inputs: one set for a static model, and one for each candidate size for a dynamic one.

    The input domains are inferred from `source`, which defaults to `model`.
    """
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    is_static = all(value.shape is not None and value.shape.is_static() for value in inputs)
    domains = infer_input_domains(source or model, model)
    generator = np.random.default_rng(seed)
    for batch_size, other_size in _SYMBOLIC_SIZES[:1] if is_static else _SYMBOLIC_SIZES:
        named_sizes: dict[str | None, int] = {}
        types = {}
        for value in inputs:
            if not isinstance(value.type, ir.TensorType) or value.shape is None:
                raise NotRunnable(f"cannot generate input {value.name}: it is not a tensor of known rank")
            shape = []
            for axis, dim in enumerate(value.shape):
                size = other_size if axis else batch_size
                shape.append(
                    dim if isinstance(dim, int) else named_sizes.setdefault(dim.value, size) if dim.value else size
                )
            types[value.name or ""] = value.type.dtype.numpy(), tuple(shape)
        require_memory(sum(math.prod(shape) * dtype.itemsize for dtype, shape in types.values()))
        yield {
            name: _draw_array(generator, dtype, shape, domains.get(name, InputDomain()), Distribution.NOMINAL)
            for name, (dtype, shape) in types.items()
        }


def redraw_feeds(
    template: Mapping[str, Array], domains: Mapping[str, InputDomain], distribution: Distribution
) -> dict[str, Any]:
    """Return inputs with the shapes and types of `template`, drawn from `distribution`."""
    generator = np.random.default_rng(list(Distribution).index(distribution))
    return {
        name: _draw_array(generator, array.dtype, array.shape, domains.get(name, InputDomain()), distribution)
        for name, array in template.items()
    }


def _draw_array(
    generator: np.random.Generator,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    domain: InputDomain,
    distribution: Distribution,
) -> Array:
    if dtype.kind in "OSU":
        return np.full(shape, "1", object)
    size = math.prod(shape)
    if domain.kind == "mask":
        return _draw_mask(generator, shape, distribution).astype(dtype)
    if distribution is Distribution.ZEROS:
        return np.zeros(shape, dtype)
    if domain.kind == "indices":
        index_count = min(domain.index_count, np.iinfo(dtype).max) if dtype.kind in "iu" else domain.index_count
        values = _draw_indices(generator, size, index_count, distribution)
    elif domain.kind == "pixels" or dtype.name in _BYTE_RANGES:
        low, high = _BYTE_RANGES.get(dtype.name, (0, 256))
        is_saturated = distribution in (Distribution.LARGE, Distribution.VERY_LARGE)
        values = generator.choice([low, high - 1], size) if is_saturated else generator.integers(low, high, size)
    elif dtype.kind in "iu":
        values = _draw_integers(generator, shape, distribution, is_signed=dtype.kind == "i")
    else:
        values = _draw_floats(generator, size, distribution)
    if distribution is Distribution.LARGE:
        values[size // 2 : size // 2 + size // 8] = 0
    return values.reshape(shape).astype(dtype)


def _draw_floats(generator: np.random.Generator, size: int, distribution: Distribution) -> Array:
    if distribution is Distribution.UNIT_INTERVAL:
        return generator.random(size, np.float32)
    if distribution is Distribution.SMALL_INTEGERS:  # ties, and values that equal a threshold
        return generator.integers(-3, 4, size)
    return generator.standard_normal(size, np.float32) * _STANDARD_DEVIATIONS.get(distribution, 1)


def _draw_integers(
    generator: np.random.Generator, shape: tuple[int, ...], distribution: Distribution, *, is_signed: bool
) -> Array:
    """Return values for an integer input of unknown use. A scalar or vector may be a shape, so it stays 0 or 1."""
    size = math.prod(shape)
    if distribution is Distribution.UNIT_INTERVAL:
        return np.ones(size, np.int64)
    if len(shape) > 1 and distribution is Distribution.VERY_LARGE:
        return generator.integers(-1000 * is_signed, 1000, size)
    return generator.integers(0, 16 if len(shape) > 1 and distribution is Distribution.SMALL_INTEGERS else 2, size)


def _draw_indices(generator: np.random.Generator, size: int, index_count: int, distribution: Distribution) -> Array:
    """Return one index from each of `size` equal intervals of the table, shuffled. LARGE includes the last index."""
    indices = ((np.arange(size) + generator.random(size)) * index_count / max(size, 1)).astype(np.int64)
    indices = generator.permutation(np.minimum(indices, index_count - 1))
    if distribution is Distribution.LARGE:
        indices[:1] = index_count - 1
    return indices


def _draw_mask(generator: np.random.Generator, shape: tuple[int, ...], distribution: Distribution) -> Array:
    if distribution is Distribution.UNIT_INTERVAL:
        return np.ones(shape, np.int64)
    if distribution is Distribution.ZEROS:
        return np.zeros(shape, np.int64)
    return np.asarray(generator.integers(0, 2, shape))
