"""Merged convolutions as kernel calls, and the memory traffic that they save."""

from collections.abc import Sequence

import onnx_ir as ir

from patterns import Op
from targets.placement import FusionMatch, MergedChain, MergeSummary
from targets.plan import ExecutionPlan
from targets.synet.chains import find_chains, find_planned_chains, find_stage_sequences
from targets.synet.greedy import describe_differences, select_greedy_chains
from targets.synet.stages import find_stages


class MergedConvolutions:
    """The `KernelLibrary` of Simd's INT8 merged convolution."""

    def find_calls(self, nodes: Sequence[ir.Node]) -> list[FusionMatch]:
        return [
            FusionMatch(f"merged {chain.kind}", [node for stage in reversed(chain.stages) for node in stage.nodes])
            for chain in find_chains(nodes)
        ]

    def summarize_calls(self, model: ir.Model, plan: ExecutionPlan) -> MergeSummary:
        chains, sequences = find_planned_chains(model, plan), find_stage_sequences(find_stages(list(model.graph)))
        convs = [op for op in map(Op, model.graph) if op.type == "Conv" and op.input.is_static and op.output.is_static]
        vendor_chains = [
            chain for sequence in sequences for chain in select_greedy_chains(sequence) if not chain.rejection_reason
        ]
        total_bytes = sum(conv.input.nbytes + conv.output.nbytes for conv in convs)
        saved_bytes, vendor_saved_bytes = (
            sum(c.bytes_saved for c in selection) for selection in (chains, vendor_chains)
        )
        summary = (
            f"Merged chains: {len(chains)}. They save {_format_size(saved_bytes)} of the {_format_size(total_bytes)} "
            f"that convolutions read and write; Synet's own pass would save {_format_size(vendor_saved_bytes)}."
        )
        warnings = [  # Synet's own pass does not check pads
            f"Synet would merge {chain} unless mergeInt8Convolutions is off, "
            f"and may compute it incorrectly ({chain.miscompilation_reason})."
            for chain in vendor_chains
            if chain.miscompilation_reason
        ]
        return MergeSummary(
            chains=[MergedChain(c.kind, [stage.conv.name for stage in c.stages], c.bytes_saved) for c in chains],
            bytes_unmerged=total_bytes,
            bytes_saved=saved_bytes,
            bytes_saved_by_vendor=vendor_saved_bytes,
            differences=[message for sequence in sequences for message in describe_differences(sequence)],
            notes=[summary, *warnings],
        )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"
