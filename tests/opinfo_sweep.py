"""Compiles PyTorch's own operator samples and compares each with eager.

Run it as `python -m tests.opinfo_sweep`. It fails on any wrong result, crash or illegal file.
"""

import argparse
import math
import statistics
import sys
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import tosakit
from tests.cases.opinfo_cases import cases
from tests.support import FP, sqnr
from tosa_ref import TosaError
from tosa_ref.arm import check_profile

FAILURES = ("wrong", "crash", "illegal")
RELATIVE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
EXTREMES = torch.tensor([0.0, -0.0, 1, -1, 0.5, 2, -3, 1e-6, 100, math.inf, -math.inf, math.nan])


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    decibels: float | None = None


def with_extremes(x):
    """The tensor with zeros, ties, infinities and NaN among its floats."""
    if not x.is_floating_point():
        return x
    extremes = EXTREMES[torch.randint(len(EXTREMES), x.shape)].to(x.dtype)
    return torch.where(torch.rand(x.shape) < 0.3, extremes, x)


def compare(actual, expected):
    """Integers must be equal. A float may also be off by a few ulp of its largest neighbour."""
    for got, want in zip(actual, expected, strict=True):
        rtol = RELATIVE_TOLERANCE.get(want.dtype, 0)
        largest = float(want.double().nan_to_num(0, 0, 0).abs().max())
        atol = rtol * max(0.1, largest / 100)
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def run_case(module, args, target, arm=True):
    def copies():
        return [x.clone() for x in args]

    target = tosakit.Target.parse(target)
    try:
        expected = pytree.tree_leaves(module(*copies()))
        exported = torch.export.export(module, tuple(copies()))
        compare(pytree.tree_leaves(exported.module()(*copies())), expected)
    except Exception:
        return Outcome("unexportable")
    quantized = not target.has_float
    if quantized and not all(x.isfinite().all() for x in args):
        return Outcome("not finite")
    try:
        calibration = [tuple(copies())] if quantized else None
        program = tosakit.compile(
            exported, tuple(copies()), target, calibration=calibration, min_sqnr=None
        )
        actual = pytree.tree_leaves(program(*copies()))
    except Exception:
        return Outcome("crash", " | ".join(traceback.format_exc().splitlines()[-5:]))
    try:
        for delegate in program.delegates if arm and target.version == "1.0" else ():
            check_profile(delegate.tosa, target)
    except TosaError as error:
        return Outcome("illegal", str(error))
    status = "host" if program.fallbacks else "delegated"
    reasons = "; ".join(dict.fromkeys(f"{f.op}: {f.reason}" for f in program.fallbacks))
    if quantized:
        if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
            return Outcome("wrong", "the shapes or types differ")
        pairs = zip(expected, actual)
        scores = [sqnr(want, got) for want, got in pairs if want.is_floating_point()]
        return Outcome(status, reasons, min((s for s in scores if not math.isnan(s)), default=None))
    try:
        compare(actual, expected)
    except (AssertionError, ValueError) as error:
        return Outcome("wrong", " ".join(str(error).split()))
    return Outcome(status, reasons)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5, help="samples of each operator")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--target", default=FP)
    parser.add_argument("--part", default="1/1", help="i/n runs every nth operator from the ith")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these operators")
    parser.add_argument("--dtype", default="float32", help="the type of the samples")
    parser.add_argument("--extremes", action="store_true", help="mix in zeros, infinities and NaN")
    parser.add_argument("--no-arm", action="store_true", help="leave out Arm's profile check")
    parser.add_argument("--verbose", action="store_true", help="print every sample's outcome")
    return parser.parse_args()


def main():
    options = parse_arguments()
    part, parts = map(int, options.part.split("/"))
    dtype = getattr(torch, options.dtype)
    warnings.simplefilter("ignore")

    def chosen(position, name):
        return position % parts == part - 1 and (not options.only or name in options.only)

    totals, decibels = Counter(), []
    for seed in options.seeds:
        for name, module, args in cases(options.samples, seed, chosen, dtype):
            args = tuple(map(with_extremes, args)) if options.extremes else args
            outcome = run_case(module, args, options.target, not options.no_arm)
            totals[outcome.status] += 1
            if outcome.status == "delegated" and outcome.decibels is not None:
                decibels.append(outcome.decibels)
            if options.verbose or outcome.status in FAILURES:
                score = "" if outcome.decibels is None else f"{outcome.decibels:.1f} dB "
                sample = f"seed {seed}, {module.describe(args)}"
                print(f"{outcome.status} {name} ({sample}): {score}{outcome.detail}", flush=True)
    print(f"{totals.total()} samples:", ", ".join(f"{n} {what}" for what, n in totals.items()))
    if decibels:
        low = sum(score < 20 for score in decibels)
        print(f"SQNR: median {statistics.median(decibels):.1f} dB, {low} below 20 dB")
    return int(not totals or any(totals[failure] for failure in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
