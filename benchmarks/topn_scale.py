"""A top-N model on generated long-tailed events: CPU seconds of set-up, a step and ranking, and peak memory.

    python benchmarks/topn_scale.py [--model gat] [--events 10000000] [--items 500000] [--steps 3]

`--events` are those of training. It runs `--steps` real steps, or with 0 a whole epoch, then fits the
reranker and ranks for 1,000 users.
"""

import argparse
import resource
import time
from contextlib import suppress
from dataclasses import replace

import torch

from gpan.catalog.models import configure, model_class
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.core.list_metrics import best_items
from gpan.core.trainer import build_model, fit
from gpan.ratings.user_log import TEST_SHARE
from gpan.topn.demo import generated
from gpan.topn.log import InteractionLog

EVENTS_A_USER = 20


class Enough(Exception):
    """The steps asked for are timed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gat")
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    clock = [time.process_time()]

    def report(what: str) -> None:
        clock.append(time.process_time())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{what}: {clock[-1] - clock[-2]:.1f} s, peak {peak:.2f} GiB", flush=True)

    def on_step(done: int, planned: int) -> None:
        report(f"{'set-up and ' * (done == 1)}step {done} of {planned}")
        if done == args.steps:
            raise Enough

    config = configure(args.model, {"task": "topn", "data.repeats": "keep", "data.validation": 0})
    rows = generated(round(args.events / (1 - TEST_SHARE)), args.events // EVENTS_A_USER, args.items)
    data = (log := InteractionLog.of("generated", rows, None, config.data, rated=False)).split(config)
    del rows
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    report(f"{log.total:,} events split into {data.sizes}")
    with suppress(Enough):
        next(fit(model, replace(data, val=None), on_step=on_step))
    with torch.no_grad():
        model.eval().calibrate(data.train)
        report("fitting the reranker")
        best_items(model.scorer(), model.histories[:1000], None, SINGLE_PROCESS)
        report("ranking for 1,000 users")


if __name__ == "__main__":
    main()
