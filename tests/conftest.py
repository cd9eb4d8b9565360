import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.commands import Cli

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

REAL_DATA = Path(os.environ.get("GPAN_DATA_DIR") or Path(__file__).parents[2] / "shared" / "data").resolve()


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's name, which every test process must agree on: an archive holds the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="session")
def own_environment(tmp_path_factory):
    """No test touches the user's store, cluster or token."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GPAN_DATA_DIR", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        patch.delenv("MLFLOW_REGISTRY_URI", raising=False)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("GPAN_HOME", str(tmp_path_factory.mktemp("gpan-home")))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """A training sets torch's threads, and with them the speed and the rounding of the tests after it."""
    yield
    torch.set_num_threads(1)


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture
def real_data(monkeypatch):
    """The folder of public data sets, which the project does not ship."""
    if not (REAL_DATA / "diginetica").is_dir():
        pytest.skip("set GPAN_DATA_DIR to a folder with the public data sets")
    monkeypatch.setenv("GPAN_DATA_DIR", str(REAL_DATA))
    return REAL_DATA
