"""Running gpan as users do."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from random import SystemRandom

import pytest

from gpan.cli import main

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
QUICK = ["--set", "model.dim=16", "--set", "train.negatives=50", "--set", "train.precision=fp32"]


class Cli:
    """The command line, in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return ended.value.code or 0, *self.capsys.readouterr()

    def text(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def refusal(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, out) == (2, ""), err
        return err


def _own_ports():
    """This test process's ports, in an order of its own, since another test run may share the machine.

    They lie above those of Ray's workers and below those that the system hands out, so that nothing takes one
    between its choice and its use.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    SystemRandom().shuffle(ports)
    return iter(ports)


PORTS = _own_ports()


def free_port():
    for port in PORTS:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return found


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def background(command, log, **options):
    """A process in a group of its own, which ends with the block."""
    with Path(log).open("ab") as out:
        command = [str(word) for word in command]
        hears_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's `&` ignores it
        process = subprocess.Popen(
            command, stdout=out, stderr=out, start_new_session=True, preexec_fn=hears_ctrl_c, **options
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def head_command(port, dashboard):
    ports = ("--ray-client-server-port", "--dashboard-agent-listen-port")
    spare = [f"{flag}={free_port()}" for flag in ports]
    return [BIN / "gpan", "head", f"--port={port}", f"--dashboard-port={dashboard}", *spare]
