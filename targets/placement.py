"""How a vendor's own tool places and groups nodes, beyond the operator support table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import onnx_ir as ir

from targets.plan import ExecutionPlan


class FusionMatch(NamedTuple):
    """Nodes that match the fusion pattern `name`, the root node first."""

    name: str
    nodes: list[ir.Node]


class SubgraphGrouping(NamedTuple):
    """The result of a vendor's own partitioner."""

    subgraph_count: int
    host_fallbacks: dict[ir.Node, str]  # supported nodes that it moves to the host, each with the reason
    limit_violations: Sequence[str] = ()  # subgraph limits at which the vendor's tool stops


@dataclass(frozen=True)
class MergedChain:
    """Convolutions that one kernel call computes."""

    kind: str  # CDC, CD or DC: C is an ordinary convolution, and D a depthwise one
    convolutions: list[str]
    bytes_saved: int


@dataclass(frozen=True)
class MergeSummary:
    """Memory traffic in bytes for one run: the float32 tensors that convolutions read and write."""

    chains: list[MergedChain]
    bytes_unmerged: int
    bytes_saved: int
    bytes_saved_by_vendor: int  # by the vendor's own merging pass
    differences: list[str]  # where that pass would merge other chains, one message each
    notes: list[str]  # for the summary


class KernelLibrary(Protocol):
    """A target that is a library of CPU kernels, not an accelerator. Each kernel call is a partition."""

    def find_calls(self, nodes: Sequence[ir.Node]) -> list[FusionMatch]:
        """Return the nodes of each kernel call among the supported `nodes`, which are in topological order."""

    def summarize_calls(self, model: ir.Model, plan: ExecutionPlan) -> MergeSummary:
        """Return the memory traffic that the kernel calls of `plan` save."""


@dataclass(frozen=True, kw_only=True)
class PlacementModel:
    """The placement rules of a vendor's tool. By default, it offloads every supported node."""

    # By operator type, the optional parameters for which the importer has no default. A compiled model has them all.
    required_parameters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    host_ops: Collection[str] | None = None  # the operators that the vendor's runtime has host kernels for; None: all
    folds_constants: bool = False
    splits_components: bool = False  # each connected component of a partition becomes a subgraph
    # The vendor documents host nodes only after the accelerator's, and its tool cannot load a host operator.
    host_tail_only: bool = False
    # Given the nodes in order and the unsupported ones, returns the supported nodes that fall back to the host.
    find_host_fallbacks: Callable[[Sequence[ir.Node], Collection[ir.Node]], Mapping[ir.Node, str]] | None = None
    # The vendor's own partitioner, given the nodes in order, the supported ones, and the vendor fusion patterns.
    group_subgraphs: (
        Callable[[Sequence[ir.Node], Collection[ir.Node], Sequence[FusionMatch]], SubgraphGrouping] | None
    ) = None
    kernel_library: KernelLibrary | None = None
