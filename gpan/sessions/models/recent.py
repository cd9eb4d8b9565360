"""The session's own items, newest first; then the most clicked ones."""

from collections.abc import Iterator

from torch import Tensor

from gpan.core.config import RunConfig, Section, TrainConfig
from gpan.core.contracts import Scorer
from gpan.core.dataset import Queries
from gpan.sessions.data import SessionDataConfig
from gpan.sessions.models.pop import Pop

WINDOW = 200


class Recent(Pop):
    defaults = RunConfig("recent", Section(), TrainConfig(), SessionDataConfig())
    window = WINDOW

    def session_scorer(self) -> Scorer:
        popular = super().session_scorer()

        def score(queries: Queries) -> Iterator[Tensor]:
            done = 0
            for piece in popular(queries):
                query, item, back = queries[done : done + len(piece)].last(WINDOW).entries()
                above_any_share = 1 + 1 / (1 + back)
                piece.view(-1).scatter_reduce_(0, query * piece.shape[1] + item, above_any_share, "amax")
                done += len(piece)
                yield piece

        return score
