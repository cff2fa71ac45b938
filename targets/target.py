"""The description of an accelerator: supported operators, fusion patterns, quantization and cost."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from patterns import Op, Pattern, Tensor
from patterns.expression import get_root_types
from patterns.graph.views import get_qualified_op_type, is_constant
from patterns.matcher import DispatchKey, can_match, get_dispatch_key, match_pattern
from targets.cost import CostModel
from targets.limits import Constraint, is_weight
from targets.placement import FusionMatch, PlacementModel
from targets.quantization import QuantizationSpec
from targets.toolchain import Toolchain

OLDEST_OPSET = 11


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    """An operator support table, with the models of placement, quantization and cost, and the vendor's toolchain."""

    name: str
    variant: str = ""  # the device and SDK, where there is a choice
    evidence: str = "a user-defined operator table"  # the source of the support data

    opset: int | None = None  # the opset to write; None keeps the model's own
    newest_opset: int | None = None  # the newest opset that the vendor's tool loads
    # An operator that is not listed is unsupported. None: there is no accelerator, and every node is legal.
    ops: Mapping[str, Sequence[Constraint[Op]]] | None = None
    every_tensor: Sequence[Constraint[Tensor]] = ()  # these may read only the type and shape
    every_node: Sequence[Constraint[Op]] = ()
    # Vendor fusion patterns: the importer replaces each by one layer. Their nodes are exempt from the table.
    fused: Mapping[str, Pattern] = field(default_factory=dict)
    fused_until_opset: Mapping[str, int] = field(default_factory=dict)  # the newest opset at which a pattern matches
    # Supported nodes that run as one kernel, which no partition may separate.
    layers: Mapping[str, Pattern] = field(default_factory=dict)

    placement: PlacementModel = field(default_factory=PlacementModel)
    quantization: QuantizationSpec | None = None
    cost: CostModel = field(default_factory=CostModel)
    toolchain: Toolchain | None = None

    @property
    def quantizes_activations(self) -> bool:
        """Whether every offloaded node reads quantized tensors."""
        return self.quantization is not None and self.quantization.kernel is None

    @property
    def is_accelerator(self) -> bool:
        return self.ops is not None

    def find_rejection_reason(self, op: Op) -> str | None:
        """Return why the accelerator does not support `op` as an unfused node, or None if it does."""
        if self.ops is None:
            return None
        constraints = self.ops.get(op.type)
        if constraints is None:
            return f"{op.type} is not supported"
        if reason := self._find_tensor_rejection_reason(op):
            return reason
        for constraint in (*self.every_node, *constraints):
            if reason := constraint.find_rejection_reason(op):
                return reason
        return None

    def match_vendor_patterns(self, nodes: Sequence[ir.Node]) -> list[FusionMatch]:
        """Return the matches of `fused` in the topologically sorted `nodes` that satisfy `every_tensor`."""
        matches = self._vendor_pattern_matcher.find_matches(nodes)
        return [
            match for match in matches if not any(self._find_tensor_rejection_reason(Op(node)) for node in match.nodes)
        ]

    def match_fused_kernels(self, nodes: Sequence[ir.Node]) -> list[FusionMatch]:
        """Return the matches of `layers` in the topologically sorted `nodes`."""
        return self._kernel_matcher.find_matches(nodes)

    def _find_tensor_rejection_reason(self, op: Op) -> str | None:
        """Return why a variable input or an output of `op` violates `every_tensor`, or None."""
        for value in (*op.node.inputs, *op.node.outputs):
            if value is None or is_constant(value):
                continue
            type_, shape = value.type, value.shape
            signature = (type_.dtype, shape.dims) if type(type_) is ir.TensorType and shape is not None else None
            if signature in self._accepted_signatures or value.name == "" or is_weight(tensor := Tensor(value)):
                continue
            for constraint in self.every_tensor:
                if reason := constraint.find_rejection_reason(tensor):
                    return reason
            if signature:
                self._accepted_signatures.add(signature)
        return None

    @cached_property
    def _accepted_signatures(self) -> set[Hashable]:
        """A cache of the (element type, shape) pairs that satisfy `every_tensor`. A model has few distinct pairs."""
        return set()

    @cached_property
    def _vendor_pattern_matcher(self) -> "_FusionMatcher":
        disabled = {name for name, max_opset in self.fused_until_opset.items() if (self.opset or 0) > max_opset}
        return _FusionMatcher({name: pattern for name, pattern in self.fused.items() if name not in disabled})

    @cached_property
    def _kernel_matcher(self) -> "_FusionMatcher":
        return _FusionMatcher(self.layers)


class _FusionMatcher:
    """Matches named patterns against a node list, indexed by dispatch key."""

    def __init__(self, patterns: Mapping[str, Pattern]) -> None:
        self._patterns = patterns
        self._roots = {root for pattern in patterns.values() for root in get_root_types(pattern)}
        self._index: dict[DispatchKey, list[str]] = {}

    def find_matches(self, nodes: Sequence[ir.Node]) -> list[FusionMatch]:
        """Return disjoint matches in the topologically sorted `nodes`. Later root nodes take precedence."""
        unmatched, matches = set(nodes), []
        for node in [node for node in reversed(nodes) if get_qualified_op_type(node) in self._roots]:
            key = get_dispatch_key(node)
            if key not in self._index:
                self._index[key] = [name for name, pattern in self._patterns.items() if can_match(pattern, key)]
            for name in self._index[key] if node in unmatched else ():
                members = match_pattern(self._patterns[name], node)
                if members and unmatched.issuperset(members):
                    unmatched.difference_update(members)
                    matches.append(FusionMatch(name, members))
                    break
        return matches[::-1]


@dataclass(frozen=True)
class Family:
    """The variants of a target that `-t`, `--device` and `--sdk` choose from. The first of each is the default."""

    name: str
    description: str
    build: Callable[[str, str], Target]  # from a device and an SDK; "" where there is no choice
    aliases: Sequence[str] = ()
    devices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the aliases of each device
    sdks: Sequence[str] = ()
    default_sdks: Mapping[str, str] = field(default_factory=dict)  # by device, where it is not the first

    def get_default_sdk(self, device: str) -> str:
        return self.default_sdks.get(device) or next(iter(self.sdks), "")
