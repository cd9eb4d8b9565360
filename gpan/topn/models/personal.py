"""Buy it again: each user's own most bought items, then the popular ones."""

from dataclasses import dataclass
from typing import cast

from gpan.core.config import RunConfig, TrainConfig, setting
from gpan.core.histories import Histories
from gpan.core.scores import Entries, Scores, pair_keys, pairs_of
from gpan.topn.config import ListDataConfig
from gpan.topn.models.pop import Pop, PopConfig


@dataclass(frozen=True)
class PersonalConfig(PopConfig):
    fade: float = setting(300.0, above=0)


class PersonalPop(Pop):
    """A user's events on each item, where an event's weight falls by e over their next `fade` events."""

    defaults = RunConfig("personal", PersonalConfig(), TrainConfig(), ListDataConfig())

    def personalize(self, scores: Scores, histories: Histories) -> Scores:
        row, item, back, liked = histories.events()
        keys, pair = pair_keys(row, item)[liked].unique(return_inverse=True)
        weight = (back[liked] / -cast(PersonalConfig, self.config.model).fade).exp()
        row, item = pairs_of(keys)
        # No share of the likes exceeds 1, so a user's own items come first.
        return scores.with_entries(
            Entries(row, item, (1 + self.popularity[item]).index_add_(0, pair, weight))
        )
