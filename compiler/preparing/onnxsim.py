"""Runs onnxsim for `--simplify`."""

import onnx
import onnx_ir as ir

from compiler.files.writing import serialize_model
from patterns import CompileError, InputError


def simplify_with_onnxsim(model: ir.Model) -> ir.Model:
    try:
        import onnxsim
    except ImportError:
        raise InputError("--simplify needs onnxsim. Install it with `pip install onnxsim`") from None
    try:
        simplified = ir.serde.deserialize_model(onnxsim.simplify(onnx.ModelProto.FromString(serialize_model(model)))[0])
    except Exception as error:  # onnxsim raises whatever its C++ does
        raise CompileError(f"onnxsim failed: {error}. Compile without --simplify") from None
    simplified.meta.update(model.meta)
    return simplified
