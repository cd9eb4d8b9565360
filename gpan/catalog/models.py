"""Every model by name. Adding one takes its file and an entry here."""

from collections.abc import Mapping
from typing import Any

from gpan.core.config import RunConfig
from gpan.core.contracts import Model
from gpan.core.errors import unknown
from gpan.core.migrations import FORMAT, defaults_of_format
from gpan.ratings.models.bias import Bias
from gpan.ratings.models.gat import GAT
from gpan.ratings.models.gcn import GCN
from gpan.ratings.models.mean import Mean
from gpan.ratings.models.mf import MF
from gpan.ratings.models.svd import SVD
from gpan.sessions.models.fgnn import FGNN
from gpan.sessions.models.fpmc import FPMC
from gpan.sessions.models.gpan import GPAN
from gpan.sessions.models.gru4rec import GRU4Rec
from gpan.sessions.models.itemknn import ItemKNN
from gpan.sessions.models.narm import NARM
from gpan.sessions.models.pop import Pop
from gpan.sessions.models.recent import Recent
from gpan.sessions.models.srgnn import SRGNN
from gpan.sessions.models.stamp import STAMP
from gpan.sessions.models.vsknn import VSKNN

_KINDS: tuple[type[Model[Any]], ...] = (
    *(GPAN, Pop, Recent, ItemKNN, VSKNN, FPMC, GRU4Rec, NARM, STAMP, SRGNN, FGNN),
    *(GAT, GCN, MF, SVD, Bias, Mean),
)
MODELS = {kind.defaults.name: kind for kind in _KINDS}

DEFAULT_PRESET = "default"
"""Changes nothing. In a retraining it takes the place of the champion's preset."""

MAIN_MODEL = {"sessions": "gpan", "ratings": "gat"}
"""By task: the model whose data settings apply where no model is named."""


def model_kind(name: str) -> type[Model[Any]]:
    if name.lower() not in MODELS:
        raise unknown("model", name, MODELS)
    return MODELS[name.lower()]


def configure(
    name: str, overrides: Mapping[str, object] | None = None, preset: str | None = None, format: int = FORMAT
) -> RunConfig:
    """The model's defaults as of `format`, then the preset, then `overrides`."""
    kind = model_kind(name)
    presets = {DEFAULT_PRESET: {}, **kind.presets}
    if preset and preset not in presets:
        raise unknown(f"{name} preset", preset, presets)
    defaults = defaults_of_format(kind.defaults, format)
    return defaults.override({**presets[preset or DEFAULT_PRESET], **(overrides or {})})
