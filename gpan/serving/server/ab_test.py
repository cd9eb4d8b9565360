"""An A/B test: splits visitors between two models, and counts their events on the items that each showed.

Lists go into the stream beside the events. Every worker reads all of both, and so has the same figures.
"""

import math
import threading
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any
from zlib import crc32

import xxhash

from gpan.core.intervals import CONFIDENCE, MIN_UNITS
from gpan.serving.server import scoring
from gpan.serving.server.events import Line, as_text
from gpan.serving.server.schemas import ArmFigures, Comparison, Difference, RecommendRequest
from gpan.serving.server.served_model import ServedModel
from gpan.serving.server.settings import MAX_ID_CHARACTERS, ServerSettings
from gpan.serving.server.state import ServerState, repeating, running_state
from gpan.stream import Stream, StreamError, parse

CHAMPION, CHALLENGER = ARMS = "champion", "challenger"
POLL_SECONDS = 0.5
MAX_VISITORS, MAX_TYPES = 100_000, 20
LISTS_A_VISITOR, ITEMS_A_LIST, EVENTS_A_VISITOR = 10, 100, 100
ROUNDING_MICROSECONDS = 10**6
"""An event may seem this much older than the list that caused it: many clients send whole seconds."""


def visitor_of(query: Any) -> dict[str, str]:
    """The `user` and the `session` that a query names. A list of items names neither."""
    given = {} if isinstance(query, list) else query if isinstance(query, dict) else {"user": query}
    ids = {role: as_text(given[role]) for role in ("user", "session") if given.get(role) is not None}
    return {role: text[:MAX_ID_CHARACTERS] for role, text in ids.items() if text}


def arm_of(visitor: dict[str, str], share: float) -> str:
    """The same in every process. A user keeps their arm over sessions, and when the share grows."""
    key = visitor.get("user") or visitor.get("session")
    return CHALLENGER if key and xxhash.xxh3_64_intdigest(key.encode()) < share * 2**64 else CHAMPION


@contextmanager
def running_test(champion: ServerState, settings: ServerSettings) -> Iterator["AbTest | None"]:
    """Load the challenger, if there is one, and keep it and the test's figures current during the block."""
    if not settings.challenger:
        yield None
        return

    def refresh() -> None:
        champion.report(challenger=" ".join(challenger.problems.values()))
        with suppress(StreamError):  # the models read it too, and report that
            test.refresh()

    with closing(settings.stream()) as stream:
        shared = settings.shared_path(CHALLENGER)
        if shared:
            shared.mkdir(exist_ok=True)
        own = replace(settings, ref=settings.challenger, events=stream.address, shared=shared)
        with running_state(own) as challenger:
            test = AbTest(champion, challenger, settings.share, stream)
            with repeating(refresh, POLL_SECONDS):
                yield test


class AbTest:
    """The test of the two versions that are in service. A change of either starts a new one."""

    def __init__(self, champion: ServerState, challenger: ServerState, share: float, stream: Stream) -> None:
        self.challenger = challenger
        self._champion = champion
        self._share = share
        self._stream = stream
        self._lock = threading.Lock()
        self._position = 0
        self._start_tally()

    def recommend(self, champion: ServedModel, requests: Sequence[RecommendRequest]) -> list[scoring.Answer]:
        """As `scoring.recommend`, with each query answered by its visitor's arm."""
        models = {CHAMPION: champion, CHALLENGER: self.challenger.current}
        visitors = [[visitor_of(query) for query in request.queries] for request in requests]
        parts: list[list[scoring.Answer]] = [[] for _ in requests]
        arms = [[arm_of(visitor, self._share) for visitor in own] for own in visitors]
        stamp = {"test": self._name(models), "time": time.time_ns() // 1000}
        for arm, model in models.items():
            places = {
                number: [place for place, chosen in enumerate(own) if chosen == arm]
                for number, own in enumerate(arms)
                if arm in (own or [CHAMPION])
            }
            narrowed = [
                requests[number].model_copy(update={"queries": [requests[number].queries[p] for p in own]})
                for number, own in places.items()
            ]
            for number, answer in zip(
                places, scoring.recommend(model, narrowed) if places else (), strict=True
            ):
                items: dict[int, list[str]] = {place: [] for place in places[number]}
                for row in answer.body["rows"]:
                    row["query"] = places[number][row["query"]]
                    items[row["query"]].append(row["item"])
                shown = [
                    visitors[number][place] | stamp | {"arm": arm, "shown": own[:ITEMS_A_LIST]}
                    for place, own in items.items()
                    if visitors[number][place]
                ]
                parts[number].append(replace(answer, shown=shown))
        return [own[0] if len(own) == 1 else _merged(*own) for own in parts]

    def refresh(self) -> None:
        """Count what the stream has gained. Raises StreamError."""
        with self._lock:
            # Not by version: the same one is loaded again after `gpan forget`, and the user must go here too.
            if self._loaded != (self._champion.loads, self.challenger.loads):
                self._start_tally()
            for chunk in self._stream.chunks(self._position):
                for line in parse(chunk).to_pylist():
                    self.tally.add(line)
                self._position = chunk[-1][0]

    def comparison(self) -> Comparison:
        """The figures up to this moment."""
        self.refresh()
        with self._lock:
            tally = self.tally
            figures = {
                arm: ArmFigures(
                    version=tally.versions[arm],
                    visitors=tally.visitors[arm],
                    lists=tally.lists[arm],
                    events={kind: tally.events[arm, kind] for kind in tally.types},
                )
                for arm in ARMS
            }
            differences = {kind: tally.difference(kind) for kind in tally.types}
            return Comparison(share=self._share, **figures, events_a_visitor=differences)

    def _start_tally(self) -> None:
        self._loaded = self._champion.loads, self.challenger.loads
        models = {CHAMPION: self._champion.current, CHALLENGER: self.challenger.current}
        self.tally = Tally(self._name(models), {arm: model.version for arm, model in models.items()})
        self._position = max(model.stream_start for model in models.values())

    def _name(self, models: dict[str, ServedModel]) -> str:
        parts = f"{models[CHAMPION].version} {models[CHALLENGER].version} {self._share}"
        return xxhash.xxh32_hexdigest(parts.encode())


def _merged(champion: scoring.Answer, challenger: scoring.Answer) -> scoring.Answer:
    """One answer to a request with visitors of both arms. Each row then names its version."""
    answers = champion, challenger
    rows = [row | {"version": answer.body["version"]} for answer in answers for row in answer.body["rows"]]
    body: dict[str, Any] = champion.body | {"rows": sorted(rows, key=itemgetter("query"))}
    for name, ids in challenger.body.get("unknown", {}).items():
        known = body.setdefault("unknown", {}).setdefault(name, ids)
        if isinstance(ids, list):
            body["unknown"][name] = list(dict.fromkeys([*known, *ids]))
    return scoring.Answer(
        challenger.body | body,
        champion.queries + challenger.queries,
        champion.fallbacks + challenger.fallbacks,
        shown=[*champion.shown, *challenger.shown],
    )


@dataclass(slots=True)
class _Visitor:
    arm: str
    lists: list[tuple[int, Sequence[int]]] = field(default_factory=list)
    """The latest ones: each one's time, and its items' checksums."""
    counted: dict[int, str] = field(default_factory=dict)
    """By an event's hash, its type."""

    def saw(self, event: Line) -> bool:
        item = crc32(event["item"].encode())
        return any(at <= event["time"] + ROUNDING_MICROSECONDS and item in own for at, own in self.lists)


class Tally:
    """One test's sums, from the stream's lines in their order. Only the latest visitors are remembered."""

    def __init__(self, test: str, versions: dict[str, int | str]) -> None:
        self.versions = versions
        self.visitors: Counter[str] = Counter()
        self.lists: Counter[str] = Counter()
        self.types: list[str] = []
        self.events: Counter[tuple[str, str]] = Counter()
        """By arm and type."""
        self._squares: Counter[tuple[str, str]] = Counter()
        """Likewise, the sum over visitors of their number of events, squared."""
        self._test = test
        self._recent: OrderedDict[tuple[str, str], _Visitor] = OrderedDict()
        """By role and id. A signed-in visitor is also under each session, for events that have no user."""

    def add(self, line: Line) -> None:
        if line["item"] is not None:
            self._add_event(line)
        elif line["test"] == self._test:
            self._add_list(line)

    def difference(self, kind: str) -> Difference:
        """The challenger's events a visitor less the champion's, with an asymptotic confidence sequence.

        Unlike a t interval, that holds however often one looks (Waudby-Smith et al., 2024).
        """
        counts = [self.visitors[arm] for arm in ARMS]
        sums = [self.events[arm, kind] for arm in ARMS]
        squares = [self._squares[arm, kind] for arm in ARMS]
        means = [total / max(count, 1) for total, count in zip(sums, counts, strict=True)]
        result = Difference(champion=means[0], challenger=means[1], difference=means[1] - means[0])
        if min(counts) < MIN_UNITS:
            return result
        # An arm that has had no event yet would seem to have no variance, so both arms' is a floor.
        pooled = _variance(sum(counts), sum(sums), sum(squares))
        variances = [max(pooled, _variance(*own)) for own in zip(counts, sums, squares, strict=True)]
        error = math.sqrt(variances[0] / counts[0] + variances[1] / counts[1])
        risk = (1 - CONFIDENCE) / len(self.types)
        size = min(counts) / 100  # it is narrowest near a thousand visitors
        margin = error * math.sqrt((1 + 1 / size) * (math.log1p(size) - 2 * math.log(risk)))
        result.low = result.difference - margin
        result.high = result.difference + margin
        result.winner = CHALLENGER if result.low > 0 else CHAMPION if result.high < 0 else None
        return result

    def _add_list(self, line: Line) -> None:
        keys = [("session", line["session"])]
        if line["user"]:
            keys = [("user", line["user"]), *[("signed in", line["session"])] * bool(line["session"])]
        visitor = self._recent.get(keys[0])
        if not visitor:
            visitor = _Visitor(line["arm"])
            self.visitors[visitor.arm] += 1
        self.lists[visitor.arm] += 1
        visitor.lists.append((line["time"], array("I", [crc32(item.encode()) for item in line["shown"]])))
        del visitor.lists[:-LISTS_A_VISITOR]
        for key in keys:
            self._recent[key] = visitor
            self._recent.move_to_end(key)
        while len(self._recent) > MAX_VISITORS:
            self._recent.popitem(last=False)

    def _add_event(self, event: Line) -> None:
        keys = ("user", event["user"]), ("signed in", event["session"]), ("session", event["session"])
        visitor = next((own for own in map(self._recent.get, keys) if own and own.saw(event)), None)
        identity = hash((event["item"], event["type"], event["id"] or event["time"]))
        if not visitor or identity in visitor.counted or len(visitor.counted) >= EVENTS_A_VISITOR:
            return
        kind = (event["type"] or "event").lower()
        if kind not in self.types and len(self.types) >= MAX_TYPES:
            kind = "other"
        if kind not in self.types:
            self.types.append(kind)
        before = sum(own == kind for own in visitor.counted.values())
        visitor.counted[identity] = self.types[self.types.index(kind)]  # one string for all visitors
        self.events[visitor.arm, kind] += 1
        self._squares[visitor.arm, kind] += 2 * before + 1


def _variance(count: int, total: int, squares: int) -> float:
    return (squares - total**2 / count) / (count - 1)
