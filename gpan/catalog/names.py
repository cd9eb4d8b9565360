"""The built-in tasks and models by name, as import paths, so that only those in use are imported."""

TASKS = {
    "sessions": "gpan.sessions.task:SESSIONS",
    "ratings": "gpan.ratings.task:RATINGS",
    "topn": "gpan.topn.task:TOPN",
}
MAIN_MODEL = {"sessions": "gpan", "ratings": "gat", "topn": "topn/gat"}
"""By task: the qualified name of its usual model. `choose_model` knows the exception."""
NETWORKS = {"sessions": ("gpan", "sasrec"), "topn": ("topn/sasrec", "topn/gat")}
"""By task: the kinds of network that a search tries where no model is named."""
FALLBACK_TASK = {"ratings": "topn"}
"""By task: the one that its models turn to where a user's log lacks the columns for it."""
MODELS = {
    "sessions": {
        "pop": "gpan.sessions.models.pop:Pop",
        "recent": "gpan.sessions.models.recent:Recent",
        "itemknn": "gpan.sessions.models.itemknn:ItemKNN",
        "vsknn": "gpan.sessions.models.vsknn:VSKNN",
        "fpmc": "gpan.sessions.models.fpmc:FPMC",
        "stamp": "gpan.sessions.models.stamp:STAMP",
        "gru4rec": "gpan.sessions.models.gru4rec:GRU4Rec",
        "narm": "gpan.sessions.models.narm:NARM",
        "gpan": "gpan.sessions.models.gpan:GPAN",
        "sasrec": "gpan.sessions.models.sasrec:SASRec",
        "srgnn": "gpan.sessions.models.srgnn:SRGNN",
        "fgnn": "gpan.sessions.models.fgnn:FGNN",
    },
    "ratings": {
        "mean": "gpan.ratings.models.mean:Mean",
        "pop": "gpan.topn.models.rating_pop:RatingPop",
        "bias": "gpan.ratings.models.bias:Bias",
        "svd": "gpan.ratings.models.svd:SVD",
        "mf": "gpan.ratings.models.mf:MF",
        "gcn": "gpan.ratings.models.gcn:GCN",
        "gat": "gpan.topn.models.rating_gat:RankingGAT",
    },
    "topn": {
        "pop": "gpan.topn.models.pop:Pop",
        "personal": "gpan.topn.models.personal:PersonalPop",
        "itemknn": "gpan.topn.models.itemknn:ItemKNN",
        "ease": "gpan.topn.models.ease:EASE",
        "gcn": "gpan.topn.models.gcn:LightGCN",
        "gpan": "gpan.topn.models.gpan:HistoryGPAN",
        "gat": "gpan.topn.models.gat:ListGAT",
        "sasrec": "gpan.topn.models.sasrec:HistorySASRec",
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
