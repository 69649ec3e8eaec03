"""Routes under /v1/hooks."""

from fastapi import FastAPI

from ..context import Service


def mount_forges(app: FastAPI, service: Service) -> None:
    """Called once, after the API's routes are in place."""
