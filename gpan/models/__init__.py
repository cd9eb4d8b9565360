"""The models, and the base classes and types for one of your own. docs/own-models.md explains those."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpan.models.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that opening one model does not import them all."""
        return getattr(import_module("gpan.models.public"), name)
