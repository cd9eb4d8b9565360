"""The saved model and its answers, in the user's ids."""

from gpan.recommender.recommender import Recommender

__all__ = ["Recommender"]
