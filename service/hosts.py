"""The operator's lists of hosts that the service may call for a user."""

import re
from collections.abc import Sequence

_HOST = re.compile(r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
MAX_URL_LENGTH = 2000


def read_hosts(hosts: list[str]) -> list[str]:
    if not all(_HOST.fullmatch(host.lower()) for host in hosts):
        raise ValueError("write host, host:port or *.domain, with no scheme or path")
    return [host.lower() for host in hosts]


def host_and_port(url: str) -> str | None:
    """None unless it is an http or https URL with no user or password."""
    # httpx will send the request, so use its parser: both must see the same host.
    import httpx

    try:
        parsed = httpx.URL(url if len(url) <= MAX_URL_LENGTH else "")
        host = parsed.raw_host.decode()
    except (httpx.InvalidURL, ValueError):
        return None
    if parsed.scheme not in ("http", "https") or not host or parsed.userinfo:
        return None
    host = f"[{host}]" if ":" in host else host
    return f"{host}:{parsed.port or (443 if parsed.scheme == 'https' else 80)}"


def is_listed(address: str, entries: Sequence[str]) -> bool:
    """`address` is from `host_and_port`."""
    return any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in entries
        for name in (address.rpartition(":")[0], address)
    )
