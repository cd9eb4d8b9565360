"""The built-in tasks and models by name, as import paths, so that only those in use are imported."""

TASKS = {
    "sessions": "gpan.sessions.task:SESSIONS",
    "ratings": "gpan.ratings.task:RATINGS",
}
MAIN_MODEL = {"sessions": "gpan", "ratings": "gat"}
"""By task: the model that is used where none is named."""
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
        "srgnn": "gpan.sessions.models.srgnn:SRGNN",
        "fgnn": "gpan.sessions.models.fgnn:FGNN",
    },
    "ratings": {
        "mean": "gpan.ratings.models.mean:Mean",
        "bias": "gpan.ratings.models.bias:Bias",
        "svd": "gpan.ratings.models.svd:SVD",
        "mf": "gpan.ratings.models.mf:MF",
        "gcn": "gpan.ratings.models.gcn:GCN",
        "gat": "gpan.ratings.models.gat:GAT",
    },
}
"""By task, cheapest first. A line here also puts a model in the `baselines` study and the contract tests."""
