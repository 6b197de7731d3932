"""Recurrent layers, unrolled: one matrix product for all inputs, and one per step for the state."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lowering.frontend.torch_operators import aten
from lowering.ops.linear import linear
from lowering.registry import Unsupported, lowers
from lowering.value import Value, concat
from tosa_ref.ir.operators import Op

Cell: TypeAlias = Callable[[Value, Value, list[Value]], list[Value]]
"""From the projected input, the projected state and the state to the next state."""


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [x.narrow(-1, gate * width, width) for gate in range(count)]


def _lstm_cell(from_input: Value, from_state: Value, state: list[Value]) -> list[Value]:
    input_gate, forget_gate, candidate, output_gate = _gates(from_input + from_state, 4)
    kept = forget_gate.apply(Op.SIGMOID) * state[1]
    cell_state = kept + input_gate.apply(Op.SIGMOID) * candidate.apply(Op.TANH)
    return [output_gate.apply(Op.SIGMOID) * cell_state.apply(Op.TANH), cell_state]


def _gru_cell(from_input: Value, from_state: Value, state: list[Value]) -> list[Value]:
    width = 2 * state[0].shape[-1]
    gates = (from_input.narrow(-1, 0, width) + from_state.narrow(-1, 0, width)).apply(Op.SIGMOID)
    reset, update = _gates(gates, 2)
    candidate = (_gates(from_input, 3)[2] + reset * _gates(from_state, 3)[2]).apply(Op.TANH)
    return [candidate + update * (state[0] - candidate)]


def _run_one_direction(
    cell: Cell, x: Value, state: list[Value], weights: Sequence[Value], biased: bool, reverse: bool
) -> tuple[Value, list[Value]]:
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    from_input = linear(x, weights[0], input_bias)
    outputs = []
    for time in range(x.shape[0])[:: -1 if reverse else 1]:
        state = cell(from_input.narrow(0, time, 1), linear(state[0], weights[1], state_bias), state)
        if len(weights) % 2:  # An LSTM's projection comes last.
            state[0] = linear(state[0], weights[-1])
        outputs.append(state[0])
    return concat(outputs[::-1] if reverse else outputs, 0), state


def _register(operator: Any, cell: Cell) -> None:
    @lowers(operator)
    def recurrent(
        x: Value,
        initial_state: Value | Sequence[Value],
        parameters: Sequence[Value],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Value, ...]:
        if train and dropout and num_layers > 1:
            raise Unsupported("TOSA has no random numbers for its dropout")
        initial_state = [initial_state] if isinstance(initial_state, Value) else initial_state
        directions = 1 + bidirectional
        count = len(parameters) // (num_layers * directions)
        x, finals = x.move(int(batch_first), 0), []
        for layer in range(num_layers):
            outputs = []
            for slot in range(layer * directions, (layer + 1) * directions):
                state = [part.narrow(0, slot, 1) for part in initial_state]
                weights = parameters[slot * count : (slot + 1) * count]
                y, state = _run_one_direction(
                    cell, x, state, weights, has_biases, bool(slot % directions)
                )
                outputs.append(y)
                finals.append(state)
            x = concat(outputs, -1)
        return x.move(0, int(batch_first)), *(concat(parts, 0) for parts in zip(*finals))


_register(aten.lstm.input, _lstm_cell)
_register(aten.gru.input, _gru_cell)
_register(
    aten.rnn_tanh.input,
    lambda from_input, from_state, _: [(from_input + from_state).apply(Op.TANH)],
)
_register(
    aten.rnn_relu.input, lambda from_input, from_state, _: [(from_input + from_state).clamp(0)]
)
