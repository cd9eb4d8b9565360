"""The lists of a shop's pages, each against what plain counting gives.

python benchmarks/pages.py together online-retail.tar.xz --set data.max_bad_rows=0.3
python benchmarks/pages.py together ta-feng.csv.xz
python benchmarks/pages.py goal store-events.csv.xz
python benchmarks/pages.py similar amazon-toys --items amazon-toys.csv
python benchmarks/pages.py audience online-retail.tar.xz --set data.max_bad_rows=0.3
"""

import argparse
import itertools
import warnings
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpan.catalog.models import configure, model_class
from gpan.core.errors import UnknownIdWarning
from gpan.events.events import Events
from gpan.recommender import Recommender
from gpan.training.trainer import build_model, fit
from gpan.workflows.request import Request

K, MAX_ORDERS = 10, 2000


def trained(name: str, args: argparse.Namespace, **settings: Any) -> tuple[Recommender, list[pd.DataFrame]]:
    """A model that knows only its training part; and that, the validation and the test part."""
    config = configure(name, dict(entry.split("=") for entry in args.set) | settings)
    source = Request(name, args.data, items=args.items).source(config)
    data, log = source.split(config), source.log
    model = build_model(model_class(name), config, data.sizes)
    list(fit(model, data))
    items = source.items and source.items.for_items(data.vocabularies["items"])
    parts = log.past[: len(data.train)], log.past[len(data.train) :], log.test
    return Recommender(model, data.vocabularies, {}, items=items), list(map(frame_of, parts))


def frame_of(events: Events) -> pd.DataFrame:
    columns = {"user": events.owner_texts()[events.owners], "item": events.item_ids[events.items]}
    return pd.DataFrame(columns | {"order": events.columns.get("moment", 0)})


def half_orders(events: pd.DataFrame) -> list[tuple[str, list[str], set[str]]]:
    """For orders of several items: the user, a random half, and the rest."""
    rng, found = np.random.default_rng(0), []
    for (user, _), lines in events.groupby(["user", "order"])["item"]:
        items = rng.permutation(lines.unique()).tolist()
        if len(items) > 1:
            found.append((user, items[: len(items) // 2], set(items[len(items) // 2 :])))
    return [found[number] for number in rng.permutation(len(found))[:MAX_ORDERS]]


def figures(lists: Any, orders: list[Any]) -> tuple[int, float]:
    """The hits, and the share of the places that the 20 most shown items take."""
    hits = sum(len(rest.intersection(own)) for own, (*_, rest) in zip(lists, orders, strict=True))
    return hits, round(pd.Series(np.concatenate(list(lists))).value_counts(normalize=True)[:20].sum(), 3)


def pair_lists(train: pd.DataFrame, orders: list[Any], settings: tuple[float, float, float]) -> Any:
    """By the orders that two items share, over powers of each one's orders and of the order's size."""
    given_power, offered_power, size_power = settings
    item, ids = pd.factorize(train["item"])
    baskets = sp.csr_array((np.ones(len(item), np.float32), (pd.factorize(train["order"])[0], item))).sign()
    place = {name: number for number, name in enumerate(ids)}
    lines = [(n, place[own]) for n, (_, cart, _) in enumerate(orders) for own in cart if own in place]
    carts = sp.csr_array((np.ones(len(lines), np.float32), np.array(lines).T), (len(orders), len(ids)))
    counts = baskets.sum(0)
    shared = (carts * counts**-given_power) @ (baskets.T * baskets.sum(1) ** -size_power)
    scores = (shared @ baskets).toarray() * counts**-offered_power
    scores[carts.nonzero()] = -1
    return ids.to_numpy()[np.argpartition(-scores, K)[:, :K]]


def tuned_pairs(train: pd.DataFrame, orders: list[Any]) -> tuple[float, float, float]:
    grid = itertools.product((0.5, 1), (0, 0.25, 0.5), (0, 1))
    return max(grid, key=lambda own: figures(pair_lists(train, orders[:500], own), orders[:500])[0])


def cart_figures(model: Recommender, orders: list[Any]) -> dict[str, tuple[int, float]]:
    asked = {
        "cart alone": [cart for _, cart, _ in orders],
        "with its user": [{"user": user, "items": cart} for user, cart, _ in orders],
    }
    return {
        name: figures(model.together(carts, K)["item"].to_numpy().reshape(-1, K), orders)
        for name, carts in asked.items()
    }


def together(args: argparse.Namespace) -> None:
    model, (train, val, test) = trained("topn/gat", args)
    settings, orders = tuned_pairs(train, half_orders(val)), half_orders(test)
    print("pair counts", settings, figures(pair_lists(train, orders, settings), orders))
    print(cart_figures(model, orders))


def purchase_questions(events: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """As queries: each session's first ten views before any cart or purchase, and earlier events."""
    frames, asked, visitors = [], [], events.groupby("user")
    buys = (events["event"] == "purchase").groupby(events["session"]).transform("any")
    for session, own in events[events["is_asked"] & buys].groupby("session"):
        bought = set(own["item"][own["event"] == "purchase"])
        views = int((own["event"] == "view").cummin().sum())
        for count in range(1, min(views, 10) + 1):
            name = f"q{len(asked)}"
            visitor = visitors.get_group(own["user"].iloc[0])
            earlier = visitor[visitor["time"] < own["time"].iloc[0]]
            frames.append(earlier.assign(user=name, session=name + "-" + earlier["session"]))
            frames.append(own[:count].assign(user=name, session=name))
            asked.append((name, session, own["item"][:count].tolist(), bought))
    columns = ["name", "session", "views", "bought"]
    return pd.concat(frames).drop(columns="is_asked"), pd.DataFrame(asked, columns=columns)


def purchase_figures(model: Recommender, frame: pd.DataFrame, asked: pd.DataFrame) -> dict[str, Any]:
    """Recall and NDCG, as means over sessions."""
    discounts, found = 1 / np.log2(np.arange(K) + 2), {}
    answers = {
        "lists of ids": model.recommend(asked["views"].tolist(), K),
        "events": model.recommend(frame[frame["session"] == frame["user"]], K),
        "with earlier sessions": model.recommend(frame, K),
    }
    for name, rows in answers.items():
        owners = rows["session"] if "session" in rows else asked["name"].to_numpy()[rows["query"]]
        lists = rows["item"].groupby(owners).agg(list)[asked["name"]]
        hits = np.array(
            [[item in own for item in top] for top, own in zip(lists, asked["bought"], strict=True)]
        )
        sizes = asked["bought"].map(len).to_numpy()
        ideal = discounts.cumsum()[sizes.clip(max=K) - 1]
        values = pd.DataFrame({"recall": hits.sum(1) / sizes, "ndcg": hits @ discounts / ideal})
        found[name] = values.groupby(asked["session"]).mean().mean().round(3).to_dict()
    return found


def store_events(path: str) -> pd.DataFrame:
    names = ["user", "session", "time", "event", "item"]
    return pd.read_csv(path, header=0, names=names, dtype="str", parse_dates=["time"])


def goal(args: argparse.Namespace) -> None:
    events = store_events(args.data)
    is_late = events.groupby("session")["time"].transform("min") >= args.cut
    frame, asked = purchase_questions(events.assign(is_asked=is_late))
    args.data = events[~is_late]
    for kind in ("", "purchase"):
        model, _ = trained("gpan", args, **{"data.goal": kind, "data.test": 0, "data.validation": 0})
        print(f"goal={kind}", asked["session"].nunique(), "sessions", purchase_figures(model, frame, asked))


def similar(args: argparse.Namespace) -> None:
    model, _ = trained("topn/gat", args)
    second = pd.read_csv(args.items, dtype="str", index_col=0)["categories"].str.split(" > ").str[1]
    asked = second[::12]
    rows = model.similar(asked.index, K)
    print(
        "in the item's second-level category",
        (second[rows["item"]].array == asked.array[rows["query"]]).mean(),
    )


def audience_figures(model: Recommender, train: pd.DataFrame, later: pd.DataFrame) -> dict[str, float]:
    """For 100 items: the share of 100 users who then have the item."""
    items = later["item"][later["item"].isin(train["item"])].sample(100, random_state=0).tolist()
    active = train["user"].value_counts()
    own = (
        train["user"][train["item"] == item].value_counts().add(active / 1e6, fill_value=0) for item in items
    )
    lists = {
        "audience": model.audience(items, 100)["user"].to_numpy().reshape(100, -1),
        "most active": [active.index[:100]] * 100,
        "had it most often": [counts.nlargest(100).index for counts in own],
    }
    buyers = later.groupby("item")["user"].agg(set)[items]
    return {name: sum(map(len, map(set.intersection, buyers, users))) / 1e4 for name, users in lists.items()}


def audience(args: argparse.Namespace) -> None:
    model, (train, val, _) = trained("topn/gat", args)
    print(audience_figures(model, train, val))


if __name__ == "__main__":
    pages = {page.__name__: page for page in (together, goal, similar, audience)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("page", choices=pages)
    parser.add_argument("data")
    parser.add_argument("--items")
    parser.add_argument("--cut", default="2021-01-12")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UnknownIdWarning)
    pages[arguments.page](arguments)
