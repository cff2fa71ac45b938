"""Cached access to ONNX's operator schemas, and the operator sets that rules share."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import onnx
import onnx_ir as ir

# Between passes a model is standard ONNX at this opset (or its own, if newer): the first with every fused operator.
WORKING_OPSET = 24
NEWEST_OPSET = onnx.defs.onnx_opset_version()


def _parse_op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


OPERATORS = frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
COMMUTATIVE = _parse_op_types("Add Mul Max Min And Or Xor Equal")
RESHAPES = _parse_op_types("Reshape Flatten Squeeze Unsqueeze")
# Each output element is a copy of an input element.
REARRANGEMENTS = RESHAPES | {"Concat", "Gather", "Identity", "Slice", "Split", "Transpose"}
REDUCTIONS = _parse_op_types(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
# Elementwise operators of one tensor. Any further inputs are scalars.
POINTWISE = _parse_op_types(
    "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh "
    "ThresholdedRelu"
)
BROADCASTING = _parse_op_types(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
RANDOM = _parse_op_types("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
QUANTIZERS = _parse_op_types("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
CONTROL_FLOW = _parse_op_types("If Loop Scan SequenceMap")

_CONTAINERS = (ir.SequenceType, ir.OptionalType)
_TENSOR_TYPES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType}


@dataclass(frozen=True)
class Signature:
    """The schema of one version of an operator."""

    schema: onnx.defs.OpSchema

    @cached_property
    def is_deprecated(self) -> bool:
        return self.schema.deprecated

    @cached_property
    def positions(self) -> dict[str, int]:
        return {formal.name: index for index, formal in enumerate(self.schema.inputs)}

    @cached_property
    def attribute_types(self) -> dict[str, ir.AttributeType]:
        attributes: dict[str, Any] = self.schema.attributes  # the stubs leave out that a type is an enum
        return {name: ir.AttributeType(attribute.type.value) for name, attribute in attributes.items()}

    @cached_property
    def defaults(self) -> dict[str, ir.Attr]:
        protos = {name: attribute.default_value for name, attribute in sorted(self.schema.attributes.items())}
        return {name: ir.serde.deserialize_attribute(proto) for name, proto in protos.items() if proto.type}

    @cached_property
    def _formals(self) -> list[tuple[str, str]]:
        return [(formal.name, formal.type_str) for formal in self.schema.inputs]

    def get_input_name(self, index: int) -> str:
        return self._formals[min(index, len(self._formals) - 1)][0]

    def get_type_variable(self, index: int) -> str:
        """Return the type of input `index`: a variable such as `T`, or a concrete type such as `tensor(int64)`.

        An index past the last input refers to that input, which is variadic.
        """
        return self._formals[min(index, len(self._formals) - 1)][1]

    @cached_property
    def _constraints(self) -> dict[str, frozenset[str]]:
        return {
            constraint.type_param_str: frozenset(constraint.allowed_type_strs)
            for constraint in self.schema.type_constraints
        }

    def get_allowed_types(self, variable: str) -> frozenset[str]:
        """Return the names of the types that the type `variable` admits."""
        return self._constraints.get(variable) or frozenset([variable])

    def get_input_types(self, index: int) -> frozenset[str]:
        """Return the names of the types that input `index` admits."""
        return self.get_allowed_types(self.get_type_variable(index))


@cache
def find_signature(op_type: str, opset: int = NEWEST_OPSET) -> Signature | None:
    """Return the signature of the standard operator `op_type` at `opset`, or None if it does not exist there."""
    return Signature(onnx.defs.get_schema(op_type, opset)) if onnx.defs.has(op_type, opset) else None


@cache
def get_signature(op_type: str) -> Signature:
    """Return the signature of `op_type` at the working opset, or at the newest one if it was introduced later."""
    signature = find_signature(op_type, WORKING_OPSET) or find_signature(op_type)
    if signature is None:
        raise AttributeError(f"ONNX has no operator {op_type}")
    return signature


def format_type(type_: ir.TypeProtocol) -> str:
    """Return `type_` in the notation of schemas: `tensor(float)`, `seq(tensor(int64))`."""
    if type(type_) is not ir.TensorType and isinstance(type_, _CONTAINERS):  # `isinstance` is slow on protocols
        return f"{'seq' if isinstance(type_, ir.SequenceType) else 'optional'}({format_type(type_.elem_type)})"
    return _TENSOR_TYPES[type_.dtype or ir.DataType.UNDEFINED]
