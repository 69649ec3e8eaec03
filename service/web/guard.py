"""Access control. A route declares `Reader`, `Submitter` or `Admin` as a dependency."""

from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from parity.core.errors import shown

from ..access import tokens
from ..access.scopes import Scope
from ..access.tokens import Caller
from ..context import Service
from ..errors import ApiError
from ..settings import host_name, is_loopback

SESSION_COOKIE = "parity_session"
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_BEARER = HTTPBearer(auto_error=False, description="A token from `parity token create`.")
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]


async def current_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(current_service)]


def identify(request: Request, service: CurrentService, credentials: Credentials) -> Caller:
    """Raises `ApiError`: 401 without a valid token, or 403 for a request from another site."""
    with service.database.read() as connection:
        if credentials and (caller := tokens.token_caller(connection, credentials.credentials)):
            return caller
        if service.settings.is_local and not tokens.tokens_in_use(connection):
            _check_host(request)
            check_origin(request, service)
            return Caller(None, Scope.ADMIN)
        cookie = None if credentials else request.cookies.get(SESSION_COOKIE)
        if cookie and (caller := tokens.session_caller(connection, cookie)):
            check_origin(request, service)
            return caller
    problem = "The token is unknown or revoked." if credentials else "A token is needed."
    raise ApiError(
        401,
        "unauthenticated",
        f"{problem} Send `Authorization: Bearer TOKEN`, or set PARITY_TOKEN for the command line; "
        "`parity token create` makes one.",
        {"WWW-Authenticate": "Bearer"},
    )


def _check_scope(caller: Caller, scope: Scope, what: str) -> None:
    if not caller.scope.allows(scope):
        raise ApiError(
            403,
            "scope-too-narrow",
            f"The token {caller.name!r} has the scope {caller.scope}, and {what} needs {scope}.",
        )


def _require_scope(scope: Scope) -> Callable[[Caller], object]:
    async def check(caller: Annotated[Caller, Depends(identify)]) -> Caller:
        _check_scope(caller, scope, "this")
        return caller

    return check


Reader = Annotated[Caller, Depends(_require_scope(Scope.READ))]
Submitter = Annotated[Caller, Depends(_require_scope(Scope.SUBMIT))]
Admin = Annotated[Caller, Depends(_require_scope(Scope.ADMIN))]


def check_may_attach(service: Service, caller: Caller) -> None:
    if not service.settings.run_uploads:
        raise ApiError(
            403,
            "uploads-off",
            "This service runs no uploaded code. Have it started with --run-uploads, or use "
            "`parity run`.",
        )
    _check_scope(caller, Scope.CODE, "sending code")


def _check_host(request: Request) -> None:
    """Block DNS rebinding, in which a web page points its own host name at 127.0.0.1; and proxies
    and tunnels, through which others' requests come from this machine."""
    host = request.headers.get("host", "")
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    if is_proxied or not is_loopback(host_name(f"//{host}")):
        raise ApiError(
            403,
            "foreign-host",
            "Without tokens the service answers only to localhost, not to "
            f"{'a proxy' if is_proxied else shown(host)}. "
            "Use http://127.0.0.1, or make a token with `parity token create`.",
        )


def check_origin(request: Request, service: CurrentService) -> None:
    """Refuse requests that a browser makes for another site's page. Plain links still work."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if site == "same-origin" or origin is None:
        foreign = site in ("cross-site", "same-site") and request.method not in ("GET", "HEAD")
    else:
        hosts = request.headers.get("host"), urlsplit(service.settings.public_url or "//-").netloc
        foreign = origin.partition("://")[2] not in hosts
    if foreign:
        raise ApiError(
            403,
            "foreign-origin",
            f"A page at {shown(origin or 'another site')} may not use this service. If that is "
            "its own address behind a proxy, set PARITY_PUBLIC_URL to it.",
        )


def sign_in(request: Request, response: Response, service: Service, token: str) -> bool:
    """Set a session cookie on `response`. Returns False if the token is not valid."""
    check_origin(request, service)
    if (secret := tokens.open_session(service.database, token.strip())) is None:
        return False
    response.set_cookie(
        SESSION_COOKIE,
        secret,
        max_age=int(tokens.SESSION_LIFETIME.total_seconds()),
        httponly=True,
        samesite="lax",
        secure=request.url.scheme == "https" or service.settings.base_url.startswith("https:"),
    )
    return True


def sign_out(request: Request, response: Response, service: Service) -> None:
    check_origin(request, service)
    if secret := request.cookies.get(SESSION_COOKIE):
        tokens.close_session(service.database, secret)
    response.delete_cookie(SESSION_COOKIE)
