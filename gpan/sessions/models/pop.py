"""The most clicked items, whatever the session."""

from collections.abc import Iterator

from gpan.core.config import ConfigSection, RunConfig, TrainConfig
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Scores, Shortlist
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.model import SessionModel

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
