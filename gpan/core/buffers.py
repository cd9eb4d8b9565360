"""Buffers whose size depends on the training data, and so is not known when a module is built."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn


def resize_on_load(module: nn.Module, *names: str) -> None:
    """Make these buffers of `module` take the shapes of those in any state that it loads."""
    module.register_load_state_dict_pre_hook(partial(_resize, names))


def _resize(
    names: tuple[str, ...], module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    for name in names:
        if prefix + name in state:
            module.register_buffer(name, module.get_buffer(name).new_empty(state[prefix + name].shape))
