"""The task `ratings`: predict how a user would rate an item. A query is a user's id."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import Value
from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError, TrainingError
from gpan.core.histories import Histories, is_list
from gpan.core.ids import as_ids, as_list
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import Metrics
from gpan.core.model import Model, RatingPredictor
from gpan.core.task import BatchIndices, EncodedQueries, Evaluation, Vocabularies
from gpan.events.cleaning.config import AUTO
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.tasks.demos import generated_ratings
from gpan.tasks.list_metrics import HeldOutEvents, best_items, evaluate_lists
from gpan.tasks.ratings.data import RatingBatch, RatingDataConfig, Ratings, collate_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.ratings.metrics import Flags, Floats, best_cut, by_activity, rating_metrics
from gpan.tasks.users import UserModel, UserTask

LIST_USERS = 20_000
"""The most users whose lists are measured."""


class FittedRatings(RatingPredictor, UserModel, Protocol):
    """What this task reads of a model. `RatingModel` explains each."""

    given_cut: float | None
    scale: Tensor
    cut: Tensor
    rated_start: Tensor
    rated_items: Tensor


class RatingTask(UserTask[Ratings, FittedRatings]):
    """Rating prediction for (user, item) pairs."""

    name = "ratings"
    objectives = {"val/rmse": -1, "val/mae": -1, "val/auc": 1, "val/f1": 1}  # noqa: RUF012
    headline = ("rmse", "mae", "precision", "recall", "f1", "auc", "recall_at_20", "ndcg_at_20")
    baselines = ("mean", "bias", "pop")
    must_beat = ("mean",)
    list_check = ("ndcg_at_20", "pop")
    margin = 0.005

    def demo(self) -> Log:
        return RatingLog.of("demo", generated_ratings())

    def prepare(self, tables: Sequence[Events], config: RatingDataConfig) -> Log:
        return RatingLog.of(tables[0].name, *tables, order=config.split, max_share=config.max_share)

    def collator(self, model: FittedRatings, train: Ratings) -> Callable[[BatchIndices], RatingBatch]:
        """It samples on the model's device, where the graph is."""
        return partial(collate_ratings, cast(Model[Ratings], model), train.to(model.cut.device))

    def ranks(self, model: FittedRatings) -> bool:
        return model.histories is not None

    def evaluate_objectives(
        self, model: FittedRatings, split: Ratings, context: DistributedContext
    ) -> Evaluation:
        """Every worker predicts all of `split`: with the factors at hand, that is cheaper than sharing it."""
        assert split.origin is not None
        place, user, _ = split.origin.cpu().numpy().T
        order, unknown = place.argsort(), split.has_unseen_item(model.sizes["items"]).double().mean().item()
        predicted, liked = _predictions(model, split)
        errors, predicted_liked = (predicted - split.rating.cpu().numpy()) ** 2, predicted >= model.cut.item()
        per_example = {"rmse": PerExampleMetric(errors[order], user[order], unknown, power=0.5)}
        if (f1_denominator := 1.0 * predicted_liked + liked).any():
            f1_numerator = 2.0 * (predicted_liked & liked)
            per_example["f1"] = PerExampleMetric(
                f1_numerator[order], user[order], unknown, counts=f1_denominator[order]
            )
        return Evaluation(_metrics(model, split, predicted, liked), per_example)

    def evaluate(self, model: FittedRatings, split: Ratings, context: DistributedContext) -> Evaluation:
        """The predicted ratings' metrics, and the lists'."""
        assert split.origin is not None
        place, user, item = split.origin.cpu().numpy().T
        order, liked = place.argsort(), split.liked.cpu().numpy()
        numbers, users = split.item.cpu().numpy(), split.user.cpu()[order]
        item = np.where(numbers == UNKNOWN, UNKNOWN - item, numbers)
        events = HeldOutEvents(user[order], item[order], liked[order], _rating_counts(model, split)[order])

        def lists_of(chosen: Tensor) -> NDArray[np.int64]:
            queries = _queries(model, users[chosen].to(model.cut.device))
            return best_items(model.scorer(), queries, partial(self.seen_items, model), context)

        ratings = self.evaluate_objectives(model, split, context)
        lists = evaluate_lists(events, lists_of, model, LIST_USERS)
        lists.metrics.pop("unknown_targets", None)
        return Evaluation(ratings.metrics | lists.metrics, ratings.per_example | lists.per_example)

    def validate(self, model: FittedRatings, split: Ratings, context: DistributedContext) -> Metrics:
        predicted, liked = _predictions(model, split)
        if model.given_cut is None and liked.any():
            model.cut.fill_(best_cut(predicted, liked, model.scale[0].item()))
        return _metrics(model, split, predicted, liked) | {"cut": model.cut.item()}

    def refit_overrides(self, metrics: Metrics) -> dict[str, Value]:
        return {"data.cut": metrics["val/cut"]} if "val/cut" in metrics else {}

    def evaluation_overrides(self, model: FittedRatings) -> dict[str, Value]:
        low, high = model.scale.tolist()
        from_data = cast(RatingDataConfig, model.config.data).scale.lower() == AUTO
        return {"data.scale": f"{low:.7g}..{high:.7g}"} if from_data and low < high else {}

    def encode_queries(
        self, model: FittedRatings, vocabularies: Vocabularies, queries: Iterable[Any], *, in_full: bool
    ) -> EncodedQueries:
        if self.ranks(model):
            encoded = super().encode_queries(model, vocabularies, queries, in_full=in_full)
            return replace(encoded, raters=cast(Histories, encoded.queries).user)
        if any(map(is_list, queries := as_list(queries, "queries"))):
            raise InputError(
                "This model takes one user for each query, and no list of items. For many users on the "
                "command line, give --input and --output."
            )
        users = vocabularies["users"].encode(as_ids(queries, "queries"))
        return EncodedQueries(_queries(model, torch.from_numpy(users)), np.zeros(0, object), users == UNKNOWN)

    def liked_from(self, model: FittedRatings) -> float:
        return cast(RatingDataConfig, model.config.data).liked_from(*model.scale.tolist())

    def item_queries(self, model: FittedRatings, items: Sequence[str]) -> list[Any]:
        """A model that takes only users gets one that it does not know."""
        return super().item_queries(model, items) if self.ranks(model) else [""] * len(items)

    def seen_items(self, model: FittedRatings, queries: Queries) -> tuple[Tensor, Tensor]:
        if isinstance(queries, Histories):
            return queries.entries()[:2]
        query, user, _ = queries.entries()
        rated = Queries(model.rated_items, model.rated_start[user], model.rated_start[user + 1])
        which, item, _ = rated.entries()
        return query[which], item


RATINGS = RatingTask()


def _predictions(model: FittedRatings, split: Ratings) -> tuple[Floats, Flags]:
    split = split.to(model.cut.device)
    predicted = model.predictor()(split.user, split.item)
    if predicted.isnan().any():
        raise TrainingError("The model predicted NaN. Train it again with a lower train.lr.")
    return predicted.double().cpu().numpy(), split.liked.cpu().numpy()


def _metrics(model: FittedRatings, split: Ratings, predicted: Floats, liked: Flags) -> Metrics:
    columns = predicted, split.rating.double().cpu().numpy(), liked, model.cut.item()
    metrics = rating_metrics(*columns)
    return metrics | {"loss": metrics["rmse"] ** 2} | by_activity(*columns, _rating_counts(model, split))


def _rating_counts(model: FittedRatings, split: Ratings) -> NDArray[np.int64]:
    """For each example, how many training ratings its user has."""
    counts = F.pad(model.rated_start.diff().cpu(), (0, 1))  # UNKNOWN reads the padding
    return counts[split.user.cpu()].numpy()


def _queries(model: FittedRatings, users: Tensor) -> Queries:
    """What the model's scorer takes for these users: their histories, or else their numbers."""
    if (stored := model.histories) is not None:
        return stored.of_users(users)
    place = torch.arange(len(users), device=users.device)
    return Queries(users, place, place + (users != UNKNOWN))
