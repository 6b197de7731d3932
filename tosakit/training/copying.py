"""Copies a model, along with the options that name its submodules."""

import copy
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lowering.frontend.attributes import leaves
from tosakit.compiling.options import Options


def trainable_copy(model: nn.Module, options: Options) -> tuple[nn.Module, Options]:
    """A copy in evaluation mode, on the model's own devices, and the options for that copy."""
    # `deepcopy` refuses a computed tensor, such as the weight that pruning leaves in a layer.
    copies = {
        id(leaf): leaf.detach().clone()
        for leaf in leaves(model).values()
        if torch.is_tensor(leaf) and not leaf.is_leaf
    }
    twin = copy.deepcopy(model, copies)
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # cuDNN wants them in one block, which a copy is not.
    return twin.eval(), for_copy(options, copies)


def for_copy(options: Options, copies: Mapping[int, Any]) -> Options:
    """The options with each submodule replaced by its copy, which `copies` has by its id."""

    def copied(selectors: Iterable[Any]) -> list[Any]:
        return [copies.get(id(s), s) if isinstance(s, nn.Module) else s for s in selectors]

    precision = dict(zip(copied(options.precision), options.precision.values()))
    return replace(options, keep_on_host=copied(options.keep_on_host), precision=precision)


def overridden(prepared: Options, given: Options, flags: Container[str]) -> Options:
    """The options of `prepare_qat`, but for those that `compile` was given, as these flags were."""
    defaults = vars(Options())
    changes = {
        name: value
        for name, value in vars(given).items()
        if name in flags or name == "min_sqnr" or value not in ([], defaults[name])
    }
    return replace(prepared, **changes)
