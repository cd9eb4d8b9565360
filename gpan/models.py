"""The base classes and types for a model of your own. docs/own-models.md explains them."""

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.embedding import ItemEncoder
from gpan.core.histories import Histories
from gpan.core.model import Model, Scorer
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.events.log import Log
from gpan.ratings.collate import RatingBatch
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.data import Ratings
from gpan.ratings.model import Factors, RatingModel
from gpan.sessions.batch import SessionBatch
from gpan.sessions.collate import TrainingBatch
from gpan.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.sessions.data import Examples
from gpan.sessions.model import SessionModel
from gpan.sessions.models.gpan import GPAN
from gpan.sessions.neural import NeuralSessionModel
from gpan.topn.config import ListDataConfig
from gpan.topn.data import Interactions
from gpan.topn.model import HistoryScorer, ListModel
from gpan.topn.models.rating_gat import RankingGAT as GAT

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
