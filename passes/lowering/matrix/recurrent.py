"""Lowerings of LSTM, GRU and RNN: unrolling a static sequence, and merging two directions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from passes.shared.selection import permute_axis
from patterns import FINITE, Array, Builder, Op, Tensor, any_of, const, lowering, require, x
from patterns.semantics.schemas import get_signature

_MAX_UNROLLED_STEPS = 128

_DEFAULT_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_PARAMETERLESS_ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")


@dataclass
class _Cell:
    """The recurrent cell of one direction.

    Each `build_*_step` method maps the projected input and the states of one time step to the next states, each of
    shape [1, batch, hidden_size].
    """

    op: Builder
    node: Op
    recurrent_weights: Array  # [hidden_size, gate_count * hidden_size]
    candidate_bias: Array  # the recurrent bias of a GRU's candidate, used if the reset gate scales it
    peepholes: Array | None
    activations: list[Callable[[Tensor], Tensor]]

    def split_gates(self, stacked_gates: Tensor) -> list[Tensor]:
        """Return the slices of `stacked_gates` that belong to each gate."""
        hidden_size = len(self.recurrent_weights)
        return [
            self.op.slice(stacked_gates, 2, start, start + hidden_size)
            for start in range(0, stacked_gates.dim(2), hidden_size)
        ]

    def apply_activation(self, index: int, x: Tensor) -> Tensor:
        """Return activation number `index` applied to `x`, after the node's `clip`."""
        limit = self.node.clip
        return self.activations[index](x if limit is None else self.op.Clip(x, -limit, limit))

    def build_rnn_step(self, projected_input: Tensor, hidden: Tensor) -> list[Tensor]:
        """Return the next hidden state of an RNN."""
        return [self.apply_activation(0, projected_input + hidden @ self.recurrent_weights)]

    def build_gru_step(self, projected_input: Tensor, hidden: Tensor) -> list[Tensor]:
        """Return the next hidden state of a GRU."""
        hidden_size = len(self.recurrent_weights)
        gate_inputs = (
            self.op.slice(projected_input, 2, 0, 2 * hidden_size)
            + hidden @ self.recurrent_weights[:, : 2 * hidden_size]
        )
        update, reset = self.split_gates(self.apply_activation(0, gate_inputs))
        weights = self.recurrent_weights[:, 2 * hidden_size :]
        if self.node.linear_before_reset:
            recurrent_term = reset * (hidden @ weights + self.candidate_bias)
        else:
            recurrent_term = (reset * hidden) @ weights
        candidate = self.apply_activation(
            1, self.op.slice(projected_input, 2, 2 * hidden_size, 3 * hidden_size) + recurrent_term
        )
        return [candidate + update * (hidden - candidate)]

    def build_lstm_step(self, projected_input: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        """Return the next hidden state and cell state of an LSTM."""

        def build_gate(index: int, cell_state: Tensor) -> Tensor:
            total = gates[index] if self.peepholes is None else gates[index] + cell_state * self.peepholes[index]
            return self.apply_activation(0, total)

        gates = self.split_gates(projected_input + hidden @ self.recurrent_weights)  # input, output, forget, candidate
        input_gate = build_gate(0, cell)
        forget_gate = 1 - input_gate if self.node.input_forget else build_gate(2, cell)
        cell = forget_gate * cell + input_gate * self.apply_activation(1, gates[3])
        return [build_gate(1, cell) * self.activations[2](cell), cell]


_STEP_BUILDERS: dict[str, Callable[..., list[Tensor]]] = {
    "LSTM": _Cell.build_lstm_step,
    "GRU": _Cell.build_gru_step,
    "RNN": _Cell.build_rnn_step,
}


def _create_activations(op: Builder, node: Op, direction_count: int) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a function that builds each activation of `node`, with its alpha and beta bound."""
    parameters = {"alpha": iter(node.activation_alpha or ()), "beta": iter(node.activation_beta or ())}
    for name in node.activations or _DEFAULT_ACTIVATIONS[node.type] * direction_count:
        require(
            name in (*_PARAMETERLESS_ACTIVATIONS, "Elu", "HardSigmoid", "LeakyRelu"),
            f"the activation {name} is not supported",
        )
        attributes = {
            key: next(values, None) for key, values in parameters.items() if key in get_signature(name).defaults
        }
        require(None not in attributes.values(), f"activation_alpha or activation_beta is missing for {name}")
        yield partial(getattr(op, name), **attributes)


def _build_initial_states(op: Builder, node: Op, direction: int, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Yield the initial states of `node` for one `direction`, reshaped to `shape`. A missing state is zero."""
    for name in ("initial_h", "initial_c") if node.type == "LSTM" else ("initial_h",):
        if (state := node.operand(name)) is None:
            yield op.constant(np.zeros(shape), node.input.dtype)
        else:
            yield op.reshape(op.slice(state, node.layout, direction, direction + 1), shape)


@lowering(any_of(*_DEFAULT_ACTIVATIONS)(x, const.w, const.r, const.b.default(None), ...).named("node"))
def unroll_recurrence(op: Builder, x: Tensor, w: Array, r: Array, b: Array | None, node: Op) -> list[Tensor]:
    """Unroll an LSTM, GRU or RNN of up to 128 steps: one MatMul projects all inputs, then one cell per step."""
    x = op.move_axis(x, node.layout, 0)
    (step_count, batch, _), (direction_count, gates_size, hidden_size) = x.shape, r.shape
    require(0 < step_count <= _MAX_UNROLLED_STEPS, f"the sequence is longer than {_MAX_UNROLLED_STEPS} steps")
    require(set(node.sequence_lens or [step_count]) == {step_count}, "sequence_lens differs from the sequence length")
    bias_shape = (direction_count, 2, gates_size)
    biases = np.zeros(bias_shape) if b is None else b.astype(np.float64).reshape(bias_shape)
    activations = list(_create_activations(op, node, direction_count))
    activation_count = len(_DEFAULT_ACTIVATIONS[node.type])
    peepholes = node.operand("P") if node.type == "LSTM" else None
    sequences, last_states = [], []
    for direction, (input_bias, recurrent_bias) in enumerate(biases):
        peephole_weights = None if peepholes is None else peepholes.array[direction].reshape(3, hidden_size)
        cell_activations = activations[direction * activation_count :][:activation_count]
        cell = _Cell(op, node, r[direction].T, recurrent_bias[-hidden_size:], peephole_weights, cell_activations)
        folded_bias_size = 2 * hidden_size if node.attrs.get("linear_before_reset") else gates_size
        is_applied_in_cell = np.arange(gates_size) >= folded_bias_size
        projected = x @ w[direction].T + (input_bias + np.where(is_applied_in_cell, 0, recurrent_bias))
        states, hidden_states = list(_build_initial_states(op, node, direction, (1, batch, hidden_size))), {}
        for step in reversed(range(step_count)) if direction or node.direction == "reverse" else range(step_count):
            states = _STEP_BUILDERS[node.type](cell, op.slice(projected, 0, step, step + 1), *states)
            hidden_states[step] = states[0]
        sequences.append(op.concat([hidden_states[step] for step in range(step_count)], 0))
        last_states.append(states)
    final_states = [op.move_axis(op.concat(states, 0), 0, node.layout) for states in zip(*last_states)]
    return [_stack_directions(op, sequences, node), *final_states]


def _stack_directions(op: Builder, sequences: list[Tensor], node: Op) -> Tensor:
    """Return the first output of `node` from `sequences`, which have the shape [steps, batch, hidden_size]."""
    step_count, batch, hidden_size = sequences[0].shape
    stacked = op.reshape(op.concat(sequences, 2), (step_count, batch, len(sequences), hidden_size))
    if batch == 1:
        return op.reshape(stacked, node.output.shape)
    return op.transpose(stacked, (1, 0, 2, 3) if node.layout else (0, 2, 1, 3))


def _interleave_gates(parameters: Array, hidden_size: int) -> Array:
    """Return `parameters` with its two directions, on axis 0, concatenated within each gate on axis 1."""
    by_gate = parameters.reshape(2, -1, hidden_size, *parameters.shape[2:])
    return by_gate.swapaxes(0, 1).reshape(1, -1, *parameters.shape[2:])


def _create_block_diagonal(weights: Array, hidden_size: int) -> Array:
    """Return one direction's weights that apply each direction of `weights` to its half of the features."""
    forward, backward = weights
    zeros = np.zeros_like(forward)
    return _interleave_gates(np.stack([np.hstack([forward, zeros]), np.hstack([zeros, backward])]), hidden_size)


@lowering(
    any_of(*_DEFAULT_ACTIVATIONS)(x, const.w, const.r, ..., direction="bidirectional").named("node"),
    requires={"x": FINITE},
    spreads_nan=True,
)
def merge_recurrent_directions(op: Builder, x: Tensor, w: Array, r: Array, node: Op) -> list[Tensor]:
    """Replace a bidirectional LSTM, GRU or RNN by a forward one with block-diagonal weights, which halves the steps."""
    defaults = _DEFAULT_ACTIVATIONS[node.type]
    require(tuple(node.activations or defaults * 2) == defaults * 2, "the activations are not the bounded defaults")
    x = op.move_axis(x, node.layout, 0)
    (step_count, batch, _), hidden_size = x.shape, r.shape[2]
    require(step_count and set(node.sequence_lens or [step_count]) == {step_count}, "the sequence lengths differ")
    reversed_steps = np.arange(step_count)[::-1]
    parameters = node.attrs | {"direction": "forward", "layout": 0, "hidden_size": 2 * hidden_size}
    parameters["activations"] = defaults
    for name in ("B", "P") if node.type == "LSTM" else ("B",):
        if operand := node.operand(name):
            parameters[name] = _interleave_gates(operand.array, hidden_size)
    for name in ("initial_h", "initial_c") if node.type == "LSTM" else ("initial_h",):
        if state := node.operand(name):
            require(state.value_range.is_finite, f"{name} may not be finite")
            parameters[name] = op.reshape(op.move_axis(state, node.layout, 1), (1, batch, 2 * hidden_size))
    both = op.concat([x, permute_axis(op, x, reversed_steps, 0)], 2)
    weights = [_create_block_diagonal(each, hidden_size) for each in (w, r)]
    merged, *states = op.emit(node.type, [both, *weights], parameters, len(node.outputs))
    merged = op.reshape(merged, (step_count, batch, 2 * hidden_size))
    forward, backward = (op.slice(merged, 2, start, start + hidden_size) for start in (0, hidden_size))
    final_states = [op.move_axis(op.reshape(state, (batch, 2, hidden_size)), 1, node.layout) for state in states]
    return [_stack_directions(op, [forward, permute_axis(op, backward, reversed_steps, 0)], node), *final_states]
