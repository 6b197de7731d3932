"""A decoded command stream, and the loop that steps through it."""

from collections.abc import Callable, Mapping

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import convolution, dma, elementwise, pooling, resize, rules
from tosakit.backends.ethos_u.simulator.commands import Operation, Step, decode
from tosakit.backends.ethos_u.simulator.errors import NotModelled, SimulationError
from tosakit.backends.ethos_u.simulator.hazards import Pipeline
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Region

_UNITS: dict[str, Callable[[Machine, Operation], None]] = {
    "CONV": convolution.convolve,
    "DEPTHWISE": convolution.convolve_depthwise,
    "POOL": pooling.pool,
    "ELEMENTWISE": elementwise.compute,
    "RESIZE": resize.resize,
    "DMA_START": dma.transfer,
}


MOST_BRANCHES = 100_000  # A run that takes more is thought to be in an endless loop.


class Program:
    """A stream's decoded commands and weights, which all of its runs share."""

    def __init__(self, commands: bytes) -> None:
        self._npu, self._steps = decode(commands)
        self._index_at = {step.start: index for index, step in enumerate(self._steps)}
        self._weights: dict[object, Array] = {}
        self._is_straight = all(step.name != "BRANCH" for step in self._steps)
        self._passed_checks = False

    def machine(self, regions: Mapping[int, Region]) -> Machine:
        internal = Region.blank("the table RAM", self._npu.internal_bytes)
        return Machine(regions, internal, self._weights)

    def run(self, machine: Machine) -> None:
        """Each operation finishes before the next starts. A `Pipeline` checks that it may."""
        checks = None if self._passed_checks else (rules.Checker(), Pipeline(self._npu))
        registers: dict[str, int] = {}
        index = branches = 0
        while index < len(self._steps):
            step = self._steps[index]
            registers.update(step.settings)
            index += 1
            try:
                if step.name in _UNITS:
                    operation = Operation(self._npu, step.name, step.parameter, dict(registers))
                    machine.accesses, machine.input_shapes = [], {}
                    _UNITS[step.name](machine, operation)
                    for checker in checks or ():
                        checker.check(operation, machine.accesses, machine.input_shapes)
                elif step.name in ("DMA_WAIT", "KERNEL_WAIT") and checks:
                    checks[1].wait(step)
                elif step.name == "BRANCH" and _is_taken(step, machine):
                    index = self._target(step)
                    branches += 1
                    if branches > MOST_BRANCHES:
                        raise SimulationError(f"gave up after {MOST_BRANCHES:,} branches")
                elif step.name == "STOP":
                    # The checks depend on the data only through the branches that it takes.
                    self._passed_checks = self._is_straight
                    return
            except SimulationError as error:
                raise type(error)(f"{step.name} at {step.position:#x}: {error}") from None
        raise SimulationError("the command stream is cut short: it ends without a STOP")

    def _target(self, branch: Step) -> int:
        position = branch.parameter & 0xFFFFFFFF
        if position not in self._index_at:
            raise NotModelled(f"its target, {position:#x}, is not just after an operation")
        return self._index_at[position]


def _is_taken(branch: Step, machine: Machine) -> bool:
    """A U85 can branch on the result of the operation before, which Vela makes a single bool."""
    is_conditional = branch.parameter >> 32 & 1
    if not is_conditional:
        return True
    if machine.last_result is None or machine.last_result.size != 1:
        raise NotModelled("a branch is modelled only after an operation with a single result")
    return bool(machine.last_result.item())
