"""The task `ratings`: predict how a user would rate an item. A query is a user's id."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional as F

from gpan.cleaning.config import AUTO
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError, TrainingError
from gpan.core.event_table import CleaningSummary, EventTable
from gpan.core.ids import as_ids
from gpan.core.intervals import PerExampleMetric
from gpan.core.log import Log
from gpan.core.metrics import Metrics
from gpan.core.model import Model, RatingPredictor
from gpan.core.task import BatchIndices, EncodedQueries, Evaluation, TableQueries, Task, Vocabularies
from gpan.ratings.collate import RatingBatch, collate_ratings
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.demo import generated
from gpan.ratings.log import RatingLog
from gpan.ratings.metrics import Flags, Floats, best_cut, by_activity, rating_metrics
from gpan.ratings.prepare import RATING_RULES, prepare
from gpan.ratings.rows import Ratings


class FittedRatings(RatingPredictor, Protocol):
    """What this task reads of a model. `RatingModel` explains each."""

    config: RunConfig
    sizes: dict[str, int]
    given_cut: float | None
    scale: Tensor
    cut: Tensor
    rated_start: Tensor
    rated_items: Tensor


class RatingTask(Task[Ratings, FittedRatings]):
    """Rating prediction for (user, item) pairs."""

    name = "ratings"
    objectives = {"val/rmse": -1, "val/mae": -1, "val/auc": 1, "val/f1": 1}  # noqa: RUF012
    headline = ("rmse", "mae", "precision", "recall", "f1", "auc")
    baselines = ("mean", "bias")
    must_beat = ("mean",)
    margin = 0.005
    exclude_seen = True
    cleaning_rules = RATING_RULES
    query_columns = "users"

    def demo(self) -> Log:
        return RatingLog.of("demo", generated())

    def prepare(
        self, tables: Sequence[EventTable], config: RatingDataConfig, summary: CleaningSummary
    ) -> Log:
        return prepare(tables, config, summary)

    def collator(self, model: FittedRatings, train: Ratings) -> Callable[[BatchIndices], RatingBatch]:
        """It samples on the model's device, where the graph is."""
        return partial(collate_ratings, cast(Model[Ratings], model), train.to(model.cut.device))

    def evaluate(self, model: FittedRatings, split: Ratings, context: DistributedContext) -> Evaluation:
        """Every worker scores all of `split`: once the factors exist, that is cheaper than exchanging it."""
        assert split.origin is not None
        place, user = split.origin.cpu().numpy().T
        order, unknown = place.argsort(), (split.item == UNKNOWN).double().mean().item()
        predicted, liked = _predictions(model, split)
        errors, predicted_liked = (predicted - split.rating.cpu().numpy()) ** 2, predicted >= model.cut.item()
        per_example = {"rmse": PerExampleMetric(errors[order], user[order], unknown, power=0.5)}
        if (f1_denominator := 1.0 * predicted_liked + liked).any():
            f1_numerator = 2.0 * (predicted_liked & liked)
            per_example["f1"] = PerExampleMetric(
                f1_numerator[order], user[order], unknown, counts=f1_denominator[order]
            )
        return Evaluation(_metrics(model, split, predicted, liked), per_example)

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
        users = vocabularies["users"].encode(as_ids(queries, "queries"))
        known = users != UNKNOWN
        return EncodedQueries(Queries.of(users[known], known), np.zeros(0, object), ~known)

    def seen_items(self, model: FittedRatings, queries: Queries) -> tuple[Tensor, Tensor]:
        query, user, _ = queries.entries()
        rated = Queries(model.rated_items, model.rated_start[user], model.rated_start[user + 1])
        which, item, _ = rated.entries()
        return query[which], item

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> str:
        if len(words) > 1:
            raise InputError(
                f"This model takes one user, not {len(words)}. For many, give --input and --output."
            )
        return words[0]

    def queries_in(self, table: EventTable, config: RatingDataConfig) -> TableQueries:
        users = pd.Index(table.owner_texts(pd.unique(table.owners)), dtype="str", name="user")
        return TableQueries(users, lambda rows: users[rows].tolist())

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        return list(vocabularies["users"].ids[:count])


RATINGS = RatingTask()


def _predictions(model: FittedRatings, split: Ratings) -> tuple[Floats, Flags]:
    split = split.to(model.cut.device)
    predicted = model.predictor()(split.user, split.item)
    if predicted.isnan().any():
        raise TrainingError("The model predicted NaN. Train it again with a lower train.lr.")
    return predicted.double().cpu().numpy(), split.liked.cpu().numpy()


def _metrics(model: FittedRatings, split: Ratings, predicted: Floats, liked: Flags) -> Metrics:
    columns = predicted, split.rating.double().cpu().numpy(), liked, model.cut.item()
    counts = F.pad(model.rated_start.diff().cpu(), (0, 1))[split.user.cpu()]  # UNKNOWN reads the padding
    metrics = rating_metrics(*columns)
    return metrics | {"loss": metrics["rmse"] ** 2} | by_activity(*columns, counts.numpy())
