"""Infers the output types and shapes of one node with ONNX's shape inference, and caches the results."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from patterns.errors import MatchFailure
from patterns.graph.constants import get_tensor_type
from patterns.graph.views import get_array, get_subgraphs, is_constant
from patterns.semantics.schemas import (
    BROADCASTING,
    CONTROL_FLOW,
    NEWEST_OPSET,
    Signature,
    find_signature,
    format_type,
    get_signature,
)

TypeAndShape: TypeAlias = tuple[ir.TypeProtocol | None, ir.Shape | None]

_MAX_PARAMETER_ELEMENTS = 1024
_FLOAT_PARAMETER_OPS = frozenset(["Resize", "Range", "OneHot"])
_SAME_SHAPE_OPS_WITHOUT_INFERENCE = frozenset(["GroupNormalization", "MeanVarianceNormalization"])
_OPSETS = [onnx.helper.make_opsetid("", NEWEST_OPSET)]


def infer_node(node: ir.Node) -> None:
    """Set the inferable types and shapes on the outputs of the standard-domain `node`.

    Raise `MatchFailure` if it is ill-typed.
    """
    inputs = node.inputs
    if any(value is not None and value.type is None for value in inputs):
        return
    if node.op_type in _SAME_SHAPE_OPS_WITHOUT_INFERENCE and inputs[0] is not None:
        results: list[TypeAndShape] = [(inputs[0].type, inputs[0].shape)]
    elif node.op_type in CONTROL_FLOW:
        results = _infer_control_flow(node)
    else:
        depends_on_data = node.op_type not in BROADCASTING
        input_keys = tuple(value and _compute_input_key(value, node.op_type, depends_on_data) for value in inputs)
        results = _infer_cached(
            node.op_type, get_attribute_key(node), input_keys, tuple(v.name != "" for v in node.outputs)
        )
    for value, (type_, shape) in zip(node.outputs, results):
        if type_ is not None:
            value.type = type_
        if shape is not None:
            value.shape = shape


def _infer_control_flow(node: ir.Node) -> list[TypeAndShape]:
    """Return the output types and shapes of the control-flow `node`.

    Its subgraphs are already typed, so ONNX receives only their inputs and outputs.
    """
    if any(value.type is None for body in get_subgraphs(node) for value in body.outputs):
        return []
    names = [f"input{index}" if value else "" for index, value in enumerate(node.inputs)]
    proto = onnx.NodeProto(op_type=node.op_type, input=names, output=[f"output{i}" for i in range(len(node.outputs))])
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            interface = {
                side: [ir.serde.serialize_value(value, name=f"body {side}{i}") for i, value in enumerate(values)]
                for side, values in (("input", attribute.value.inputs), ("output", attribute.value.outputs))
            }
            stub_graph = onnx.GraphProto(name=name, input=interface["input"], output=interface["output"])
            proto.attribute.append(onnx.helper.make_attribute(name, stub_graph))
        else:
            proto.attribute.append(ir.serde.serialize_attribute(attribute))
    return _run_onnx_inference(
        proto, {name: _serialize_type(value) for name, value in zip(names, node.inputs) if value}, {}
    )


def get_attribute_key(node: ir.Node) -> tuple[tuple[str, ir.AttributeType, Hashable], ...]:
    """Return the attributes of `node` in hashable form, with tensors and graphs serialized to bytes."""
    return tuple(
        (name, attribute.type, attribute.value)
        if isinstance(attribute.value, int | float | str) or attribute.type in _LIST_ATTRIBUTE_TYPES
        else (name, ir.AttributeType.UNDEFINED, ir.serde.serialize_attribute(attribute).SerializeToString())
        for name, attribute in sorted(node.attributes.data.items())
    )


_LIST_ATTRIBUTE_TYPES = frozenset([ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS])


def _compute_input_key(value: ir.Value, op_type: str, depends_on_data: bool) -> tuple[Any, ...]:
    """Return the cache key of the input `value` of `op_type`.

    That is its dtype, dims and, if the output shape can depend on it, its data; or the serialized type of a non-tensor.
    """
    if type(value.type) is not ir.TensorType:
        return (_serialize_type(value).SerializeToString(),)
    dtype, dims = value.type.dtype, None if value.shape is None else value.shape.dims
    if op_type == "Range" and dims == (1,):  # runtimes take it as a scalar, and ONNX's own functions rely on that
        dims = ()
    is_parameter = depends_on_data and dims is not None and len(dims) <= 1 and is_constant(value)
    if is_parameter and (dtype in (ir.DataType.INT64, ir.DataType.INT32) or op_type in _FLOAT_PARAMETER_OPS):
        array = get_array(value)
        if array.size <= _MAX_PARAMETER_ELEMENTS and dtype != ir.DataType.STRING:
            return dtype, dims, array.tobytes()
    return dtype, dims, None


def _serialize_type(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value, name="value").type


@lru_cache(maxsize=1 << 16)
def _infer_cached(
    op_type: str, attributes: tuple[Any, ...], inputs: tuple[Any, ...], outputs: tuple[bool, ...]
) -> list[TypeAndShape]:
    """Return the output types and shapes of `op_type` for the keys `attributes` and `inputs`.

    `outputs` tells for each output whether it is present.
    """
    names = [f"input{index}" if input_key else "" for index, input_key in enumerate(inputs)]
    proto = onnx.NodeProto(op_type=op_type, input=names, output=[f"output{i}" * used for i, used in enumerate(outputs)])
    for name, type_, data in attributes:
        if name == "axis" and isinstance(data, int) and abs(data) >= 1 << 31:  # ONNX would check only its low 32 bits
            raise MatchFailure(f"{op_type} has the axis {data}")
        is_plain_data = type_ != ir.AttributeType.UNDEFINED
        proto.attribute.append(
            ir.serde.serialize_attribute(ir.Attr(name, type_, data))
            if is_plain_data
            else onnx.AttributeProto.FromString(data)
        )
    types, values = {}, {}
    for name, input_key in zip(names, inputs):
        if input_key and len(input_key) == 1:
            types[name] = onnx.TypeProto.FromString(input_key[0])
        elif input_key:
            dtype, dims, raw = input_key
            sizes = None if dims is None else [dim if isinstance(dim, int) else dim.value for dim in dims]
            types[name] = onnx.helper.make_tensor_type_proto(dtype, sizes)
            if raw is not None:
                values[name] = onnx.numpy_helper.from_array(np.frombuffer(raw, dtype.numpy()).reshape(dims))
    return _run_onnx_inference(proto, types, values)


def _select_signature(node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> Signature:
    """Return the newest signature of `node`, or that of the working opset if the newest rejects one of its `types`.

    A later opset can drop element types that are valid at the working opset, as 28 does for ReduceLogSum.
    """
    newest = find_signature(node.op_type)
    assert newest is not None
    working = get_signature(node.op_type)
    if working.schema.since_version != newest.schema.since_version:
        for index, name in enumerate(node.input[: working.schema.max_input]):
            if name and (type_ := ir.serde.deserialize_type_proto_for_type(types[name])):
                dropped = working.get_input_types(index) - newest.get_input_types(index)
                if format_type(type_) in dropped:
                    return working
    return newest


def _run_onnx_inference(
    node: onnx.NodeProto, types: dict[str, onnx.TypeProto], values: dict[str, onnx.TensorProto]
) -> list[TypeAndShape]:
    """Return the output types and shapes of `node`, given its input `types` and constant input `values` by name."""
    signature = _select_signature(node, types)
    try:
        output_types = onnx.shape_inference.infer_node_outputs(
            signature.schema, node, types, values, opset_imports=_OPSETS
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise MatchFailure(f"{node.op_type} is ill-formed: {str(error).strip().splitlines()[0]}") from None
    return [_parse_type_proto(output_types[name]) if name in output_types else (None, None) for name in node.output]


def _parse_type_proto(proto: onnx.TypeProto) -> TypeAndShape:
    """Return the type and shape in `proto`. Raise `MatchFailure` for a negative dimension."""
    type_ = ir.serde.deserialize_type_proto_for_type(proto)
    if type(type_) is not ir.TensorType:
        return type_, None
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if shape is not None and any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise MatchFailure(f"the result would have the shape {shape}")
    return get_tensor_type(type_.dtype), shape
