"""Seconds an epoch on a GPU: make benchmark-gpu

Needs only torch, numpy, scipy, pandas and safetensors. It uses Diginetica if GPAN_DATA_DIR has it, and else
generated clicks of that size. `python benchmarks/gpu.py cpu` checks the script itself.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from timing import print_table
from training import examples_per_second

from gpan.catalog.models import configure
from gpan.catalog.pickles import read_benchmark
from gpan.core.distributed_context import DistributedContext
from gpan.events.events import Events
from gpan.tasks.sessions.data import sessions_from, sessions_of
from gpan.tasks.sessions.log import SessionLog

VARIANTS = {
    "default": {},
    "in bf16": {"train.precision": "bf16"},
    "in bf16, batch 4,096": {"train.precision": "bf16", "train.batch_size": 4096},
    "in bf16, full softmax, K=4": {"train.precision": "bf16", "train.negatives": 0, "model.layers": 4},
}


def sessions() -> tuple[str, Events]:
    if (folder := Path(os.environ.get("GPAN_DATA_DIR", ""), "diginetica")).is_dir():
        return "Diginetica", sessions_of(read_benchmark(folder).sessions)
    rng = np.random.default_rng(0)
    lengths = 1 + rng.geometric(0.26, 186_670)
    ids = np.arange(43_097).astype(str).astype(object)
    return "generated clicks", sessions_from(ids, rng.integers(len(ids), size=lengths.sum()), lengths)


if __name__ == "__main__":
    device = torch.device(sys.argv[1] if sys.argv[1:] else "cuda")
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("No GPU was found.")
    name, past = sessions()
    data = SessionLog.of(name, past).split(configure("gpan", {"data.validation": 0}))
    rows = []
    for variant, overrides in list(VARIANTS.items())[: None if device.type == "cuda" else 1]:
        speed = examples_per_second(
            configure("gpan", overrides), data, 300, DistributedContext(device=device)
        )
        rows.append((variant, f"{len(data.train) / speed:.1f}", f"{speed:,.0f}"))
    print_table((name, "seconds an epoch", "examples a second"), rows)
