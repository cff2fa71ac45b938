"""The pass pipeline, in execution order."""

from collections.abc import Sequence

from passes.base import Pass, Rewrites
from passes.canonicalization.duplicates import MergeDuplicates
from passes.canonicalization.folding import Canonicalize, FoldConstants
from passes.importing.stage import ImportOperators
from passes.layout.assignment import AssignLayout
from passes.legalization.importer import AdaptToImporter
from passes.legalization.legalize import ChooseForms, Legalize, Tidy
from passes.legalization.output_placement import AnchorTails
from passes.opset.convert import Spell
from passes.opset.vendor_domain import UseVendorDomain
from passes.partitioning.input_conversions import FreezeInputStages
from passes.partitioning.partition import PartitionGraph
from passes.quantization.clipping import ClipActivations
from passes.quantization.division import ExposeReciprocals
from passes.quantization.equalization import EqualizeChannels, SplitGates
from passes.quantization.masks.rules import ShrinkMasks
from passes.quantization.range_extension import AddHeadroom
from passes.quantization.weight_rounding import RoundWeights
from passes.type_legalization.adapt import AdaptTensors
from patterns import Rule, RuleSet
from targets import Target

normalise = Canonicalize()
fold_constants = FoldConstants()
merge_duplicates = MergeDuplicates()
simplify = Rewrites(
    RuleSet.from_package("passes.simplifying"), "simplify", "Remove no-ops and shorten chains of data movement."
)
_WEIGHT_FOLDING_RULES = RuleSet.from_package("passes.fusion.weights")
_FUSION_RULES = RuleSet(
    rule for rule in RuleSet.from_package("passes.fusion") if rule not in set(_WEIGHT_FOLDING_RULES)
)
fuse = Rewrites(
    _FUSION_RULES + simplify.rules, "fuse", "Fuse each decomposed norm, activation or shuffle into one operator."
)
fold_weights = Rewrites(
    _WEIGHT_FOLDING_RULES + simplify.rules,
    "fold-weights",
    "Fold BatchNorm, constant arithmetic and padding into weights.",
)

# The search of `--calibrate` gives these their parameters, and runs those that it accepts after the partition pass.
CALIBRATED_PASSES = (SplitGates(), EqualizeChannels(), ClipActivations(), RoundWeights())


def pipeline(target: Target, rules: Sequence[Rule] = ()) -> list[Pass]:
    """Return the passes for `target`. `rules` are user-defined, and are tried before the built-in ones."""
    user_rules = [rule for rule in rules if rule.purpose == "rule"]
    return [
        normalise,
        FreezeInputStages(target),
        ImportOperators(target, rules),
        FoldConstants(fold_all_indices=target.is_accelerator),
        simplify,
        merge_duplicates,
        *([Rewrites(user_rules, "user-rules", "Apply the user's own rules.")] if user_rules else []),
        fuse,
        AdaptTensors(target, rules),
        fold_weights,
        ShrinkMasks(target, rules),
        AssignLayout(target, rules),
        ChooseForms(target, rules),
        UseVendorDomain(target),
        Legalize(target, rules),
        Tidy(target, rules, fold_weights.rules),
        ExposeReciprocals(target),
        AddHeadroom(target),
        AnchorTails(target),
        AdaptToImporter(target),
        PartitionGraph(target),
        Spell(target),
    ]
