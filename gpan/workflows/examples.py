"""Lists that people can judge: a page of example queries for every training, and figures that need no target.

The page names no user and shows only the end of a query, so `gpan forget` has nothing to erase from it.
"""

from typing import Any

import numpy as np
import pandas as pd

from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.metrics import Metrics
from gpan.experiments.page import Section, render_page
from gpan.items.rules import Rules
from gpan.recommender import Recommender
from gpan.recommender.answer import as_frame

EXAMPLES_PAGE = "examples.html"
MEASURED_QUERIES, SHOWN_QUERIES = 300, 20
PLACES, MOST_SHOWN, QUERY_ITEMS = 10, 20, 3


def list_figures(saved: Recommender, data: Dataset[Any], rules: Rules) -> Metrics:
    """How full and how varied the lists for some of the log's queries are."""
    return _measured(saved, saved.model.task.sample_queries(data, MEASURED_QUERIES), rules)[0]


def examples_page(saved: Recommender, data: Dataset[Any]) -> str:
    """Some of the log's queries, with the lists that the saved model gives them."""
    queries = saved.model.task.sample_queries(data, MEASURED_QUERIES)
    figures, places = _measured(saved, queries, {})
    answer = (
        f"The top {PLACES} of {len(queries):,} queries hold {len(places):,} items, which is a coverage of "
        f"{figures['coverage']:.1%}. The {MOST_SHOWN} most shown items take "
        f"{figures['top_20_share']:.1%} of the places."
    )
    most = (places.head(MOST_SHOWN) / len(queries)).map("{:.0%}".format).reset_index(name="of the lists")
    sections = _examples(saved, queries[:: max(1, len(queries) // SHOWN_QUERIES)][:SHOWN_QUERIES])
    sections.append(Section("The most shown items", "", saved.with_titles(most), of_text=True))
    question = "Would you show these to a customer?"
    return render_page(f"Example lists of {saved.model.config.name}", question, answer, {}, sections, {})


def _measured(saved: Recommender, queries: list[Any], rules: Rules) -> tuple[Metrics, "pd.Series[int]"]:
    """The figures, and how many places each shown item has, the most first."""
    items = saved.recommend_rows(queries, PLACES, saved.selection(rules))["item"]
    places = pd.Series(items, name="item").value_counts()
    figures = {
        "filled": len(items) / max(1, PLACES * len(queries)),
        "coverage": len(places) / len(saved.vocabularies["items"]),
        "top_20_share": float(places.head(MOST_SHOWN).sum() / max(1, len(items))),
    }
    return figures, places


def _examples(saved: Recommender, queries: list[Any]) -> list[Section]:
    task, known = saved.model.task, saved.vocabularies["items"]
    encoded = task.encode_queries(saved.model, saved.vocabularies, queries, in_full=True)
    try:
        rows = as_frame(saved.recommend_rows(encoded, PLACES, explain=True), {})
        rows["because"] = _names(saved, rows["because"].tolist())
    except InputError:  # a model that gives no reasons
        rows = as_frame(saved.recommend_rows(encoded, PLACES), {})
    cells = saved.with_titles(rows).drop(columns=["query", "score", "fallback", "rating"], errors="ignore")
    query, seen = (own.numpy() for own in task.seen_items(saved.model, encoded.queries))
    ids = np.append(known.ids, encoded.unknown_items)
    sections = []
    for number in range(len(queries)):
        own = seen[query == number]
        latest = " · ".join(_names(saved, ids[own[-QUERY_ITEMS:]].tolist()))
        note = f"After {'… ' * (len(own) > QUERY_ITEMS)}{latest or 'nothing that the model knows'}"
        sections.append(Section(f"Query {number + 1}", note, cells[rows["query"] == number], of_text=True))
    return sections


def _names(saved: Recommender, items: list[str]) -> list[str]:
    """Each item's title, or else its id."""
    named = saved.with_titles(pd.DataFrame({"item": pd.array(items, "str")}))
    return named.iloc[:, -1].fillna(named["item"]).tolist()
