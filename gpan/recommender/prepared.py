"""What a saved model works out on first use, and then shares with all of its filtered views."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.errors import InputError, unknown
from gpan.core.ids import as_list
from gpan.core.metrics import RARE_BELOW
from gpan.core.model import AudienceScorer, ListScorer, Model, RatingPredictor
from gpan.core.reasons import Explainer
from gpan.items.catalogue import ItemCatalogue
from gpan.items.rules import RULES, Rules
from gpan.items.where import LONGEST_NAME, AttributeIndex, Groups, plain_where
from gpan.recommender.answer import Unknown
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.selection import NO_ITEMS, Factors, Numbers, Selection
from gpan.recommender.similarity import ItemSimilarity
from gpan.recommender.stock import listed_ids
from gpan.training.layers import unit_length

T = TypeVar("T")
KEPT_RULES = 32
"""The latest distinct conditions and boosts are kept, since a site's pages ask for the same ones again."""
MAX_FACTOR = 1000
BOOST_EXAMPLE = '{"where": {"brand": "acme"}, "factor": 2} or {"column": "margin", "factor": 2}'


class Prepared:
    """A model's scorer, predictor, explainer and item vectors, and what its rules are looked up in."""

    def __init__(self, model: Model[Any], known: Vocabulary, items: ItemCatalogue | None) -> None:
        self._worked_out: dict[str, Any] = {}
        self.model = model.view(kept=self._worked_out)
        self._known = known
        self._items = items
        self._kept: dict[str, Any] = {}

    def borrow(self, earlier: "Prepared") -> None:
        """Share the networks and indexes of one that has the same weights."""
        self._worked_out.update(earlier._worked_out)

    @cached_property
    def scorer(self) -> ListScorer:
        return self.model.scorer()

    @cached_property
    def cart_scorer(self) -> ListScorer:
        return self.model.cart_scorer()

    @cached_property
    def audience_scorer(self) -> AudienceScorer:
        return self.model.audience_scorer()

    @cached_property
    def predictor(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        with torch.no_grad():
            return self.model.predictor() if isinstance(self.model, RatingPredictor) else None

    @cached_property
    def explainer(self) -> Explainer:
        return self.model.explainer()

    @cached_property
    def similarity(self) -> ItemSimilarity | None:
        with torch.no_grad():
            vectors = self.model.item_vectors()
        if vectors is None:
            return None
        found = ItemSimilarity(unit_length(vectors.detach().float()), self._worked_out.get("similarity"))
        self._worked_out["similarity"] = found
        return found

    def table(self, purpose: str) -> ItemCatalogue:
        """The item table, which the model needs in order to do `purpose`."""
        if not self._items:
            raise InputError(
                f"The model has no item table, so it cannot {purpose}. Train it with --items FILE."
            )
        return self._items

    def selection(self, layers: Sequence[Rules], standing: tuple[ItemFilter, ...]) -> Selection:
        """Check some sets of rules and look them up, to apply beside the `standing` filters.

        The filters of all sets apply. Of any other rule, the last set's does.
        """
        given = {name: value for rules in layers for name, value in rules.items() if value is not None}
        return self._selection(given, layers, standing) if given or standing else self._without_rules

    @cached_property
    def _without_rules(self) -> Selection:
        return self._selection({}, (), ())

    def _selection(
        self, given: Mapping[str, object], layers: Sequence[Rules], standing: tuple[ItemFilter, ...]
    ) -> Selection:
        for name in given.keys() - RULES.keys():
            raise unknown("keyword", name, RULES)
        rules = cast(Rules, given)
        only_seen = bool(rules.get("only_seen"))
        explore = _number(rules.get("explore", 0), "explore is a share of the places", 0, 1)
        if only_seen and rules.get("exclude_seen"):
            raise InputError("only_seen and exclude_seen contradict each other: together they leave nothing.")
        if only_seen and explore:
            raise InputError("only_seen and explore contradict each other: a new item has not been seen.")

        own = tuple(found for layer in layers for found in self.filters(layer))
        filters = standing + own
        missing: Unknown = {name: ids for found in own for name, ids in found.unknown.items()}
        notes = [found.note for found in own if found.note]
        pins = self._pins(rules["pin"], filters, missing, notes) if "pin" in rules else NO_ITEMS
        boost, boost_notes = self._boost(rules["boost"]) if rules.get("boost") else (None, [])
        new_items = _kept_by(filters, self._new_items) if explore else NO_ITEMS
        if explore and not len(new_items):
            notes.append("explore: the model has no new item that the filters leave.")
        names = as_list(rules.get("fields", []), "fields")  # type: ignore[arg-type]
        return Selection(
            self._known,
            exclude_seen=bool(rules.get("exclude_seen", self.model.exclude_seen and not only_seen)),
            only_seen=only_seen,
            filters=filters,
            caps=self._caps(rules.get("max_per", {})),
            pins=pins,
            boost=boost,
            explore=explore,
            new_items=new_items,
            features=self._items.features.values if self._items else None,
            fields={str(name): self._index("add fields").field(str(name)) for name in names},
            unknown=missing,
            notes=notes + boost_notes,
        )

    def filters(self, rules: Rules) -> tuple[ItemFilter, ...]:
        """Those for `where`, `allow` and `exclude`. Each knows what in it matched no item."""
        found: tuple[ItemFilter, ...] = ()
        where = {} if rules.get("where") is None else plain_where(rules["where"])
        if where:
            found += (self._keep(where, self._filter),)
        allow = listed_ids(rules.get("allow"), "allow", self._known)
        exclude = listed_ids(rules.get("exclude"), "exclude", self._known)
        if allow is not None or exclude is not None:
            found += (ItemFilter(self._known, allow, exclude),)
        return found

    def with_variants(self, row: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """Some (row, item) pairs, followed by those of each row and every variant of its items."""
        if self._variants is None:
            return row, item
        which, variant, _ = self._variants[item.clamp(max=len(self._variants) - 1)].entries()
        return torch.cat([row, row[which]]), torch.cat([item, variant])

    @cached_property
    def _variants(self) -> Queries | None:
        """For each item, its product's variants. The last entry stands for all unknown items."""
        if not (self._items and self._items.parent):
            return None
        product = np.append(self._items.attributes[self._items.parent].codes, -1)
        order = product.argsort(kind="stable")
        start = product[order].searchsorted(product)
        end = np.where(product < 0, start, product[order].searchsorted(product, "right"))
        return Queries(*map(torch.from_numpy, (order, start, end)))

    @cached_property
    def _new_items(self) -> Numbers:
        """The items that training never saw or, if there are none, those that it hardly saw."""
        counts, own = np.zeros(len(self._known)), self.model.item_counts()
        counts[: self.model.sizes["items"]] = RARE_BELOW if own is None else own.numpy().round()
        return np.flatnonzero(counts < (RARE_BELOW if counts.all() else 1))

    def _pins(self, given: Any, filters: Sequence[ItemFilter], missing: Unknown, notes: list[str]) -> Numbers:
        """Those that the filters leave. It adds the others to the `missing` ids or the `notes`."""
        ids = list(dict.fromkeys(listed_ids(given, "pin", self._known) or ()))
        numbers = self._known.encode(ids)
        known = numbers[numbers != UNKNOWN]
        if len(known) < len(ids):
            missing["pin"] = [ids[place] for place in np.flatnonzero(numbers == UNKNOWN)]
            notes.append(f"pin: {missing['pin'][0][:LONGEST_NAME]!r} is no item of the model.")
        kept = _kept_by(filters, known)
        if len(kept) < len(known):
            first = self._known.ids[known[~np.isin(known, kept)][0]]
            notes.append(f"pin: {first[:LONGEST_NAME]!r} is not shown, since a filter contradicts it.")
        return kept

    def _caps(self, max_per: object) -> dict[Groups, int]:
        """A list has one variant of a product, unless `max_per` names the column that they share."""
        if not isinstance(max_per, Mapping):
            raise InputError(
                f'max_per must be a dict such as {{"brand": 2}}, not a {type(max_per).__name__}.'
            )
        parent = self._items and self._items.parent
        caps = {self._attributes.groups(parent.name): 1} if parent else {}
        for name, given in max_per.items():
            what = f"max_per of {str(name)[:LONGEST_NAME]} is a whole number"
            limit = _number(given, what, 1, math.inf)
            if limit % 1:
                raise InputError(f"{what}, not {limit}.")
            caps[self._index("apply max_per").groups(str(name))] = int(limit)
        return caps

    def _boost(self, given: Any) -> tuple[Factors, list[str]]:
        """The factors, and a note for each condition that matches nothing."""
        boosts = []
        for boost in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(boost, Mapping) or set(boost) not in (
                {"where", "factor"},
                {"column", "factor"},
            ):
                raise InputError(f"A boost is {BOOST_EXAMPLE}.")
            factor = _number(boost["factor"], "A boost's factor is a number", 1 / MAX_FACTOR, MAX_FACTOR)
            boosts.append((plain_where(boost["where"]) if "where" in boost else str(boost["column"]), factor))
        return self._keep(boosts, self._factors)

    def _factors(self, boosts: Sequence[tuple[Any, float]]) -> tuple[Factors, list[str]]:
        index = self._index("boost")
        logarithms = np.zeros(len(self._known) + 1)
        notes = []
        for target, factor in boosts:
            shares = index.percentiles(target) if isinstance(target, str) else index.matching(target, "boost")
            logarithms[: len(shares)] += shares * math.log(factor)
            if not isinstance(target, str) and (note := _unmatched_note(index, target, shares.any())):
                notes.append(f"boost: {note}")
        factors = np.exp(logarithms.clip(-100, 100)).round(12).clip(min=1e-12)  # so that 2 is exactly 2
        return Factors(factors, factors.max() / factors.min()), notes

    def _filter(self, where: Mapping[str, Mapping[str, Any]]) -> ItemFilter:
        index = self._index("filter by attribute")
        allowed = index.matching(where)
        only_not = all(condition.keys() == {"not"} for condition in where.values())
        found = ItemFilter.of_flags(self._known, allowed, allows_unknown=only_not)
        if unmatched := index.unmatched(where):
            found.unknown = {"where": unmatched}
        if note := _unmatched_note(index, where, allowed.any()):
            found.note = f"where: {note}"
        return found

    def _keep(self, rule: Any, look_up: Callable[[Any], T]) -> T:
        """`look_up(rule)`, which takes a pass over the catalogue, remembered."""
        key = json.dumps(rule, default=repr)
        found: T = self._kept.pop(key, None) or look_up(rule)
        self._kept = dict([*self._kept.items(), (key, found)][-KEPT_RULES:])
        return found

    def _index(self, purpose: str) -> AttributeIndex:
        self.table(purpose)
        return self._attributes

    @cached_property
    def _attributes(self) -> AttributeIndex:
        return AttributeIndex(self.table("apply rules"))


def _unmatched_note(index: AttributeIndex, where: Mapping[str, Any], matches_some: object) -> str:
    if unmatched := index.unmatched(where):
        return index.described(unmatched)
    return "" if matches_some else "its conditions contradict each other: no item meets them all."


def _kept_by(filters: Sequence[ItemFilter], items: Numbers) -> Numbers:
    for own in filters:
        items = own.kept(items)
    return items


def _number(given: Any, what: str, low: float, high: float) -> float:
    """A number in a range. Flags and files give it as text."""
    try:
        number = math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not low <= number <= high:
        limits = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise InputError(f"{what} {limits}, not {str(given)[:LONGEST_NAME]!r}.")
    return number
