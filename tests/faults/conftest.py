import secrets
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def folder():
    """Everything that this module's processes write. Its path is short, as Ray's sockets need."""
    with tempfile.TemporaryDirectory(prefix="gf") as name, pytest.MonkeyPatch.context() as patch:
        for variable in ("HOME", "GPAN_HOME", "TMPDIR"):
            Path(name, variable).mkdir()
            patch.setenv(variable, str(Path(name, variable)))
        patch.setenv("RAY_TMPDIR", name)
        patch.setenv("SPT_NOENV", "1")  # else a process's title may overwrite the variable that finds it
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield Path(name)
