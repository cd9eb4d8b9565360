"""What a search costs and finds, in CPU seconds of all its processes: python benchmarks/search.py PART ...

job [FLAGS]         `ray job submit -- python jobs/tune_gpan.py FLAGS`, beside `gpan train gpan FLAGS`
plain MODEL DATA    against plain Ray Tune with OptunaSearch and ASHA, on the same trainer and space
null MODEL DATA     how often it claims a gain over a space that does nothing
gain MODEL DATA     its verdict, and its test figure beside the default's; --start gives a --config file
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from timing import print_table

from gpan.catalog.models import model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.distributed.cluster import connect
from gpan.training.progress import Progress
from gpan.training.trainer import build_model, fit
from gpan.workflows.request import Request
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.workflow import tune

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
TRIALS, DASHBOARD = 24, 8265
Curve = list[tuple[float, float]]
"""CPU seconds, and a validation figure that was known by then."""


class CpuClock:
    """The CPU seconds of this process and all below it, also of those that have since ended."""

    def __init__(self) -> None:
        self._used: dict[psutil.Process, float] = {}
        threading.Thread(target=self._follow, daemon=True).start()

    def now(self) -> float:
        for process in (own := psutil.Process(), *own.children(recursive=True)):
            with suppress(psutil.Error):
                self._used[process] = sum(process.cpu_times()[:2])
        return sum(list(self._used.values()))

    def __getstate__(self) -> dict[str, Any]:
        """Nothing: Tune saves its callbacks, and with them what they refer to."""
        return {}

    def _follow(self) -> None:
        while True:
            self.now()
            time.sleep(1)


def job(flags: list[str]) -> None:
    def spent() -> float:
        return CLOCK.now() - time.process_time()  # this process only watches

    started = spent()
    default = _last_json([BIN / "gpan", "train", "gpan", "--cpus=1", "--json", *flags])
    training, started = spent() - started, spent()
    with subprocess.Popen([BIN / "gpan", "head"], cwd=ROOT, stdout=subprocess.DEVNULL) as head:
        address = f"--address=http://127.0.0.1:{DASHBOARD}"
        while not any(c.laddr.port == DASHBOARD and c.status == "LISTEN" for c in psutil.net_connections()):
            time.sleep(1)
        try:
            submit = [BIN / "ray", "job", "submit", address, "--", "python", "jobs/tune_gpan.py"]
            found = _last_json([*submit, "--json", *flags])
            searching = spent() - started
        finally:
            head.send_signal(signal.SIGTERM)
    print(found["verdict"]["text"])
    rows = [
        (name, configs, f"{cpu:.0f}", f"{cpu / training:.2f}", f"{result['metrics']['test/mrr_at_20']:.4f}")
        for name, configs, cpu, result in (
            ("train", 1, training, default),
            ("search, with Ray's head", len(found["trials"]), searching, found),
        )
    ]
    print_table(("", "configs", "CPU seconds", "trainings", "test mrr@20"), rows)


def plain(request: Request, seeds: range) -> None:
    """Each search's time until it has the lower of the two best figures, which both reach."""
    rows, sign = [], request.task.objectives[request.objective()]
    for seed in seeds:
        curves = [run(replace(request, seed=seed)) for run in (_our_curve, _plain_curve)]
        best = [sign * max(sign * value for _, value in curve) for curve in curves]
        target = min(sign * value for value in best)
        ours, theirs = (next(cpu for cpu, value in curve if sign * value >= target) for curve in curves)
        totals = " / ".join(f"{curve[-1][0]:.0f}" for curve in curves)
        figures = " / ".join(f"{value:.4f}" for value in best)
        rows.append((seed, figures, totals, f"{ours:.0f} / {theirs:.0f}", f"{ours / theirs:.2f}"))
        print(rows[-1], curves, file=sys.stderr, flush=True)
    print_table(("seed", "best, gpan / plain", "CPU s in all", "CPU s to the same figure", "ratio"), rows)


def null(request: Request, seeds: range) -> None:
    """The rate moves by a hundredth, which changes a model about as a seed does."""
    rate = request.run_config().train.lr
    options = SearchOptions(
        8, space={"train.lr": {"low": 0.99 * rate, "high": 1.01 * rate}}, parallel=1, networks=1
    )
    verdicts = [tune(replace(request, seed=seed), options, Progress()).verdict or {} for seed in seeds]
    rows = [(seed, v["improved"], *_interval(v)) for seed, v in zip(seeds, verdicts, strict=True)]
    print_table(("seed", "improved", "gain", "interval"), rows)


def gain(request: Request, seeds: range) -> None:
    rows, metric = [], request.objective().replace("val/", "test/")
    for seed in seeds:
        found = tune(replace(request, seed=seed), SearchOptions(parallel=1), Progress())
        assert found.verdict
        print(found.verdict["text"], file=sys.stderr, flush=True)
        default = tune(replace(request, seed=seed, config=None), SearchOptions(1), Progress())
        tested = (f"{result.metrics[metric]:.4f}" for result in (found, default))
        rows.append((seed, found.verdict["improved"], *_interval(found.verdict), *tested))
    print_table(("seed", "improved", "gain", "interval", metric, "the default's"), rows)


def _our_curve(request: Request) -> Curve:
    class Recorder(Progress):
        def message(self, text: str) -> None:
            if " finished: " in text:
                ends[int(text.split()[1])] = CLOCK.now() - started

    ends: dict[int, float] = {}
    started = CLOCK.now()
    result = tune(request, SearchOptions(TRIALS, parallel=1), Recorder())
    print(result.verdict, result.metrics[request.objective().replace("val/", "test/")], file=sys.stderr)
    figures = {row["trial"]: row[request.objective()] for row in result.trials}
    return [(cpu, figures[number]) for number, cpu in ends.items()]


def _plain_curve(request: Request) -> Curve:
    import ray.tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    class Recorder(ray.tune.Callback):
        def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
            curve.append((CLOCK.now() - started, result["value"]))

    def objective(params: dict[str, Any], data: Dataset[Any]) -> None:
        for value in _figures(base.override(params), data):
            ray.tune.report({"value": value})

    curve: Curve = []
    started = CLOCK.now()
    base, data = _prepared(request)
    goal = {"metric": "value", "mode": "max" if request.task.objectives[request.objective()] > 0 else "min"}
    config = ray.tune.TuneConfig(
        search_alg=OptunaSearch(read_space(None, base), seed=base.seed, **goal),
        scheduler=ASHAScheduler(max_t=base.train.epochs, **goal),
        num_samples=TRIALS,
        max_concurrent_trials=1,
        reuse_actors=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = ray.tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[Recorder()])
        ray.tune.Tuner(
            ray.tune.with_parameters(objective, data=data), tune_config=config, run_config=run
        ).fit()
    return curve


def _prepared(request: Request) -> tuple[RunConfig, Dataset[Any]]:
    config = request.run_config().override(model_class(request.model).trial_overrides)
    return config, request.source(config).split(config).without_test()


def _figures(config: RunConfig, data: Dataset[Any]) -> Any:
    """The best validation figure so far, after each epoch."""
    torch.set_num_threads(1)
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    return (c.history.best.metrics[model.task.metric] for c in fit(model, data))


def _interval(verdict: dict[str, Any]) -> tuple[str, str]:
    return f"{verdict['gain']:+.4f}", f"{verdict['low']:+.4f} to {verdict['high']:+.4f}"


def _last_json(command: list[Any]) -> Any:
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return json.loads([line for line in lines if line.startswith("{")][-1])


if __name__ == "__main__":
    CLOCK, parser = CpuClock(), argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=("job", "plain", "null", "gain"))
    if sys.argv[1:2] == ["job"]:
        job(sys.argv[2:])
        sys.exit()
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--task")
    parser.add_argument("--start")
    parser.add_argument("--runs", type=int, default=3, help="seeds")
    given = parser.parse_args()
    asked = Request(given.model, given.data, task_name=given.task, config=given.start, cpus=1).in_its_task()
    with connect():
        {"plain": plain, "null": null, "gain": gain}[given.part](asked, range(given.runs))
