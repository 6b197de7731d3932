"""The interface between the compiler and a device.

Methods import the compiler only when they are called, so that loading a program does not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tosa_ref import Array, Graph, Node, Origin, Target, TargetError
from tosakit.backends.build import Build, Driver

if TYPE_CHECKING:
    import torch

    from lowering import RuleSet
    from quantizer import Policy
    from tosakit.runtime.delegate import Delegate


class BuildError(RuntimeError):
    """A device's own compiler is missing, or refused a file."""


class Refusal(BuildError):
    """A build found that the device cannot run some operators. They go to the host instead."""

    def __init__(self, reason: str, culprits: Sequence[Origin] = ()) -> None:
        super().__init__(reason)
        self.culprits = culprits
        """The PyTorch nodes to blame, the likeliest first."""


@dataclass(frozen=True)
class Estimates:
    """What a build is expected to cost on its device, for `tosakit inspect` and the report."""

    figures: Mapping[str, int]
    """Such as "cycles". A name that ends in "_bytes" is a size."""
    layer_cycles: Mapping[str, int]
    verified: bool
    warnings: Sequence[str] = ()
    reused: Sequence[str] = ()
    """The memories that delegates use in turn. Their total is the largest figure, not the sum."""


@dataclass(frozen=True)
class Backend:
    """A device that takes some TOSA. As it stands, it takes all of it and has no tools of its own.

    A subclass overrides what differs. Its dataclass fields are its options, which are saved.
    """

    name: ClassVar[str] = ""
    """What users give as the target."""
    tosa: ClassVar[str] = ""
    """The version, profiles and extensions that it takes, such as "TOSA-1.0+INT+int16"."""
    compiler: ClassVar[str] = ""
    """The name of the device's own compiler, under which its estimates are shown."""
    keeps_unread_inputs: ClassVar[bool] = True
    """Whether a file may have an input that nothing in it reads."""
    is_processor: ClassVar[bool] = False
    """Whether it runs generated C. Its floats are slow, and serve only where integers cannot."""
    usual_processor: ClassVar[str] = ""
    """The name of a processor that often sits beside the device, for the advice in errors."""
    error: ClassVar[type[BuildError]] = BuildError
    """What is raised when a program does not fit the device."""

    @classmethod
    def named(cls, name: str, **options: Any) -> Backend | None:
        """The back end for a target's name, or None if the name is not one of this class's."""
        return cls(**options) if name == cls.name else None

    def options(self) -> dict[str, Any]:
        """What `named` needs to make this back end again, as JSON can hold it."""
        return asdict(self)

    def __str__(self) -> str:
        return self.name

    def objection(self, node: Node) -> str | None:
        """Why the device cannot run a node that TOSA allows. Users see the reason."""
        return None

    def substitute(self, node: Node) -> Node | None:
        """An equal form for a node that was refused. Without one, it stays on the host."""
        return None

    def rules(self) -> RuleSet | None:
        """Rewrites of the finished graph. Those that would bring in an objection are skipped."""
        return None

    def tune(self, graph: Graph, target: Target) -> Graph:
        """The last changes to a graph that is legal for the target."""
        from lowering.passes.rewrite import rewrite

        rules = self.rules()
        return graph if rules is None else rewrite(graph, rules, target)

    def fits(self, graph: Graph) -> bool:
        """Whether one delegate can hold a region's float IR. If not, it is cut in two."""
        return True

    def policy(self, target: Target) -> Policy:
        """How to quantize for the device."""
        from quantizer import Policy

        return Policy(target)

    def require_tools(self) -> None:
        """Raise `BuildError` if `build` would lack something, before any time is spent."""

    def review(self, model: torch.nn.Module) -> None:
        """Warn of anything in a module that is unlikely to be meant for the device."""

    def build(self, delegate: Delegate) -> Build | None:
        """Compile a delegate further, for the device. It may raise `Refusal`."""
        return None

    def build_and_check(
        self, delegate: Delegate, samples: Sequence[Mapping[str, Array]], state: Mapping[str, str]
    ) -> tuple[Delegate, Build | None]:
        """As `build`, for a back end that tests its builds and may swap a file for an equal one.

        `samples` are the file's inputs on some calibration data. `state` names the output that
        holds the next value of each input that is state.
        """
        return delegate, self.build(delegate)

    def unpack(self, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Build | None:
        """The build that `Build.pack` saved."""
        return None

    def estimates(self, build: Any) -> Estimates | None:
        """The costs of one of this back end's builds."""
        return None

    def driver(self, build: Any) -> Driver | None:
        """How firmware is set up for one of this back end's builds, if that is a command stream."""
        return None


def known_backends() -> list[type[Backend]]:
    """All that this process has defined."""
    classes = Backend.__subclasses__()
    for known in classes:
        classes += known.__subclasses__()
    return classes


def find_backend(name: str, **options: Any) -> Backend:
    def precedence(known: type[Backend]) -> tuple[bool, int]:
        """A subclass does not take over the names that it only inherits."""
        return vars(known).get("name") != name, len(known.__mro__)

    refusals = []
    # Among equals the latest definition wins, as when a notebook's cell is run again.
    latest_first = reversed(known_backends())
    for known in sorted(latest_first, key=precedence):
        try:
            if (known.name or known.tosa) and (backend := known.named(name, **options)):
                return backend
        except TargetError as refusal:
            # A subclass may know a name that its parent takes for a mistake.
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    raise TargetError(
        f"unknown target {name!r}: expected one such as 'TOSA-1.0+FP', 'TOSA-1.0+INT+int16', "
        "'TOSA-0.80+BI', 'cortex-m55' or 'ethos-u55-128'. For another device, first import its "
        "back end"
    )
