"""The default GAT beside tuned baselines: test figures, paired intervals, and how good the top 20 are.

    python benchmarks/gat_accuracy.py --data amazon-music [--seeds 3] [--trials 30] [--models gat bias]

Every model trains on the training part alone. `bias`, `svd` and `mf` are tuned on validation RMSE over
their shipped search spaces; `gat` and `gcn` run with their defaults.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
import yaml

from gpan.catalog.data import load
from gpan.catalog.models import configure, model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.core.metrics import ACTIVITY
from gpan.core.model import Model
from gpan.tasks.ratings.data import Ratings
from gpan.tasks.ratings.task import RATINGS
from gpan.training.trainer import build_model, fit

SPACES = Path(__file__).parents[1] / "search_spaces"
TUNED = ("bias", "svd", "mf")
COLUMNS = (*RATINGS.headline, *(f"rmse_users_{name}" for name in list(ACTIVITY)[1:]))


def trained(config: RunConfig, data: Dataset[Ratings]) -> tuple[Model[Any], float]:
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    *_, last = fit(model, data.without_test())
    return model, last.history.best.metrics["val/rmse"]


def tuned(name: str, data: Dataset[Ratings], trials: int) -> dict[str, Any]:
    space, defaults = yaml.safe_load((SPACES / f"{name}.yaml").read_text()), configure(name).flat()

    def objective(trial: optuna.Trial) -> float:
        for key, span in space.items():
            (trial.suggest_int if isinstance(defaults[key], int) else trial.suggest_float)(key, **span)
        return trained(configure(name, trial.params), data)[1]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({key: defaults[key] for key in space})
    study.optimize(objective, trials)
    print(f"{name}: val/rmse {study.best_value:.4f} with {study.best_params}", flush=True)
    return study.best_params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="amazon-music")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--models", nargs="+", default=["gat", "gcn", "mf", "svd", "bias", "ratings/pop"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    data = load(args.data, configure("gat")).split(configure("gat"))
    test, first, rows = data.test, None, []
    for name in args.models:
        settings = tuned(name, data, args.trials) if name in TUNED else {}
        runs, squares = [], []
        for seed in range(args.seeds):
            model = trained(configure(name, settings | {"seed": seed}), data)[0]
            runs.append(model.evaluate(test).metrics)
            squares.append((model.predictor()(test.user, test.item) - test.rating).square().numpy())
        errors = PerExampleMetric(np.mean(squares, 0), test.user.numpy(), unknown_items=0.0, power=0.5)
        gap = paired_gain(errors, first := first or errors, sign=1)
        means = [f"{np.mean([run.get(column, np.nan) for run in runs]):.4f}" for column in COLUMNS]
        spread = np.ptp([run["rmse"] for run in runs])
        rows.append([name, *means, f"{spread:.4f}", f"{gap.low:+.4f} to {gap.high:+.4f}"])
    for row in (["model", *COLUMNS, "rmse's range over seeds", f"rmse minus {args.models[0]}'s"], *rows):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
