"""Buffers share memory whenever they can, and never while one of them is still needed."""

import random
from itertools import pairwise

import numpy as np
import torch

from tosakit.backends import CommandStream, Slot
from tosakit.deploy.c.arena import arena_offsets
from tosakit.deploy.forms import plain_form, size_bytes
from tosakit.deploy.layout import ALIGNMENT, extent, shared_offsets
from tosakit.deploy.plan import Buffer, Method, Step


def buffer_of(size):
    return Buffer(f"{size} bytes", plain_form((size,), torch.int8))


def random_method(draw):
    inputs = [buffer_of(draw.randint(1, 200)) for _ in range(2)]
    made, steps = [], []
    for _ in range(8):
        operands = draw.sample([*inputs, *made][-4:], draw.randint(1, 2))
        results = [buffer_of(draw.randint(1, 200)) for _ in range(draw.randint(1, 2))]
        steps.append(Step(tuple(operands), tuple(results)))
        made += results
    return steps, inputs, draw.sample(made, 2)


def check_by_running(steps, inputs, outputs):
    """Each byte of the memory records which buffer was last written to it."""
    offsets = shared_offsets(steps, inputs, outputs)
    memory = np.full(extent(offsets), None)
    views = {buffer: memory[at : at + size_bytes(buffer.form)] for buffer, at in offsets.items()}

    def write_then_read(written, read):
        for buffer in written:
            views[buffer].fill(buffer)
        for buffer in (*written, *read):
            assert list(views[buffer]) == [buffer] * size_bytes(buffer.form)

    write_then_read(inputs, ())
    for step in steps:
        # A step may write the start of a result before it has read the end of an operand.
        write_then_read(step.results, step.operands)
    write_then_read((), (*inputs, *outputs))
    assert all(at % ALIGNMENT == 0 for at in offsets.values())


def test_no_buffer_is_overwritten_while_it_is_needed():
    for seed in range(50):
        check_by_running(*random_method(random.Random(seed)))


def test_a_chain_of_any_length_needs_room_for_its_input_and_two_results():
    size = 4 * ALIGNMENT
    buffers = [buffer_of(size) for _ in range(10)]
    steps = [Step((operand,), (result,)) for operand, result in pairwise(buffers)]
    assert extent(shared_offsets(steps, buffers[:1], buffers[-1:])) <= 3 * size


def test_a_tensor_between_two_delegates_waits_inside_their_arena():
    """One that must outlast a delegate cannot."""
    size, arena = 2 * ALIGNMENT, 10 * ALIGNMENT
    ports = {"inputs": (Slot(1, 0, (size,), 1),), "outputs": (Slot(1, size, (size,), 1),)}
    code = CommandStream(b"", b"", arena_bytes=arena, fast_arena_bytes=0, **ports)
    given, early, between, last = (buffer_of(size) for _ in range(4))
    steps = [
        Step((given,), (early,), 0),
        Step((early,), (between,), 1),
        Step((between,), (last,), 2),
    ]
    offsets = arena_offsets(Method(None, [given], [("a", last), ("b", early)]), steps, [code] * 3)
    assert offsets == {given: 0, last: size, between: 2 * size, early: arena}
