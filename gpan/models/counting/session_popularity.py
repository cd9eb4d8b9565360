"""The baselines for sessions: the most clicked items, and the session's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from gpan.core.config import ConfigSection, RunConfig, TrainConfig
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Entries, Scores, Shortlist, pair_keys, pairs_of
from gpan.models.sessions import SessionModel
from gpan.tasks.sessions.config import SessionDataConfig

SHORTLIST = 256
"""Items scored densely. It changes no list, since the rest of the catalogue follows by popularity too."""


class Pop(SessionModel):
    """The popularity baseline."""

    defaults = RunConfig("pop", ConfigSection(), TrainConfig(), SessionDataConfig())

    def session_scorer(self) -> Scorer:
        shortlist = Shortlist.of(self.popularity, SHORTLIST)
        popularity, rows = self.popularity[shortlist.items], chunk_rows(8 * SHORTLIST)

        def score(queries: Queries) -> Iterator[Scores]:
            for start in range(0, len(queries), rows):
                yield Scores(popularity.repeat(min(rows, len(queries) - start), 1), shortlist)

        return score


WINDOW = 200


@dataclass(frozen=True)
class RecentConfig(ConfigSection):
    repeat_unknown: bool = True


class Recent(Pop):
    """The recently-viewed baseline."""

    defaults = RunConfig("recent", RecentConfig(), TrainConfig(), SessionDataConfig())
    window = WINDOW

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.repeats_unknown = cast(RecentConfig, config.model).repeat_unknown

    def session_scorer(self) -> Scorer:
        popular = super().session_scorer()

        def score(queries: Queries) -> Iterator[Scores]:
            done = 0
            for chunk in popular(queries):
                query, item, back = queries[done : done + len(chunk)].last(WINDOW).entries()
                pairs, pair = pair_keys(query, item).unique(return_inverse=True)
                latest = back.new_full(pairs.shape, WINDOW).scatter_reduce_(0, pair, back, "amin")
                above_any_share = 1 + 1 / (1 + latest)
                done += len(chunk)
                yield chunk.with_entries(Entries(*pairs_of(pairs), above_any_share))

        return score
