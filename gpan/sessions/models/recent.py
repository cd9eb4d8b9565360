"""A "recently viewed" list: the session's own items, newest first; then the most clicked ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from gpan.core.config import ConfigSection, RunConfig, TrainConfig
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.core.scores import Entries, Scores, pair_keys, pairs_of
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.models.pop import Pop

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
