"""The default models on real data: `gpan.train` over seeds, with the test figures and the CPU time.

    python benchmarks/accuracy.py diginetica globo movielens-1m
    python benchmarks/accuracy.py online-retail --against personal,trials=30 --keep models
    python benchmarks/accuracy.py session-rec --signals

A rival of --against is a model's name, then any KEY=VALUE after commas; `trials=N` first tunes it on
validation. Rivals get no item table. All then learn the training part alone (train.update=false).
With --signals, one network is trained, its ranker is fitted again without each group of signals in turn, and
the figures are those of validation.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from measuring import figures_text, gain_text, show
from sets import MOVIELENS, SETS, Arguments, arguments, on_last_films, request_of

import gpan
from gpan.catalog.models import configure, model_class
from gpan.cli.options import overrides
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.core.metrics import Metrics, metric_label
from gpan.core.model import Model
from gpan.core.task import Evaluation
from gpan.ranking.model import RankedModel
from gpan.ranking.signals import GROUPS, SignalGroup
from gpan.training.trainer import build_model, fit, of_network
from gpan.workflows import live_figures
from gpan.workflows.tune.space import contains, read_space

SHOWN = (
    *("rmse", "auc", "hit_at_20", "mrr_at_20", "hit_at_10", "mrr_at_10"),
    *("recall_at_20", "ndcg_at_20", "recall_at_10", "ndcg_at_10"),
    *("repeated_hit_at_20", "new_hit_at_20", "unseen_recall_at_10"),
)


def show_means(runs: Sequence[Metrics], prefix: str = "", label: str = "") -> None:
    """Each figure's mean over seeds, and the seeds' own."""
    for metric in SHOWN:
        if values := [run[prefix + metric] for run in runs if prefix + metric in run]:
            each = ", ".join(f"{value:.4f}" for value in values)
            show(f"  {label}{metric_label(metric)} {np.mean(values):.4f} ({each})")


def default_runs(name: str, given: Arguments, seeds: Sequence[int], keep: Path | None) -> list[str]:
    """Returns where the saved models are."""
    results = []
    for seed in seeds:
        started, out = time.process_time(), keep and keep / f"{name}-{seed}"
        result = gpan.train(**given, seed=seed, cpus=1, out=out, progress=False)
        versus = result.versus_baseline or {}
        show(f"{name}, seed {seed}: {time.process_time() - started:.0f} CPU s. {versus.get('text', '')}")
        if live := result.live:
            for row in ("frozen", "live", "trending"):
                show(f"  {row}: {figures_text(live[row])}")
            show(f"  {live['examples']:,} examples, counted every {live['delay_seconds']} s. {live['text']}")
        results.append(result)
    show_means([result.metrics for result in results], "test/")
    if name == MOVIELENS:
        show_means([on_last_films(result.model) for result in results], label="on the last films, ")
    return [result.model for result in results]


def trained(config: RunConfig, data: Dataset[Any]) -> tuple[Model[Any], Metrics]:
    """With its validation metrics."""
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    model.is_trial = True
    *_, last = fit(model, data.without_test())
    return model.eval(), last.history.best.metrics


def tuned(config: RunConfig, data: Dataset[Any], trials: int) -> RunConfig:
    """The best of so many trials over its shipped search space, of which the first has its defaults."""
    task, space, defaults = model_class(config.qualified_name).task, read_space(None, config), config.flat()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({key: defaults[key] for key in space if contains(space[key], defaults[key])})
    for _ in range(trials):
        trial = study.ask(space)
        _, metrics = trained(config.override(trial.params), data)
        study.tell(trial, task.objectives[task.metric] * metrics[task.metric])
    show(f"{config.name}: the best of {trials} trials is {study.best_params}")
    return config.override(study.best_params)


def rival_runs(rival: str, task: str, data: Dataset[Any], seeds: Sequence[int]) -> list[Evaluation]:
    name, *own = rival.split(",")
    settings = overrides(own)
    trials = int(settings.pop("trials", 0))
    config = configure(name, {"task": task, **settings})
    config = tuned(config, data, trials) if trials else config
    runs = []
    for seed in seeds:
        model, _ = trained(config.override({"seed": seed}), data)
        runs.append(model.evaluate(data.test))
        if not list(model.parameters()):  # another seed would change nothing
            break
    return runs


def over_seeds(runs: Sequence[Evaluation], metric: str) -> PerExampleMetric:
    values = np.mean([run.per_example[metric].values for run in runs], 0)
    return replace(runs[0].per_example[metric], values=values)


def against_rivals(
    given: Arguments, saved: Sequence[str], rivals: Sequence[str], seeds: Sequence[int]
) -> None:
    request = request_of(given)
    config = request.run_config()
    source = request.source(config)
    data = source.split(config)
    ours = [gpan.load(ref).model.evaluate(data.test) for ref in saved]
    without_table = source.log.split(config) if source.items else data
    for rival in rivals:
        theirs = rival_runs(rival, given["task"], without_table, seeds)
        show(f"against {rival}:")
        show_means([run.metrics for run in theirs], label="its ")
        for metric in (
            name for name in SHOWN if name in ours[0].per_example and name in theirs[0].per_example
        ):
            own, other = over_seeds(ours, metric), over_seeds(theirs, metric)
            gain = paired_gain(own, other, request.task.objectives.get(f"val/{metric}", 1))
            show(
                f"  the default's {metric_label(metric)} {own.metric:.4f} is a gain of {gain_text(gain)}, "
                f"or {gain.value / other.metric:+.1%}"
            )


def without_each_group(name: str, given: Arguments) -> None:
    request = request_of(given | {"overrides": given["overrides"] | {"data.validation": 0.1}})
    config, metric = request.run_config(), request.task.metric
    data = request.source(config).split(config)
    model, metrics = trained(config, data)
    assert isinstance(model, RankedModel) and model.ranker.value, f"{name}'s model has no ranker"
    whole, alone = model.evaluate_per_example(data.val), metrics[of_network(metric)]
    show(f"{name}: {metric_label(metric)} {whole.metric:.4f}; the network alone {alone:.4f}")
    groups = dict(GROUPS)
    for group in model.ranker.value.groups:
        GROUPS[group] = SignalGroup(lambda _: {}, None)
        try:
            with torch.no_grad():
                model.fit_ranker(data.train)
            show(f"  {group} adds {gain_text(paired_gain(whole, model.evaluate_per_example(data.val), 1))}")
        finally:
            GROUPS.update(groups)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", choices=SETS, metavar="SET", help=", ".join(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--against", nargs="+", metavar="RIVAL")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save each model there, as SET-SEED")
    parser.add_argument("--signals", action="store_true")
    parser.add_argument("--whole-replay", action="store_true", help="live figures from every test example")
    args = parser.parse_args(words)
    torch.set_num_threads(1)
    if args.whole_replay:
        live_figures.MAX_STEPS = live_figures.MAX_EXAMPLES = 10**9
    for name in args.sets:
        given = arguments(name, args.set + ["train.update=false"] * bool(args.against))
        if args.signals:
            without_each_group(name, given)
            continue
        saved = default_runs(name, given, args.seeds, args.keep)
        if args.against:
            against_rivals(given, saved, args.against, args.seeds)


if __name__ == "__main__":
    main()
