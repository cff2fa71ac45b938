"""Targets: operator support tables, with models of placement, quantization and cost, and the vendors' toolchains."""

from targets.cost import CostModel
from targets.placement import PlacementModel
from targets.plan import ExecutionPlan, FusionGroup, HostReason, Partition
from targets.quantization import QuantizationSpec
from targets.registry import find_target, get_families
from targets.target import Family, Target
from targets.toolchain import BuildResult, Toolchain

__all__ = [
    "BuildResult",
    "CostModel",
    "ExecutionPlan",
    "Family",
    "FusionGroup",
    "HostReason",
    "Partition",
    "PlacementModel",
    "QuantizationSpec",
    "Target",
    "Toolchain",
    "find_target",
    "get_families",
]
