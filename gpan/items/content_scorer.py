"""Scores and explains queries with a model and an item table together."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

import gpan.core.reasons as why
import gpan.items.content_scores as at
from gpan.core.dataset import ItemFeatures, Queries
from gpan.core.model import Scorer
from gpan.core.reasons import Explainer, Reason
from gpan.core.scores import Scores
from gpan.items.content_scores import ContentChunk, ContentLayout, Standing


class ContentScorer:
    """A `Scorer` for the whole catalogue, around a model's own for the seen items."""

    def __init__(
        self, model: Scorer, features: ItemFeatures, standing: Standing, weights: Tensor, window: int | None
    ) -> None:
        """`window` is how many of a query's last items count, if not all."""
        self.model, self.features, self.standing, self.weights = model, features, standing, weights
        self.window = window
        self._layout: ContentLayout | None = None

    def __call__(self, queries: Queries) -> Iterator[Scores]:
        return (chunk.scores() for _, chunk in self.chunks(queries))

    @torch.no_grad()
    def chunks(self, queries: Queries) -> Iterator[tuple[slice, ContentChunk]]:
        """Each of the model's chunks, with its rows of `queries`."""
        done, buffer = 0, None
        for base in self.model(queries):
            self._layout = self._layout or ContentLayout(self.features, self.standing, base.shortlist)
            if buffer is None:  # no later chunk is longer
                buffer = base.dense.new_empty(len(base), len(self._layout.shortlist.items))
            rows = slice(done, done := done + len(base))
            own = queries[rows].last(self.window) if self.window else queries[rows]
            yield rows, ContentChunk(self._layout, own, base, self.weights, buffer[: len(base)])

    def explainer(self, model: Explainer) -> Explainer:
        """The `model`'s reasons, by the weight that its score has, and those that the table adds."""

        def explain(queries: Queries, row: Tensor, item: Tensor) -> Mapping[str, Reason]:
            _, chunk = next(self.chunks(queries))
            signals, weights = chunk.signals(row, item)[0], chunk.weights[row]
            parts, unscored, own = signals * weights, signals[:, at.UNSCORED] > 0, signals[:, at.OWN] > 0
            nothing, seen = torch.full_like(parts[:, 0], -torch.inf), item < int(self.standing.is_seen.sum())
            reasons = dict.fromkeys((why.REPEAT, why.POPULAR), Reason(nothing))
            if len(asked := (seen & ~unscored & (weights[:, at.MODEL] > 0)).nonzero()[:, 0]):
                for name, reason in model(queries, row[asked], item[asked]).items():
                    strength = nothing.index_copy(0, asked, reason.strength * weights[asked, at.MODEL])
                    source = None if reason.source is None else item.index_copy(0, asked, reason.source)
                    reasons[name] = Reason(strength, source)
            repeat = reasons[why.REPEAT].strength.clamp(min=0) + parts[:, at.OWN : at.OWN_MODEL].sum(1)
            popular = parts[:, at.POPULARITY] + parts[:, at.UNSCORED_POPULARITY]
            popular += reasons[why.POPULAR].strength.nan_to_num(neginf=0.0)
            return reasons | {
                why.REPEAT: Reason(repeat.where(own, nothing)),
                why.POPULAR: Reason(popular.where(seen, nothing)),
                why.NEW: Reason(nothing.where(seen | own, 0.0)),
                why.CONTENT: self._alike(chunk, queries, row, item, parts[:, at.COSINES :], own, unscored),
            }

        return explain

    def _alike(
        self,
        chunk: ContentChunk,
        queries: Queries,
        row: Tensor,
        item: Tensor,
        cosines: Tensor,
        own: Tensor,
        unscored: Tensor,
    ) -> Reason:
        """The features' part of each score, over what they give an average item."""
        values, layout = self.features.values, chunk.layout
        usual = (chunk.content_vectors() @ layout.mean_features)[row, unscored.long()]
        by_column = chunk.weights[row, at.COSINES :].unflatten(1, (4, -1)).sum(1).clamp(min=0)
        wanted = values[item.clamp(max=len(values) - 1)].float() * (by_column @ layout.blocks.T)
        strength = (cosines.sum(1) - usual).where(~own & (cosines.sum(1) > 0), -torch.inf)
        return why.alike(strength, queries.known(len(values)), row, wanted, lambda at: values[at].float())
