"""Traces each tensor without a static shape to the node at which its shape became unknown."""

import onnx_ir as ir

from patterns import Tensor
from patterns.graph.views import get_used_values


def find_dynamic_origins(graph: ir.Graph) -> dict[ir.Value, ir.Node]:
    """Return, for each node output without a static shape, the first node on its path with static inputs only.

    The outputs of a node whose inputs are dynamic graph inputs have no origin.
    """
    origins: dict[ir.Value, ir.Node] = {}
    for node in graph:
        if outputs := [value for value in node.outputs if value.name and not Tensor(value).is_static]:
            inputs = get_used_values(node)
            is_origin = all(Tensor(value).is_static for value in inputs)
            if origin := node if is_origin else next((origins[value] for value in inputs if value in origins), None):
                origins.update(dict.fromkeys(outputs, origin))
    return origins
