"""Inlines the function bodies that the ONNX specification defines for composite operators."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from patterns import Builder, Op, Tensor, any_of, lowering, require
from patterns.graph.constants import parse_constant_attribute
from patterns.graph.views import get_subgraphs
from patterns.semantics.schemas import RANDOM, Signature, find_signature, get_signature

_FUNCTION_OP_TYPES = {
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
}


def _load_function_body(node: Op, operator: Signature) -> ir.Function:
    """Return the ONNX function body of `operator`, specialized to the attributes and input types of `node`."""
    schema: Any = operator.schema
    require(
        schema.has_function or schema.has_context_dependent_function,
        "ONNX defines a function body only at another opset",
    )
    if schema.has_context_dependent_function:
        attributes = [
            ir.serde.serialize_attribute(proto) for proto in (operator.defaults | node.node.attributes.data).values()
        ]
        call = onnx.NodeProto(
            op_type=node.type,
            input=["input" if value else "" for value in node.node.inputs],
            output=["" if value.name == "" else "output" for value in node.node.outputs],
            attribute=attributes,
        )
        types = [
            ir.serde.serialize_value(value, name="input").type if value else onnx.TypeProto()
            for value in node.node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [proto.SerializeToString() for proto in types],
        )
    else:
        body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    require(body, "ONNX has no function body for these attributes and input types")
    function = onnx.FunctionProto.FromString(body)
    del function.output[len(node.outputs) :]
    produced_names = {name for body_node in function.node for name in body_node.output}
    require(all(name in produced_names for name in function.output), "the function body does not produce every output")
    return ir.serde.deserialize_function(function)


def _emit_body_node(
    op: Builder, body_node: Op, operands: list[Tensor | None], attributes: dict[str, Any]
) -> list[Tensor]:
    """Build `body_node` on `operands` and return its outputs. Type and static shape queries are resolved directly."""
    first, last = operands[0] if operands else None, operands[-1] if operands else None
    if body_node.type == "Constant":
        return [op.constant(parse_constant_attribute(*next(iter(attributes.items()))))]
    if body_node.type == "Identity" and first:
        return [first]
    if body_node.type == "CastLike" and first and last:
        return [op.cast(first, last.dtype)]
    if body_node.type in ("Shape", "Size") and first and first.is_static:
        sizes = first.size if body_node.type == "Size" else first.shape[attributes.get("start") : attributes.get("end")]
        return [op.constant(np.array(sizes, np.int64))]
    return op.emit(body_node.type, operands, attributes, len(body_node.outputs))


@lowering(any_of(*_FUNCTION_OP_TYPES - RANDOM)(...).named("node"), last_resort=True)
def inline_definition(op: Builder, node: Op) -> list[Tensor | None]:
    """Replace an operator by its function body from the ONNX specification."""
    operator = get_signature(node.type)
    if not operator.attribute_types.keys() >= node.attrs.keys():
        operator = find_signature(node.type) or operator
    require(all(tensor.dtype for tensor in node.inputs), "an input has no type")
    function = _load_function_body(node, operator)
    value_map = dict(zip(function.inputs, node.slots))
    for body_node in function:
        require(
            find_signature(Op(body_node).type) and not get_subgraphs(body_node),
            f"the function body needs {body_node.op_type}",
        )
        attributes = {
            name: getattr(node, attribute.ref_attr_name) if attribute.ref_attr_name else attribute.value
            for name, attribute in body_node.attributes.items()
        }
        operands = [None if value is None else value_map.get(value) for value in body_node.inputs]
        value_map.update(zip(body_node.outputs, _emit_body_node(op, Op(body_node), operands, attributes)))
    return [value_map.get(value) for value in function.outputs]
