"""Live events on Valkey, with the settings of the Kubernetes manifest."""

import secrets
from contextlib import closing

import pytest

from gpan.stream import StreamError, open_stream
from tests.commands import free_port
from tests.faults.services import valkey
from tests.streams import CONTRACT

pytestmark = pytest.mark.faults
PASSWORD = secrets.token_hex()


@pytest.mark.parametrize("check", CONTRACT)
def test_valkey_keeps_the_contract(check, tmp_path):
    with valkey(tmp_path, free_port(), PASSWORD) as server:
        check(server.url)
        with closing(open_stream(server.url.replace(PASSWORD, "misspelt"))) as stream:
            with pytest.raises(StreamError, match="password") as raised:
                stream.append(b"{}\n")
            assert "misspelt" not in str(raised.value)
