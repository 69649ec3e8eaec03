"""The API's reference, drawn from its OpenAPI document. Like that, it needs no token."""

from collections import defaultdict
from typing import Any

from fastapi import Request, Response

from ...errors import ApiError
from ...web.guard import Credentials, CurrentService, identify
from ..examples import EXAMPLES
from ..responses import page, page_router, public_address
from ..views.form import curl

router = page_router()


@router.get("/docs")
def api_page(request: Request, service: CurrentService, credentials: Credentials) -> Response:
    try:
        caller = identify(request, service, credentials)
    except ApiError:
        caller = None
    document = request.app.openapi()
    groups: dict[str, list[tuple[str, str, Any]]] = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation.get("tags", ["other"])[0]].append((method.upper(), path, operation))
    return page(
        request,
        caller,
        "api.html",
        groups=groups,
        schemas=dict(sorted(document["components"]["schemas"].items())),
        command=curl(
            public_address(request), EXAMPLES[0].text, token=not caller or bool(caller.name)
        ),
    )
