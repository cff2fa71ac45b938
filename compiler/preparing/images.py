"""Finds the image inputs or outputs that an option applies to, and inserts nodes at them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from compiler.options import PerInput
from compiler.suggestions import create_unknown_name_error
from patterns import Array, Editor, InputError, Tensor

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def is_image(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 4 and Tensor(value).is_float


def resolve_per_tensor_option(
    option: str, argument: PerInput[Any], known: Mapping[str, ir.Value], default_names: Sequence[str], category: str
) -> dict[str, Any]:
    """Return the value of `option` by tensor name. A value without a name applies to all `default_names`."""
    values = {} if argument is None else dict(argument) if isinstance(argument, Mapping) else {"": argument}
    if "" in values:
        if not default_names:
            raise InputError(f"--{option.replace('_', '-')} needs a 4-D float {category}, and the model has none")
        values = dict.fromkeys(default_names, values.pop("")) | values
    for name in values:
        if name not in known:
            raise create_unknown_name_error(category, name, known)
        if not is_image(known[name]):
            raise InputError(f"--{option.replace('_', '-')} needs a 4-D float {category}, which {name} is not")
    return values


@dataclass
class NodeChain:
    """Builds a sequence of nodes, valid at any opset, before `insertion_point` or at the end of the graph."""

    editor: Editor
    prefix: str
    output: ir.Value
    insertion_point: ir.Node | None

    def append(self, op_type: str, *operands: Array | ir.Value | None, **attributes: Any) -> None:
        """Add a node whose inputs are `output` and `operands`, and make its result the new `output`."""
        graph, name = self.editor.model.graph, self.editor.create_unique_name(f"{self.prefix}/{op_type}")
        inputs: list[ir.Value | None] = [self.output]
        for operand in operands:
            if operand is None or isinstance(operand, ir.Value):
                inputs.append(operand)
            else:
                weight = ir.val(self.editor.create_unique_name(f"{name}.weight"), const_value=ir.tensor(operand))
                graph.register_initializer(weight)
                inputs.append(weight)
        node = ir.node(op_type, inputs, attributes, name=name)
        if self.insertion_point:
            graph.insert_before(self.insertion_point, node)
        else:
            graph.append(node)
        self.output = node.outputs[0]
        self.output.name = self.editor.create_unique_name(f"{name}_out")
