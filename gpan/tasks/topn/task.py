"""The task `topn`: a list for each user. A query is a user's id, or the items of a user who is new."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import Value
from gpan.core.dataset import UNKNOWN, Tensors
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError
from gpan.core.histories import Histories
from gpan.core.metrics import LIST_METRICS, PAGES
from gpan.core.scores import pair_keys
from gpan.core.sorting import stable_order
from gpan.core.task import BatchIndices, Evaluation, Vocabularies
from gpan.events.cleaning.config import AUTO, DROP, KEEP
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.events.splits import RANDOM
from gpan.tasks.demos import generated_purchases
from gpan.tasks.list_metrics import MAX_USERS, HeldOutEvents, best_items, evaluate_lists
from gpan.tasks.topn.data import Interactions, ListDataConfig
from gpan.tasks.topn.log import LIKED, InteractionLog
from gpan.tasks.users import UserModel, UserTask

VALIDATION_USERS, PAGE_USERS = 10_000, 2000
PAGE_METRICS = ("recall_at_10", "ndcg_at_10", "coverage_at_20")


class FittedLists(UserModel, Protocol):
    """What this task reads of a model. `ListModel` explains each."""

    @property
    def histories(self) -> Histories: ...

    def train_indices(self, train: Interactions) -> Tensor: ...

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor: ...

    def collator(self, train: Interactions) -> Callable[[BatchIndices], Tensors]: ...


class TopNTask(UserTask[Interactions, FittedLists]):
    """Top-N recommendation from implicit or explicit feedback."""

    name = "topn"
    objectives = {f"val/{name}": 1 for name in LIST_METRICS}  # noqa: RUF012
    headline = ("recall_at_20", "ndcg_at_20", "recall_at_10", "ndcg_at_10", "hit_at_20", "coverage_at_20")
    baselines = must_beat = ("pop", "personal")
    margin = 0.02

    def demo(self) -> Log:
        log = InteractionLog.of("demo", [generated_purchases()], ListDataConfig(repeats=DROP))
        return replace(log, tests_after_validation=False)

    def prepare(self, tables: Sequence[Events], config: ListDataConfig) -> Log:
        return InteractionLog.of(tables[0].name, tables, config)

    def convert(self, log: Log, config: ListDataConfig) -> Log:
        """A rating benchmark. Unless `data.split` is set, its parts are those of the task `ratings`."""
        own_split = config.split == AUTO
        config = replace(config, split=RANDOM if own_split else config.split, max_share=1.0)
        converted = InteractionLog.of(log.name, [log.rows[stable_order(log.rows.timestamps)]], config)
        return replace(converted, tests_after_validation=not own_split)

    def train_indices(self, model: FittedLists, train: Interactions) -> Tensor:
        if not len(indices := model.train_indices(train)):
            raise InputError("No user has a second event to learn from. Check the user column (--columns).")
        return indices

    def update_indices(self, model: FittedLists, train: Interactions, proposed: Tensor) -> Tensor:
        return model.update_indices(train, proposed)

    def collator(self, model: FittedLists, train: Interactions) -> Callable[[BatchIndices], Tensors]:
        return model.collator(train)

    def evaluate(self, model: FittedLists, split: Interactions, context: DistributedContext) -> Evaluation:
        found = self._evaluate(model, split, context, MAX_USERS)
        for page in () if model.exclude_seen else PAGES:
            own = self._evaluate(model, split, context, PAGE_USERS, page).metrics
            found.metrics.update({f"{page}_{name}": own[name] for name in PAGE_METRICS if own})
        return found

    def evaluate_objectives(
        self, model: FittedLists, split: Interactions, context: DistributedContext
    ) -> Evaluation:
        return self._evaluate(model, split, context, VALIDATION_USERS)

    def evaluation_overrides(self, model: FittedLists) -> dict[str, Value]:
        return {"data.repeats": KEEP if model.sizes["repeats"] else DROP}

    def liked_from(self, model: FittedLists) -> float | None:
        if LIKED in model.sizes:
            return model.sizes[LIKED] / 1000
        # Format 3 did not record it. Five stars are the likeliest scale.
        config = cast(ListDataConfig, model.config.data)
        return None if model.histories.liked.all() else config.liked_from(1, 5)

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> str | list[str]:
        """One id is a user's, unless the model knows it only as an item's."""
        user, item = (vocabularies[side].encode(words[:1])[0] != UNKNOWN for side in ("users", "items"))
        return list(words) if item and not user else super().parse_query(vocabularies, words)

    def _evaluate(
        self, model: FittedLists, split: Interactions, context: DistributedContext, users: int, page: str = ""
    ) -> Evaluation:
        """On at most so many `users`. A `page` is one of PAGES, which has only its own kind of target."""
        stored = model.histories
        split = split.to(stored.start.device)
        earlier = stored.of_users(split.user) if split.earlier is None else split.earlier
        assert split.unit is not None

        def lists_of(events: Tensor) -> NDArray[np.int64]:
            seen = partial(self.seen_items, model) if model.exclude_seen or page else None
            queries = earlier[events.to(split.user.device)].known(model.catalogue_size)
            return best_items(model.scorer(), queries, seen, context, only_seen=page == "again")

        liked = split.liked & (_is_repeat(split, earlier) == (page == "again")) if page else split.liked
        columns = split.unit, split.item, liked, earlier.lengths, split.weight
        events = HeldOutEvents(*(column.cpu().numpy() for column in columns if column is not None))
        return evaluate_lists(events, lists_of, model, users)


def _is_repeat(split: Interactions, earlier: Histories) -> Tensor:
    """For each event, whether its item is in its user's history, which `earlier` has beside it."""
    assert split.unit is not None
    _, first, user = np.unique(split.unit.cpu().numpy(), return_index=True, return_inverse=True)
    row, item, _ = earlier[torch.from_numpy(first).to(split.item.device)].entries()
    return torch.isin(pair_keys(torch.from_numpy(user).to(row.device), split.item), pair_keys(row, item))


TOPN = TopNTask()
