"""Rejects an `--input-shape` that contradicts sizes which the exporter stored in the model as constants."""

from collections.abc import Mapping

import onnx_ir as ir

from compiler.suggestions import format_list
from compiler.verification.inputs import generate_feeds
from compiler.verification.sessions import create_session
from passes import normalise
from passes.base import copy_model
from patterns import InputError, Op, Tensor
from patterns.semantics.runtime import NotRunnable

Shapes = Mapping[str, tuple[int, ...]]


class FixedSizeError(InputError):
    """The model is only correct at the input size that it was exported with."""


def clear_inferred_shapes(graph: ir.Graph) -> None:
    """Make every dimension of every node output unknown. The ranks stay."""
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        value.shape = ir.Shape([None] * len(value.shape)) if value.shape is not None else None


def require_resizable(model: ir.Model, exported_shapes: Shapes, descriptions: list[str]) -> None:
    """Raise `FixedSizeError` unless `model` is correct at its input shapes, which differ from `exported_shapes`."""
    prefix = format_list(descriptions)
    suggested_fix = "Export it at that size, or remove those nodes with --outputs or --cut-head"
    if _can_run(model) and (error := _find_run_error(model)):
        raise FixedSizeError(f"{prefix}, and fails at another size. {suggested_fix}. {error}")
    if node := _find_size_dependent_node(model, exported_shapes):
        raise FixedSizeError(
            f"{prefix}, and from {node} on the model has constants for that size, such as anchors or a Reshape's "
            f"shape. It would run at the new size, with wrong results. {suggested_fix}"
        )


def _find_size_dependent_node(model: ir.Model, exported_shapes: Shapes) -> Op | None:
    """Return the first node at which the model, although it runs, relies on the exported size."""
    exported = {value.name: Tensor(value) for value in _infer_values(_copy_with_shapes(model, exported_shapes))}
    requested = {value.name or "": Tensor(value).dims for value in model.graph.inputs if value.name in exported_shapes}
    batch_sizes = {(shape[0], requested[name][0]) for name, shape in exported_shapes.items()}
    coincidences = []
    for op in map(Op, normalise(model).model.graph):
        if op.type not in ("Reshape", "Flatten", "Concat"):
            continue
        tensors = (op.input, op.output)
        if not all(
            tensor.is_static and tensor.rank and exported.get(tensor.name, tensor).is_static for tensor in tensors
        ):
            continue
        old_input, old_output = (exported.get(tensor.name, tensor).shape for tensor in tensors)
        if op.type == "Reshape" and _loses_batch_axis(op, old_input, old_output, batch_sizes):
            return op
        if op.input.shape != old_input and op.output.shape == old_output:
            coincidences.append(op)
    if not coincidences:
        return None
    # The element count is unchanged, as for 320x1280 and 640x640, so constants for the exported size still fit. A model
    # without such constants also runs at a size that has another element count.
    doubled = {
        name: tuple(new if new == old else 2 * new for old, new in zip(shape, requested[name]))
        for name, shape in exported_shapes.items()
    }
    is_size_independent = _can_run(model) and not _find_run_error(_copy_with_shapes(model, doubled))
    return None if is_size_independent else coincidences[0]


def _loses_batch_axis(
    reshape: Op, old_input: tuple[int, ...], old_output: tuple[int, ...], batch_sizes: set[tuple[int, int]]
) -> bool:
    """Return whether `reshape` kept the batch axis at the exported size, but now moves data into or out of it."""
    has_batch_axis = (old_input[0], reshape.input.shape[0]) in batch_sizes and old_output[0] == old_input[0]
    return has_batch_axis and reshape.output.shape[0] != reshape.input.shape[0]


def _infer_values(model: ir.Model) -> list[ir.Value]:
    graph = normalise(model).model.graph
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def _copy_with_shapes(model: ir.Model, shapes: Shapes) -> ir.Model:
    copy = copy_model(model)
    for value in copy.graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
    return copy


def _can_run(model: ir.Model) -> bool:
    is_standard = all(not node.domain or node.op_identifier() in model.functions for node in model.graph.all_nodes())
    return is_standard and all(Tensor(value).is_static for value in model.graph.inputs)


def _find_run_error(model: ir.Model) -> NotRunnable | None:
    try:
        create_session(model).run(next(generate_feeds(model)))
    except NotRunnable as error:
        return error
    return None
