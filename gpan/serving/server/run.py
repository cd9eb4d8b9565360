"""Runs the application on uvicorn, in this process or in several workers."""

import gc
import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors.multiprocess import SIGNALS, Multiprocess

from gpan.catalog.plugins import TRUSTED
from gpan.core.environment import environment
from gpan.core.errors import InputError
from gpan.core.files import make_writable
from gpan.serving.server.ab_test import running_test
from gpan.serving.server.app import create_app
from gpan.serving.server.connections import TimedProtocol, raise_file_limit
from gpan.serving.server.metrics import SHARED_FOLDER_VARIABLE
from gpan.serving.server.settings import TOKEN_VARIABLE, ServerSettings, token
from gpan.serving.server.state import log, repeating, running_state
from gpan.stream import is_redis, remember

MAX_WORKERS = 64
GRACEFUL_SECONDS = 20
"""How long the requests in flight may take after SIGTERM."""
_UVICORN: dict[str, Any] = {
    "log_config": None,  # its warnings reach standard error, and the host program's logging stays as it is
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "ws": "none",
    "lifespan": "on",
    "http": TimedProtocol,
    "timeout_keep_alive": 75,  # longer than a load balancer's usual 60, so that it closes first
    "timeout_graceful_shutdown": GRACEFUL_SECONDS,
    "timeout_worker_healthcheck": 60,  # a new worker answers only once it has imported torch
}


def serve(settings: ServerSettings, host: str, port: int, workers: int) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight."""
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers must be from 1 to {MAX_WORKERS}, not {workers}.")
    if workers > 1 and threading.current_thread() is not threading.main_thread():
        raise InputError("Several workers can only be started from the main thread.")
    if settings.challenger and not 0 < settings.share < 1:
        raise InputError(f"--share must be above 0 and below 1, such as 0.1, not {settings.share}.")
    stream = settings.stream()
    with _bind(host, port) as listener, ExitStack() as stack:
        if settings.events and not is_redis(settings.events):
            make_writable(Path(stream.address), "events")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # a batch is too small to share: more cores are used by more workers
        options: dict[str, Any] = _UVICORN | {"limit_concurrency": raise_file_limit()}
        if workers > 1:
            shared = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpan-server-"))
            settings = replace(settings, shared=Path(shared))
        with running_state(settings) as state, running_test(state, settings) as test:
            if settings.events:
                remember(settings.name, stream)
            log(f"Events go to {stream.name}")
            address = f"[{host}]" if ":" in host else host
            log(
                f"Serving version {state.current.version} of {settings.ref} on "
                f"http://{address}:{listener.getsockname()[1]}, described at /docs."
            )
            if workers == 1:
                uvicorn.Server(uvicorn.Config(create_app(state, test), **options)).run([listener])
                return
            states = [state, test.challenger] if test else [state]
            model_name = ",".join(own.current.recommender.model.config.name for own in states)
        del state, test, states  # they have shown that the workers can start, and they load their own
        gc.collect()
        config = uvicorn.Config(partial(_worker_app, settings), factory=True, workers=workers, **options)
        _supervise(config, listener, shared, model_name)


def _bind(host: str, port: int) -> socket.socket:
    """A socket that is bound, so that a bad address is refused at once, and that does not listen yet."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    if not token().isascii():
        raise InputError(f"{TOKEN_VARIABLE} must be ASCII, since clients send it in a header.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (token() or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"Other machines can reach {host}, so it needs a token. Set {TOKEN_VARIABLE} to a long "
                "random text, which clients send as `Authorization: Bearer TOKEN`."
            )
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port."
        ) from None
    return listener


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        """While this process holds a worker's end of the pipe, a ping does not notice that worker's death."""
        for process in self.processes:
            process.child_conn.close()
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        """While this process holds the socket, the port takes connections that no worker would answer."""
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _supervise(config: uvicorn.Config, listener: socket.socket, counts: str, model_name: str) -> None:
    """Run worker processes on one socket. uvicorn replaces any that dies."""
    with ExitStack() as stack:
        trusted = f"{os.environ.get(TRUSTED, '')},{model_name}"  # this process has run its class already
        stack.enter_context(environment({SHARED_FOLDER_VARIABLE: counts, TRUSTED: trusted}))
        for number in SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        _Supervisor(config, [listener]).run()


def _worker_app(settings: ServerSettings) -> FastAPI:
    """A worker process's application. Its threads last as long as the process."""

    def stop_if_orphaned() -> None:
        if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
            os.kill(os.getpid(), signal.SIGTERM)

    torch.set_num_threads(1)
    stack = ExitStack()
    stack.enter_context(repeating(stop_if_orphaned, 1))
    try:
        state = stack.enter_context(running_state(settings))
        app = create_app(state, stack.enter_context(running_test(state, settings)), shared_metrics=True)
    except InputError as error:
        log(f"A worker cannot start: {error}")
        sys.exit(1)
    app.state.threads = stack
    return app
