"""Folds results that become constant after canonicalization."""

import numpy as np

from patterns import Array, Builder, Op, Tensor, any_of, const, require, rule, x
from patterns.ops import Shape, Size
from patterns.semantics.evaluation import evaluate_node
from patterns.semantics.schemas import OPERATORS


@rule(any_of(*OPERATORS)(const.first, ...).named("node"))
def fold_new_constants(op: Builder, node: Op) -> list[Array] | None:
    """Evaluate a node whose inputs have all become constant through other rewrites."""
    results = evaluate_node(node.node)
    require(results, "some input is variable, or the result is too large")
    return results


@rule(Shape(x).named("node") | Size(x).named("node"))
def fold_static_shape(op: Builder, x: Tensor, node: Op) -> Array:
    """Replace the Shape or Size of a static tensor by a constant."""
    return np.array(x.size if node.type == "Size" else x.shape[node.start : node.end], np.int64)
