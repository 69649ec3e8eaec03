"""Routes under /v1/models."""

from fastapi import APIRouter

from parity.core.errors import SpecError
from parity.core.registry import MODELS

from ..catalog import ModelEntry, describe_model, describe_models
from ..errors import ApiError
from ..web.guard import Reader
from ..web.problems import documented

router = APIRouter(prefix="/v1/models", tags=["models"], responses=documented(401, 403, 503))


@router.get("")
def list_models(_: Reader) -> list[ModelEntry]:
    """Each model with its implementations, and the schemas of its config and inputs."""
    return describe_models()


@router.get("/{name}", responses=documented(404, 422))
def get_model(_: Reader, name: str) -> ModelEntry:
    """One entry of the list."""
    try:
        return describe_model(MODELS.find(name, ""))
    except SpecError as error:
        raise ApiError(404, "no-such-model", str(error)) from None
