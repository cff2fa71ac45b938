"""Sets a model's input shapes for a target, and restores its declared output shapes."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from compiler.preparing.resizing import clear_inferred_shapes, require_resizable
from compiler.suggestions import create_unknown_name_error, format_list
from patterns import InputError, Tensor


def fix_inputs(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int] | None = None, *, static: bool
) -> list[str]:
    """Apply `shapes` by input name and `dims` by dimension name, and with `static` resolve symbolic batch sizes.

    Return notes for the report.
    """
    graph, notes = model.graph, []
    for value in graph.inputs:
        if value.shape is not None:  # some converters write an unknown size as -1
            value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in value.shape])
    if static and (defaults := [value for value in graph.inputs if value.is_initializer()]):
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        notes.append(
            f"Inputs with default values became constants: {format_list([value.name or '' for value in defaults])}."
        )
    inputs = {value.name or "": value for value in graph.inputs}
    dims = dims or {}
    _require_known_dims(inputs, dims)
    symbol_sizes: dict[str | None, int] = {}
    exported_shapes, descriptions = {}, []
    for name, shape in shapes.items():
        name = next(iter(inputs)) if name == "" and len(inputs) == 1 else name
        if name == "":
            raise InputError(
                f"name the input that the shape is for: --input-shape NAME=..., of {format_list(list(inputs))}"
            )
        if name not in inputs:
            raise create_unknown_name_error("input", name, inputs)
        value = inputs[name]
        exported = tuple(dim if isinstance(dim, int) else size for dim, size in zip(value.shape or shape, shape))
        if exported != tuple(shape):
            exported_shapes[name] = exported
            descriptions.append(f"{name} was exported as {_format_shape(value)}")
        symbol_sizes |= _set_shape(value, shape)
        if conflict := next((dim for dim, size in dims.items() if symbol_sizes.get(dim, size) != size), None):
            raise InputError(
                f"--dim sets {conflict} to {dims[conflict]}, but --input-shape sets it to {symbol_sizes[conflict]} "
                f"in {name}. Give one size"
            )
    _set_named_dims(inputs, dict([*(symbol_sizes.items() if static else ()), *dims.items()]))
    if static:
        notes += _set_default_batch_size(inputs)
    if exported_shapes:
        clear_inferred_shapes(graph)
        require_resizable(model, exported_shapes, descriptions)
        notes.append(
            f"{format_list(descriptions)}. Sizes that the exporter built into the model do not follow --input-shape."
        )
    return notes


def _get_symbols(values: Iterable[ir.Value]) -> list[str]:
    """Return the distinct names of the symbolic dimensions of `values`, with "" for unnamed ones."""
    symbolic = (dim for value in values for dim in value.shape or () if isinstance(dim, ir.SymbolicDim))
    return list(dict.fromkeys(dim.value or "" for dim in symbolic))


def _require_known_dims(inputs: Mapping[str, ir.Value], dims: Mapping[str, int]) -> None:
    symbols = [symbol for symbol in _get_symbols(inputs.values()) if symbol]
    for name, size in dims.items():
        if not symbols:
            raise InputError(f"--dim {name}: no input has a named dimension. Use --input-shape")
        if name not in symbols:
            raise create_unknown_name_error("dimension", name, symbols)
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"--dim {name} must be an integer of at least 1, got {size!r}")


def _set_named_dims(inputs: Mapping[str, ir.Value], sizes: Mapping[str | None, int]) -> None:
    for value in inputs.values():
        if value.shape is not None:
            value.shape = ir.Shape(
                sizes.get(dim.value, dim) if isinstance(dim, ir.SymbolicDim) else dim for dim in value.shape
            )


def _set_default_batch_size(inputs: Mapping[str, ir.Value]) -> list[str]:
    """Set each first dimension that is still symbolic to 1, and return notes for the report."""
    batched = []
    for name, value in inputs.items():
        if value.shape and not isinstance(value.shape[0], int) and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape([1, *value.shape[1:]])
            batched.append(name)
    return [f"The batch size of {format_list(batched)} was symbolic and is now 1."] * bool(batched)


def require_static(model: ir.Model) -> None:
    """Raise `InputError`, with the options to add, if a tensor input of `model` has a symbolic dimension."""
    if dynamic := [v for v in model.graph.inputs if isinstance(v.type, ir.TensorType) and not Tensor(v).is_static]:
        options = " ".join(f"--input-shape {shlex.quote(f'{value.name}={_format_shape(value)}')}" for value in dynamic)
        symbols = _get_symbols(dynamic)
        if all(value.shape is not None for value in dynamic) and all(symbols):
            options = " ".join(f"--dim {shlex.quote(f'{symbol}=SIZE')}" for symbol in symbols) + f", or {options}"
        raise InputError(f"an accelerator needs fixed input sizes. Add, with a number for each name: {options}")


def _set_shape(value: ir.Value, shape: Sequence[int]) -> dict[str | None, int]:
    """Set the shape of `value`, and return the sizes that this assigns to its named dimensions."""
    if value.shape is not None and len(value.shape) == 0 < len(shape):
        raise InputError(f"input {value.name} is a scalar. Omit its --input-shape")
    declared = value.shape or ir.Shape([None] * len(shape))
    if len(declared) != len(shape) or min(shape, default=1) < 1:
        raise InputError(f"input {value.name} is {_format_shape(value)}: give {len(declared)} sizes of at least 1")
    value.shape = ir.Shape(shape)
    return {dim.value: size for dim, size in zip(declared, shape) if isinstance(dim, ir.SymbolicDim) and dim.value}


def _format_shape(value: ir.Value) -> str:
    if value.shape is None:
        return "NxCxHxW"
    return "x".join(str(dim) if isinstance(dim, int) else (dim.value or "size").upper() for dim in value.shape)


def restore_outputs(model: ir.Model, declared: Sequence[ir.Shape | None], *, static: bool) -> None:
    """Set the output shapes to `declared`, except dimensions that are wrong, or symbolic in a `static` model."""
    for value, shape in zip(model.graph.outputs, declared):
        inferred = value.shape
        if shape is None or value.is_graph_input() or (inferred is not None and len(inferred) != len(shape)):
            continue
        pairs = zip(shape, inferred or shape)
        value.shape = ir.Shape(
            new if isinstance(new, int) and (static or isinstance(old, int)) else old for old, new in pairs
        )
