"""Runs a function on DDP workers, each in a process of its own."""

import os

import torch
import torch.distributed as dist
from torch import multiprocessing

from gpan.core.distributed_context import DistributedContext


def on_workers(function, size, folder):
    """What each of `size` workers gets from `function(context)`, in order of rank."""
    multiprocessing.spawn(_work, (function, size, folder), nprocs=size)
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


def _work(rank, function, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    torch.save(function(DistributedContext(rank, size)), folder / f"{rank}.pt")
    dist.destroy_process_group()
