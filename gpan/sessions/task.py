"""What every session model shares: the fallback, and metrics from ranking the whole catalogue."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import RunConfig
from gpan.core.contracts import Metrics, Model, Scorer, Task
from gpan.core.dataset import Queries
from gpan.core.group import Group
from gpan.core.intervals import Outcomes
from gpan.core.scores import NO_COLUMN, Scores
from gpan.sessions.data import Examples

CUTOFF = 20
RANK_METRICS = ("mrr_at_20", "mrr_at_10", "hit_at_20", "hit_at_10", "ndcg_at_20")

SESSIONS = Task(
    name="sessions",
    goals={f"val/{name}": 1 for name in (*RANK_METRICS, "coverage_at_20")},
    headline=("hit_at_20", "mrr_at_20", "repeated_hit_at_20", "new_hit_at_20", "coverage_at_20"),
    baselines=("pop", "recent"),
    queries="items",
    exclude_seen=False,
    must_beat=("pop", "recent"),
    margin=0.02,
)


@dataclass(frozen=True)
class Ranked:
    ranks: Tensor
    """[examples]: the target's place from 1, or infinity if it is not among the best CUTOFF."""
    shown: Tensor
    """[items]: how many lists hold each item."""
    loss: Tensor
    """[2]: the cross-entropy summed over the examples that have one, and their number."""


class SessionModel(Model[Examples]):
    task = SESSIONS
    popularity: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.register_buffer("popularity", torch.zeros(sizes["items"]))

    def observe(self, train: Examples) -> None:
        clicks = train.prefixes.values
        self.popularity.copy_(clicks.bincount(minlength=len(self.popularity)) / max(1, len(clicks)))

    @abstractmethod
    def session_scorer(self) -> Scorer:
        """As `scorer`, but the catalogue's scores for a session with no known item are replaced.

        Its queries hold unknown items only if the model `repeats_unknown`.
        """

    def scorer(self) -> Scorer:
        score = self.session_scorer()

        def with_fallback(queries: Queries) -> Iterator[Scores]:
            known, done = queries.known(self.sizes["items"]), 0
            for piece in score(queries if self.repeats_unknown else known):
                if (empty := known[done : done + len(piece)].lengths == 0).any():
                    piece.dense[empty.nonzero()[:, 0]] = self.popularity[piece.shortlist.items]
                    if own := piece.extra:  # such a session's own items come first, in the model's order
                        own.value.copy_(torch.where(empty[own.row], 2 + F.softsign(own.value), own.value))
                done += len(piece)
                yield piece

        return with_fallback

    def seen(self, queries: Queries) -> tuple[Tensor, Tensor]:
        return queries.entries()[:2]

    @torch.no_grad()
    def rank(self, part: Examples, group: Group) -> Ranked:
        mine, catalogue = group.share(len(part)), self.sizes["items"]
        prefixes, targets = part.prefixes[mine], part.targets[mine]
        gives_logits, has_input = bool(list(self.parameters())), prefixes.known(catalogue).lengths > 0
        ranks = self.popularity.new_zeros(len(targets))
        shown = ranks.new_zeros(catalogue + 1, dtype=torch.long)  # the last place takes the unknown items
        loss = self.popularity.new_zeros(2, dtype=torch.float64)
        rows = slice(0, 0)
        for scores in self.scorer()(prefixes):
            rows = slice(rows.stop, rows.stop + len(scores))
            best, items = scores.best(CUTOFF)
            listed = best > -torch.inf
            hit, place = ((items == targets[rows, None]) & listed).max(1)
            ranks[rows] = torch.where(hit, place + 1, torch.inf)
            shown.index_add_(0, items.flatten().clamp(max=catalogue), listed.flatten().long())
            if gives_logits:
                column = scores.shortlist.column(targets[rows])
                own = scores.dense.sub_(best[:, :1]).gather(1, column[:, None].clamp(min=0))[:, 0]
                losses = (scores.dense.exp_().sum(1).log() - own)[has_input[rows] & (column != NO_COLUMN)]
                loss += torch.stack([losses.double().sum(), loss.new_tensor(len(losses))])
        return Ranked(group.gather(ranks, len(part)), group.sum_(shown)[:-1], group.sum_(loss))

    def examine(self, part: Examples) -> tuple[Metrics, dict[str, Outcomes]]:
        ranked = self.rank(part, Group())
        metrics, reciprocal = self._metrics(part, ranked), 1 / ranked.ranks.double().numpy()
        unknown = (part.targets >= self.sizes["items"]).double().mean().item()
        return metrics, {
            name: Outcomes(values, part.session.long().numpy(), unknown)
            for name, values in (("hit_at_20", np.ceil(reciprocal)), ("mrr_at_20", reciprocal))
        }

    def evaluate(self, part: Examples, group: Group) -> Metrics:
        return self._metrics(part, self.rank(part, group))

    def _metrics(self, part: Examples, ranked: Ranked) -> Metrics:
        metrics = rank_metrics(ranked.ranks)
        metrics["coverage_at_20"] = (ranked.shown > 0).double().mean().item()
        metrics["unknown_targets"] = (
            part.unnamable(self.sizes["items"], self.repeats_unknown).double().mean().item()
        )
        if ranked.loss[1]:
            metrics["loss"] = (ranked.loss[0] / ranked.loss[1]).item()
        for kind, chosen in (("repeated", part.repeated), ("new", ~part.repeated)):
            if chosen.any():
                apart = rank_metrics(ranked.ranks[chosen])
                metrics |= {f"{kind}_{name}": apart[name] for name in ("hit_at_20", "mrr_at_20")}
        return metrics


def rank_metrics(ranks: Tensor) -> Metrics:
    """Means over all examples; a miss counts 0."""
    ranks = ranks.double()
    gains = {"hit": torch.ones_like(ranks), "mrr": 1 / ranks, "ndcg": 1 / torch.log2(ranks + 1)}
    named = {name: name.split("_at_") for name in RANK_METRICS}
    return {name: (gains[gain] * (ranks <= int(k))).mean().item() for name, (gain, k) in named.items()}
