"""Models the greedy merging pass of Synet's optimizer with default settings: src/Cvt/Optimizer of Synet 1.0.7."""

from collections.abc import Sequence

from targets.synet.chains import Chain, select_optimal_chains
from targets.synet.stages import Stage

_MAX_INPUT_CHANNELS = 512  # mergeConvolutionsInputNumMax
_MAX_OUTPUT_CHANNELS = 256  # mergeTwoConvolutionsOutputNumMax


def select_greedy_chains(sequence: tuple[Stage, ...]) -> list[Chain]:
    """Return the chains that Synet merges in `sequence`: triples in order, then pairs. It ignores strides and pads."""
    selected: dict[int, Chain] = {}
    merged_stages: set[Stage] = set()
    for length in (3, 2):
        for start in range(len(sequence) - length + 1):
            chain = Chain(sequence[start : start + length])
            if (
                chain.has_kernel_pattern
                and merged_stages.isdisjoint(chain.stages)
                and not _find_skip_reason(sequence, start, chain)
            ):
                selected[start] = chain
                merged_stages.update(chain.stages)
    return [selected[start] for start in sorted(selected)]


def describe_differences(sequence: tuple[Stage, ...]) -> list[str]:
    """Return a message for each chain of `sequence` that only one of the optimal and greedy selections has."""
    optimal, greedy = dict.fromkeys(select_optimal_chains(sequence)), dict.fromkeys(select_greedy_chains(sequence))
    starts, messages = {stage: index for index, stage in enumerate(sequence)}, []
    for chain in (chain for chain in optimal if chain not in greedy):
        reason = _find_skip_reason(sequence, starts[chain.stages[0]], chain) or "it merges an overlapping chain first"
        messages.append(f"Synet would not merge {chain}: {reason}.")
    for chain in (chain for chain in greedy if chain not in optimal):
        if chain.rejection_reason:
            messages.append(f"Synet would merge {chain}, which the kernel rejects ({chain.rejection_reason}).")
        elif chain.miscompilation_reason:
            messages.append(
                f"Synet would merge {chain}, which the kernel may compute incorrectly ({chain.miscompilation_reason})."
            )
        else:
            messages.append(f"Synet would merge {chain} instead.")
    return messages


def _find_skip_reason(sequence: Sequence[Stage], start: int, chain: Chain) -> str | None:
    """Return why Synet does not merge `chain`, which begins at index `start` of `sequence`, or None."""
    stages = chain.stages
    output_channels = [stage.output.dim(1) for stage in stages]
    if unknown := next((stage for stage in stages[:-1] if not stage.activation_pattern.is_known_to_synet), None):
        return f"its importer has no pattern for the activation after {unknown.conv.name}"
    if not stages[0].is_depthwise and stages[0].conv.input.dim(1) > _MAX_INPUT_CHANNELS:
        return f"it has more than {_MAX_INPUT_CHANNELS} input channels"
    if len(stages) == 2:
        return (
            f"both convolutions have more than {_MAX_OUTPUT_CHANNELS} outputs"
            if min(output_channels) > _MAX_OUTPUT_CHANNELS
            else None
        )
    _, middle, last = output_channels
    if middle < 0.75 * last and last > _MAX_OUTPUT_CHANNELS:
        return f"it expands from {middle} to {last} channels"
    neighbors = [*sequence[max(start - 1, 0) : start], *sequence[start + 3 : start + 4]]
    if last >= middle and any(stage.is_depthwise for stage in neighbors):
        return "beside another depthwise convolution, it prefers pairs"
    return None
