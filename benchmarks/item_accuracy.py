"""What an item table adds: `gpan.train` with and without it, over seeds, with paired intervals and CPU time.

    python benchmarks/item_accuracy.py gat --ratings rating.zip --items amazon-toys.csv --cut 2014-01-21 \\
        --tables title,categories '~title'
    python benchmarks/item_accuracy.py gpan --data diginetica --items diginetica.csv --tables category

Each of --tables names the columns of one variant, and ~ shuffles a column among the items. Gains are over the
first variant, which has no table unless --first names columns for it.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import pandas as pd

import gpan
from gpan.catalog.data import load
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.core.metrics import ITEM_GROUPS, metric_label


def cut_by_time(path: str, day: str) -> dict[str, object]:
    """Train before `day`, and test after it on the users with two training events or more."""
    ratings = pd.read_csv(path, names=["user", "item", "rating", "time"], dtype={"item": str})
    before, after = (part for _, part in ratings.groupby(ratings["time"] >= pd.Timestamp(day).timestamp()))
    return {
        "data": before,
        "test": after[after["user"].map(before["user"].value_counts()) >= 2],
        "task": "topn",
    }


def table_of(items: pd.DataFrame, columns: str, seed: int) -> pd.DataFrame | None:
    cells = {name.lstrip("~"): items[name.lstrip("~")].to_numpy() for name in columns.split(",") if name}
    for name in (name[1:] for name in columns.split(",") if name.startswith("~")):
        cells[name] = np.random.default_rng(seed).permutation(cells[name])
    return items.iloc[:, :1].assign(**cells) if cells else None


def per_example(model, given: dict) -> dict[str, PerExampleMetric]:
    """Of the saved model, which has not learned the test part."""
    if "test" not in given:
        log = load(given["data"], config := model.model.config)
        return model.model.evaluate(log.test_examples(config, model.vocabularies)).per_example
    liked = given["test"][given["test"]["rating"] >= 4]
    users = liked["user"].unique()
    rows = model.recommend(users, k=10).assign(user=lambda rows: users[rows["query"]])
    hit = liked.merge(rows, how="left")["rank"].notna().to_numpy()
    found, units = {}, pd.factorize(liked["user"])[0]
    is_unseen = ~liked["item"].isin(given["data"]["item"]).to_numpy()
    for name, counted in (("recall_at_10", units >= 0), ("unseen_recall_at_10", is_unseen)):
        share = counted / np.bincount(units, counted).clip(min=1)[units]
        found[name] = PerExampleMetric(hit * share, units, 0, counts=share)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("--data", "--ratings", "--cut", "--items"):
        parser.add_argument(name)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--first", default="")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    given = cut_by_time(args.ratings, args.cut) if args.ratings else {"data": args.data}
    # Without a ready-made test part, the figures are from before the update anyway.
    given |= {} if "test" in given else {"overrides": {"train.update": False}}
    items, first = pd.read_csv(args.items, sep=None, engine="python", dtype=str), None
    gpan.train("gpan", overrides={"train.epochs": 1}, cpus=1)  # so that no variant pays for the imports
    for columns in (args.first, *args.tables):
        results, scores, seconds = [], [], 0.0
        for seed in range(args.seeds):
            table, started = table_of(items, columns, seed), time.process_time()
            results.append(gpan.train(args.model, **given, items=table, seed=seed, cpus=1, progress=False))
            seconds += (time.process_time() - started) / args.seeds
            scores.append(per_example(gpan.load(results[-1].model), given))
        means = {
            k: replace(v, values=np.mean([own[k].values for own in scores], 0)) for k, v in scores[0].items()
        }
        print(f"{columns or 'no table'}: {seconds:.1f} CPU s a run")
        for name, mean in means.items():
            gain = paired_gain(mean, (first := first or means)[name], 1)
            seeds = ", ".join(f"{own[name].metric:.4f}" for own in scores)
            print(f"  {metric_label(name)} {mean.metric:.4f} ({seeds}), {gain.value:+.4f}", end=" ")
            print(f"({gain.low:+.4f} to {gain.high:+.4f})")
        kinds = tuple(f"test/{kind}_" for kind in (*ITEM_GROUPS, "recall_at", "ndcg_at"))
        figures = pd.DataFrame([result.metrics for result in results]).mean()
        print(
            *(f"  {metric_label(k)} {v:.4f}" for k, v in figures.items() if k.startswith(kinds)), flush=True
        )


if __name__ == "__main__":
    main()
