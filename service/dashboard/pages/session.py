"""Signing in with an API token, and out."""

import re

from fastapi import Request, Response

from ...access.tokens import tokens_in_use
from ...web import guard
from ...web.guard import CurrentService
from ..responses import PostedForm, page, page_router, redirect

router = page_router()


def _own_path(wanted: str) -> str:
    """Only a local path: browsers read `//x` and `/\\x` as hosts, and drop tabs and newlines."""
    return wanted if re.fullmatch(r"/(?![/\\])[!-~]*", wanted) else "/"


@router.get("/sign-in")
def sign_in_page(request: Request, service: CurrentService, next: str = "/") -> Response:
    with service.database.read() as connection:
        if not tokens_in_use(connection):
            return redirect(request, _own_path(next))
    return page(request, None, "sign_in.html", next=_own_path(next), refused=False)


@router.post("/sign-in")
def sign_in(request: Request, service: CurrentService, form: PostedForm) -> Response:
    wanted = _own_path(form.get("next", "/"))
    response = redirect(request, wanted)
    if guard.sign_in(request, response, service, form.get("token", "")):
        return response
    return page(request, None, "sign_in.html", 403, next=wanted, refused=True)


@router.post("/sign-out")
def sign_out(request: Request, service: CurrentService) -> Response:
    response = redirect(request, "/sign-in")
    guard.sign_out(request, response, service)
    return response
