"""Recommendations and predicted ratings: the one border between the user's ids and the model's numbers."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import NO_TIME, UNKNOWN, Queries, Vocabulary
from gpan.core.errors import InputError, UnknownIdWarning
from gpan.core.histories import is_list
from gpan.core.ids import Columns, as_ids, as_list, columns_text
from gpan.core.model import ListScorer, Model
from gpan.core.task import EncodedQueries
from gpan.events.log import TableQueries
from gpan.items.catalogue import ItemCatalogue
from gpan.items.rules import Ids, Rules, Where, with_rules
from gpan.items.where import UnmatchedValueWarning
from gpan.recommender.answer import Rows, as_frame, rows_of, with_fields
from gpan.recommender.folder import read_model, write_model
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.prepared import Prepared
from gpan.recommender.record import TrainingRecord
from gpan.recommender.selection import NO_IDS, Lists, Seen, Selection, checked_k
from gpan.recommender.stock import listed_ids

if TYPE_CHECKING:
    from gpan.ranking.live import Live

LONGEST_TITLE = 80


class Recommender:
    """A trained model with its vocabularies. Get one from `gpan.load`."""

    def __init__(
        self,
        model: Model[Any],
        vocabularies: Mapping[str, Vocabulary],
        trained_on: Mapping[str, Any],
        record: TrainingRecord | None = None,
        items: ItemCatalogue | None = None,
    ) -> None:
        self.model = model.cpu().eval()
        self.model.use_features(items.features if items else None)
        self.items = items
        self.vocabularies = vocabularies
        self.trained_on = trained_on
        self.record = record
        self.live: Live | None = None
        self._filters: tuple[ItemFilter, ...] = ()
        self._filter_keywords: tuple[dict[str, Any], ...] = ()
        self._prepared = Prepared(self.model, vocabularies["items"], items)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(ids):,} {name}" for name, ids in self.vocabularies.items())
        return f"<Recommender {self.model.config.name}: {sizes}>"

    @property
    def until(self) -> int:
        """The time of the latest event that training had, in nanoseconds; or NO_TIME."""
        until = self.trained_on.get("until")
        return pd.Timestamp(until).value if until else NO_TIME

    @property
    def takes_events(self) -> bool:
        """False for a model that only predicts ratings, which cannot read a history."""
        return self.model.task.ranks(self.model)

    @property
    def scorer(self) -> ListScorer:
        return (self.live and self.live.ranking) or self._prepared.scorer

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a saved folder."""
        return cls(*read_model(Path(path)))

    def save(self, path: str | Path) -> None:
        """Write the model to a folder. An earlier model there stays whole until this one is."""
        if self.live:
            raise InputError(
                "A folder holds no live events. Save the model that you called with_events on, and give it "
                "the events again after loading; or add them to the log and retrain."
            )
        write_model(Path(path), self.model, self.vocabularies, self.trained_on, self.record, self.items)

    @with_rules()
    def recommend(
        self,
        queries: Iterable[Any],
        k: int = 20,
        *,
        explain: bool = False,
        columns: Columns = None,
        **rules: Unpack[Rules],
    ) -> pd.DataFrame:
        """The best `k` items for each session (a list of item ids, oldest first) or each user.

        A user is an id or, for one that training never met, a list of items. A query may also be a dict
        with any of the keys user, session and items, which draws on what `with_events` has added.
        Returns the columns query (its position), rank (from 1), item, score and fallback (true where
        nothing in the query is known). An item of the query can come back as a repeat even if training never
        saw it. The `Rules` apply before the top k, so a list is short only when they leave fewer items.
        A rating model that was trained to rank adds the column rating, its prediction for the pair.

        `explain` adds the columns reason, the strongest part of the score, and because, the query's item
        behind it or "".

        `queries` may be a DataFrame of events, which is read as a log is, with `columns` where its names do
        not tell. The first column is then `session` or `user`, and holds the frame's own ids.

        Ids and filters' values that the model does not know are named in the frame's `attrs["unknown"]`.
        """
        selection = self.selection(rules)
        warn_of(selection.notes)
        if isinstance(queries, pd.DataFrame):
            table = self.read_queries(queries, columns, warnings.warn)
            frame = self.recommend_for(table, slice(None), k, selection, explain=explain)
        else:
            # Queries are read twice, and an iterator could be read only once.
            queries = [list(own) if isinstance(own, Iterator) else own for own in as_list(queries, "queries")]
            rows = self.recommend_rows(queries, k, selection, explain=explain)
            frame = as_frame(rows, {"queries": self.unknown_ids(queries), **selection.unknown})
        return _warned_of_ids(frame, "queries")

    @torch.inference_mode()
    def recommend_rows(
        self,
        queries: Iterable[Any] | EncodedQueries,
        k: int = 20,
        selection: Selection | None = None,
        *,
        explain: bool = False,
    ) -> Rows:
        """`recommend` as arrays, and without warnings."""
        selection = selection or self.selection()
        encoded = queries
        if not isinstance(encoded, EncodedQueries):
            in_full = selection.exclude_seen or selection.only_seen
            encoded = self._encoded(encoded, in_full=in_full)
        lists = self.lists(encoded.queries, k, selection, encoded.unknown_items)
        rows = self._rows(lists, encoded.fallback, encoded.unknown_items)
        catalogue = self.model.catalogue_size
        if encoded.raters is not None:
            rated = np.where(lists.item < catalogue, lists.item, UNKNOWN)
            ratings = self._rating_predictor()(encoded.raters[lists.query], torch.from_numpy(rated))
            rows["rating"] = ratings.numpy().astype(float)
        if explain:
            explainer = (self.live and self.live.explainer) or self._prepared.explainer
            reasons, sources = explainer(encoded.queries, lists.query, lists.item)
            if lists.rule is not None:
                by_rule = lists.rule != ""
                reasons[by_rule] = lists.rule[by_rule]
                sources[by_rule] = UNKNOWN
            rows["reason"] = reasons
            rows["because"] = np.where(sources == UNKNOWN, "", self._ids(sources, encoded.unknown_items))
        return with_fields(rows, selection.fields, lists.item)

    def lists(self, queries: Queries, k: int, selection: Selection, unknown: NDArray[np.object_]) -> Lists:
        """`recommend` in the model's numbers. `unknown` are the ids of those past its items."""
        return selection.lists(self.scorer, queries, k, self._seen(queries), unknown)

    @with_rules()
    def similar(self, items: Iterable[Any], k: int = 20, **rules: Unpack[Rules]) -> pd.DataFrame:
        """The `k` items most like each of `items`, never itself or its variants, as `recommend` lists them.

        The score is the cosine of the two items' `vectors`. An item that has no vector gets the fallback, and
        a model without any gives its recommendations for that item alone.
        """
        ids = as_ids([items] if isinstance(items, str | Real) else items, "items")
        selection = self.selection(rules)
        warn_of(selection.notes)
        unknown = {"items": self.unknown_items(ids), **selection.unknown}
        return _warned_of_ids(as_frame(self.similar_rows(ids, k, selection), unknown), "items")

    @torch.inference_mode()
    def similar_rows(self, items: Iterable[Any], k: int = 20, selection: Selection | None = None) -> Rows:
        """`similar` as arrays, and without warnings."""
        selection = replace(selection or self.selection(), exclude_seen=True)
        if selection.only_seen:
            raise InputError(
                "only_seen contradicts similar, which never gives the item that it is asked for."
            )
        ids = np.array(as_ids(items, "items"), object)
        similarity = self._prepared.similarity
        numbers = self.vocabularies["items"].encode(ids)
        has_vector = (numbers != UNKNOWN) & (numbers < (len(similarity.vectors) if similarity else 0))
        parts = []
        if similarity:
            has_vector[has_vector] = similarity.vectors.numpy()[numbers[has_vector]].any(1)
            asked = np.flatnonzero(has_vector)
            queries = Queries.of(numbers[asked], [1] * len(asked))
            lists = selection.lists(similarity, queries, k, self._own_variants(numbers[asked]))
            rows = self._rows(lists, np.zeros(len(asked), bool), ids[:0]) | {"query": asked[lists.query]}
            parts.append(with_fields(rows, selection.fields, lists.item))
            if has_vector.all():
                return parts[0]
        others = np.flatnonzero(~has_vector)
        alone = self.model.task.item_queries(self.model, ids[others].tolist())
        encoded = self._encoded(alone, in_full=True)
        unknown = encoded.unknown_items
        past = Vocabulary(unknown).encode(ids[others])
        own = np.where(past == UNKNOWN, numbers[others], len(self.vocabularies["items"]) + past)
        lists = selection.lists(self.scorer, encoded.queries, k, self._own_variants(own), unknown)
        rows = self._rows(lists, encoded.fallback, unknown) | {"query": others[lists.query]}
        parts.append(with_fields(rows, selection.fields, lists.item))
        order = np.concatenate([part["query"] for part in parts]).argsort(kind="stable")
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    @with_rules()
    def together(self, carts: Iterable[Any], k: int = 20, **rules: Unpack[Rules]) -> pd.DataFrame:
        """The `k` items that best complete each cart, never its own or their variants; as `recommend`'s rows.

        A cart is a list of items in any order, or a dict with the key items and its user or session.
        `exclude_seen` leaves out what that visitor had before.
        """
        carts = [list(own) if isinstance(own, Iterator) else own for own in as_list(carts, "carts")]
        selection = self.selection(rules)
        warn_of(selection.notes)
        rows = self.together_rows(carts, k, selection)
        return _warned_of_ids(
            as_frame(rows, {"carts": self.unknown_in_carts(carts), **selection.unknown}), "carts"
        )

    @torch.inference_mode()
    def together_rows(self, carts: Sequence[Any], k: int = 20, selection: Selection | None = None) -> Rows:
        """`together` as arrays, and without warnings."""
        from gpan.recommender.carts import encode_carts  # a model that counts nothing does not need Numba

        selection = selection or self.selection()
        if selection.only_seen:
            raise InputError("only_seen contradicts together, which never gives what is in the cart.")
        queries = encode_carts(carts, self.vocabularies["items"], partial(self._encoded, in_full=True))
        earlier = queries.earlier if selection.exclude_seen else None

        def seen(rows: slice) -> tuple[Tensor, Tensor]:
            row, item = self._prepared.with_variants(*queries[rows].entries()[:2])
            if earlier is None:
                return row, item
            had_row, had_item, _ = earlier[rows].entries()
            return torch.cat([row, had_row]), torch.cat([item, had_item])

        scored = queries.known(self.model.catalogue_size)
        lists = replace(selection, exclude_seen=True).lists(self._prepared.cart_scorer, scored, k, seen)
        return with_fields(self._rows(lists, scored.is_empty, NO_IDS), selection.fields, lists.item)

    def unknown_in_carts(self, carts: Sequence[Any]) -> list[str]:
        """The unknown visitors of valid `carts`, and the items that neither training nor the table had."""
        from gpan.recommender.carts import items_in, owners_of

        items = _unknown(self.vocabularies["items"], [item for cart in carts for item in items_in(cart)])
        named = [owner for owner in owners_of(carts) if owner.keys() - {"items"}]
        return (self.unknown_ids(named) if named else []) + items

    @torch.inference_mode()
    def audience(
        self, items: Iterable[Any], k: int = 20, *, exclude_seen: bool | None = None
    ) -> pd.DataFrame:
        """The `k` training users most likely to want each of `items`: as query, rank, user and score.

        `exclude_seen` leaves out those who have had it, and its default is that of `recommend`.
        An item that the model does not know gets no rows.
        """
        ids = as_ids([items] if isinstance(items, str | Real) else items, "items")
        numbers = self.vocabularies["items"].encode(ids)
        asked = np.flatnonzero(numbers != UNKNOWN)
        exclude_seen = self.model.exclude_seen if exclude_seen is None else exclude_seen
        best = self._prepared.audience_scorer(numbers[asked], checked_k(k), exclude_seen)
        query = asked[best.row.numpy()]
        rows = {
            "query": query,
            "rank": np.arange(len(query)) - query.searchsorted(query) + 1,
            "user": self.vocabularies["users"].ids[best.item.numpy()],
            "score": best.value.numpy(),
        }
        return _warned_of_ids(as_frame(rows, {"items": _unknown(self.vocabularies["items"], ids)}), "items")

    def selection(self, *rules: Rules) -> Selection:
        """Rules, checked and looked up. Of several sets all filters apply, and else the last one's rule."""
        selection = self._prepared.selection(rules, self._filters)
        if not self.live:
            return selection
        new, unknown, notes = self.live.listed_items, dict(selection.unknown), selection.notes
        for name in unknown.keys() & {"allow", "exclude"}:  # they hold for items that came with events too
            given = unknown.pop(name)
            if others := _unknown(new, given):
                unknown[name] = others
            if len(others) < len(given):
                notes = [note for note in notes if not note.startswith(name)]
        return replace(selection, live_items=len(new), unknown=unknown, notes=notes)

    def with_titles(self, rows: pd.DataFrame) -> pd.DataFrame:
        """For people to read: after the column item, the start of its title, if the item table has any."""
        if not (self.items and self.items.title) or self.items.title in rows or "item" not in rows:
            return rows
        known = self.items.items.encode(rows["item"].tolist())
        titles = self.items.texts[self.items.title][known]
        titles[known == UNKNOWN] = None
        titled = rows.copy()
        short = pd.array(titles, "str")
        titled.insert(
            list(rows).index("item") + 1, self.items.title, pd.Series(short, rows.index).str[:LONGEST_TITLE]
        )
        return titled

    def unknown_items(self, items: Iterable[Any]) -> list[str]:
        """Those that neither training nor the item table nor live events had, each once."""
        unknown = _unknown(self.vocabularies["items"], items)
        return _unknown(self.live.listed_items, unknown) if self.live else unknown

    def unknown_ids(self, queries: Sequence[Any]) -> list[str]:
        """The unknown users in valid `queries`, and the unknown items in the part that the model reads."""
        if live := self._live_for(queries):
            return live.unknown_ids(queries)
        start = -(self.model.window or 0)
        items = [item for query in queries if is_list(query) for item in as_list(query, "A query")[start:]]
        users = [query for query in queries if not is_list(query)]
        unknown = _unknown(self.vocabularies["users"], users) if users else []
        return unknown + self.unknown_items(items) if items else unknown

    def vectors(self) -> pd.DataFrame:
        """The columns item and vector, a float32 array of norm 1 or 0. `similar` ranks by their products."""
        ids, vectors = self.vector_matrix()
        return pd.DataFrame({"item": pd.array(ids, dtype="str"), "vector": list(vectors.copy())})

    def vector_matrix(self) -> tuple[NDArray[np.object_], NDArray[np.float32]]:
        """`vectors` as the ids and one [items, dim] array, which is the model's own: do not change it."""
        if not (similarity := self._prepared.similarity):
            raise InputError(
                f"{self.model.config.name} has no item vectors. Train gpan, gat or another neural model."
            )
        return self.vocabularies["items"].ids[: len(similarity.vectors)], similarity.vectors.numpy()

    def with_events(self, events: pd.DataFrame, *, columns: Columns = None) -> Self:
        """This model with later events in its counts, sessions and histories. This one stays as it is.

        `events` has the columns item, session or user, and any of time, type and id; any other frame is read
        as a log is. The two models share their networks and filters, and the cost follows the frame.
        """
        from gpan.catalog.queries import read_live_events  # lists of ids need no reader

        if not isinstance(events, pd.DataFrame):
            raise InputError(f"events must be a DataFrame, not {type(events).__name__}.")
        live = self.live or self._without_events()
        found = read_live_events(events, self.model, self.vocabularies, columns_text(columns), warnings.warn)
        return self._with_live(live.add(found)) if len(found["item"]) else self

    def idle(self) -> Self:
        """This model for when events have stopped: it ranks as it did before them, and keeps histories."""
        return self._with_live(self.live and replace(self.live, is_idle=True))

    def with_items(self, table: str | Path | pd.DataFrame) -> Self:
        """This model with the rows of an item table added to its own. It needs no training.

        A new item can be recommended at once, and one that is listed already gets the cells that `table` has.
        The two models share their weights.
        """
        from gpan.ingest.item_table import with_table  # serving without a table does not need the reader

        items, dropped = with_table(self._prepared.table("take new items"), table)
        if dropped:
            warnings.warn(f"Rows of the item table were dropped: {dropped}.", stacklevel=2)
        return self.with_catalogue(items)

    def with_catalogue(self, items: ItemCatalogue) -> Self:
        """This model with the `items` of one that `with_items` made of it."""
        model = self.model.view(item_features=items.features)
        vocabularies = {**self.vocabularies, "items": items.items}
        grown = type(self)(model, vocabularies, self.trained_on, self.record, items)
        grown._prepared.borrow(self._prepared)
        grown.live = self.live and self.live.moved_to(grown._without_events())
        return reduce(lambda view, keywords: view.filtered(**keywords), self._filter_keywords, grown)

    def filtered(self, *, allow: Ids = None, exclude: Ids = None, where: Where | None = None) -> Self:
        """This model with filters that apply to every `recommend` and `similar`, as well as a call's own.

        The ids are looked up once, so a long stock list adds little to a call. The two models share their
        weights and buffers, and `save` stores no filter.
        """
        view = copy.copy(self)
        allow = listed_ids(allow, "allow", self.vocabularies["items"])
        exclude = listed_ids(exclude, "exclude", self.vocabularies["items"])
        rules: Rules = {"allow": allow, "exclude": exclude, "where": where}
        filters = self._prepared.filters(rules)
        warn_of(own.note for own in filters if own.note)
        view._filters += filters
        view._filter_keywords += (dict(rules),)
        return view

    def filtered_as(self, other: Self) -> Self:
        """This model with the filters of `other`, which has the same items. Nothing is looked up again."""
        view = copy.copy(self)
        view._filters = other._filters
        view._filter_keywords = other._filter_keywords
        return view

    def read_queries(
        self, events: str | Path | pd.DataFrame, columns: Columns, on_note: Callable[[str], None]
    ) -> TableQueries:
        """The sessions or users in a file or a DataFrame, for `recommend_for`."""
        from gpan.catalog.queries import read_queries  # lists of ids need no reader

        named = columns_text(columns)
        return read_queries(events, self.model, self.vocabularies, self.until, self.live, named, on_note)

    def recommend_for(
        self, queries: TableQueries, rows: slice, k: int, selection: Selection, *, explain: bool = False
    ) -> pd.DataFrame:
        """`recommend` for some `rows` of `queries`, with their sessions or users in place of `query`."""
        encoded = queries.lookup(rows)
        unknown = {"queries": list(encoded.unknown_ids), **selection.unknown}
        result = as_frame(self.recommend_rows(encoded, k, selection, explain=explain), unknown)
        result.insert(0, str(queries.owners.name), queries.owners[rows][result.pop("query").to_numpy()])
        return result

    @torch.no_grad()
    def predict(self, users: Iterable[Any], items: Iterable[Any]) -> NDArray[np.float64]:
        """The rating that each user would give the item beside it. `known` tells which are fallbacks."""
        predictor = self._rating_predictor()
        return np.asarray(predictor(*self._pairs(users, items)), dtype=np.float64)

    def known(self, users: Iterable[Any], items: Iterable[Any]) -> NDArray[np.bool_]:
        """Whether the model was trained on both the user and the item of each pair."""
        self._rating_predictor()
        user, item = self._pairs(users, items)
        return np.asarray((user != UNKNOWN) & (item != UNKNOWN) & (item < self.model.sizes["items"]))

    def _without_events(self) -> "Live":
        from gpan.ranking.live import Live  # a model that counts nothing does not need Numba

        if not self.takes_events:
            raise InputError(
                f"This {self.model.config.name} predicts ratings for the users of its training. It takes no "
                "events, and no query that is a dict. Train a model with --task topn."
            )
        return Live.of(self.model, self.vocabularies, self.until, self._prepared.scorer)

    def _with_live(self, live: "Live | None") -> Self:
        view = copy.copy(self)
        view.live = live
        return view

    def _live_for(self, queries: Sequence[Any]) -> "Live | None":
        """What reads these queries, if the task alone cannot."""
        if not self.live and any(isinstance(query, Mapping) for query in queries):
            return self._without_events()
        return self.live

    def _encoded(self, queries: Iterable[Any], *, in_full: bool) -> EncodedQueries:
        queries = as_list(queries, "queries")
        if live := self._live_for(queries):
            return live.encode(queries)
        return self.model.task.encode_queries(
            self._prepared.model, self.vocabularies, queries, in_full=in_full
        )

    def _ids(self, numbers: NDArray[np.int64], unknown: NDArray[np.object_]) -> NDArray[np.object_]:
        """`unknown` are the ids of the numbers past the vocabulary."""
        known = self.vocabularies["items"]
        ids = known.ids.take(numbers, mode="clip")
        if len(unknown):
            is_unknown = numbers >= len(known)
            ids[is_unknown] = unknown[numbers[is_unknown] - len(known)]
        return ids

    def _rows(self, lists: Lists, fallback: NDArray[np.bool_], unknown: NDArray[np.object_]) -> Rows:
        ids = self._ids(lists.item, unknown)
        return rows_of(lists.query, lists.place + 1, ids, lists.score, fallback[lists.query])

    def _seen(self, queries: Queries) -> Seen:
        return lambda rows: self.model.task.seen_items(self.model, queries[rows])

    def _own_variants(self, items: NDArray[np.int64]) -> Seen:
        """For queries that each stand for one of the `items`: that item and its variants."""

        def seen(rows: slice) -> tuple[Tensor, Tensor]:
            row = np.flatnonzero(items[rows] != UNKNOWN)
            return self._prepared.with_variants(torch.from_numpy(row), torch.from_numpy(items[rows][row]))

        return seen

    def _rating_predictor(self) -> Callable[[Tensor, Tensor], Tensor]:
        if self._prepared.predictor is None:
            raise InputError(f"{self.model.config.name} ranks items and predicts no ratings. Use recommend.")
        return self._prepared.predictor

    def _pairs(self, users: Iterable[Any], items: Iterable[Any]) -> tuple[Tensor, Tensor]:
        user, item = self._numbers("users", users, "users"), self._numbers("items", items, "items")
        if len(user) != len(item):
            raise InputError(f"Give one item for each user, not {len(item)} for {len(user)}.")
        return user, item

    def _numbers(self, vocabulary: str, ids: Iterable[Any], what: str) -> Tensor:
        return torch.from_numpy(self.vocabularies[vocabulary].encode(as_ids(ids, what)))


def _unknown(known: Vocabulary, given: Iterable[Any]) -> list[str]:
    ids = list(dict.fromkeys(as_ids(given, "ids")))
    return [text for text in compress(ids, (known.encode(ids) == UNKNOWN).tolist()) if text]


def warn_of(notes: Iterable[str]) -> None:
    """Tell the caller of a method what in their rules has no effect."""
    for note in notes:
        warnings.warn(note, UnmatchedValueWarning, stacklevel=3)


def _warned_of_ids(frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    """The message names no id, so that Python shows it once, and not for every new item of a shop."""
    if argument in frame.attrs.get("unknown", ()):
        message = f"The model does not know some ids in {argument}. The answer's attrs['unknown'] names them."
        warnings.warn(message, UnknownIdWarning, stacklevel=3)
    return frame
