"""The images' health check: the API is ready, or the worker has recently reached its database."""

import os
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path


def api_is_ready() -> bool | None:
    """None if this container has no API."""
    connection = HTTPConnection("127.0.0.1", int(os.environ.get("PARITY_PORT") or 8000), timeout=8)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except ConnectionRefusedError:
        return None
    except (OSError, HTTPException):
        return False


def worker_is_alive() -> bool:
    try:
        silence = time.time() - Path(os.environ["PARITY_HEALTH_FILE"]).stat().st_mtime
    except (OSError, KeyError):
        return False
    return silence < float(os.environ.get("PARITY_WORKER_TIMEOUT") or 30)


if __name__ == "__main__":
    ready = api_is_ready()
    sys.exit(0 if (worker_is_alive() if ready is None else ready) else 1)
