"""The base class of rating models."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.histories import Histories
from gpan.core.model import ListScorer, Model
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Scores, Shortlist
from gpan.tasks.ratings.data import RatingDataConfig, Ratings
from gpan.tasks.ratings.task import RATINGS

CHUNK_PAIRS = 1 << 16


@dataclass(frozen=True)
class Factors:
    """A fitted model as biases and vectors. Nodes are the users, then the items.

    A rating's distance from the mean, in standard deviations, is the two biases plus the vectors' product.
    """

    bias: Tensor
    """[nodes]"""
    vectors: Tensor
    """[nodes, dim], where dim may be 0"""
    cold_start: Tensor
    """[nodes]: the standardised prediction where the other side of the pair is unknown."""

    def of_pairs(self, user: Tensor, item: Tensor) -> Tensor:
        """[n], [n] nodes -> [n]"""
        product = self.vectors.index_select(0, user) * self.vectors.index_select(0, item)
        return self.bias[user] + self.bias[item] + product.sum(1)

    def of_users(self, user: Tensor, out: Tensor) -> Tensor:
        """[n] -> [n, items], written to `out`"""
        items = slice(-out.shape[1], None)
        torch.addmm(self.bias[items], self.vectors[user], self.vectors[items].T, out=out)
        return out.add_(self.bias[user, None])


class RatingModel(Model[Ratings]):
    """A rating model. A subclass supplies `factors`; the scale, the fallback and the rated items are here."""

    task = RATINGS
    calibrated = ("cut",)
    l2_in_loss = True
    scale: Tensor
    """[2]: the lowest and the highest training rating."""
    mean: Tensor
    spread: Tensor
    """The standard deviation of the training ratings."""
    cut: Tensor
    """The lowest predicted rating that counts as liked."""
    rated_start: Tensor
    rated_items: Tensor
    """User u rated `rated_items[rated_start[u]:rated_start[u + 1]]` in training."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.users, self.nodes = sizes["users"], sizes["users"] + sizes["items"]
        self.given_cut = cast(RatingDataConfig, config.data).rating("cut")
        self.register_buffer("scale", torch.zeros(2))
        for name in ("mean", "spread"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("cut", torch.zeros((), dtype=torch.float64))  # may lie between two fp32 values
        self.register_buffer("rated_start", torch.zeros(self.users + 1, dtype=torch.long))
        self.register_buffer("rated_items", torch.zeros(sizes["ratings"], dtype=torch.int32))

    def fit_statistics(self, train: Ratings) -> None:
        rating = train.rating.double()
        low, high = rating.min().item(), rating.max().item()
        self.scale.copy_(torch.tensor([low, high]))
        self.mean.copy_(rating.mean())
        self.spread.fill_(rating.std(correction=0).item() if high > low else 1.0)
        self.cut.fill_(_default_cut(train) if self.given_cut is None else self.given_cut)
        self.rated_start[1:] = train.user.bincount(minlength=self.users).cumsum(0)
        self.rated_items.copy_(train.item)

    @property
    def histories(self) -> Histories | None:
        """For a model whose scorer takes histories and not users' numbers: those of the training users."""
        return None

    def item_counts(self) -> Tensor:
        return self.rated_items.bincount(minlength=self.sizes["items"])

    def item_vectors(self) -> Tensor | None:
        vectors = self.factors().vectors[self.users :]
        return vectors if vectors.shape[1] else None

    def standardize(self, rating: Tensor) -> Tensor:
        """Ratings as standard deviations from the mean, so that one set of settings suits every scale."""
        return (rating - self.mean) / self.spread

    @abstractmethod
    def factors(self) -> Factors:
        """The biases and vectors of every node, from the current weights."""

    def unseen_means(self, seen_means: Tensor) -> Tensor:
        """[items] -> [unseen items]: their standardised mean ratings, if the model can tell them."""
        return seen_means[:0]

    @torch.no_grad()
    def predictor(self) -> Callable[[Tensor, Tensor], Tensor]:
        factors = self.factors()
        seen_means = factors.cold_start[self.users :]
        item_means = F.pad(torch.cat([seen_means, self.unseen_means(seen_means)]), (0, 1))

        def predict_chunk(user: Tensor, item: Tensor) -> Tensor:
            has_user, has_item = user != UNKNOWN, (item != UNKNOWN) & (item < self.sizes["items"])
            u, i = user.clamp(min=0), item * has_item + self.users
            one_sided = factors.cold_start[u] * has_user + item_means[item.clamp(max=len(item_means) - 1)]
            standardised = torch.where(has_user & has_item, factors.of_pairs(u, i), one_sided)
            return (self.mean + self.spread * standardised).clamp(*self.scale)

        def predict(user: Tensor, item: Tensor) -> Tensor:
            predicted = self.mean.new_empty(len(user))
            for pairs in item.argsort().split(CHUNK_PAIRS):  # what an item's pairs share is found once
                predicted[pairs] = predict_chunk(user[pairs], item[pairs])
            return predicted

        return predict

    @torch.no_grad()
    def scorer(self) -> ListScorer:
        """Predicted ratings before they are clipped to the scale, which would tie the best items."""
        factors = self.factors()
        fallback, rows = factors.cold_start[self.users :], chunk_rows(self.sizes["items"])
        everything = Shortlist.of(fallback, len(fallback))

        def score(queries: Queries) -> Iterator[Scores]:
            users = torch.where(queries.lengths > 0, F.pad(queries.values, (0, 1))[queries.start], UNKNOWN)
            buffer = fallback.new_empty(min(rows, len(users)), len(fallback))
            for user in users.split(rows):
                chunk = factors.of_users(user.clamp(min=0), buffer[: len(user)])
                chunk[(user == UNKNOWN).nonzero()[:, 0]] = fallback
                yield Scores(chunk.mul_(self.spread).add_(self.mean), everything)

        return score


def _default_cut(train: Ratings) -> Tensor:
    """The cut without validation: an expected rating halfway between a typical like and a typical dislike."""
    if train.liked.all():
        return train.rating.min()
    if not train.liked.any():
        return train.rating.max() + 1
    return (train.rating[train.liked].mean() + train.rating[~train.liked].mean()) / 2
