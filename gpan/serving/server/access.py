"""Who may call the server: whoever has the token or, if there is none, programs on this machine."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from gpan.serving.server.settings import TOKEN_VARIABLE


def refusal_for(request: Request, token: str) -> HTTPException | None:
    """Why the caller may not use the server, or None if it may.

    Without a token the Host header must be local, or a web page could reach the server by DNS rebinding.
    """
    if not token:
        if _names_loopback(request.headers.get("host", "localhost")):
            return None
        return HTTPException(403, f"Without {TOKEN_VARIABLE}, the Host header must be a loopback address.")
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode()):
        return None
    detail = "Send the server's token in the header `Authorization: Bearer TOKEN`."
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def refusal_for_page(request: Request) -> HTTPException | None:
    """Refuse another site's page, which a browser lets post anywhere, though it hides the answer."""
    origin = request.headers.get("origin")
    if origin is None or origin.partition("://")[2] == request.headers.get("host"):
        return None
    return HTTPException(403, f"Without {TOKEN_VARIABLE}, another site's web page may not post here.")


@lru_cache(16)
def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
