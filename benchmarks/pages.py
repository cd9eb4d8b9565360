"""The lists of a shop's pages, each against what plain counting gives.

python benchmarks/pages.py together online-retail.tar.xz --set data.max_bad_rows=0.3
python benchmarks/pages.py together ta-feng.csv.xz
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
from gpan.core.trainer import build_model, fit
from gpan.events.events import Events
from gpan.recommender import Recommender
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


if __name__ == "__main__":
    pages = {page.__name__: page for page in (together,)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("page", choices=pages)
    parser.add_argument("data")
    parser.add_argument("--items")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UnknownIdWarning)
    pages[arguments.page](arguments)
