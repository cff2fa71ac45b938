"""Operators that a vendor accepts only in its own domain, because its opset predates them."""

import math

import onnx_ir as ir

from passes.base import copy_model
from passes.context import PassContext
from passes.legalization.legalize import TargetPass
from passes.legalization.planner import Planner
from passes.lowering.sampling.deformable import lower_deform_conv_by_tap
from passes.opset.schema_changes import GRID_SAMPLE_MODES_BEFORE_20
from patterns import Op
from patterns.graph.editor import RewriteRecord
from patterns.graph.views import get_qualified_op_type
from patterns.matcher import Matcher
from targets import Target, find_target, get_families

_SAMPLING_OPS = ("DeformConv", "GridSample")
_RUNTIME_DOMAIN = "com.microsoft"  # where ONNX Runtime offers its kernel of the standard operator, at any opset


class UseVendorDomain(TargetPass):
    """Move a GridSample to the vendor's domain, if the table lists it there and no lowering beats the host.

    This includes the GridSamples that a DeformConv is lowered to.
    """

    name = "vendor-domain"

    def run(self, context: PassContext) -> None:
        editor = context.editor
        domain = _find_vendor_domain(self.target)
        if domain is None:
            return
        planner = self.get_planner(context)
        for op in [Op(node) for node in editor.model.graph if get_qualified_op_type(node) in _SAMPLING_OPS]:
            if op.is_frozen or planner.estimate_cost([op.node]) < planner.estimate_host_cost(op):
                continue
            if op.type == "DeformConv":
                is_moved = self._lower_deform_conv(planner, op.node, domain)
            else:
                is_moved = self._move_to_domain(op.node, domain)
            if is_moved:
                editor.model.opset_imports[domain] = 1
                editor.record(RewriteRecord(self.name, (op.origin,)))
        editor.flush_commits()

    def _move_to_domain(self, node: ir.Node, domain: str) -> bool:
        """Move the GridSample `node` to `domain` if the target supports it there, and return whether it does."""
        mode = Op(node).mode
        _set_domain_and_mode(node, domain, GRID_SAMPLE_MODES_BEFORE_20[mode])
        if self.target.find_rejection_reason(Op(node)):
            _set_domain_and_mode(node, "", mode)
        return node.domain == domain

    def _lower_deform_conv(self, planner: Planner, node: ir.Node, domain: str) -> bool:
        """Lower the DeformConv `node` to GridSamples in `domain` if that ends legal, and return whether it does."""
        editor, lowering = planner.editor, lower_deform_conv_by_tap
        if not lowering.is_enabled(editor) or (candidate := lowering.propose(editor, Matcher(node))) is None:
            return False
        nodes = candidate.builder.nodes
        is_moved = all(self._move_to_domain(each, domain) for each in nodes if each.op_type == "GridSample")
        if is_moved and planner.estimate_cost(nodes) < math.inf:
            editor.model.opset_imports[domain] = 1
            editor.commit(candidate)
            return True
        candidate.discard()
        return False


def _set_domain_and_mode(node: ir.Node, domain: str, mode: str) -> None:
    node.domain, node.attributes["mode"] = domain, ir.AttrString("mode", mode)


def move_to_runtime_domain(model: ir.Model) -> ir.Model:
    """Return `model`, or a copy whose vendor GridSample nodes are in a domain for which ONNX Runtime has a kernel."""
    if not any(map(_is_vendor_grid_sample, model.graph)):
        return model
    copy = copy_model(model)
    copy.opset_imports.setdefault(_RUNTIME_DOMAIN, 1)
    for node in filter(_is_vendor_grid_sample, copy.graph):
        node.domain = _RUNTIME_DOMAIN
    return copy


def _is_vendor_grid_sample(node: ir.Node) -> bool:
    if node.op_type != "GridSample" or not node.domain:
        return False
    return any(node.domain == _find_vendor_domain(find_target(family.name)) for family in get_families())


def _find_vendor_domain(target: Target) -> str | None:
    """Return the domain in which the operator table of `target` lists GridSample, or None."""
    return next((key.rpartition(".")[0] for key in target.ops or () if key.endswith(".GridSample")), None)
