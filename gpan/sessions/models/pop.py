"""The most clicked items, whatever the session."""

from collections.abc import Iterator

from torch import Tensor

from gpan.core.config import RunConfig, Section, TrainConfig
from gpan.core.contracts import Scorer
from gpan.core.dataset import Queries
from gpan.core.ranking import piece_rows
from gpan.sessions.data import SessionDataConfig
from gpan.sessions.task import SessionModel


class Pop(SessionModel):
    defaults = RunConfig("pop", Section(), TrainConfig(), SessionDataConfig())

    def session_scorer(self) -> Scorer:
        def score(queries: Queries) -> Iterator[Tensor]:
            rows = piece_rows(len(self.popularity))
            buffer = self.popularity.new_empty(min(rows, len(queries)), len(self.popularity))
            for start in range(0, len(queries), rows):
                yield buffer[: len(queries) - start].copy_(self.popularity)

        return score
