"""A copy of a compiled model to which a simulator adds nodes."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from passes import Spell
from passes.base import copy_model
from patterns import Array, Builder, Editor, Op, Tensor


class InstrumentedCopy:
    """The methods take nodes and tensors of the original model, and find their copies by name."""

    def __init__(self, model: ir.Model) -> None:
        self._editor = Editor(copy_model(model))
        self._graph = self._editor.model.graph
        self._nodes = {node.name: node for node in self._graph}
        self._values = ir.convenience.create_value_mapping(self._graph)

    @contextmanager
    def add_nodes(self, prefix: str) -> Iterator[Builder]:
        """Add the nodes that the `with` block builds, with names that start with `prefix`."""
        yield (builder := self._editor.create_builder())
        for node in builder.nodes:
            node.name = self._editor.create_unique_name(f"{prefix}/{node.op_type}")
            node.outputs[0].name = self._editor.create_unique_name(f"{node.name}_out")
        self._graph.extend(builder.nodes)

    def get_mapped_tensor(self, original: Tensor) -> Tensor:
        return Tensor(self._values[original.name])

    def add_input(self, prefix: str, example: Array) -> Tensor:
        """Add a graph input with the type and shape of `example`."""
        tensor = ir.Tensor(example)
        value = ir.Value(
            name=self._editor.create_unique_name(prefix), type=ir.TensorType(tensor.dtype), shape=tensor.shape
        )
        self._graph.inputs.append(value)
        return Tensor(value)

    def replace_input(self, consumer: Op, old: Tensor, new: Tensor) -> None:
        """Make `consumer` read `new` instead of `old`."""
        node = self._nodes[consumer.name]
        for index, value in enumerate(node.inputs):
            if value is self._values[old.name]:
                node.replace_input_with(index, new.value)

    def replace_output(self, old: Tensor, new: Tensor) -> None:
        """Make `new` the graph output with the name of `old`. The consumers of `old` do not change."""
        value = self._values[old.name]
        value.name, new.value.name = self._editor.create_unique_name(f"{old.name}/unquantized"), old.name
        self._graph.outputs[:] = [new.value if output is value else output for output in self._graph.outputs]

    def replace_tensor(self, old: Tensor, new: Tensor) -> None:
        """Replace every use of `old` by `new`, and remove the producer of `old`."""
        value = self._values[old.name]
        value.replace_all_uses_with(new.value, replace_graph_outputs=True)
        self._editor.erase_if_dead(value.producer())
        self._values[old.name], new.value.name = new.value, old.name

    def finalize_model(self) -> ir.Model:
        """Return the model, at the lowest opset that also has the new nodes."""
        self._editor.flush()
        self._graph.sort()
        return Spell("onnx")(self._editor.model).model
