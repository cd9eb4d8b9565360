"""The default GAT on generated long-tailed ratings: epoch time by size, a second worker, and peak memory.

    python benchmarks/gat_scale.py [--ratings 2500000 10000000] [--workers 1 2] [--steps 60]

Each row is fresh processes of one thread. An epoch's time is `--steps` real steps' time, scaled to the
epoch's length; `--steps 0` runs the whole epoch. Set-up and validation are run in full.
A step whose CPU time is far below its wall time means that the machine was busy.
"""

import argparse
import json
import os
import platform
import resource
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.core.trainer import build_model, fit, steps_per_epoch
from gpan.ratings.demo import generated
from gpan.ratings.log import RatingLog
from gpan.ratings.models.gat import GAT

WARM_UP_STEPS = 5
RATINGS_A_USER, RATINGS_AN_ITEM = 20, 100


class Enough(Exception):
    """The steps asked for are timed."""


def worker(rank: int, workers: int, ratings: int, steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    if workers > 1:
        dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=workers)
    config, group = configure("gat", {"train.epochs": 1}), DistributedContext(rank, workers)
    rows = generated(ratings, ratings // RATINGS_A_USER, ratings // RATINGS_AN_ITEM)
    data = RatingLog.of("generated", rows).split(config)
    del rows
    model, started, clock = build_model(GAT, config, data.sizes), time.perf_counter(), []
    busy = []

    def on_step(done: int, planned: int) -> None:
        clock.append(time.perf_counter())
        busy.append(time.process_time())
        if done == planned or (steps and done == WARM_UP_STEPS + steps):
            raise Enough

    try:
        next(fit(model, data, group, on_step=on_step))
    except Enough:
        timed = clock[WARM_UP_STEPS - 1 :]
    step = (timed[-1] - timed[0]) / (len(timed) - 1)
    result = {
        "set-up s": clock[0] - started,
        "step ms": 1000 * step,
        "of which CPU": 1000 * (busy[-1] - busy[WARM_UP_STEPS - 1]) / (len(timed) - 1),
        "epoch s": step * steps_per_epoch(len(data.train), config.train),
    }
    if workers == 1:  # several workers each do the same
        model.eval().evaluate(data.val, group)
        result["validation s"] = time.perf_counter() - clock[-1]
    result["GB a worker"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if rank == 0:
        (folder / "result").write_text(json.dumps(result))
    if workers > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=int, nargs="+", default=[2_500_000, 10_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}")
    first_size: dict[int, float] = {}
    for ratings in args.ratings:
        first_workers = None
        for workers in args.workers:
            with tempfile.TemporaryDirectory() as folder:
                mp.spawn(worker, (workers, ratings, args.steps, Path(folder)), workers)
                result = json.loads(Path(folder, "result").read_text())
            each = result["epoch s"] / ratings
            first_workers = first_workers or each
            result["time a rating, against the first size"] = each / first_size.setdefault(workers, each)
            result["speed, against the first worker count"] = first_workers / each
            cells = "; ".join(f"{name} {value:.2f}" for name, value in result.items())
            print(f"{ratings:,} ratings, {workers} worker(s): {cells}", flush=True)


if __name__ == "__main__":
    main()
