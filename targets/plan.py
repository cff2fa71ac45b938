"""The execution plan: the device and bit width of every node of a model.

`passes.partitioning` writes it. The report, `--require-offload`, `--split`, the simulator and the vendor config only
read it. Nodes and tensors are identified by name, so a plan stays valid after opset conversion and in model copies.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from targets.input_format import InputFormat, InputStage


class HostReason(Enum):
    """Why a node is not in an accelerator partition."""

    UNSUPPORTED = "unsupported"  # by the operator support table, or at the target's opset
    VENDOR_FALLBACK = "vendor fallback"  # supported, but the vendor's tool moves it because of its neighbors
    NO_KERNEL = "no kernel"  # supported, but in no call of a kernel library
    REQUESTED = "requested"  # by `--keep-on-host`
    TRANSFER_COST = "transfer cost"  # the transfers cost more than the accelerator saves
    HOST_TAIL = "host tail"  # it follows host nodes, and the toolchain allows only one host partition
    GROUPED = "grouped"  # it cannot be separated from another host node
    ACCURACY = "accuracy"  # int8 is not accurate enough, and the accelerator has no int16
    MIXED_SCALES = "mixed scales"  # it joins values that cannot share one int8 scale
    OUTPUT_RESHAPE = "output reshape"  # it only sets the shape of a model output
    INPUT_CONVERSION = "input conversion"  # the vendor config replaces it by the accelerator's input stage

    @property
    def is_forced(self) -> bool:
        """Whether the vendor's tool would offload the node unless its config says otherwise."""
        return self.name in ("REQUESTED", "TRANSFER_COST", "HOST_TAIL", "GROUPED", "ACCURACY", "MIXED_SCALES")

    @property
    def computes_on_host(self) -> bool:
        """Whether the board's CPU does any work for the node."""
        return self not in (HostReason.OUTPUT_RESHAPE, HostReason.INPUT_CONVERSION)


@dataclass(frozen=True)
class HostFallback:
    """A `HostReason`, with a sentence for the user."""

    reason: HostReason
    detail: str


@dataclass(frozen=True)
class FusionGroup:
    """Nodes that run as one kernel, unsplit and without requantization. A host group has one node."""

    kind: str  # the name of the fusion pattern, or the operator type of a single node
    nodes: tuple[str, ...]  # in execution order
    is_vendor_pattern: bool = False  # the importer replaces the nodes by one layer
    host_fallback: HostFallback | None = None  # None on the accelerator
    int16_nodes: tuple[str, ...] = ()  # the other nodes of an accelerator group compute in int8
    int16_tensors: tuple[str, ...] = ()  # the activations that `int16_nodes` quantize


@dataclass(frozen=True)
class Partition:
    """Nodes that run together, on the accelerator or on the host."""

    name: str
    on_accelerator: bool
    nodes: tuple[str, ...]

    @property
    def device(self) -> str:
        return "accelerator" if self.on_accelerator else "host"


@dataclass(frozen=True)
class ExecutionPlan:
    """Fusion groups and partitions, both in execution order. Nodes that the vendor folds are in neither."""

    groups: tuple[FusionGroup, ...]
    partitions: tuple[Partition, ...]
    subgraph_count: int  # as the vendor's tool counts them
    input_formats: Mapping[str, InputFormat]  # by input name
    limit_violations: tuple[str, ...] = ()  # subgraph limits at which the vendor's tool stops
    # By input name, the preprocessing that the vendor config applies in place of `INPUT_CONVERSION` nodes.
    input_stages: Mapping[str, InputStage] = field(default_factory=dict)

    @cached_property
    def host_fallbacks(self) -> Mapping[str, HostFallback]:
        """The nodes that the vendor's runtime runs on the host, by name. Input conversions are not among them."""
        return {
            group.nodes[0]: group.host_fallback
            for group in self.groups
            if group.host_fallback and group.host_fallback.reason is not HostReason.INPUT_CONVERSION
        }

    @property
    def accelerator_groups(self) -> list[FusionGroup]:
        return [group for group in self.groups if group.host_fallback is None]

    @property
    def accelerator_partitions(self) -> list[Partition]:
        return [partition for partition in self.partitions if partition.on_accelerator]

    @property
    def forced_host_nodes(self) -> list[str]:
        """The host nodes that the vendor config must list."""
        return [name for name, fallback in self.host_fallbacks.items() if fallback.reason.is_forced]

    @property
    def int16_nodes(self) -> list[str]:
        return [name for group in self.groups for name in group.int16_nodes]

    @property
    def int16_tensors(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.int16_tensors))

    def get_nodes_with_reason(self, reason: HostReason) -> list[str]:
        """Return the names of the nodes that are off the accelerator for `reason`."""
        return [group.nodes[0] for group in self.groups if group.host_fallback and group.host_fallback.reason is reason]
