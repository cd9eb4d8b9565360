"""What a session model achieves if it gets the test part's events as they happen, beside "trending"."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import NO_TIME, Queries, Split, Vocabulary
from gpan.core.intervals import MIN_UNITS, PerExampleMetric, paired_gain
from gpan.core.metrics import Metrics
from gpan.core.model import ListScorer
from gpan.core.ranking import top_k
from gpan.core.sorting import stable_order
from gpan.events.events import DAY, MINUTE, Events
from gpan.events.log import Log
from gpan.recommender import Recommender
from gpan.workflows.baselines import format_gain

CUTOFF = 20
DELAY, MIN_STEP_EXAMPLES = 5 * MINUTE, 50
"""Events are counted every DELAY, or less often where a step would have fewer examples."""
MAX_STEPS, MAX_EXAMPLES = 100, 10_000
"""Of more, a sample at even distances is asked."""
HALF_LIVES = np.array([5 * MINUTE, 20 * MINUTE, 60 * MINUTE, DAY // 4, DAY, 7 * DAY])
"""Those that "trending" tries. The best one counts."""
FED_EVENTS = 200_000
ROWS = ("frozen", "live", "trending")

Integers = NDArray[np.int64]
Ranks = NDArray[np.float64]
"""Each target's place from 1, or infinity past CUTOFF."""


@runtime_checkable
class NextItems(Protocol):
    """The examples of a task that predicts a session's next event."""

    prefixes: Queries
    targets: Tensor
    session: Tensor
    weight: Tensor | None


def live_figures(model: Recommender, log: Log, examples: Split | NextItems | None) -> dict[str, Any] | None:
    """`Result.live` for the test `examples` of a log. None unless most have times after the model's last."""
    if not (isinstance(examples, NextItems) and examples.prefixes.time is not None and len(examples.targets)):
        return None
    time = examples.prefixes.time[examples.prefixes.end].numpy()
    if model.until == NO_TIME or log.rows.times is None or np.median(time) <= model.until:
        return None
    delay, steps = _steps(time, model.until)
    asked = np.concatenate([rows for _, rows in steps])
    items = model.vocabularies["items"].followed_by(log.test.item_ids)  # as the examples number them
    stream = _in_order_of_time(log, items, model.until - 4 * int(HALF_LIVES.max()))
    ranks = {
        "frozen": _ranks(model.scorer, examples.prefixes[torch.from_numpy(asked)], examples.targets[asked]),
        "live": np.concatenate(list(_live_ranks(model, stream, examples, steps))),
        "trending": np.concatenate(list(_trending_ranks(stream, examples, steps)), axis=1),
    }
    best = int((1 / ranks["trending"] + np.isfinite(ranks["trending"])).sum(1).argmax())
    ranks["trending"] = ranks["trending"][best]
    units = examples.session[asked].long().numpy()
    weights = np.ones(len(asked)) if examples.weight is None else examples.weight[asked].double().numpy()
    scores = {
        name: {
            metric: PerExampleMetric(values * weights, units, 0, counts=weights)
            for metric, values in (("hit_at_20", np.isfinite(own)), ("mrr_at_20", 1 / own))
        }
        for name, own in ranks.items()
    }
    figures = {name: {metric: own.metric for metric, own in row.items()} for name, row in scores.items()}
    return figures | _verdict(scores) | {
        "delay_seconds": delay // 10**9,
        "half_life_seconds": int(HALF_LIVES[best]) // 10**9,
        "examples": len(asked),
        "of_examples": len(time),
    }  # fmt: skip


def flatten_live_figures(figures: dict[str, Any] | None) -> Metrics:
    """Under MLflow keys, such as `live/trending/hit_at_20`."""
    if not figures:
        return {}
    found = {f"live/{row}/{name}": value for row in ROWS for name, value in figures[row].items()}
    return found | {f"live/{name}": figures[name] for name in ("delay_seconds", "examples")}


def _steps(time: Integers, until: int) -> tuple[int, list[tuple[int, Integers]]]:
    """The delay; and for each step that is asked, the time at which it starts, and its examples."""
    rows = np.flatnonzero(time > until)
    rows = rows[stable_order(time[rows])]
    first, last = np.quantile(time[rows], [0.1, 0.9])
    delay = DELAY * max(1, int((last - first) / 0.8 * MIN_STEP_EXAMPLES / len(rows) / DELAY))
    step = np.unique(time[rows] // delay, return_inverse=True)[1]
    rows = rows[step % (1 + step[-1] // MAX_STEPS) == 0]
    rows = rows[:: 1 + (len(rows) - 1) // MAX_EXAMPLES]
    starts, edges = np.unique(time[rows] // delay * delay, return_index=True)
    return delay, list(zip(starts.tolist(), np.split(rows, edges[1:]), strict=True))


def _in_order_of_time(log: Log, items: Vocabulary, since: int) -> Events:
    """The log's events `since` then, with numbers for sessions and users. Items' go on from `items`."""
    parts = [log.rows, log.test] if log.test_is_given else [log.rows]
    parts = [part[part.timestamps >= since] for part in parts]
    items = items.followed_by(log.rows.item_ids)
    types = Vocabulary(dict.fromkeys(["", *log.rows.type_names, *log.test.type_names]))
    found = []
    for number, part in enumerate(parts):
        own = {
            "session": part.owners.astype(np.int64) * 2 + number,
            "item": items.encode(part.item_ids)[part.items],
        }
        own["time"] = part.timestamps
        if all("user" in other.columns for other in parts):
            own["user"] = part.user_hashes[part.columns["user"]]
        if all("type" in other.columns for other in parts):
            own["type"] = types.encode(part.type_names).astype(np.int32)[part.columns["type"]]
        found.append(own)
    columns = {role: np.concatenate([own.pop(role) for own in found]) for role in list(found[0])}
    stream = replace(Events.of([], items.ids, **columns), type_names=tuple(types.ids))
    stream.sort_by_time()
    return stream


def _frame(events: Events) -> pd.DataFrame:
    """As `with_events` takes them."""
    frame = pd.DataFrame({"session": events.owners, "item": events.item_ids[events.items]})
    frame["time"] = pd.to_datetime(events.timestamps, unit="ns")
    if "user" in events.columns:
        users = events.columns["user"]
        frame["user"] = pd.arrays.IntegerArray(users.view(np.int64), users == 0)
    if "type" in events.columns:
        frame["type"] = np.array(events.type_names, object)[events.columns["type"]]
    return frame


def _live_ranks(
    model: Recommender, stream: Events, examples: NextItems, steps: list[tuple[int, Integers]]
) -> Iterator[Ranks]:
    """Each step's examples are asked of the model with all events before that step."""
    values = examples.prefixes.values.long().clone()  # renumbered as the live model numbers new items
    done = int(stream.timestamps.searchsorted(model.until, "right"))
    for start, rows in steps:
        end = max(done, int(stream.timestamps.searchsorted(start)))
        for first in range(done, end, FED_EVENTS):
            model = model.with_events(_frame(stream[first : min(end, first + FED_EVENTS)]))
        done = end
        prefixes = examples.prefixes[torch.from_numpy(rows)]
        if not model.live:
            yield _ranks(model.scorer, prefixes, examples.targets[rows])
            continue
        at = np.append(prefixes.positions()[1], prefixes.end)  # a target follows its prefix
        values[at] = torch.from_numpy(model.live.numbers(stream.item_ids[prefixes.values[at].numpy()])[0])
        yield _ranks(model.scorer, replace(prefixes, values=values), values[prefixes.end])


@torch.no_grad()
def _ranks(scorer: ListScorer, prefixes: Queries, targets: Tensor) -> Ranks:
    ranks, done = [], 0
    for chunk in scorer(prefixes):
        scores, items = chunk.best(CUTOFF)
        hit, place = ((items == targets[done : done + len(chunk), None]) & (scores > -torch.inf)).max(1)
        ranks.append(torch.where(hit, place + 1, torch.inf))
        done += len(chunk)
    return torch.cat(ranks).double().numpy()


def _trending_ranks(
    stream: Events, examples: NextItems, steps: list[tuple[int, Integers]]
) -> Iterator[Ranks]:
    """[half-lives, examples]: by the items with the most events lately that the session does not have."""
    clicks = np.zeros((len(HALF_LIVES), len(stream.item_ids)))
    now = steps[0][0]
    done = 0
    for start, rows in steps:
        end = int(stream.timestamps.searchsorted(start))
        new = stream[done:end]
        for own, half_life in zip(clicks, HALF_LIVES, strict=True):
            own *= 0.5 ** ((start - now) / half_life)
            own += np.bincount(new.items, 0.5 ** ((start - new.timestamps) / half_life), len(own))
        now = start
        done = end
        prefixes, targets = examples.prefixes[torch.from_numpy(rows)], examples.targets[rows].numpy()
        count = min(clicks.shape[1], CUTOFF + int(prefixes.lengths.max()))
        counts, best = (own.numpy()[:, None] for own in top_k(torch.from_numpy(clicks).float(), count))
        row, item, _ = prefixes.host_entries()
        is_shown = ~np.isin((np.arange(len(rows))[:, None] << 32) + best, (row << 32) + item) & (counts > 0)
        place = (is_shown.cumsum(2) * (is_shown & (best == targets[:, None]))).max(2)
        yield np.where((place > 0) & (place <= CUTOFF), place, np.inf)


def _verdict(scores: dict[str, dict[str, PerExampleMetric]]) -> dict[str, Any]:
    """Whether the frozen model is clearly worse than trending, and what live events gain."""
    frozen, live, trending = (scores[name]["hit_at_20"] for name in ROWS)
    if frozen.unit_count < MIN_UNITS:
        return {"frozen_loses": False, "text": "There are too few sessions to tell what live events gain."}
    lead = paired_gain(frozen, trending, 1)
    pairs = {metric: (own, scores["frozen"][metric]) for metric, own in scores["live"].items()}
    gains = (format_gain(metric, *pair, paired_gain(*pair, 1)) for metric, pair in pairs.items())
    text = f"Live against frozen: {'; '.join(gains)}."
    if lead.high < 0:
        advice = "It needs live events." if live.metric > trending.metric else "So does the live one."
        text = (
            f"The frozen model loses to what is trending: hit@20 {frozen.metric:.4f} against "
            f"{trending.metric:.4f}. {advice} {text}"
        )
    return {"frozen_loses": lead.high < 0, "text": text}
