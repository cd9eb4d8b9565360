import pytest

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from tests.toys import MODELS


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.layer": 2}, "Did you mean 'model.layers'"),
        ({"dropout": 0.1}, "Did you mean 'model.dropout'"),
        ({"model.layers": 0}, "model.layers must be at least 1"),
        ({"model.layers": "2.5"}, "whole number"),
        ({"model.layers": True}, "whole number"),
        ({"model.dropout": 1}, "below 1"),
        ({"train.lr": "nan"}, "must be a number"),
        ({"train.lr": None}, "must be a number"),
        ({"train.schedule": "liner"}, "Did you mean 'linear'"),
        ({"model.position": "maybe"}, "true or false"),
        ({"model.heads": 5}, "multiple of model.heads"),
        ({"model": "pop"}, "for the model 'pop'"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=message):
        configure("gpan", overrides)


def test_text_becomes_the_type_of_its_key():
    config = configure(
        "GPAN", {"train.lr": "1e-3", "model.layers": " 3", "model.position": "False", "seed": "7"}
    )
    assert (config.train.lr, config.model.layers, config.model.position, config.seed) == (0.001, 3, False, 7)


@pytest.mark.parametrize("name", MODELS)
def test_a_config_survives_being_logged_as_text(name):
    for preset in (None, *MODELS[name].presets):
        config = configure(name, {"seed": 5}, preset)
        assert configure(name, {key: str(value) for key, value in config.flat().items()}) == config
