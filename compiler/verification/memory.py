"""Estimates the activation memory of a model from its shapes, so that verification does not exhaust the machine."""

import onnx_ir as ir

from passes import normalise
from patterns import CompileError
from patterns.graph.editor import iterate_graphs
from patterns.graph.views import get_known_bytes, get_used_values
from patterns.semantics.runtime import NotRunnable

MAX_LIVE_BYTES = 4 << 30  # of tensors that one run holds at once, besides the weights


def require_memory(size: int) -> None:
    """Raise `NotRunnable` if `size` bytes exceed `MAX_LIVE_BYTES`."""
    if size > MAX_LIVE_BYTES:
        raise NotRunnable(
            f"Its tensors need {size / 2**30:,.1f} GiB at once, and the limit is {MAX_LIVE_BYTES >> 30} GiB"
        )


def estimate_live_bytes(model: ir.Model) -> int:
    """Return the peak size of the live activations. A tensor of unknown shape counts as 0."""
    return max(map(_compute_peak_bytes, iterate_graphs(model.graph)))


def infer_live_bytes(model: ir.Model) -> int:
    """Return `estimate_live_bytes` after shape inference, for a model that may not declare its intermediate shapes."""
    try:
        return estimate_live_bytes(normalise(model).model)
    except CompileError:  # ONNX Runtime may run a model that canonicalization rejects
        return estimate_live_bytes(model)


def _compute_peak_bytes(graph: ir.Graph) -> int:
    live = {value: _get_activation_bytes(value) for value in (*graph.inputs, *graph.outputs)}
    total = peak = sum(live.values())
    for node in reversed(graph):
        for value in (*node.outputs, *get_used_values(node)):
            if value not in live:
                live[value] = _get_activation_bytes(value)
                total += live[value]
        peak = max(peak, total)
        total -= sum(map(live.pop, node.outputs))
    return peak


def _get_activation_bytes(value: ir.Value) -> int:
    return 0 if value.is_initializer() else get_known_bytes(value)
