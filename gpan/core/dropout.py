"""Dropout that is quick on a CPU, where torch's own spends a whole random number on each value."""

import torch
from torch import Tensor, nn

LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """`nn.Dropout` that draws 16 random bits for each value on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu:
            return super().forward(input)
        random_bits = torch.empty(-(-input.numel() // 4), dtype=torch.long).random_(-(2**63), None)
        uniform = random_bits.view(torch.int16)[: input.numel()].view(input.shape)
        threshold = min(round(self.p * LEVELS), LEVELS - 1)
        return input * (uniform >= threshold - LEVELS // 2).to(input.dtype).mul_(
            LEVELS / (LEVELS - threshold)
        )
