"""Unrolls loops and flattens branches, by partial evaluation of their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np
import onnx_ir as ir

from passes.importing import runtime_attention, runtime_operators, sequences
from passes.importing.sequences import get_elements, stack_tensors
from patterns import Builder, MatchFailure, Op, RuleSet, Tensor, require, rule
from patterns.analysis.assumptions import IS_BODY
from patterns.graph.ir_compat import detach_node
from patterns.graph.views import get_array, is_constant
from patterns.ops import If, Loop, Scan, SequenceMap
from patterns.semantics.schemas import RANDOM, find_signature
from targets.cost import count_static_multiply_adds

MAX_TRIP_COUNT = 256
MAX_UNROLLED_NODE_COUNT = 8192
MAX_SPECULATED_MULTIPLY_ADDS = 1 << 25  # of both branches of an If together

OPERATOR_RULES = RuleSet.from_modules(sequences, runtime_operators, runtime_attention)
_IMPORTED_OPS = frozenset(root for candidate in OPERATOR_RULES for root in candidate.roots)
_INDEXING_OPS = frozenset(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])


class _Inliner:
    """Builds the nodes of bodies on given inputs. Each method returns the outputs of one control-flow node."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        self._tensors: dict[ir.Value, Tensor] = {}  # for each body value, in the current iteration

    def unroll_loop(self, node: Op) -> list[Tensor]:
        limit, condition, *initial = [*self._get_operands(node), None, None][: max(len(node.slots), 2)]
        states = [state for state in initial if state]
        require(limit is None or limit.is_constant, "the trip count is computed at run time")
        trip_count = None if limit is None else limit.array.item()
        condition, scanned = condition or self._op.constant(np.True_), []
        for index in count():
            if trip_count is not None and index >= trip_count:
                break
            require(condition.is_constant, "the exit condition is computed at run time")
            if not condition.array.item():
                break
            require(index < MAX_TRIP_COUNT, f"it runs more than {MAX_TRIP_COUNT} iterations")
            counter = self._op.constant(np.full([1] * len(node.body.inputs[0].shape or ()), index, np.int64))
            condition, *results = self._inline_body(node.body, [counter, condition, *states])
            states = results[: len(states)]
            scanned.append(results[len(states) :])
        require(scanned or len(states) == len(node.outputs), "its scan outputs are empty")
        return states + [stack_tensors(self._op, list(steps), 0) for steps in zip(*scanned)]

    def unroll_scan(self, node: Op) -> list[Tensor]:
        operands = [operand for operand in self._get_operands(node) if operand]
        states, inputs = operands[: -node.num_scan_inputs], operands[-node.num_scan_inputs :]
        input_axes = node.scan_input_axes or [0] * len(inputs)
        lengths = {tensor.dim(axis) for tensor, axis in zip(inputs, input_axes)}
        require(len(lengths) == 1 and min(lengths) > 0, "the scanned inputs are empty or differ in length")
        require(max(lengths) <= MAX_TRIP_COUNT, f"it runs more than {MAX_TRIP_COUNT} iterations")
        sliced, scanned = [], []
        for tensor, axis, is_reversed in zip(inputs, input_axes, node.scan_input_directions or [0] * len(inputs)):
            slices = [self._op.Gather(tensor, np.int64(index), axis=axis) for index in range(tensor.dim(axis))]
            sliced.append(slices[::-1] if is_reversed else slices)
        for step_inputs in zip(*sliced):
            results = self._inline_body(node.body, [*states, *step_inputs])
            states = results[: len(states)]
            scanned.append(results[len(states) :])
        zeros = [0] * len(scanned[0])
        layouts = zip(zip(*scanned), node.scan_output_axes or zeros, node.scan_output_directions or zeros)
        return states + [
            stack_tensors(self._op, list(steps[::-1] if is_reversed else steps), axis)
            for steps, axis, is_reversed in layouts
        ]

    def unroll_sequence_map(self, node: Op) -> list[Tensor]:
        operands = [operand for operand in self._get_operands(node) if operand]
        length = len(get_elements(operands[0]))
        require(0 < length <= MAX_TRIP_COUNT, f"it needs 1 to {MAX_TRIP_COUNT} elements")
        columns = [
            get_elements(operand) if isinstance(operand.value.type, ir.SequenceType) else [operand] * length
            for operand in operands
        ]
        require(all(len(column) == length for column in columns), "the sequences differ in length")
        results = [self._inline_body(node.body, inputs) for inputs in zip(*columns)]
        return [self._op.SequenceConstruct(*elements) for elements in zip(*results)]

    def flatten_if(self, node: Op) -> list[Tensor]:
        op, condition, first_index = self._op, self._get_tensor(node.input.value), len(self._op.nodes)
        if condition.is_constant:
            return self._inline_body(node.then_branch if condition.array.item() else node.else_branch, [])
        pairs = list(zip(self._inline_body(node.then_branch, []), self._inline_body(node.else_branch, [])))
        speculated = [Op(built) for built in op.nodes[first_index:]]
        require(
            all(map(_can_speculate, speculated)), "a branch may fail or is random, so it cannot run unconditionally"
        )
        require(
            sum(map(count_static_multiply_adds, speculated)) <= MAX_SPECULATED_MULTIPLY_ADDS,
            f"its branches have more than {MAX_SPECULATED_MULTIPLY_ADDS} multiply-adds",
        )
        require(all(first.shape == second.shape for first, second in pairs), "its branches differ in output shape")
        return [self._select(op.reshape(condition, [1] * first.rank), first, second) for first, second in pairs]

    def _select(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        op = self._op
        if if_true.dtype == ir.DataType.BOOL:  # ONNX Runtime has no Where for these
            return op.Or(op.And(condition, if_true), op.And(op.Not(condition), if_false))
        require(if_true.is_float or if_true.dtype.name in ("INT32", "INT64", "UINT8"), "Where lacks the output type")
        return op.Where(condition, if_true, if_false)

    def _inline_body(self, body: ir.Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        require(len(inputs) == len(body.inputs), "the body has another number of inputs")
        self._tensors.update(zip(body.inputs, inputs))
        for node in body:
            if not all(map(is_constant, node.outputs)):
                results = zip(node.outputs, self._build_node(Op(node)))
                self._tensors.update((value, result) for value, result in results if result is not None)
                require(
                    len(self._op.nodes) <= MAX_UNROLLED_NODE_COUNT,
                    f"it unrolls to more than {MAX_UNROLLED_NODE_COUNT} nodes",
                )
        return [self._get_tensor(value) for value in body.outputs]

    def _get_tensor(self, value: ir.Value) -> Tensor:
        """Return the tensor for `value`. A constant is copied out of its body once, so all iterations share it."""
        if value not in self._tensors:
            is_copied = is_constant(value) and value.dtype != ir.DataType.STRING
            require(is_copied or not (value.graph and IS_BODY.get(value.graph)), f"{value.name} cannot leave its body")
            self._tensors[value] = self._op.constant(get_array(value)) if is_copied else Tensor(value, self._op)
        return self._tensors[value]

    def _get_operands(self, node: Op) -> list[Tensor | None]:
        return [None if value is None else self._get_tensor(value) for value in node.node.inputs]

    def _build_node(self, node: Op) -> list[Tensor]:
        if inline := _INLINERS.get(node.type):
            return inline(self, node)
        operands = self._get_operands(node)
        if node.type == "Identity" and operands[0]:
            return [operands[0]]
        if node.type in ("Shape", "Size") and (first := operands[0]) and first.is_static:
            sizes = first.size if node.type == "Size" else first.shape[node.start : node.end]
            return [self._op.constant(np.array(sizes, np.int64))]
        if results := self._apply_operator_rules(node, operands):
            return results
        require(find_signature(node.type), f"its body has the unknown operator {node.type}")
        require(node.type not in RANDOM or "seed" not in node.attrs, "a seeded generator would repeat its values")
        return self._op.emit(node.type, operands, node.attrs, len(node.outputs))

    def _apply_operator_rules(self, node: Op, operands: list[Tensor | None]) -> list[Tensor]:
        """Return what the first matching rule of `OPERATOR_RULES` builds for `node` on `operands`, if any does."""
        if node.type not in _IMPORTED_OPS:
            return []
        inputs, attributes = [operand.value if operand else None for operand in operands], node.node.attributes
        copy = ir.Node(node.node.domain, node.node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        try:
            for candidate in OPERATOR_RULES.find_applicable_rules(copy):
                with suppress(MatchFailure):
                    result = candidate.build(self._op, Op(copy))
                    results = result if isinstance(result, list) else [result]
                    return [self._op.constant(each) if isinstance(each, np.ndarray) else each for each in results]
            return []
        finally:
            detach_node(copy)


_INLINERS = {
    "If": _Inliner.flatten_if,
    "Loop": _Inliner.unroll_loop,
    "Scan": _Inliner.unroll_scan,
    "SequenceMap": _Inliner.unroll_sequence_map,
}


def _can_speculate(node: Op) -> bool:
    """Return whether `node` is deterministic and cannot fail, whatever the values of its inputs."""
    if node.type in _INDEXING_OPS or (node.type in ("Div", "Mod") and not node.output.is_float):
        operand = node.inputs[1]
        return operand.is_constant and (node.type in _INDEXING_OPS or bool(operand.array.all()))
    if node.type in ("GRU", "LSTM", "RNN", "ReverseSequence") and (lengths := node.operand("sequence_lens")):
        return lengths.is_constant
    return node.type not in RANDOM and all(output.is_static for output in node.outputs)


@rule(Loop(...).named("node"))
def unroll_loop(op: Builder, node: Op) -> list[Tensor]:
    """Repeat the body of a Loop whose trip count and exit condition are known at compile time."""
    return _Inliner(op).unroll_loop(node)


@rule(Scan(...).named("node"))
def unroll_scan(op: Builder, node: Op) -> list[Tensor]:
    """Repeat the body of a Scan for each slice of its inputs."""
    return _Inliner(op).unroll_scan(node)


@rule(SequenceMap(...).named("node"))
def unroll_sequence_map(op: Builder, node: Op) -> list[Tensor]:
    """Repeat the body of a SequenceMap for each element of its sequences."""
    return _Inliner(op).unroll_sequence_map(node)


@rule(If(...).named("node"))
def convert_if_to_selection(op: Builder, node: Op) -> list[Tensor]:
    """Compute both branches of an inexpensive If, and select each output with a Where."""
    return _Inliner(op).flatten_if(node)
