"""What `gpan.models` offers for a model of your own."""

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.core.model import Model, Scorer
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.events.log import Log
from gpan.models.lists import HistoryScorer, ListModel
from gpan.models.rating.base import Factors, RatingModel
from gpan.models.rating.with_lists import RankingGAT as GAT
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.gpan import GPAN
from gpan.models.sessions import SessionModel
from gpan.tasks.ratings.data import RatingBatch, RatingDataConfig, Ratings
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.collate import TrainingBatch
from gpan.tasks.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.tasks.sessions.data import Examples
from gpan.tasks.topn.data import Interactions, ListDataConfig
from gpan.training.layers import ItemEncoder

__all__ = [
    "GAT",
    "GPAN",
    "ConfigSection",
    "Entries",
    "Examples",
    "Factors",
    "Histories",
    "HistoryScorer",
    "Interactions",
    "ItemEncoder",
    "ListDataConfig",
    "ListModel",
    "Log",
    "Model",
    "NeuralConfig",
    "NeuralSessionModel",
    "Queries",
    "RatingBatch",
    "RatingDataConfig",
    "RatingModel",
    "Ratings",
    "RunConfig",
    "Scorer",
    "Scores",
    "SessionBatch",
    "SessionDataConfig",
    "SessionModel",
    "Shortlist",
    "SoftmaxTrainConfig",
    "TrainConfig",
    "TrainingBatch",
    "setting",
]
