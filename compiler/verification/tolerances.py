"""The tolerance of each compared tensor, from the path that computes it.

A tensor's path is the subgraph between it and the nearest compared tensors or model inputs before it. Verification
can override those with the source's values, so nothing outside the path contributes to the tensor's error.
"""

import operator
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from passes import normalise
from passes.type_legalization.half_floats import VALUE_PRESERVING_OPS
from patterns import CompileError, Op
from patterns.graph.editor import RewriteRecord
from patterns.graph.views import get_subgraphs, get_used_values, is_constant

# Tolerances are fractions of the tensor's largest magnitude.
FLOAT32_TOLERANCE = 1e-4
APPROXIMATE_TOLERANCE = 1e-2
_EPSILONS_PER_ROUNDING = 1.5
_MAX_EPSILONS_PER_PATH = 10
_MACHINE_EPSILONS = {
    dtype: 2.0**-dtype.mantissa_bitwidth for dtype in ir.DataType if dtype.is_floating_point() and dtype.bitwidth < 32
}


@dataclass(frozen=True)
class Tolerance:
    """The largest relative error of one tensor, and whether an approximate rule changed its path."""

    relative_error: float
    is_approximate: bool


def find_approximated_nodes(rewrite_log: Iterable[RewriteRecord]) -> set[str]:
    """Return the names of the source nodes that an approximate rule replaced."""
    return {name for rewrite in rewrite_log if rewrite.approximate for name in rewrite.sources}


def compute_tolerances(
    source: ir.Model, compiled: ir.Model, source_names: dict[str, str], approximated_nodes: Collection[str]
) -> dict[str, Tolerance]:
    """Return a tolerance for each key of `source_names`, which maps compared tensors to their source tensors."""
    if not approximated_nodes and not _has_low_precision_floats(source):
        return dict.fromkeys(source_names, Tolerance(FLOAT32_TOLERANCE, is_approximate=False))
    with suppress(CompileError):  # ONNX Runtime may run a model that canonicalization rejects
        source = normalise(source).model  # infers types, and names the nodes as the rewrite log does
    boundary = {*source_names.values(), *(value.name or "" for value in source.graph.inputs)}

    def get_epsilon(node: ir.Node) -> float:
        return _get_rounding_epsilon(node, boundary)

    def is_approximated(node: ir.Node) -> bool:
        return any(Op(member).origin in approximated_nodes for member in _get_nested_nodes(node))

    epsilon_sums = accumulate_over_paths(source.graph, boundary, get_epsilon, operator.add)
    max_epsilons = accumulate_over_paths(source.graph, boundary, get_epsilon)
    # Both graphs count: a later rewrite can merge the approximated node into another, or share it among several paths.
    approximate_in_source = accumulate_over_paths(source.graph, boundary, is_approximated)
    approximate_in_compiled = accumulate_over_paths(compiled.graph, source_names, is_approximated)
    tolerances = {}
    for name, source_name in source_names.items():
        is_approximate = bool(approximate_in_source.get(source_name) or approximate_in_compiled.get(name))
        rounding_error = min(
            _EPSILONS_PER_ROUNDING * epsilon_sums.get(source_name, 0),
            _MAX_EPSILONS_PER_PATH * max_epsilons.get(source_name, 0),
        )
        base = APPROXIMATE_TOLERANCE if is_approximate else FLOAT32_TOLERANCE
        tolerances[name] = Tolerance(max(base, rounding_error), is_approximate)
    return tolerances


def accumulate_over_paths(
    graph: ir.Graph,
    boundary: Collection[str],
    get_weight: Callable[[ir.Node], float],
    combine: Callable[[float, float], float] = max,
) -> dict[str, float]:
    """Return, by tensor name, the largest `combine` of node weights over a chain that starts at `boundary` tensors."""
    totals: dict[str, float] = {}
    for node in graph:
        names = (value.name or "" for value in get_used_values(node))
        upstream = max((totals.get(name, 0) for name in names if name not in boundary), default=0)
        total = combine(upstream, get_weight(node))
        totals.update((value.name, total) for value in node.outputs if value.name)
    return totals


def _get_rounding_epsilon(node: ir.Node, boundary: Collection[str]) -> float:
    """Return the machine epsilon of the low-precision arithmetic in `node`, or 0 if both models must round alike."""
    if node.op_type in VALUE_PRESERVING_OPS or all(map(is_constant, node.outputs)):
        return 0
    if node.op_type == "Cast" and all(value.name in boundary for value in get_used_values(node)):
        return 0
    values = [value for member in _get_nested_nodes(node) for value in member.outputs]
    return max(_MACHINE_EPSILONS.get(value.dtype or ir.DataType.FLOAT, 0) for value in values)


def _get_nested_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in get_subgraphs(node) for inner in body.all_nodes())]


def _has_low_precision_floats(model: ir.Model) -> bool:
    """Return whether an input, initializer or attribute of `model` introduces a float type below 32 bits."""
    dtypes: list[object] = [value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())]
    for body in [model.graph, *(function.graph for function in model.functions.values())]:
        for attribute in (attribute for node in body.all_nodes() for attribute in node.attributes.values()):
            if attribute.name in ("to", "dtype") and attribute.type == ir.AttributeType.INT:
                dtypes.append(attribute.value)
            elif attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                dtypes.append(attribute.value.dtype)
    return any(dtype in _MACHINE_EPSILONS for dtype in dtypes)
