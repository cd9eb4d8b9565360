"""Opens the models of formats 2 and 3, by expressing their weights as `Counts` and a `Ranker`.

After the network they had a linear blend (sessions) or a one-layer reranker (lists), and with an item table
a second linear stage. Here each score is a formula in today's signals: a vector of coefficients, to be added
and scaled like the value that it stands for. `_ranker` then builds the network that computes it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import Dataset, Queries
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.core.model import Model
from gpan.core.sorting import distinct
from gpan.ranking.candidates import Candidates
from gpan.ranking.content import PROFILES
from gpan.ranking.counts import EVENTS, FADING, HISTORIES, LIKES, SHRINK, SPANS, Counts
from gpan.ranking.events import ITEM_BITS
from gpan.ranking.kernels import AFTER, CHANNELS, NEAR, NEAR_LATELY, SHARED, WALK
from gpan.ranking.model import RankedModel
from gpan.ranking.ranker import Ranker, no_limits
from gpan.ranking.signals import signals_of
from gpan.training.checkpoint import Checkpoint

State = Mapping[str, Tensor]
Pairs = tuple[Tensor, Tensor, Tensor]
"""Each pair's item, partner and value."""

OLD_STAGES = ("blend.", "reranker.", "statistics.", "content.")
TREND_SPAN, HIDDEN, GAIN = 0.1, 24, 4.0
"""Constants of those formats."""
TABLES = {"walk": (WALK, 0.01), "cosine": (SHARED, 1.0), "near": (NEAR, 0.4), "after": (AFTER, 0.2)}
"""The reranker's pair tables: the channel of each, and about the least that a pair counts there."""
OF_QUERY = ("network.total", "network.spread", "network.best", "query.length", "query.last_popularity")
SIGNALS = (
    *OF_QUERY,
    *("query.steps", "network.log_probability", "network.like_nearest", "network.like_last"),
    *("popularity.share", "popularity.likes", "popularity.liked_share", "trends.span_1"),
    *("arrival.unknown", "arrival.unknown_own", "content.unseen"),
    *(f"repeats.{name}" for name in ("own", "count", "lately", "share", "fading_fast", "fading_slowly")),
    *(f"nearby.{name}" for name in ("lately", "lately_all", "cosine", "recent_cosine", "shared")),
    *(f"nearby.{name}walk" for name in ("", "recent_", "disliked_", "two_step_")),
    *("sequence.after", "sequence.cosine"),
)
SAMPLED_QUERIES, SAMPLED_ITEMS = 256, 256
CLOSED = 1e4
"""Taken from the input of a SiLU unit, it makes the output 0."""


@torch.no_grad()
def upgraded(model: Model[Any], state: State) -> dict[str, Tensor]:
    """A stored `state` of `model` in today's form. It may overwrite the model's weights."""
    state = dict(state)
    for name, module in model.named_modules():
        if isinstance(module, RankedModel):
            prefix = f"{name}." if name else ""
            own = _without_stages(module, _under(prefix, state))
            old = {
                key: state.pop(prefix + key) for key in _under(prefix, state) if key.startswith(OLD_STAGES)
            }
            own = _expressed(module.eval(), own, old) if old else own
            state |= {prefix + key: tensor for key, tensor in own.items()}
    return state


@torch.no_grad()
def upgraded_checkpoint(model: Model[Any], checkpoint: Checkpoint, data: Dataset[Any]) -> Checkpoint:
    """A checkpoint of format 1 in today's form. `model` is a new one of its run.

    A half-done run fits its ranker after the last epoch. Until then epochs are compared by the network alone,
    so the best one so far is measured again.
    """
    history, states = checkpoint.history, (checkpoint.weights, checkpoint.earlier_best)
    if history.finished or not isinstance(model, RankedModel):
        weights, earlier_best = (state and _copied(upgraded(model, state)) for state in states)
        return Checkpoint(history, weights, checkpoint.optimizer, earlier_best)
    model.fit_statistics(data.train)
    weights, earlier_best = (state and _copied(_without_stages(model, state)) for state in states)
    if data.val and model.has_ranker:
        model.eval().load_state_dict(earlier_best or weights)
        found = model.task.validate(model, data.val, SINGLE_PROCESS)
        metrics = history.best.metrics | {f"val/{name}": value for name, value in found.items()}
        history = replace(history, best=replace(history.best, metrics=metrics))
    return Checkpoint(history, weights, checkpoint.optimizer, earlier_best)


def _copied(state: State) -> dict[str, Tensor]:
    return {key: tensor.clone() for key, tensor in state.items()}


def _under(prefix: str, state: State) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _without_stages(model: RankedModel[Any], state: State) -> dict[str, Tensor]:
    """The buffers that the old formats lack are the model's own."""
    added = ("arrivals", "kind_bonus", "history_time", "history_type", "history_moment")
    own = {key: tensor for key, tensor in model.state_dict().items() if key in added}
    return own | {key: tensor for key, tensor in state.items() if not key.startswith(OLD_STAGES)}


def _expressed(model: RankedModel[Any], network: State, old: State) -> dict[str, Tensor]:
    """The state of `model` with these weights of its `network`, and of its `old` stages."""
    model.load_state_dict(network)
    columns = (old["content.weights"].shape[1] - 9) // 4 if model.uses_content else 0
    cosines = [f"content.{profile}_{column}" for profile in PROFILES for column in range(columns)]
    names = [*SIGNALS, *cosines, "one", *(f"hidden_{unit}" for unit in range(HIDDEN))]
    x = dict(zip(names, torch.eye(len(names)), strict=True))
    x["logit"] = x["network.log_probability"] + x["network.total"]
    scores, hidden = {"other": x["logit"], "own": x["logit"]}, torch.zeros(0, len(names))
    if "blend.weights" in old:
        model.counts.value = _click_counts(model, _under("blend.", old))
        scores = _blend(x, old["blend.weights"])
    elif "reranker.weights" in old:
        model.counts.value = _history_counts(network, _under("statistics.", old))
        score, hidden = _reranker(x, {**network, **old})
        scores = {"other": score, "own": score}
    model.ranker.value = _ranker(x, hidden, scores, {})
    if model.arrivals is not None:
        weights, total = old["content.weights"], _log_total(model, x)
        scores = {case: score - total for case, score in scores.items()}
        if not model.repeats_unknown:
            scores["unknown_own"] = 0 * total
        of_seen, of_unseen = (_content(x, scores, own, cosines) for own in weights)
        ranker = _ranker(x, hidden, of_seen, of_unseen)
        trust = GAIN * weights[0, 9:].view(2, 2, -1)[0].mean(0).repeat(2)
        slopes = dict(zip(cosines, trust.tolist(), strict=True))
        model.ranker.value = replace(
            ranker, slopes=torch.tensor([slopes.get(name, 0.0) for name in ranker.names])
        )
        model.arrivals.copy_(torch.cat([-GAIN * weights[0, 8:9], old["content.pool"]]))
    return model.state_dict()


def _blend(x: State, weights: Tensor) -> dict[str, Tensor]:
    """Its scores, by the cases of `_ranker`. Format 2 has no weight for unknown items."""
    network, trend, own, lately, often, near, after, near_all, long, behind, unknown = F.pad(
        weights, (0, 11 - len(weights))
    )
    known = network * x["logit"] + trend * x["trends.span_1"]
    paired = near * x["nearby.lately"] + after * x["sequence.after"] + near_all * x["nearby.lately_all"]
    repeated = (
        own * x["one"] + lately * x["repeats.lately"] + often * x["repeats.count"] + long * x["query.steps"]
    )
    return {
        "other": known + paired,
        "own": known + repeated + behind * (x["logit"] - x["network.best"]),
        "unknown_own": network * x["network.best"] + repeated + unknown * x["one"],
    }


def _reranker(x: State, state: State) -> tuple[Tensor, Tensor]:
    """Its score, and the [HIDDEN] inputs of its hidden units."""
    mean_likes = state["statistics.of_items"][:, 0].mean()
    bias = state.get("popularity_weight", 0) * (x["popularity.likes"] - mean_likes * x["one"])
    own_count = math.log(2) * x["repeats.own"] + 0.75 * x["repeats.count"]  # about log(1 + count)
    two_steps = 1.15 * x["nearby.two_step_walk"] + 0.15 * x["one"]  # the old walk set out from other items
    signals = [x["logit"] - bias, bias, x["nearby.walk"], x["repeats.fading_slowly"]]
    signals += [x["popularity.likes"], x["trends.span_1"], x["popularity.liked_share"], x["query.length"]]
    signals += [x["nearby.recent_walk"], x["nearby.disliked_walk"], two_steps]
    signals += [x["nearby.shared"], x["nearby.cosine"], x["nearby.recent_cosine"], x["sequence.cosine"]]
    signals += [x["network.like_nearest"], x["network.like_last"], own_count, x["repeats.fading_fast"]]
    mean, std = state["reranker.moments"][:, :, None]
    inputs = (torch.stack(signals) - mean * x["one"]) / std
    sizes = [len(inputs), HIDDEN * len(inputs), HIDDEN, HIDDEN]
    linear, first, first_bias, out = state["reranker.weights"].split(sizes)
    retrieval = 0.5 * x["logit"] + x["nearby.walk"] + 2.5 * x["repeats.fading_slowly"]
    score = retrieval + linear @ inputs + F.pad(out, (len(retrieval) - HIDDEN, 0))
    return score, first.view(HIDDEN, -1) @ inputs + first_bias[:, None] * x["one"]


def _content(x: State, scores: State, weights: Tensor, cosines: Sequence[str]) -> dict[str, Tensor]:
    """The item table's stage, behind these `scores`."""
    model, popularity, own, own_share, own_model, new, new_length, new_popularity, room = weights[:9]
    alike, new_alike = GAIN * weights[9:].view(2, -1) @ torch.stack([x[name] for name in cosines])
    popular = popularity * x["popularity.share"]
    repeated = popular + GAIN * (own * x["one"] + own_share * x["repeats.share"])
    arrived = GAIN * (new + room) * x["one"] + new_length * x["query.steps"]
    return {
        "other": model * scores["other"] + popular + alike,
        "own": (model + own_model) * scores["own"] + repeated,
        "unknown_own": (model + own_model) * scores["unknown_own"] + repeated,
        "unknown": arrived + new_popularity * x["popularity.share"] + new_alike,
    }


def _ranker(x: State, hidden: Tensor, scores: State, of_unseen: State) -> Ranker:
    """The ranker that gives each case of candidate its formula in `scores`.

    In a query of unseen items the formulas are `of_unseen`, and any other query gets a mix by their share.
    The first layer has the `hidden` units, passes each signal on as silu(a) - silu(-a), and has a gate for
    each case. The second multiplies: silu(a + b) - silu(a - b) is b + ab, where both are small.
    """
    flags = {
        "other": x["one"] - x["repeats.own"] - x["arrival.unknown"],
        "own": x["repeats.own"] - x["arrival.unknown_own"],
        "unknown_own": x["arrival.unknown_own"],
        "unknown": x["arrival.unknown"],
    }
    units = []
    for gate, (case, score) in zip(torch.eye(len(scores)), scores.items(), strict=True):
        if of_unseen:
            a, b = (of_unseen[case] - score) / 256, x["content.unseen"] / 16
            units += [(a + b, gate, 4096.0), (a - b, gate, -4096.0)]
            score = score - 4096 * b
        units += [(score, gate, 1.0), (-score, gate, -1.0)]
    formulas, gates, out = zip(*units, strict=True)
    closed = CLOSED * torch.stack([x["one"] - flags[case] for case in scores])
    one = int(x["one"].argmax())
    used = torch.cat([torch.stack(formulas), hidden, closed])[:, :one].any(0).nonzero()[:, 0].tolist()
    passed, inputs = torch.eye(len(x["one"]))[used], torch.stack(formulas)
    first = torch.cat([passed, -passed, hidden, closed])[:, [*used, one]]
    second = [inputs[:, used], -inputs[:, used], inputs[:, one + 1 :][:, : len(hidden)]]
    second += [-torch.stack(gates), inputs[:, [one]]]
    names, zeros = tuple([*x][place] for place in used), torch.zeros(len(used))
    return Ranker(names, zeros, first, torch.cat(second, 1), torch.tensor(out), zeros, no_limits(len(used)))


def _log_total(model: RankedModel[Any], x: State) -> Tensor:
    """The formula that best predicts the log-sum-exp of the model's scores for the items new to a query.

    The item table's stage subtracted it. A sample of the items that are not candidates stands for them all.
    """
    ranking, rng, items = model.ranking(), np.random.default_rng(0), model.sizes["items"]
    rows, totals = [], []
    for chunk in ranking.chunks(_sample_queries(model, rng)):
        best = chunk.candidates(with_own=False).keys
        sample = [
            (row << 32) + rng.choice(items, min(items, SAMPLED_ITEMS), False) for row in range(len(chunk))
        ]
        asked = Candidates(chunk, np.union1d(best, np.concatenate(sample)))
        weights = np.where(np.isin(asked.keys, best), 1, items / len(sample[0])) * asked.known * ~asked.is_own
        sums = np.bincount(asked.row, weights * np.exp(ranking.scores(asked), dtype=np.float64))
        signals = signals_of(asked, ("network", "query")).stacked(OF_QUERY)
        useful = ~chunk.is_empty & (sums > 0)
        rows.append(signals.T[asked.start[:-1][useful]])
        totals.append(np.log(sums[useful]))
    inputs = np.pad(np.concatenate(rows), ((0, 0), (0, 1)), constant_values=1)
    fitted = np.linalg.lstsq(inputs, np.concatenate(totals), rcond=1e-3)[0]
    return torch.from_numpy(fitted).float() @ torch.stack([x[name] for name in (*OF_QUERY, "one")])


def _sample_queries(model: RankedModel[Any], rng: np.random.Generator) -> Queries:
    """Stored histories; or sessions of an item, drawn by popularity, and some of its partners."""
    if isinstance(histories := getattr(model, "histories", None), Queries):
        return histories[torch.from_numpy(rng.permutation(len(histories))[:SAMPLED_QUERIES])]
    counts = model.counts.value or Counts.empty(model.sizes["items"])
    popularity, sessions = model.popularity.double().numpy(), []
    for item in rng.choice(len(counts), SAMPLED_QUERIES, p=popularity / popularity.sum()):
        partners = counts.pairs(np.array([item])).partners
        sessions.append([item, *rng.choice([item, *partners], rng.geometric(0.3) - 1)])
    return Queries.of(np.concatenate(sessions), map(len, sessions))


def _click_counts(model: RankedModel[Any], blend: State) -> Counts:
    """The blend kept each partner's share of an item's pairs. An item is taken to have a pair per click."""
    clicks = model.item_counts()
    assert clicks is not None
    item = torch.repeat_interleave(blend["first"].diff())
    near, after = blend["shares"].T * (clicks[item] + torch.from_numpy(SHRINK[[NEAR, AFTER], None]))
    values = {NEAR: near, NEAR_LATELY: near, AFTER: after}
    pairs = {channel: (item, blend["partner"], own) for channel, own in values.items()}
    counts = _counts(clicks, clicks, clicks, blend["trend"], pairs)
    counts["row_totals"][:-1, list(values)] = clicks[:, None].numpy()
    return Counts.of(counts)


def _history_counts(network: State, statistics: State) -> Counts:
    """The reranker kept cosines, each table over its mean."""
    likes, trend, _ = statistics["of_items"].T
    had, user = network["history_items"].long(), torch.repeat_interleave(network["history_start"].diff())
    histories = ((user * len(likes) + had).unique() % len(likes)).bincount(minlength=len(likes))
    root, pairs, units = histories.clamp(min=1).sqrt(), {}, np.ones(CHANNELS, np.float32)
    for name, (channel, least) in TABLES.items():
        table = _under(f"{name}.", statistics)
        item, partner = torch.repeat_interleave(table["start"].diff()), table["item"]
        values = table["weight"] * root[item] * root[partner]
        units[channel] = least / values.min() if len(values) else 1
        pairs[channel] = item, partner, values * float(units[channel])
    counts = _counts(had.bincount(minlength=len(likes)), likes.expm1(), histories, trend, pairs)
    return Counts.of(counts | {"units": units})


def _counts(
    events: Tensor, likes: Tensor, histories: Tensor, trend: Tensor, pairs: Mapping[int, Pairs]
) -> dict[str, Any]:
    """As `Counts.arrays`, from [items] columns, and the `pairs` of each channel."""
    size = round(float(events.sum()))
    counts = Counts.empty(len(events), max(1, size)).arrays()
    counts["clock"][0] = counts["row_clock"][:] = size
    # A trend is (lately + 0.5) / (likes * share + 0.5), where `share` is that of all likes that are late.
    rise = trend.double().expm1()
    share = (-0.5 * rise.sum() / (likes * rise).sum()).nan_to_num(TREND_SPAN).clamp(1e-3, 1)
    lately = (rise + 1) * (likes * share + 0.5) - 0.5
    counts["items"][:-1, [EVENTS, LIKES, HISTORIES]] = torch.stack([events, likes, histories], 1).numpy()
    counts["items"][:-1, FADING] = np.outer(lately.clamp(min=0), SPANS) / TREND_SPAN
    keys = {channel: ((item << 32) + partner).numpy() for channel, (item, partner, _) in pairs.items()}
    union = distinct(np.concatenate([*keys.values()]))
    values = np.zeros((len(union), CHANNELS), np.float32)
    for channel, (item, _, own) in pairs.items():
        values[union.searchsorted(keys[channel]), channel] = own.numpy()
        counts["row_totals"][:, channel] = np.bincount(item, own, len(events) + 1)
    counts["row_size"][:] = np.bincount(union >> 32, minlength=len(events) + 1)
    counts["row_offset"][:] = counts["row_size"].cumsum() - counts["row_size"]
    return counts | {"partners": (union & ITEM_BITS).astype(np.int32), "values": values}
