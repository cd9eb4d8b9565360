"""The lists of a shop's pages, each against what plain counting gives. The parts share one model.

    python benchmarks/pages.py ta-feng together audience
    python benchmarks/pages.py many-users audience
    python benchmarks/pages.py toys-with-table similar rules
    python benchmarks/pages.py store goal lists

--model names a folder. A model that is there is used, such as one that `accuracy.py --against` has kept;
otherwise the one that is trained is saved there. `goal` trains two of its own.
"""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from measuring import figures_text, show
from numpy.typing import NDArray
from sets import SETS, Arguments, arguments, log_of, sample_queries, saved_model

import gpan
from gpan.core.errors import UnknownIdWarning
from gpan.core.metrics import Metrics
from gpan.events.events import Events
from gpan.items.rules import Rules
from gpan.recommender import Recommender

K, MAX_ORDERS, TUNING_ORDERS = 10, 2000, 500
AUDIENCE_ITEMS, AUDIENCE_USERS = 100, 100
TIMED_QUERIES, SHOWN_LISTS = 500, 50
GOAL_CUT = "2021-01-12"


@dataclass
class Shop:
    """A set and its model, each made when a part first needs it."""

    given: Arguments
    folder: Path | None

    @cached_property
    def model(self) -> Recommender:
        return gpan.load(saved_model(self.given, self.folder))

    @cached_property
    def parts(self) -> list[pd.DataFrame]:
        """Of a log of users: the training, validation and test events."""
        if self.model.trained_on.get("update"):
            raise SystemExit("This model has learned the later events. Train it with train.update=false.")
        log, edge = log_of(self.given), self.model.model.sizes["events"]
        return [frame_of(events) for events in (log.past[:edge], log.past[edge:], log.test)]

    @cached_property
    def table(self) -> pd.DataFrame:
        """By item: its title, its category, and any more."""
        return pd.read_csv(self.given["items"], dtype="str", index_col=0)


def frame_of(events: Events) -> pd.DataFrame:
    columns = {"user": events.owner_texts()[events.owners], "item": events.item_ids[events.items]}
    return pd.DataFrame(columns).assign(order=events.columns.get("moment", 0))


def lists_of(rows: pd.DataFrame, count: int, column: str = "item") -> list[list[str]]:
    """An answer's rows as a list for each of so many queries."""
    found = rows.groupby("query")[column].agg(list)
    return [found.get(number, []) for number in range(count)]


# Carts


class HalfOrder(NamedTuple):
    user: str
    cart: list[str]
    rest: set[str]


def half_orders(events: pd.DataFrame) -> list[HalfOrder]:
    """Orders of several items, each cut in two at random."""
    rng, found = np.random.default_rng(0), []
    for (user, _), lines in events.groupby(["user", "order"]):
        items = rng.permutation(lines["item"].unique()).tolist()
        if len(items) > 1:
            found.append(HalfOrder(str(user), items[: len(items) // 2], set(items[len(items) // 2 :])))
    return [found[number] for number in rng.permutation(len(found))[:MAX_ORDERS]]


def hits(lists: Iterable[list[str]], orders: Sequence[HalfOrder]) -> int:
    return sum(len(order.rest.intersection(own)) for own, order in zip(lists, orders, strict=True))


def pair_lists(train: pd.DataFrame, orders: Sequence[HalfOrder], powers: Sequence[float]) -> list[list[str]]:
    """By the orders that two items share, over powers of each one's orders and of the order's size."""
    given_power, offered_power, size_power = powers
    item, ids = pd.factorize(train["item"])
    baskets = sp.csr_array((np.ones(len(item), np.float32), (pd.factorize(train["order"])[0], item))).sign()
    place = {name: number for number, name in enumerate(ids)}
    lines = np.array(
        [(n, place[own]) for n, order in enumerate(orders) for own in order.cart if own in place]
    )
    carts = sp.csr_array(
        (np.ones(len(lines), np.float32), (lines[:, 0], lines[:, 1])), (len(orders), len(ids))
    )
    counts: NDArray[np.float32] = baskets.sum(0)
    shared = (carts * counts**-given_power) @ (baskets.T * baskets.sum(1) ** -size_power)
    scores = (shared @ baskets).toarray() * counts**-offered_power
    scores[carts.nonzero()] = -1
    return [ids[best].tolist() for best in np.argpartition(-scores, K)[:, :K]]


def together(shop: Shop) -> None:
    """Half of each test order is given. Pair counts are tuned on validation."""
    train, val, test = shop.parts
    tuning, orders = half_orders(val)[:TUNING_ORDERS], half_orders(test)
    grid = itertools.product((0.5, 1), (0, 0.25, 0.5), (0, 1))
    powers = max(grid, key=lambda own: hits(pair_lists(train, tuning, own), tuning))
    counted = pair_lists(train, orders, powers)
    alone = shop.model.together([order.cart for order in orders], K)
    with_user = shop.model.together([{"user": order.user, "items": order.cart} for order in orders], K)
    for name, lists in {
        f"pair counts {powers}": counted,
        "the cart alone": lists_of(alone, len(orders)),
        "with its user": lists_of(with_user, len(orders)),
    }.items():
        share = pd.Series([item for own in lists for item in own]).value_counts(normalize=True)[:20].sum()
        show(
            f"together, {name}: {hits(lists, orders):,} hits in {len(orders):,} orders, "
            f"{hits(lists, orders) / hits(counted, orders) - 1:+.1%}; 20 items take {share:.1%} of the places"
        )


# Purchases


def purchase_questions(
    events: pd.DataFrame, is_asked: "pd.Series[bool]"
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A question at each of a buying session's first ten views before any cart or purchase.

    Returns their events, each with its visitor's earlier sessions under a name of its own, and the questions.
    """
    frames, asked, visitors = [], list[tuple[Any, ...]](), events.groupby("user")
    buys = (events["event"] == "purchase").groupby(events["session"]).transform("any")
    for session, own in events[is_asked & buys].groupby("session"):
        bought = set(own["item"][own["event"] == "purchase"])
        views = int((own["event"] == "view").cummin().sum())
        visitor = visitors.get_group(own["user"].iloc[0])
        earlier = visitor[visitor["time"] < own["time"].iloc[0]]
        for count in range(1, min(views, 10) + 1):
            name = f"q{len(asked)}"
            frames.append(earlier.assign(user=name, session=name + "-" + earlier["session"]))
            frames.append(own[:count].assign(user=name, session=name))
            asked.append((name, session, own["item"][:count].tolist(), bought))
    return pd.concat(frames), pd.DataFrame(asked, columns=["name", "session", "views", "bought"])


def purchase_figures(rows: pd.DataFrame, asked: pd.DataFrame) -> Metrics:
    """Means over sessions."""
    names = rows["session"] if "session" in rows else asked["name"].to_numpy()[rows["query"]]
    lists, discounts = rows["item"].groupby(names).agg(list)[asked["name"]], 1 / np.log2(np.arange(K) + 2)
    found = np.array([[item in own for item in top] for top, own in zip(lists, asked["bought"], strict=True)])
    sizes = asked["bought"].map(len).to_numpy()
    ideal = discounts.cumsum()[sizes.clip(max=K) - 1]
    values = {"recall_at_10": found.sum(1) / sizes, "ndcg_at_10": found @ discounts / ideal}
    return {name: pd.Series(own).groupby(asked["session"]).mean().mean() for name, own in values.items()}


def goal(shop: Shop) -> None:
    """For the store: which products will a session from GOAL_CUT on buy? All earlier ones are learned."""
    names = ["user", "session", "time", "event", "item"]
    events = pd.read_csv(shop.given["data"], header=0, names=names, dtype="str", parse_dates=["time"])
    is_late = events.groupby("session")["time"].transform("min") >= GOAL_CUT
    frame, asked = purchase_questions(events, is_late)
    queries: dict[str, Iterable[Any]] = {
        "lists of ids": asked["views"].tolist(),
        "events": frame[frame["session"] == frame["user"]],
        "with earlier sessions": frame,
    }
    settings = shop.given["overrides"] | {"data.test": 0, "data.validation": 0}
    given: Arguments = shop.given | {"data": events[~is_late], "overrides": settings}
    for kind in ("purchase", None):
        model = gpan.load(gpan.train(**given, goal=kind, cpus=1, progress=False).model)
        for name, own in queries.items():
            figures = figures_text(purchase_figures(model.recommend(own, K), asked))
            show(f"goal {kind}, {name}: {figures} in {asked['session'].nunique()} sessions")


# The other pages


def similar(shop: Shop) -> None:
    """For every twelfth item of a table whose categories are paths."""
    second = shop.table.iloc[:, 1].str.split(" > ").str[1]
    asked = second[::12]
    rows = shop.model.similar(asked.index, K)
    share = np.mean(second[rows["item"]].array == asked.array[rows["query"].to_numpy()])
    show(f"similar: {share:.1%} are in the item's second-level category")


def audience(shop: Shop) -> None:
    """The share of an item's users who then have it, in the validation part; and the time."""
    (train, later, _), model = shop.parts, shop.model
    items = later["item"][later["item"].isin(train["item"])].sample(AUDIENCE_ITEMS, random_state=0).tolist()
    for name, asked in (
        ("the first call", items[:1]),
        ("one item", items[1:2]),
        (f"{len(items)} items", items),
    ):
        started = time.process_time()
        rows = model.audience(asked, AUDIENCE_USERS)
        seconds = time.process_time() - started
        show(f"audience of {len(model.vocabularies['users']):,} users, {name}: {seconds:.2f} CPU s")
    active = train["user"].value_counts()
    had = (
        train["user"][train["item"] == item].value_counts().add(active / 1e6, fill_value=0) for item in items
    )
    buyers = later.groupby("item")["user"].agg(set)[items]
    for name, users in {
        "audience": lists_of(rows, len(items), "user"),
        "the most active": [active.index[:AUDIENCE_USERS].tolist()] * len(items),
        "had it most often": [counts.nlargest(AUDIENCE_USERS).index.tolist() for counts in had],
    }.items():
        share = sum(map(len, map(set.intersection, buyers, users))) / (len(items) * AUDIENCE_USERS)
        show(f"{name}: {share:.2%} then have the item")


def rules(shop: Shop) -> None:
    """One `recommend` with every kind of rule against one with none, in turns. It needs an item table."""
    title, category = shop.table.columns[:2]
    barred, boosted = shop.table[category].value_counts().index[:2]
    allowed = shop.table.index[shop.table[category] != barred].tolist()
    every: Rules = {
        "where": {category: {"not": [barred]}},
        "max_per": {category: 2},
        "pin": allowed[:2],
        "exclude": allowed[2:12],
        "boost": {"where": {category: boosted}, "factor": 2},
        "explore": 0.1,
        "fields": [title],
    }

    def milliseconds(query: Any, own: Rules) -> float:
        started = time.process_time()
        shop.model.recommend([query], K, **own)
        return 1e3 * (time.process_time() - started)

    queries = sample_queries(shop.given, TIMED_QUERIES)
    turns = zip(queries, reversed(queries), strict=True)  # so that neither side warms the other's caches
    pairs = [(milliseconds(one, every), milliseconds(other, {})) for one, other in turns]
    ruled, plain = (statistics.median(side) for side in zip(*pairs, strict=True))
    show(f"rules: {ruled:.2f} ms with all and {plain:.2f} ms with none, {ruled / plain:.2f} times")


def lists(shop: Shop) -> None:
    """Lists of each kind, to read. A cart is the end of a visitor's events. It needs an item table."""
    model, queries = shop.model, sample_queries(shop.given, SHOWN_LISTS)
    encoded = model.model.task.encode_queries(model.model, model.vocabularies, queries, in_full=True)
    query, item, _ = encoded.queries.host_entries()
    carts = [model.vocabularies["items"].ids[item[query == n][-3:]].tolist() for n in range(len(queries))]
    products = [cart[-1:] for cart in carts]

    def titles(items: list[str]) -> str:
        named = model.with_titles(pd.DataFrame({"item": pd.array(items, "str")}))
        return " | ".join(named.iloc[:, -1].fillna(named["item"]))

    for kind, (asked, rows) in {
        "recommend": (carts, model.recommend(queries, K)),
        "buy again": (carts, model.recommend(queries, K, only_seen=True)),
        "discover": (carts, model.recommend(queries, K, exclude_seen=True)),
        "together": (carts, model.together(carts, K)),
        "similar": (products, model.similar([own[0] for own in products], K)),
    }.items():
        for given, listed in zip(asked, lists_of(rows, len(asked)), strict=True):
            show(f"{kind}, for {titles(given)}\n    {titles(listed)}")


def main(words: Sequence[str] | None = None) -> None:
    parts = {part.__name__: part for part in (together, goal, similar, audience, rules, lists)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SETS, metavar="SET", help=", ".join(SETS))
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args(words)
    torch.set_num_threads(1)
    shop = Shop(arguments(args.name, ["train.update=false", *args.set]), args.model)
    with warnings.catch_warnings(action="ignore", category=UnknownIdWarning):
        for part in args.parts:
            parts[part](shop)


if __name__ == "__main__":
    main()
