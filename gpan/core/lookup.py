"""Finds keys among sorted ones."""

import torch
from torch import Tensor
from torch.nn import functional as F


def find_keys(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """For each `wanted`: its first place among the ascending `keys`, and whether it is there.

    One that is missing may have the place past the end.
    """
    at = torch.searchsorted(keys, wanted)
    return at, F.pad(keys, (0, 1), value=-1)[at] == wanted
