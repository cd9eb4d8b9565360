"""The built-in tasks and models by name, as import paths, so that only those in use are imported."""

TASKS = {
    "sessions": "gpan.tasks.sessions.task:SESSIONS",
    "ratings": "gpan.tasks.ratings.task:RATINGS",
    "topn": "gpan.tasks.topn.task:TOPN",
}
MAIN_MODEL = {"sessions": "gpan", "ratings": "gat", "topn": "topn/gat"}
"""By task: the qualified name of its usual model. `choose_model` knows the exception."""
OTHER_NETWORKS = {"gpan": ["sasrec"], "topn/gat": ["topn/gpan"], "topn/sasrec": ["topn/gat"]}
"""By the model that the data chose: the kinds of network that a search tries beside it."""
FALLBACK_TASK = {"ratings": "topn"}
"""By task: the one that its models turn to where a user's log lacks the columns for it."""
MODELS = {
    "sessions": {
        "pop": "gpan.models.counting.sessions:Pop",
        "recent": "gpan.models.counting.sessions:Recent",
        "itemknn": "gpan.models.counting.sessions:ItemKNN",
        "vsknn": "gpan.models.counting.sessions:VSKNN",
        "fpmc": "gpan.models.sequence.fpmc:FPMC",
        "stamp": "gpan.models.sequence.stamp:STAMP",
        "gru4rec": "gpan.models.sequence.recurrent:GRU4Rec",
        "narm": "gpan.models.sequence.recurrent:NARM",
        "gpan": "gpan.models.sequence.gpan:GPAN",
        "sasrec": "gpan.models.sequence.sasrec:SASRec",
        "srgnn": "gpan.models.sequence.srgnn:SRGNN",
        "fgnn": "gpan.models.sequence.fgnn:FGNN",
    },
    "ratings": {
        "mean": "gpan.models.rating.baselines:Mean",
        "pop": "gpan.models.rating.with_lists:RatingPop",
        "bias": "gpan.models.rating.baselines:Bias",
        "svd": "gpan.models.rating.baselines:SVD",
        "mf": "gpan.models.rating.baselines:MF",
        "gcn": "gpan.models.rating.network:GCN",
        "gat": "gpan.models.rating.with_lists:RankingGAT",
    },
    "topn": {
        "pop": "gpan.models.counting.lists:Pop",
        "personal": "gpan.models.counting.lists:PersonalPop",
        "itemknn": "gpan.models.counting.lists:ItemKNN",
        "ease": "gpan.models.counting.lists:EASE",
        "gcn": "gpan.models.graph.gcn:LightGCN",
        "gpan": "gpan.models.sequence.histories:HistoryGPAN",
        "gat": "gpan.models.graph.gat:ListGAT",
        "sasrec": "gpan.models.sequence.histories:HistorySASRec",
    },
}
"""By task, cheapest first. A line here also puts a model in the `baselines` study and the contract tests."""


def tasks_of(name: str) -> list[str]:
    """The tasks that have a built-in model of this name. Alone, the name means the first one's."""
    return [task for task, models in MODELS.items() if name in models]


def qualified(name: str, task: str) -> str:
    """The name that identifies `task`'s built-in model `name`: itself, or as in `topn/gat`."""
    return name if tasks_of(name)[0] == task else f"{task}/{name}"


CLASSES = {qualified(name, task): path for task, models in MODELS.items() for name, path in models.items()}
"""Every built-in model's import path, by its qualified name."""
