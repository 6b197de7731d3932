"""The shapes of a program as named methods, and the checks that several formats share."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import fx

from tosakit.backends import Build, BuildError, CommandStream
from tosakit.deploy import DeployError
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate, call_delegate
from tosakit.runtime.integer_state import integer_ports, with_integer_state
from tosakit.runtime.state import State
from tosakit.warning import warn

MAIN = "forward"
"""The method that takes the example's shapes."""


def methods_of(program: Contents) -> dict[str, Contents]:
    if MAIN in program.variants:
        raise DeployError(f"a variant is named {MAIN!r}, as the example's method is: rename it")
    return {MAIN: replace(program, variants={}), **program.variants}


def one_delegate(program: Contents, variant: str | None, form: str) -> Contents:
    """The method for a format that holds one shape and one delegate."""
    methods = methods_of(program)
    if variant is None and program.variants:
        raise DeployError(f"{form} holds one variant: choose one of {list(methods)} as `variant`")
    if (method := methods.get(MAIN if variant is None else variant)) is None:
        raise DeployError(f"the program has no variant {variant!r}: choose from {list(methods)}")
    require_wholly_delegated([method], form)
    if (count := len(method.delegates)) > 1:
        raise DeployError(f"{form} holds one delegate, and the program has {count}: a .pte can")
    return method


def host_operators(method: Contents) -> list[str]:
    """What a method leaves to PyTorch, each with its reason."""
    calls = (node.target for node in method.module.graph.nodes if node.op == "call_function")
    others = [str(op) for op in calls if op not in (call_delegate, operator.getitem)]
    return [str(fallback) for fallback in method.fallbacks] or others


def require_wholly_delegated(methods: Iterable[Contents], form: str) -> None:
    for method in methods:
        if left := host_operators(method):
            listed = "".join(f"\n  {line}" for line in left)
            advice = method.target.processor_advice
            raise DeployError(
                f"{form} cannot hold operators on the host, as a .pte can:{listed}{advice}"
            )
        if not method.delegates:
            raise DeployError(f"{form} needs a delegate, and the model computes nothing")


def require_no_variables(delegate: Delegate) -> None:
    if delegate.variables:
        raise DeployError(
            "only C holds TOSA variables: compile for a target without '+variable', "
            "whose state passes through ports"
        )


def command_streams(method: Contents, form: str) -> list[CommandStream]:
    """Each delegate's commands, for a format that can hold no other kind of code."""
    streams = []
    for index, target in enumerate(method.delegate_targets):
        if not isinstance(stream := method.build_of(index).for_firmware(), CommandStream):
            whole = f"delegate {index}" if method.target.companion else "the program"
            raise DeployError(
                f"{form} holds commands for an Ethos-U, and {whole} is for {target}: "
                "compile it for a target such as 'ethos-u55-128'"
            )
        streams.append(stream)
    return streams


def running_forms(
    methods: Mapping[str, Contents],
) -> tuple[dict[str, fx.GraphModule], dict[str, torch.Tensor]]:
    """Each method's host graph and the first state, in integers wherever the program holds them."""
    main = next(iter(methods.values()))
    ports = integer_ports(replace(main, variants=dict(methods)))
    modules = {name: with_integer_state(method, ports) for name, method in methods.items()}
    return modules, State(main.signature.state, ports).operands()


def linked(methods: Mapping[str, Contents]) -> dict[str, Contents]:
    """The methods, with builds that share what they can of their constants."""
    builds = {name: list(method.builds) for name, method in methods.items()}
    places: dict[type[Build], list[tuple[str, int]]] = {}
    for name, own in builds.items():
        for index, build in enumerate(own):
            if isinstance(build, Build):
                places.setdefault(type(build), []).append((name, index))
    for kind, group in places.items():
        new = kind.linked([methods[name].build_of(index) for name, index in group])
        for (name, index), build in zip(group, new, strict=True):
            builds[name][index] = build
    return {name: replace(method, builds=builds[name]) for name, method in methods.items()}


def verified(methods: Mapping[str, Contents]) -> dict[str, Contents]:
    """The methods as they are deployed: linked, and with every build past its check."""
    apart = _checked(methods)
    try:
        return _checked(linked(apart))
    except BuildError as error:
        cause = str(error).partition(". ")[0]
        warn(f"each delegate keeps its own weights, since after linking {cause}", UserWarning)
        return apart


def _checked(methods: Mapping[str, Contents]) -> dict[str, Contents]:
    def checked(method: Contents) -> Contents:
        builds = [
            None if build is None else method.build_of(index).checked()
            for index, build in enumerate(method.builds)
        ]
        return replace(method, builds=builds)

    return {name: checked(method) for name, method in methods.items()}
