"""Changes a command stream, to make it wrong in one way."""

from dataclasses import replace

import numpy as np

from tosakit.backends.ethos_u.simulator import commands, opcodes

HEADER_BYTES = 32
CODES = {name: code for code, name in opcodes.OPERATIONS.items()}


def with_registers(stream, operation="CONV", index=0, **values):
    """The stream, with commands that set these registers put just before an operation."""
    npu, steps = commands.decode(stream.commands)
    names = opcodes.U85_REGISTERS if npu.is_u85 else opcodes.U55_REGISTERS
    codes, added = {name: code for code, name in names.items()}, []
    for name, value in values.items():
        added += [codes[name], value] if codes[name] & opcodes.LONG else [codes[name] | value << 16]
    at = (HEADER_BYTES + [step.position for step in steps if step.name == operation][index]) // 4
    words = np.insert(np.frombuffer(stream.commands, "<u4"), at, added)
    words[HEADER_BYTES // 4 - 1] += len(added) << 16
    return replace(stream, commands=words.tobytes())


def without(stream, *names):
    """The stream, with an interrupt in place of each of these commands. It changes no result."""
    words = np.frombuffer(stream.commands, "<u4").copy()
    for step in commands.decode(stream.commands)[1]:
        if step.name in names:
            words[(HEADER_BYTES + step.position) // 4] = CODES["IRQ"]
    return replace(stream, commands=words.tobytes())
