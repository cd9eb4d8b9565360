"""What a search finds on the test part, and what it costs in CPU seconds of all its processes.

    python benchmarks/search.py gain session-rec music      `gpan tune`, against a search of one trial
    python benchmarks/search.py gain movielens-1m --time-budget 1h
    python benchmarks/search.py gain session-rec --start train.lr=0.0001 model.dropout=0.8
    python benchmarks/search.py job diginetica              `ray job submit -- python jobs/tune_gpan.py`
    python benchmarks/search.py null item-views --runs 10   how often keys that do nothing claim a gain
    python benchmarks/search.py plain session-rec           draws it beside plain Ray Tune, as SET.png

No model is named, except by the job. A search's verdict compares it with its refitted start, which is what
`--trials 1 --networks 1` saves. So that search is run only beside a --start, and for the drawing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray.tune
import torch
from matplotlib.figure import Figure
from measuring import ROOT, Usage, figures_text, free_port, gain_text, show
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from sets import MOVIELENS, SETS, Arguments, arguments, on_last_films, request_of

import gpan
from gpan.catalog.models import model_class, task_named
from gpan.cli.options import overrides
from gpan.core.dataset import Dataset
from gpan.core.intervals import Gain
from gpan.core.metrics import metric_label
from gpan.distributed.cluster import connect
from gpan.training.trainer import build_model, fit
from gpan.workflows.request import Request
from gpan.workflows.result import Result
from gpan.workflows.tune.space import read_space

RAY = Path(sys.executable).with_name("ray")
NULL_TRIALS = 8
Curve = list[tuple[float, float]]
"""CPU seconds, and the test figure of a model that they buy."""


def unnamed(name: str, args: argparse.Namespace) -> Arguments:
    """A set without its model, and with the validation part that a search needs."""
    given = arguments(name, args.set)
    given["overrides"].pop("data.validation", None)
    return given | {"model": "", "cpus": 1}


def searched(given: Arguments, args: argparse.Namespace, **options: Any) -> tuple[Result, Usage]:
    budget = {"trials": args.trials, "time_budget": args.time_budget, "parallel": args.parallel}
    with Usage() as usage:
        return gpan.tune(**given, **budget | options, progress=args.progress), usage


def objective(given: Arguments) -> str:
    return task_named(given["task"]).metric.replace("val/", "test/")


def show_search(name: str, task: str, result: Result, usage: Usage) -> None:
    assert result.verdict
    keys = [f"test/{metric}" for metric in task_named(task).headline]
    members = [row["model"] for row in result.members if row["kept"]] or [str(result.config["model"])]
    show(f"{name}: {result.verdict['text']}")
    show(f"  {figures_text({key: result.metrics[key] for key in keys if key in result.metrics})}")
    if name == MOVIELENS:
        show(f"  on the last films, {figures_text(on_last_films(result.model))}")
    show(
        f"  {len(result.trials)} trials saved {' + '.join(members)} at {result.model}, "
        f"in {usage.cpu_seconds:.0f} CPU s and {usage.wall_seconds:.0f} s"
    )


def gain(name: str, args: argparse.Namespace) -> None:
    given = unnamed(name, args)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as start:
        print(json.dumps(overrides(args.start)), file=start, flush=True)
        result, usage = searched(given, args, config=start.name if args.start else None)
    show_search(name, given["task"], result, usage)
    assert result.verdict
    task, value = task_named(given["task"]), result.metrics[objective(given)]
    sign = task.objectives[task.metric]
    if args.start:
        default = searched(given, args, trials=1, networks=1)[0].metrics[objective(given)]
        show(f"  against the default's {default:.4f}: {sign * (value / default - 1):+.1%}")
        return
    found = Gain(*(result.verdict[key] for key in ("gain", "low", "high")))
    show(f"  against one trial: {gain_text(found)}, or {found.value / (value - sign * found.value):+.1%}")
    if not (training := args.training):
        with Usage() as alone:
            gpan.train(**given, progress=False)
        training = alone.cpu_seconds
    show(f"  {usage.cpu_seconds / training:.1f} trainings of {training:.0f} CPU s")


def job(name: str, args: argparse.Namespace) -> None:
    """On a head of its own, whose time counts."""
    flags = [f"--data={SETS[name]()['data']}", f"--parallel={args.parallel}", "--json"]
    flags += [f"--set={setting}" for setting in args.set]
    flags += [f"--trials={args.trials}"] * bool(args.trials)
    flags += [f"--time-budget={args.time_budget}"] * bool(args.time_budget)
    dashboard = free_port()
    ports = [
        f"--{kind}={free_port()}"
        for kind in ("port", "ray-client-server-port", "dashboard-agent-listen-port")
    ]
    start = [sys.executable, "-m", "gpan", "head", f"--dashboard-port={dashboard}", *ports]
    submit = [str(RAY), "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--"]
    with (
        tempfile.NamedTemporaryFile() as log,
        Usage(with_own=False) as usage,
        subprocess.Popen(start, cwd=ROOT, stdout=log) as head,
    ):
        try:
            while "Ray runtime started" not in Path(log.name).read_text():
                if head.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.5)
            command = [*submit, "python", "jobs/tune_gpan.py", *flags]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
        finally:
            head.terminate()
    if not (results := [line for line in printed.splitlines() if line.startswith("{")]):
        sys.exit(printed)
    show_search(name, "sessions", Result(**json.loads(results[-1])), usage)


def null(name: str, args: argparse.Namespace) -> None:
    """The rate moves by a hundredth, which changes a model about as a seed does."""
    given, claims = unnamed(name, args), 0
    rate = request_of(given).run_config().train.lr
    space = {"train.lr": {"low": 0.99 * rate, "high": 1.01 * rate}}
    with connect():
        for seed in range(args.runs):
            result, _ = searched(
                given, args, seed=seed, space=space, networks=1, trials=args.trials or NULL_TRIALS
            )
            assert result.verdict
            claims += result.verdict["improved"]
            show(f"{name}, seed {seed}: {result.verdict['text']}")
    show(f"{name}: {claims} of {args.runs} searches claim a gain")


def plain_trials(request: Request, seconds: float) -> list[dict[str, Any]]:
    """Ray Tune with Optuna and ASHA, on gpan's trainer and space. Returns the finished trials in order."""
    base, metric = request.run_config(), request.objective()
    own_class, sign = model_class(base.qualified_name), request.task.objectives[metric]
    cheaper = {key: value for key, value in own_class.trial_overrides.items() if key in base.flat()}

    def trial(params: dict[str, Any], data: Dataset[Any]) -> None:
        torch.set_num_threads(1)
        for checkpoint in fit(build_model(own_class, base.override(params | cheaper), data.sizes), data):
            best, finished = checkpoint.history.best, checkpoint.history.finished
            ray.tune.report(
                {"value": sign * best.metrics[metric], "epochs": best.number, "finished": finished}
            )

    space = {key: values for key, values in read_space(None, base).items() if key not in request.overrides}
    config = ray.tune.TuneConfig(
        search_alg=OptunaSearch(space, metric="value", mode="max", seed=base.seed),
        scheduler=ASHAScheduler(metric="value", mode="max"),
        num_samples=-1,
        time_budget_s=seconds,
        max_concurrent_trials=1,
        reuse_actors=True,
    )
    with connect(), tempfile.TemporaryDirectory() as scratch:
        trainable = ray.tune.with_parameters(trial, data=request.source(base).split(base).without_test())
        run = ray.tune.RunConfig(storage_path=scratch, verbose=0)
        results = ray.tune.Tuner(trainable, tune_config=config, run_config=run).fit()
        last = [results[number].metrics or {} for number in range(len(results))]
    return sorted((own for own in last if own.get("finished")), key=lambda own: own["timestamp"])


def plain_curve(given: Arguments, seconds: float) -> Curve:
    """Each new best trial is refitted on training and validation, as gpan's winner is. That time counts."""
    request = request_of(given)
    with Usage() as usage:
        trials = plain_trials(request, seconds)
    curve, best = [], -float("inf")
    for trial in trials:
        if trial["value"] > best:
            best, started = trial["value"], time.process_time()
            settings = (
                given["overrides"] | trial["config"] | {"train.epochs": trial["epochs"], "data.validation": 0}
            )
            winner: Arguments = given | {"model": request.model, "overrides": settings}
            result = gpan.train(**winner, progress=False)
            refit, value = time.process_time() - started, result.metrics[objective(given)]
            curve.append((usage.cpu_seconds_at(trial["timestamp"]) + refit, value))
    return [*curve, (usage.cpu_seconds + refit, value)] if curve else []


def plain(name: str, args: argparse.Namespace) -> None:
    """Plain Tune gets as long for its trials as gpan's whole search took."""
    given, curves = unnamed(name, args), dict[str, Curve]()
    gpan.tune(data="demo", trials=1, overrides={"train.epochs": 1}, progress=False)  # pays for the imports
    searches = [searched(given, args, trials=1, networks=1), searched(given, args)]
    show_search(name, given["task"], *searches[-1])
    curves["gpan tune"] = [
        (usage.cpu_seconds, result.metrics[objective(given)]) for result, usage in searches
    ]
    curves["Ray Tune with Optuna and ASHA"] = plain_curve(given, searches[-1][1].wall_seconds)
    figure = Figure(figsize=(5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        show(f"  {label}: {', '.join(f'{value:.4f} at {seconds:.0f} CPU s' for seconds, value in curve)}")
        axes.step(
            [seconds for seconds, _ in curve], [value for _, value in curve], "o-", where="post", label=label
        )
    axes.set(title=name, xlabel="CPU seconds", ylabel=metric_label(objective(given)), xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(args.plots / f"{name}.png")


def main(words: Sequence[str] | None = None) -> None:
    parts = {part.__name__: part for part in (gain, job, null, plain)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("sets", nargs="+", choices=SETS, metavar="SET", help=", ".join(SETS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--time-budget")
    parser.add_argument("--parallel", type=int, default=1)
    parser.add_argument("--progress", action="store_true", help="show each trial")
    parser.add_argument("--start", nargs="+", default=[], metavar="KEY=VALUE", help="for gain")
    parser.add_argument("--training", type=float, help="for gain: the CPU seconds of one, if they are known")
    parser.add_argument("--runs", type=int, default=10, help="for null")
    parser.add_argument("--plots", type=Path, default=Path(), metavar="FOLDER", help="for plain")
    args = parser.parse_args(words)
    for name in args.sets:
        parts[args.part](name, args)


if __name__ == "__main__":
    main()
