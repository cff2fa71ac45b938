"""Selects the convolution chains to merge, so that the saved memory traffic is maximal."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from patterns import Tensor
from targets.plan import ExecutionPlan
from targets.synet.stages import Stage, find_stages


@dataclass(frozen=True)
class Chain:
    """Consecutive stages, each of which is the sole consumer of the previous one."""

    stages: tuple[Stage, ...]

    def __str__(self) -> str:
        return " + ".join(stage.conv.name for stage in self.stages)

    @property
    def kind(self) -> str:
        """The stage types: C for an ordinary convolution, and D for a depthwise one."""
        return "".join("D" if stage.is_depthwise else "C" for stage in self.stages)

    @property
    def has_kernel_pattern(self) -> bool:
        """Whether the kernel implements this sequence of stage types."""
        last = self.stages[-1]
        return self.kind in ("CDC", "CD", "DC") and (last.is_depthwise or last.conv.kernel_shape[0] == 1)

    @property
    def rejection_reason(self) -> str | None:
        """Why the kernel's Init rejects this chain although `has_kernel_pattern` is true, or None."""
        last = self.stages[-1]
        if not last.is_depthwise and max(last.conv.strides) > 1:
            return f"{last.conv.name}: needs stride 1 after a depthwise convolution"
        return next(
            (f"{stage.conv.name}: {stage.rejection_reason}" for stage in self.stages if stage.rejection_reason), None
        )

    @property
    def miscompilation_reason(self) -> str | None:
        """Why the kernel would compute a wrong result for this chain, or None."""
        return next(
            (
                f"{stage.conv.name}: {stage.miscompilation_reason}"
                for stage in self.stages
                if stage.miscompilation_reason
            ),
            None,
        )

    @property
    def bytes_saved(self) -> int:
        """The memory traffic that merging saves: one write and one read of each intermediate tensor."""
        return sum(2 * stage.output.nbytes for stage in self.stages[:-1])

    @property
    def statistics_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors of the kernel's three pairs of statistics."""
        return self.stages[0].conv.input, self.stages[-1].conv.input, self.stages[-1].output

    @property
    def quantized_tensors(self) -> list[Tensor]:
        """The tensors whose statistics affect the result when the chain's input and output are float."""
        return [stage.conv.input for stage in self.stages if not stage.is_depthwise]


def find_stage_sequences(stages: Sequence[Stage]) -> list[tuple[Stage, ...]]:
    """Split `stages` into maximal sequences in which each stage is the sole consumer of the previous one."""
    sequences: list[list[Stage]] = []
    sequence_by_output: dict[Tensor, list[Stage]] = {}
    for stage in stages:
        sequence = sequence_by_output.pop(stage.conv.input, []) if stage.conv.input.has_one_consumer else []
        if not sequence:
            sequences.append(sequence)
        sequence.append(stage)
        sequence_by_output[stage.output] = sequence
    return [tuple(sequence) for sequence in sequences]


def select_optimal_chains(sequence: tuple[Stage, ...]) -> list[Chain]:
    """Return the disjoint chains of `sequence` that save the most bytes, by dynamic programming from its end."""
    best_saving, best_chain = [0] * (len(sequence) + 1), dict[int, Chain]()
    for start in reversed(range(len(sequence))):
        best_saving[start] = best_saving[start + 1]
        for chain in (Chain(sequence[start : start + length]) for length in (2, 3)):
            total = chain.bytes_saved + best_saving[start + len(chain.stages)]
            if (
                total >= best_saving[start]
                and chain.has_kernel_pattern
                and not (chain.rejection_reason or chain.miscompilation_reason)
            ):
                best_saving[start], best_chain[start] = total, chain
    selected, next_index = [], 0
    for start, chain in reversed(best_chain.items()):
        if start >= next_index:
            selected.append(chain)
            next_index = start + len(chain.stages)
    return selected


def find_chains(nodes: Sequence[ir.Node]) -> list[Chain]:
    """Return the chains to merge among the topologically sorted `nodes`."""
    return [chain for sequence in find_stage_sequences(find_stages(nodes)) for chain in select_optimal_chains(sequence)]


def find_planned_chains(model: ir.Model, plan: ExecutionPlan) -> list[Chain]:
    """Return the chains that `plan` runs as kernel calls."""
    merged = {name for group in plan.accelerator_groups for name in group.nodes}
    return find_chains([node for node in model.graph if node.name in merged])
