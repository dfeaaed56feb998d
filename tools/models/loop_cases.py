"""Loops for operation_cases.py. Each function gets the layer's inputs and returns the layer."""

import no_telemetry  # noqa: F401
import numpy as np
import openvino as ov
import openvino.opset16 as ops


def parameter(rank: int, dtype: type = np.float32) -> ov.op.Parameter:
    return ops.parameter([-1] * rank, dtype)


def scan(x: ov.Node, state: ov.Node, weights: ov.Node) -> ov.Node:
    """Backwards over pairs of rows, with a product that reads an input that stays."""
    rows, before, matrix = parameter(3), parameter(3), parameter(2)
    after = ops.tanh(ops.matmul(ops.add(rows, before), matrix, False, True))
    size = ops.abs(rows)
    loop = ops.tensor_iterator()
    loop.set_body(ov.Model([after, size], [rows, before, matrix]))
    loop.set_sliced_input(rows, x.output(0), -1, -2, 2, 0, 1)
    loop.set_merged_input(before, state.output(0), after.output(0))
    loop.set_invariant_input(matrix, weights.output(0))
    loop.get_concatenated_slices(after.output(0), -1, -2, 2, 0, 1)
    loop.get_iter_value(after.output(0), -1)
    loop.get_iter_value(size.output(0), -1)
    return loop


def until_large(turns: ov.Node, x: ov.Node) -> ov.Node:
    """Doubles its state and adds the turn's number until the sum is large."""
    turn, before = parameter(0, np.int32), parameter(2)
    after = ops.add(ops.add(ops.abs(before), ops.abs(before)), ops.convert(turn, np.float32))
    small = ops.less(ops.reduce_sum(after, [0, 1]), np.float32(900))
    loop = ops.loop(turns, ops.constant(True))
    loop.set_function(ov.Model([small, after], [turn, before]))
    loop.set_special_body_ports([0, 0])
    loop.set_merged_input(before, x.output(0), after.output(0))
    loop.get_iter_value(after.output(0), -1)
    loop.get_concatenated_slices(after.output(0), 0, 1, 1, -1, 0)
    return loop


def growing(turns: ov.Node, x: ov.Node) -> ov.Node:
    """Its state gains a row every turn."""
    before, first = parameter(2), parameter(2)
    after = ops.concat([ops.sin(before), first], 0)
    loop = ops.loop(turns, ops.constant(True))
    loop.set_function(ov.Model([ops.constant(True), after], [before, first]))
    loop.set_special_body_ports([-1, 0])
    loop.set_merged_input(before, x.output(0), after.output(0))
    loop.set_invariant_input(first, x.output(0))
    loop.get_iter_value(after.output(0), -1)
    return loop


def nested(turns: ov.Node, x: ov.Node) -> ov.Node:
    before, count = parameter(2), parameter(0, np.int32)
    after = ops.cos(until_large(count, before).output(0))
    loop = ops.loop(turns, ops.constant(True))
    loop.set_function(ov.Model([ops.constant(True), after], [before, count]))
    loop.set_special_body_ports([-1, 0])
    loop.set_merged_input(before, x.output(0), after.output(0))
    loop.set_invariant_input(count, turns.output(0))
    loop.get_iter_value(after.output(0), -1)
    return loop
