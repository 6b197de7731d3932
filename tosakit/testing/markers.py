"""ExecuTorch's helpers for pytest. They import pytest when they are used, and not before."""

from collections.abc import Mapping
from typing import Any, TypeVar

Test = TypeVar("Test")

MARKERS = (
    "SkipIfNoModelConverter",
    "XfailIfNoCorstone300",
    "XfailIfNoCorstone300_u65",
    "XfailIfNoCorstone320",
    "XfailfNoVKMLEmulationLayer",
)
"""In ExecuTorch these excuse a test when one of Arm's tools is missing."""

# What ExecuTorch turns on from the command line, and tosakit always has.
_ENABLED_OPTIONS = ("corstone_fvp", "quantize_io", "tosa_ref_model")


def marker_that_excuses_nothing() -> Any:
    """The NPU simulator is always there, and `VgfPipeline` skips by itself, after its checks."""
    import pytest

    return pytest.mark.xfail(condition=False, reason="tosakit needs no tool for this")


def parametrize(
    arg_name: str,
    test_data: Mapping[str, Any],
    xfails: Mapping[str, str | tuple[str, type[Exception]]] | None = None,
    skips: Mapping[str, str] | None = None,
    strict: bool = True,
    flakies: Mapping[str, int] | None = None,
) -> Any:
    """One test for each entry of `test_data`, named by its key. The rest mark entries by key.

    `xfails` gives a reason, or a reason and the exception to expect. `flakies` gives a number of
    reruns, for which pytest needs the plugin pytest-rerunfailures.
    """
    import pytest

    marks: dict[str, Any] = {}
    for key, why in (xfails or {}).items():
        reason, raises = (why, None) if isinstance(why, str) else why
        marks[key] = pytest.mark.xfail(reason=reason, raises=raises, strict=strict)
    marks |= {key: pytest.mark.skip(reason=reason) for key, reason in (skips or {}).items()}
    marks |= {key: pytest.mark.flaky(reruns=count) for key, count in (flakies or {}).items()}
    cases = [
        pytest.param(case, id=key, marks=marks.get(key, ())) for key, case in test_data.items()
    ]
    return pytest.mark.parametrize(arg_name, cases)


def is_option_enabled(option: str, fail_if_not_enabled: bool = False) -> bool:
    if fail_if_not_enabled and option not in _ENABLED_OPTIONS:
        raise RuntimeError(f"the option {option!r} is needed, and tosakit does not have it")
    return option in _ENABLED_OPTIONS


def expectedFailureOnFVP(test: Test) -> Test:
    """Marks what fails on Arm's board simulator. That is not used here, so the test must pass."""
    return test
