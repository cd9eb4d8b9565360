"""The ASGI application: its routes, who may call them, and the status that each failure gets."""

import asyncio
import hmac
import ipaddress
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from gpan.core.errors import InputError, describe_error
from gpan.core.version import __version__
from gpan.serving.server import schemas, scoring
from gpan.serving.server.ab_test import AbTest
from gpan.serving.server.events import StreamWriter
from gpan.serving.server.metrics import ServerMetrics
from gpan.serving.server.scoring import Batcher, OverloadedError
from gpan.serving.server.settings import BODY_SECONDS, MAX_BODY_BYTES, TOKEN_VARIABLE, token
from gpan.serving.server.state import ServerState, log
from gpan.stream import StreamError

ROUTES: dict[str, tuple[type[schemas.RequestBody], scoring.ScoreBatch, str]] = {
    "/recommend": (schemas.RecommendRequest, scoring.recommend, "The best items for each query"),
    "/similar": (schemas.SimilarRequest, scoring.similar, "The items most like each item"),
    "/together": (schemas.TogetherRequest, scoring.together, "The items that best complete each cart"),
    "/predict": (schemas.PredictRequest, scoring.predict, "A rating for each pair"),
}
REFUSALS = {
    400: "The request is malformed, or over a limit.",
    401: "The token is missing or wrong.",
    413: f"The body is over {MAX_BODY_BYTES:,} bytes.",
    503: "The server is overloaded.",
}
LIST_WRITE_SECONDS = 0.1
"""How long an answer waits for its lists to be in the stream, where they must come before their events."""

Handler = Callable[[Any], Awaitable[scoring.Answer]]


def create_app(state: ServerState, test: AbTest | None = None, *, shared_metrics: bool = False) -> FastAPI:
    """The application of one process. With `shared_metrics`, /metrics sums the counts of all workers."""
    secret, metrics = token(), ServerMetrics(state, test, shared=shared_metrics)
    batcher = Batcher(lambda: state.current)
    writer = StreamWriter(state.open_stream(), state)
    security: dict[str, Any] = {"security": [{"token": []}]} if secret else {}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()
        await writer.close()

    # The page's scripts come from this server: a CDN would see every visit, and could read the token.
    app = FastAPIOffline(
        title="gpan",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )

    async def scored(score: scoring.ScoreBatch, request: schemas.RequestBody) -> scoring.Answer:
        answer = await batcher.submit(
            test.recommend if test and score is scoring.recommend else score, request
        )
        if answer.shown:
            with suppress(OverloadedError):
                written = writer.write(answer.shown)
                if "events" not in state.problems:
                    await asyncio.wait([written], timeout=LIST_WRITE_SECONDS)
        return answer

    def add_route(path: str, body: type[schemas.RequestBody], handle: Handler, summary: str) -> None:
        writes = test is not None or body is schemas.EventsRequest

        # The route reads its own body, so that a refused request is never parsed.
        async def route(request: Request) -> Response:
            started = time.perf_counter()
            try:
                _check_access(request, secret, writes=writes)
                result = await _answer(request, batcher, body, handle)
            except HTTPException as error:
                metrics.count_refusal(path, error.status_code)
                raise
            metrics.count_answer(path, result, time.perf_counter() - started)
            return Response(to_json(result.body, inf_nan_mode="null"), media_type="application/json")

        content = {"application/json": {"schema": _inlined(body.model_json_schema())}}
        app.post(
            path,
            summary=summary,
            operation_id=path[1:],
            response_model=body.answer,
            responses={
                code: {"model": schemas.Refusal, "description": text} for code, text in REFUSALS.items()
            },
            openapi_extra={"requestBody": {"required": True, "content": content}, **security},
        )(route)

    for path, (body, score, summary) in ROUTES.items():
        add_route(path, body, partial(scored, score), summary)
    add_route("/events", schemas.EventsRequest, writer.accept, "Store what visitors did")

    @app.get("/ab-test", summary="The challenger against the champion", openapi_extra=security)
    async def ab_test(request: Request) -> schemas.Comparison:
        _check_access(request, secret)
        if not test:
            raise HTTPException(404, "No A/B test is running. Start the server with --challenger.")
        try:
            return await asyncio.to_thread(test.comparison)
        except StreamError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None

    @app.get("/health", response_model_exclude_none=True, openapi_extra=security)
    async def health(request: Request) -> schemas.Health:
        """Always 200: a degraded server still answers, so a probe should neither restart nor avoid it."""
        problems = state.problems
        report = schemas.Health(status="degraded" if problems else "ok")
        with suppress(HTTPException):
            _check_access(request, secret)
            report.version, report.stock, report.problems = state.current.version, state.stock_sizes, problems
        return report

    @app.get("/metrics", summary="Prometheus metrics", response_class=Response, openapi_extra=security)
    async def scrape(request: Request) -> Response:
        _check_access(request, secret)
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    if secret:
        app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


async def _answer(
    request: Request, batcher: Batcher, schema: type[schemas.RequestBody], handle: Handler
) -> scoring.Answer:
    """Read, check and score a request. Every failure is raised as an HTTPException."""
    body = await _read_body(request)
    try:
        batcher.check_capacity()
        try:
            checked = schema.model_validate_json(body)
        except ValidationError as error:
            raise InputError(schemas.describe_invalid(error, schema)) from None
        return await handle(checked)
    except StreamError as error:
        raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
    except InputError as error:
        raise HTTPException(400, str(error)) from None
    except OverloadedError:
        raise HTTPException(503, f"{REFUSALS[503]} Try again.", {"Retry-After": "1"}) from None
    except Exception as error:
        log(f"Scoring failed: {describe_error(error)}")
        raise HTTPException(500, "Scoring failed. The server's log has the cause.") from None


def _inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Without references to its own parts, which would lead nowhere from within the OpenAPI document."""
    parts = schema.pop("$defs", {})

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        return parts[node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    return dict(json.loads(json.dumps(schema), object_hook=resolved))


async def _read_body(request: Request) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            if declared <= MAX_BODY_BYTES:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        break
    except (TimeoutError, ClientDisconnect):
        detail = f"The body did not arrive within {BODY_SECONDS} seconds."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"{REFUSALS[413]} Send several requests, or give the server a stock list.")
    return body


def _check_access(request: Request, token: str, *, writes: bool = False) -> None:
    """Let in whoever has the token or, if there is none, programs on this machine.

    Without a token the Host header must be local, or a web page could reach the server by DNS rebinding. Nor
    may another site's page call a route that `writes`: a browser lets it post, though it hides the answer.
    """
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
            detail = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        return
    if not _names_loopback(request.headers.get("host", "localhost")):
        raise HTTPException(403, f"Without {TOKEN_VARIABLE}, the Host header must be a loopback address.")
    origin = request.headers.get("origin") if writes else None
    if origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        raise HTTPException(403, f"Without {TOKEN_VARIABLE}, another site's web page may not post here.")


@lru_cache(16)
def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
