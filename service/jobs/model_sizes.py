"""Checks a job against its models' own sizes, so that it is refused now and not when it runs."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from parity.core.registry import load
from parity.spec.cases import Case
from parity.spec.paths import paths_of
from parity.spec.resolve import check_inputs, check_overrides, resolve_config

_CONFIG = "config.json"
# Half of the time that a submission may take. What is left then is checked by the worker.
_SECONDS = 1.0
# A larger sweep mostly repeats its sizes, and thousands of cases would take a second.
_CASES = 200


def check_sizes(cases: Sequence[Case], folder: Path | None, attached: Collection[str]) -> bool:
    """Whether all sizes were known. The cases' paths must be allowed ones. Relative ones start at
    `folder` or, with None, among the `attached` files, which are left to the worker."""
    deadline, known = time.monotonic() + _SECONDS, True
    stored: dict[object, Mapping[str, Any]] = {}
    for number, case in enumerate(cases):
        spec, family = case.spec, case.family
        if not (family.own_sizes or spec.pretrained):
            continue
        if (left := deadline - time.monotonic()) <= 0 or number >= _CASES:
            return False
        if (checkpoint := (spec.pretrained, spec.revision)) not in stored:
            is_attached = f"{spec.pretrained}/{_CONFIG}" in attached
            readable = spec.pretrained and not is_attached
            stored[checkpoint] = _stored_config(case, folder, left) if readable else {}
        sizes = stored[checkpoint]
        sizes = load(family.own_sizes)(spec, case.config, sizes) if family.own_sizes else sizes
        known = known and bool(sizes)
        check_inputs(family, spec, case.config, case.inputs, sizes)
        for role, side in (("reference", case.reference.spec), ("candidate", case.candidate.spec)):
            if side.config:
                own = resolve_config(family, spec, side.config, f"{role}.config")
                check_overrides(family, spec, case.config, own, role, sizes)
    return known


def _stored_config(case: Case, folder: Path | None, seconds: float) -> Mapping[str, Any]:
    """Empty if it is out of reach. A worker may have a network or a token that the API lacks."""
    with suppress(OSError, ValueError, httpx.HTTPError):
        local = [
            each for each in paths_of([case], folder or Path("/")) if each.field == "pretrained"
        ]
        if not local:
            found = json.loads(_from_hub(case.spec.pretrained or "", case.spec.revision, seconds))
        else:
            found = folder and json.loads((local[0].under(folder) / _CONFIG).read_bytes())
        return found if isinstance(found, dict) else {}
    return {}


def _from_hub(name: str, revision: str | None, seconds: float) -> bytes:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, _CONFIG, revision=revision), str):
        return Path(cached).read_bytes()
    if hub.constants.HF_HUB_OFFLINE:
        return b"{}"
    # The library's own download retries for half a minute.
    url, token = hub.hf_hub_url(name, _CONFIG, revision=revision), hub.get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    reply = httpx.get(url, headers=headers, timeout=seconds, follow_redirects=True)
    return reply.raise_for_status().content
