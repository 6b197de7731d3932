"""Compiles random graphs and the field cases for each NPU, and runs their commands on new inputs.

python -m tests.npu_fuzz --count 1000 --field-cases
"""

import argparse
import gc
import logging
import sys
import warnings
from collections import Counter, defaultdict
from logging.handlers import BufferingHandler

import numpy as np
import torch

import tosa_ref
import tosakit
from tests.cases.field_cases import CASES, INT8_OK
from tests.cases.npu_graphs import graph
from tests.simulator.editing import without
from tosakit.backends.ethos_u import NAMES
from tosakit.backends.ethos_u.simulator import MemoryFault, simulate

FAMILIES = ("u55", "u65", "u85")
PROGRESS_EVERY = 50
GOOD = ("verified", "verified after a repair", "verified with a new fallback")


def commands_agree(program, args):
    """Whether each delegate's commands give its TOSA's bits, on inputs that the check never saw."""
    for delegate, build, given in zip(
        program.delegates, program.npu, program.delegate_inputs(*args), strict=True
    ):
        expected, actual = tosa_ref.load(delegate.tosa).run(given), build.run(given)
        if not all(np.array_equal(actual[name], expected[name]) for name in expected):
            return False
    return True


def need_of_waits(build):
    """What the simulator says of the commands once their waits are taken out."""
    racing = without(build.stream, "DMA_WAIT", "KERNEL_WAIT")
    if racing == build.stream:
        return "has no waits"
    try:
        simulate(racing, [np.zeros(port.shape, port.dtype) for port in build.inputs.values()])
    except MemoryFault as fault:
        if "WAIT is missing" in str(fault):
            return "fails without its waits"
        raise
    return "needs none of its waits"


def outcome(exported, calls, target, streams=None, **options):
    """A verdict, and what the back end logged or raised on the way to it.

    `streams` is a `Counter`, which takes `need_of_waits` of each build.
    """
    log, handler = logging.getLogger("tosakit.backends.ethos_u"), BufferingHandler(sys.maxsize)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        program = tosakit.compile(
            exported, calls[1], target, calibration=calls[1:], min_sqnr=None, **options
        )
        if not all(build.verified for build in program.npu):
            return "not verified", str(program)
        if not commands_agree(program, calls[0]):
            return "WRONG", ""
        if streams is not None:
            streams.update(map(need_of_waits, program.npu))
    except Exception as error:
        return "CRASH", f"{type(error).__name__}: {error}"
    finally:
        log.removeHandler(handler)
    notes = "; ".join(record.getMessage() for record in handler.buffer)
    refused = any("Vela" in fallback.reason for fallback in program.fallbacks)
    return GOOD[2 if refused else bool(notes)], notes


def target_for(family, seed):
    """The sizes of the family take turns, and so do the memory modes."""
    sizes = [name for name in NAMES if family in name]
    modes = ["Shared_Sram", "Shared_Sram", "Sram_Only", "Dedicated_Sram_384KB"]
    modes = modes[:3] if family == "u55" else modes
    return tosakit.Target.ethos_u(
        sizes[seed % len(sizes)], memory_mode=modes[seed // len(sizes) % len(modes)]
    )


def cases(seeds, with_field_cases):
    """A label, a model, its calls, its options, and a seed to choose the targets by."""
    for name in sorted(INT8_OK) if with_field_cases else ():
        yield name, CASES[name]()[0], [CASES[name](seed)[1] for seed in range(9)], {}, 0
    for seed in seeds:
        case = graph(seed)
        yield f"seed {seed} {case}", *case, seed


def show(tally, streams):
    for family, counts in tally.items():
        print(f"{family}, of {counts.total()}: {dict(counts)}")
        print(f"    streams: {dict(streams[family])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many random graphs")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--field-cases", action="store_true", help="add the field cases")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Otherwise the collector spends its time on PyTorch's own objects.
    gc.freeze()
    seeds, tally = range(options.first, options.first + options.count), defaultdict(Counter)
    streams = defaultdict(Counter)
    for done, (label, model, calls, settings, seed) in enumerate(cases(seeds, options.field_cases)):
        if done and done % PROGRESS_EVERY == 0:
            show(tally, streams)
        exported = torch.export.export(model, calls[1])
        if getattr(model, "state", None) is not None:
            # Otherwise each of the compiles would trace the writes to state again.
            exported = exported.run_decompositions({})
        for family in options.families:
            target = target_for(family, seed)
            verdict, notes = outcome(exported, calls, target, streams[family], **settings)
            tally[family][verdict] += 1
            if verdict != GOOD[0]:
                print(f"{target} {verdict}: {notes}\n    {label}", flush=True)
    show(tally, streams)
    sys.exit(any(verdict not in GOOD for counts in tally.values() for verdict in counts))


if __name__ == "__main__":
    main()
