"""Top-N models on one split: means over seeds, CPU seconds, and each one's paired gap to the first.

    python benchmarks/topn_accuracy.py gat gat,model.attention=false ease,trials=20 --data amazon-music

A model is a name, then any KEY=VALUE after commas. `trials=N` first tunes it on validation ndcg@20.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch

from gpan.catalog.data import load
from gpan.catalog.models import configure, model_class
from gpan.cli.options import overrides
from gpan.core.intervals import paired_gain
from gpan.core.metrics import ACTIVITY, metric_label
from gpan.training.checkpoint import History
from gpan.training.trainer import build_model, fit
from gpan.workflows.tune.sampling import propose
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.trials import Kind, Trials

METRICS = ("recall_at_10", "ndcg_at_10", "recall_at_20", "ndcg_at_20")


def trained(config, data):
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    history: History = [checkpoint.history for checkpoint in fit(model, data)][-1]
    return model, history


def tuned(config, data, count):
    """The best of `count` trials, proposed as `gpan tune` proposes them."""
    trials = Trials([Kind(config, read_space(None, config))], "val/ndcg_at_20", 1)
    for _ in range(count):
        trial = propose(trials)
        trial.history, trial.outcome = trained(config.override(trial.params), data)[1], "finished"
    print(f"{config.name}: the best of {count} trials is {trials.ranked()[0].params}")
    return config.override(trials.ranked()[0].params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", default="demo")
    parser.add_argument("--test")
    parser.add_argument("--columns")
    parser.add_argument("--set", action="append", help="KEY=VALUE, for every model")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    shared = {"task": "topn", **overrides(args.set)}
    config = configure("pop", shared)
    data, first = load(args.data, config, test=args.test, columns=args.columns).split(config), None
    print(data.report, data.report.notes["split"])
    for spec in args.models:
        name, *settings = spec.split(",")
        count = int((own := overrides(settings)).pop("trials", 0))
        config = configure(name, shared | own)
        config, runs, started = tuned(config, data, count) if count else config, [], time.process_time()
        for seed in range(args.seeds):
            model, history = trained(config.override({"seed": config.seed + seed}), data)
            runs.append(model.evaluate(data.test))
            if not list(model.parameters()):
                break
        seconds = (time.process_time() - started) / len(runs)
        cells = [f"{metric_label(m)} {np.mean([run.metrics[m] for run in runs]):.4f}" for m in METRICS]
        groups = {g: key for g in ACTIVITY if (key := f"recall_at_20_users_{g}") in runs[0].metrics}
        cells += [f"users {g} {np.mean([run.metrics[key] for run in runs]):.4f}" for g, key in groups.items()]
        scores = [run.per_example["ndcg_at_20"] for run in runs]
        mean = replace(scores[0], values=np.mean([own.values for own in scores], 0))
        gap = paired_gain(mean, first := first or mean, 1)
        cells.append(f"ndcg@20 minus the first's {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f})")
        cells += [f"last seed's val/ndcg@20 {history.best.metrics['val/ndcg_at_20']:.4f}"] if data.val else []
        print(f"{spec}: {'; '.join(cells)}; {seconds:.0f} CPU s a run", flush=True)


if __name__ == "__main__":
    main()
