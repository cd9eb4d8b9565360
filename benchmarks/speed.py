"""Speed as a ratio: beside another checkout of gpan or another library, in turns, and on one thread.

    python benchmarks/speed.py diginetica store toys --against CHECKOUT    `gpan train`, then `recommend`
    python benchmarks/speed.py movielens-1m diginetica --peer PYTHON       `sasrec` and RecTools' SASRec
    python benchmarks/speed.py --gpu                                       GPAN's steps on a GPU

With --keep, a model that the folder has from an earlier run is not trained again. --peer takes the Python of
an environment with rectools-requirements.txt. --gpu needs only the core's dependencies, so the other parts
import the rest for themselves. It uses Diginetica if GPAN_DATA_DIR has it, and else generated clicks.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from gpan.catalog.benchmarks import read_benchmark
from gpan.catalog.models import configure, model_class
from gpan.core.dataset import Dataset
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.core.model import Model
from gpan.tasks.sessions.data import sessions_from, sessions_of
from gpan.tasks.sessions.log import SessionLog
from gpan.training.trainer import build_model, fit, steps_per_epoch

HERE = Path(__file__).resolve().parent
TURNS, QUERIES = 7, 2000
"""A first turn, which warms up, comes on top."""
CPU_STEPS, GPU_STEPS = 15, 50
DIGINETICA_SESSIONS, DIGINETICA_ITEMS = 186_670, 43_097
ENDLESS = {"train.epochs": 10_000}
GPU_VARIANTS: dict[str, dict[str, object]] = {
    "default": {},
    "captured": {"train.capture": True},
    "captured, batch 4,096": {"train.capture": True, "train.batch_size": 4096},
    "in bf16, full softmax, K=4": {"train.precision": "bf16", "train.negatives": 0, "model.layers": 4},
}
PEER_LOSSES: dict[str, dict[str, object]] = {
    "the full softmax": {"loss": "softmax"},
    "128 draws": {"loss": "sampled_softmax", "n_negatives": 128},
}
"""It draws for each example apart, so either may be the faster."""
Figures = dict[str, float]

show = partial(print, flush=True)


class Rival:
    """A process that works for a turn whenever it is told to. A machine's speed changes within seconds."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self._turns: list[Figures] = []

    def take_turn(self) -> None:
        assert self._process.stdin and self._process.stdout
        print(len(self._turns), file=self._process.stdin, flush=True)
        self._turns.append(json.loads(self._process.stdout.readline()))

    def medians(self) -> Figures:
        return {name: statistics.median(turn[name] for turn in self._turns[1:]) for name in self._turns[0]}


@contextmanager
def started(command: Sequence[object], variables: Mapping[str, str]) -> Iterator[Rival]:
    words, pipe = list(map(str, command)), subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, env=variables, text=True) as process:
        yield Rival(process)


def show_ratios(name: str, figures: Sequence[Figures]) -> None:
    ours, *others = figures
    for key, value in ours.items():
        beside = "".join(f" against {other[key]:,.5g}, {value / other[key]:.2f} times" for other in others)
        show(f"{name}, {key}: {value:,.5g}{beside}")


def whole_training(
    flags: Sequence[str], variables: Mapping[str, str], out: Path, metrics: Sequence[str]
) -> Figures:
    """In a fresh process, imports included. The examples a second are its own figure, by the wall clock."""
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "gpan", "train", *flags, "--cpus=1", f"--out={out}", "--json"]
    result = json.loads(subprocess.check_output(command, env=variables, cwd=variables["GPAN_HOME"]))
    return {
        "gpan train, CPU s": sum(os.times()[2:4]) - before,
        "examples a second": result["examples_per_second"],
        **{metric.replace("_at_", "@"): result["metrics"][f"test/{metric}"] for metric in metrics},
    }


def beside_checkout(name: str, args: argparse.Namespace, scratch: Path) -> None:
    from measuring import variables_for
    from sets import arguments, flags_of, request_of, sample_queries

    given, checkouts = arguments(name, args.set), {"ours": HERE.parent}
    if args.against:
        checkouts["other"] = args.against.resolve()
    sides = {
        (args.keep or scratch).resolve() / f"{name}-{side}": variables_for(checkout, scratch / side)
        for side, checkout in checkouts.items()
    }
    if not all(model.exists() for model in sides):
        flags, metrics = flags_of(given, scratch), request_of(given).task.headline[:2]
        show_ratios(
            name, [whole_training(flags, variables, out, metrics) for out, variables in sides.items()]
        )
    (queries := scratch / "queries.json").write_text(json.dumps(sample_queries(given, QUERIES)))
    with ExitStack() as stack:
        rivals = [
            stack.enter_context(
                started([sys.executable, HERE / "time_recommend.py", model, queries], variables)
            )
            for model, variables in sides.items()
        ]
        for rival in rivals * (1 + TURNS):
            rival.take_turn()
    show_ratios(name, [rival.medians() for rival in rivals])


def examples_per_second(
    model: Model[Any],
    data: Dataset[Any],
    steps: int,
    clock: Callable[[], float],
    context: DistributedContext = SINGLE_PROCESS,
    rivals: Sequence[Rival] = (),
) -> float:
    """As `fit` delivers them, batching included: the median over turns of so many `steps`."""
    starts, ends = [clock()], list[float]()

    def on_step(done: int, _: int) -> None:
        if done % steps == 0:
            ends.append(clock())
            for rival in rivals:
                rival.take_turn()
            starts.append(clock())
        if len(ends) > TURNS:
            raise InterruptedError

    with suppress(InterruptedError):
        for _ in fit(model, replace(data, val=None, test=None), context, on_step=on_step):
            pass
    examples = model.passes * len(model.task.train_indices(model, data.train.to(context.device)))
    batch = examples / steps_per_epoch(examples, model.config.train)
    return float(steps * batch / np.median(np.subtract(ends, starts[:-1])[1:]))


def beside_peer(name: str, args: argparse.Namespace, scratch: Path) -> None:
    """Both in fp32, and with the width, depth, heads and window that `sasrec` takes on this set."""
    from sets import arguments, log_of, request_of

    given = arguments(name, ["train.precision=fp32", *args.set]) | {"model": "sasrec", "items": None}
    config, log = request_of(given).run_config().override(ENDLESS), log_of(given)
    data = log.split(config)
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    shape = cast(Model[Any], getattr(model, "network", model)).config.flat()
    keys = {"n_factors": "dim", "n_blocks": "layers", "n_heads": "heads", "session_max_len": "window"}
    size = {theirs: shape[f"model.{ours}"] for theirs, ours in keys.items()}
    np.save(events := scratch / "events.npy", np.stack([log.past.owners, log.past.items]))
    command, variables = [args.peer, HERE / "peer_rectools.py", events], os.environ | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        peers = [
            stack.enter_context(started([*command, json.dumps(size | loss)], variables))
            for loss in PEER_LOSSES.values()
        ]
        ours = {
            "examples a second": examples_per_second(model, data, CPU_STEPS, time.process_time, rivals=peers)
        }
    show(f"{name}: {size}")
    for loss, peer in zip(PEER_LOSSES, peers, strict=True):
        show_ratios(f"{name}, beside RecTools with {loss}", [ours, peer.medians()])


def on_device(device: torch.device) -> None:
    def clock() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    if (folder := Path(os.environ.get("GPAN_DATA_DIR", "."), "diginetica")).is_dir():
        name, sessions = "Diginetica", sessions_of(read_benchmark(folder).sessions)
    else:
        rng, ids = np.random.default_rng(0), np.arange(DIGINETICA_ITEMS).astype(str).astype(object)
        lengths = 1 + rng.geometric(0.26, DIGINETICA_SESSIONS)
        name, sessions = (
            "generated clicks",
            sessions_from(ids, rng.integers(len(ids), size=lengths.sum()), lengths),
        )
    data = SessionLog.of(name, sessions).split(configure("gpan", {"data.validation": 0}))
    show(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}, torch {torch.__version__}")
    for variant, settings in GPU_VARIANTS.items():
        model = build_model(model_class("gpan"), configure("gpan", settings | ENDLESS), data.sizes)
        speed = examples_per_second(model, data, GPU_STEPS, clock, DistributedContext(device=device))
        show(f"{name}, {variant}: {speed:,.0f} examples a second, {len(data.train) / speed:.1f} s an epoch")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", help="as for accuracy.py")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--peer", type=Path, metavar="PYTHON")
    parser.add_argument("--gpu", type=torch.device, nargs="?", const="cuda", metavar="DEVICE")
    args = parser.parse_args(words)
    torch.set_num_threads(1)
    if args.gpu:
        on_device(args.gpu)
    for name in args.sets:
        with tempfile.TemporaryDirectory() as scratch:
            (beside_peer if args.peer else beside_checkout)(name, args, Path(scratch))


if __name__ == "__main__":
    main()
