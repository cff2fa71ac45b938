"""Generates a valid model and inputs for it from a seed."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.fuzzing import imported, rare_operators, selection  # noqa: F401  (these register every block)
from benchmarks.fuzzing.extremes import (
    absorb_extreme_values,
    add_extreme_values,
    insert_extreme_values,
    select_specified_feeds,
)
from benchmarks.fuzzing.graph_builder import Block, GraphBuilder, Value
from benchmarks.fuzzing.oracle import Feeds, NotRunnable, run_model

_EXTREME_FEED_COUNT = 3


class Case(NamedTuple):
    """A model, with pairs of inputs and ONNX Runtime's results for them."""

    model: onnx.ModelProto
    runs: list[tuple[Feeds, list[Any]]]  # every value is of ordinary magnitude
    extreme_runs: list[tuple[Feeds, list[Any]]]  # some values may be zero, huge, infinite or NaN


def generate_case(seed: int, *, dynamic: bool = False, masked: bool = False) -> Case:
    """Return the case for `seed`.

    With `dynamic`, some sizes may be symbolic, and some weights may be inputs with a default value. With `masked`, the
    graph itself produces extreme values.
    """
    for attempt in itertools.count():
        builder = GraphBuilder(f"{seed}/{attempt}")
        model = _build_model(builder, dynamic, masked)
        with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, NotRunnable):
            onnx.checker.check_model(model, full_check=True)
            feeds = [_generate_feeds(builder, model, growth) for growth in (0, 1)]
            extreme_feeds = [insert_extreme_values(builder, feeds[0]) for _ in range(_EXTREME_FEED_COUNT)]
            extreme_feeds = list(select_specified_feeds(model, extreme_feeds + feeds * masked))
            runs = [] if masked else _collect_runs(model, feeds, np.all)
            extreme_runs = _collect_runs(model, extreme_feeds, np.any)
            if (extreme_runs if masked else runs) and model.graph.node:
                return Case(model, runs, extreme_runs)
    raise AssertionError


def _collect_runs(model: onnx.ModelProto, feeds: list[Feeds], quantifier: Any) -> list[tuple[Feeds, list[Any]]]:
    """Return the runs whose results have the declared shapes, and are finite in `np.all` or `np.any` elements."""
    return [
        (inputs, results)
        for inputs, results in zip(feeds, run_model(model, feeds))
        if results is not None
        and all(map(_has_declared_shape, results, model.graph.output))
        and quantifier([quantifier(np.isfinite(result)) for result in results])
    ]


def _has_declared_shape(result: Any, declared: onnx.ValueInfoProto) -> bool:
    dims = declared.type.tensor_type.shape.dim
    sizes_match = all(dim.dim_value in (0, size) for dim, size in zip(dims, result.shape))
    return bool(result.size) and result.ndim == len(dims) and sizes_match


def _try_block(builder: GraphBuilder, x: Value, block: Block) -> Value:
    """Return `block` applied to `x`, or `x` with the graph unchanged if the block rejects it."""
    result = builder.try_block(block, x)
    return x if result is None else result


def _choose_input_shape(builder: GraphBuilder) -> list[int]:
    """Return a random input shape: usually NCHW or (batch, tokens, channels)."""
    batch, side = builder.choose(1, 1, 1, 2), builder.choose(1, 2, 4, 4, 6, 7, 8, 8, 12, 16)
    image = [batch, builder.choose(1, 3, 3, 4, 4, 6, 8, 16), side, builder.choose(side, side, side, 1, 4, 5, 10)]
    if builder.draw_bool(0.1):  # some alternatives are selected only at the sizes of real networks
        return builder.choose(
            [1, 3, 64, 64], [1, 3, 48, 96], [1, 24, 28, 28], [1, 32, 16, 16], [1, 64, 14, 14], [1, 50, 96]
        )
    tokens = [batch, builder.choose(1, 4, 5, 9), builder.choose(4, 6, 8, 12)]
    return builder.choose(
        image,
        image,
        image,
        image,
        tokens,
        tokens,
        [builder.choose(1, 2, 3, 4) for _ in range(builder.choose(1, 2, 2, 5))],
    )


def _build_model(builder: GraphBuilder, dynamic: bool, masked: bool) -> onnx.ModelProto:
    """Return a model of up to four random blocks. `dynamic` and `masked` are as in `generate_case`."""
    x = builder.add_input(_choose_input_shape(builder))
    branch_outputs = []
    for _ in range(builder.choose(1, 2, 2, 3, 3, 4)):
        if len(builder.nodes) > 20:
            break
        if builder.draw_bool(0.15):  # a second consumer for some inner value
            branch_outputs.append(x)
            x = builder.choose(*(y for y in builder.visible_values if y.dtype == TensorProto.FLOAT))
        x = _try_block(builder, x, add_extreme_values) if masked and builder.draw_bool(0.6) else x
        x = builder.apply_block(x)
        x = _try_block(builder, x, absorb_extreme_values) if masked and builder.draw_bool(0.5) else x
    outputs = list(
        dict.fromkeys(
            [
                x,
                *branch_outputs,
                *(builder.choose(*builder.visible_values) for _ in range(builder.choose(0, 0, 0, 1, 2))),
            ]
        )
    )
    used_names = {name for node in _iterate_nodes(builder.nodes) for name in node.input} | {y.name for y in outputs}
    inputs = [y for y in builder.inputs if y.name in used_names or builder.draw_bool(0.05)]
    constants = [tensor for name, tensor in builder.constants.items() if name in used_names]
    runtime_parameters = [
        k for k in constants if k.data_type == TensorProto.INT64 and builder.draw_bool(0.02)
    ]  # parameters known at run time
    inputs += [Value(builder, k.name, k.data_type, tuple(k.dims)) for k in runtime_parameters]
    constants = [k for k in constants if k not in runtime_parameters]
    constant_nodes = [helper.make_node("Constant", [], [k.name], value=k) for k in constants if builder.draw_bool(0.1)]
    initializers = [k for k in constants if k.name not in {node.output[0] for node in constant_nodes}]

    symbolic = dynamic and builder.draw_bool(0.5)
    graph = helper.make_graph(
        constant_nodes + builder.nodes,
        "random",
        [
            _make_value_info(y, [f"n{size}" if symbolic and builder.draw_bool(0.4) else size for size in y.shape])
            for y in inputs
        ],
        [_make_value_info(y, [None] * y.rank if symbolic else list(y.shape)) for y in outputs],
        initializers,
    )
    for k in initializers:
        if dynamic and k.data_type == TensorProto.FLOAT and min(k.dims, default=0) and builder.draw_bool(0.03):
            graph.input.append(helper.make_tensor_value_info(k.name, k.data_type, k.dims))
    opsets = [helper.make_opsetid("", builder.opset)]
    version = helper.find_min_ir_version_for(opsets)
    opsets += [
        helper.make_opsetid(domain, 1)
        for domain in sorted({node.domain for node in _iterate_nodes(builder.nodes)} - {""})
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


def _make_value_info(x: Value, shape: list[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, x.dtype, shape)


def _iterate_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g.node)


def _generate_feeds(builder: GraphBuilder, model: onnx.ModelProto, growth: int) -> Feeds:
    """Return random inputs for `model`.

    If `growth` is 1, symbolic sizes are doubled and default values are overridden.
    """
    feeds, defaults = {}, {k.name: k for k in model.graph.initializer}
    for declared in model.graph.input:
        tensor = declared.type.tensor_type
        shape = [dim.dim_value or int(dim.dim_param[1:]) << growth for dim in tensor.shape.dim]
        if declared.name in defaults:
            feeds |= {declared.name: onnx.numpy_helper.to_array(defaults[declared.name]) * 2} if growth else {}
        elif declared.name in builder.constants:
            feeds[declared.name] = onnx.numpy_helper.to_array(builder.constants[declared.name])
        else:
            is_float = tensor.elem_type == TensorProto.FLOAT
            data = (
                builder.numpy_rng.standard_normal(shape) * (1 + growth)
                if is_float
                else builder.numpy_rng.integers(0, 2, shape)
            )
            feeds[declared.name] = np.asarray(data, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feeds
