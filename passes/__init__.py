"""The compiler's passes and rewrite rules. Each can be imported from here by name, and run alone.

from passes import Rewrites, fuse, fuse_gelu

fuse(model).model
Rewrites([fuse_gelu])(model).model
"""

from passes.base import Pass, Rewrites
from passes.importing.stage import Dequantize, ImportOperators
from passes.layout.assignment import AssignLayout
from passes.legalization.importer import AdaptToImporter
from passes.legalization.legalize import ChooseForms, Legalize, Tidy
from passes.legalization.output_placement import AnchorTails
from passes.lowering.resize.pytorch import TorchResize
from passes.opset.convert import Spell
from passes.opset.vendor_domain import UseVendorDomain
from passes.partitioning.input_conversions import FreezeInputStages
from passes.partitioning.partition import PartitionGraph
from passes.pipeline import fold_constants, fold_weights, fuse, merge_duplicates, normalise, pipeline, simplify
from passes.quantization.clipping import ClipActivations
from passes.quantization.division import ExposeReciprocals
from passes.quantization.equalization import EqualizeChannels, SplitGates
from passes.quantization.masks.rules import ShrinkMasks
from passes.quantization.range_extension import AddHeadroom
from passes.quantization.weight_rounding import RoundWeights
from passes.type_legalization.adapt import AdaptTensors
from patterns import Rule
from targets import Partition, find_target

__all__ = [
    "AdaptTensors",
    "AdaptToImporter",
    "AddHeadroom",
    "AnchorTails",
    "AssignLayout",
    "ChooseForms",
    "ClipActivations",
    "Dequantize",
    "EqualizeChannels",
    "ExposeReciprocals",
    "FreezeInputStages",
    "ImportOperators",
    "Legalize",
    "Partition",
    "PartitionGraph",
    "Pass",
    "Rewrites",
    "RoundWeights",
    "ShrinkMasks",
    "Spell",
    "SplitGates",
    "Tidy",
    "TorchResize",
    "UseVendorDomain",
    "fold_constants",
    "fold_weights",
    "fuse",
    "get_all_rules",
    "merge_duplicates",
    "normalise",
    "pipeline",
    "simplify",
]


def get_all_rules() -> dict[str, Rule]:
    """Return every built-in rule by name, in pipeline order."""
    return {rule.name: rule for compiler_pass in pipeline(find_target("onnx")) for rule in compiler_pass.rules}


def __getattr__(name: str) -> Rule:
    if name.startswith("_") or name not in (rules := get_all_rules()):
        raise AttributeError(f"there is no pass or rule called {name}")
    return rules[name]
