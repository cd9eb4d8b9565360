"""The baselines for lists: the most liked items, and each user's own most bought."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.core.model import Scorer
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Entries, Scores, Shortlist, pair_keys, pairs_of
from gpan.models.lists import HistoryScorer, ListModel
from gpan.tasks.topn.config import ListDataConfig
from gpan.tasks.topn.data import TREND_SPAN

SHORTLIST = 1024
"""Items scored densely. It changes no list, since the rest of the catalogue follows by popularity too."""


@dataclass(frozen=True)
class PopConfig(ConfigSection):
    span: float = setting(TREND_SPAN, at_least=0)


class Pop(ListModel):
    """The popularity baseline. Where the log is split by time, it is what is popular lately."""

    defaults = RunConfig("pop", PopConfig(), TrainConfig(), ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.trend_span = cast(PopConfig, config.model).span

    def history_scorer(self) -> HistoryScorer:
        return lambda chunk: self.popularity.repeat(len(chunk), 1)

    def scorer(self) -> Scorer:
        """As `history_scorer`, at a cost that does not grow with the catalogue."""
        shortlist = Shortlist.of(self.popularity, SHORTLIST)
        popularity, rows = self.popularity[shortlist.items], chunk_rows(4 * SHORTLIST)

        def score(queries: Queries) -> Iterator[Scores]:
            assert isinstance(queries, Histories)
            for first in range(0, len(queries), rows):
                chunk = queries[first : first + rows]
                yield self.personalize(Scores(popularity.repeat(len(chunk), 1), shortlist), chunk)

        return score

    def personalize(self, scores: Scores, histories: Histories) -> Scores:
        """Lets a subclass put some items above the popular ones."""
        return scores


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
