"""Upgrades a node from any opset since 7 to the working opset, preserving its semantics."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from passes.opset.schema_changes import (
    ATTRIBUTES_TO_INPUTS,
    FLATTENING_OPS,
    GRID_SAMPLE_MODES_BEFORE_20,
    IMPLIED_ATTRIBUTES,
    SPLITS_EVENLY,
)
from patterns import Builder, CompileError, Editor, Op, Tensor
from patterns.graph.constants import set_inputs
from patterns.semantics.inference import infer_node
from patterns.semantics.schemas import NEWEST_OPSET, find_signature

OLDEST_READABLE_OPSET = 7


def upgrade_node(editor: Editor, node: ir.Node, opset: int) -> bool:
    """Upgrade `node` from `opset`. Return True if it was updated in place, or False if typed nodes replaced it."""
    since, rebuild = _REBUILDERS.get(node.op_type, (0, None))
    if rebuild is not None and opset < since:
        op = editor.create_builder()
        if (result := rebuild(op, Op(node, op), opset)) is not None:
            editor.insert(op.nodes, node, [node])
            editor.replace(node.outputs[0], result.value)
            editor.erase_if_dead(node)
            return False
    _reject_removed_features(node, opset)
    for change in ATTRIBUTES_TO_INPUTS.get(node.op_type, ()):
        if opset < change.since and (attribute := node.attributes.pop(change.attribute, None)):
            editor.constants.set_parameter(
                node, change.input, [attribute.value] if change.input == "K" else attribute.value
            )
    for name, data in _upgrade_parameters(node, opset).items():
        editor.constants.set_parameter(node, name, data)
    return True


def _upgrade_parameters(node: ir.Node, opset: int) -> dict[str, object]:
    """Return the parameters that preserve the semantics that `node` had at `opset`. None removes a parameter.

    A Scatter, an opset 8 Scan and an even Split are also updated in place.
    """
    attributes = node.attributes
    match node.op_type:
        case "Scatter":
            node.op_type = "ScatterElements"
        case "Scan" if opset < 9:
            _upgrade_batched_scan(node)
        case "BatchNormalization" if opset < 14:
            return {"spatial": None}
        case "DFT" if opset < 20 and not any(node.inputs[2:]):
            return {"axis": 1}
        case "GridSample" if opset < 20:
            current_modes = {old: new for new, old in GRID_SAMPLE_MODES_BEFORE_20.items()}
            return {"mode": current_modes.get(attributes.get_string("mode", "bilinear"))}
        case "Split" if opset < 18 and not any(node.inputs[1:]):
            SPLITS_EVENLY.set(node, True)
            return {"num_outputs": len(node.outputs)}
        case name if name in FLATTENING_OPS and opset < 13:
            return {"axis": attributes.get_int("axis", 1)}
    signature = find_signature(node.op_type, opset)
    implied = ((name, data) for (op_type, name), data in IMPLIED_ATTRIBUTES.items() if op_type == node.op_type)
    return {name: data for name, data in implied if signature and name not in signature.attribute_types}


def _upgrade_batched_scan(node: ir.Node) -> None:
    """Convert the opset 8 Scan `node`, which scans each batch entry separately, to a Scan nested in a Scan."""
    batches = [value for value in node.inputs if value is not None]
    entries = [
        ir.Value(
            name=f"{node.name}/entry{index}",
            type=batch.type,
            shape=None if batch.shape is None else ir.Shape(batch.shape[1:]),
        )
        for index, batch in enumerate(batches)
    ]
    results = [ir.Value(name=f"{node.name}/result{index}") for index in range(len(node.outputs))]
    if directions := node.attributes.pop("directions", None):
        node.attributes.add(ir.AttrInt64s("scan_input_directions", directions.value))
    inner = ir.Node("", "Scan", entries, list(node.attributes.values()), outputs=results, name=f"{node.name}/Scan")
    infer_node(inner)
    node.attributes.clear()
    node.attributes.add(ir.AttrGraph("body", ir.Graph(entries, results, nodes=[inner], name="batch")))
    node.attributes.add(ir.AttrInt64("num_scan_inputs", len(entries)))
    set_inputs(node, [*batches])


def _reject_removed_features(node: ir.Node, opset: int) -> None:
    """Raise `CompileError` if `node` uses a feature of `opset` that later opsets cannot express."""
    if node.op_type == "BatchNormalization" and opset < 14:
        is_removed = node.attributes.get_int("spatial", 1) != 1 or any(value.name for value in node.outputs[1:])
    else:
        is_removed = node.op_type == "Scan" and opset < 9 and node.inputs[0] is not None
    if is_removed:
        raise CompileError(
            f"{node.op_type} {node.name} uses a feature of opset {opset} that later opsets dropped. "
            "Export the model again, in inference mode, at opset 11 or newer"
        )


def _upgrade_flattening_op(op: Builder, node: Op, opset: int) -> Tensor | None:
    """Return `node` with an explicit Flatten of the axes from `axis` on, or None if flattening has no effect."""
    x, axis = node.input, node.attrs.get("axis", 1)
    if axis == -1 or (x.value.shape is not None and all(dim == 1 for dim in x.dims[axis:][1:])):
        return None
    rows = op.emit(node.type, [op.Flatten(x, axis=axis)], {"axis": 1})[0]
    return op.reshape(rows, x.shape) if x.is_static else op.Reshape(rows, op.Shape(x))


def _upgrade_resize(op: Builder, node: Op, opset: int) -> Tensor:
    """Return the equivalent of a Resize or Upsample `node` from before opset 11.

    Its nearest mode rounds down along upsampled axes and up along downsampled axes.
    """
    x, mode = node.input, node.attrs.get("mode", "nearest").replace("bilinear", "linear")
    scales = node.inputs[1] if opset >= 9 else op.constant(node.attrs["scales"], ir.DataType.FLOAT)

    def build_resize(data: Tensor, factors: Tensor, rounding: str) -> Tensor:
        return op.Resize(
            data, scales=factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )

    if node.type == "Upsample" or mode != "nearest" or (scales.is_constant and scales.array.min() >= 1):
        return build_resize(x, scales, "floor")
    return build_resize(build_resize(x, op.Min(scales, 1.0), "ceil"), op.Max(scales, 1.0), "floor")


def _upgrade_group_norm(op: Builder, node: Op, opset: int) -> Tensor:
    """Return `node` with a scale and bias per channel. Before opset 21 they hold one value per group."""
    x, scale, bias = node.inputs
    if x.value.shape is None or not isinstance(channels := x.dims[1], int):
        raise CompileError(f"{node} has an unknown channel count: fix the input's shape with --input-shape")
    group_of_channel = np.arange(channels) // (channels // node.num_groups)
    return op.like(node, x, op.Gather(scale, group_of_channel), op.Gather(bias, group_of_channel))


def _upgrade_space_to_depth(op: Builder, node: Op, opset: int) -> Tensor | None:
    """Return a CRD-mode `node` as DCR mode and a channel Gather, or None if it is in DCR mode.

    Rules handle only DCR, the channel order that every opset has.
    """
    if node.attrs.get("mode", "DCR") == "DCR":
        return None
    blocks = op.SpaceToDepth(node.input, blocksize=node.blocksize)
    return op.Gather(blocks, np.arange(blocks.dim(1)).reshape(node.blocksize**2, -1).T.ravel(), axis=1)


def _upgrade_integer_erf(op: Builder, node: Op, opset: int) -> Tensor | None:
    """Return an integer Erf, which opset 13 dropped, as a float Erf between Casts. Return None for other types."""
    dtype = node.input.value.dtype
    if dtype is None or not dtype.is_integer():
        return None
    return op.cast(op.Erf(op.cast(node.input, ir.DataType.FLOAT)), dtype)


_REBUILDERS: dict[str, tuple[int, Callable[[Builder, Op, int], Tensor | None]]] = {
    **dict.fromkeys(FLATTENING_OPS, (13, _upgrade_flattening_op)),
    "SpaceToDepth": (NEWEST_OPSET + 1, _upgrade_space_to_depth),
    "Erf": (13, _upgrade_integer_erf),
    "Upsample": (11, _upgrade_resize),
    "Resize": (11, _upgrade_resize),
    "GroupNormalization": (21, _upgrade_group_norm),
}
