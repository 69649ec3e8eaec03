"""Adds the dashboard to the application."""

from fastapi import FastAPI

from ..context import Service


def mount_dashboard(app: FastAPI, service: Service) -> None:
    """Called once, after the API's routes are in place."""
