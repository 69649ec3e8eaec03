"""Reading a delivery's body, whatever its size."""

import json
import tracemalloc
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parity_service.errors import ApiError
from parity_service.forges.payloads import parse_payload
from parity_service.forges.protocols.base import json_text

from tests.service.forges.projects import Project, any_commit

TEXT = st.text('"\\[]{},: \na\xe9\U0001f600')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=20,
)
SIZE = 2**21


def without_lists(value):
    if isinstance(value, dict):
        return {key: without_lists(each) for key, each in value.items()}
    return [] if isinstance(value, list) else value


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(TEXT, VALUES, max_size=4), st.booleans())
def test_all_but_its_lists_is_read_as_json_reads_it(payload, escaped):
    text = json.dumps(payload, ensure_ascii=escaped, indent=1 if escaped else None).encode()
    assert parse_payload(text) == without_lists(payload)
    with pytest.raises(ApiError, match="not a JSON object"):
        parse_payload(text[: len(text) // 2])


@pytest.mark.parametrize("shift", range(4))
def test_a_long_form_is_decoded_whole(shift):
    text = ("x" * shift + "é" * 30_000 + "% a+" * 20_000).encode()
    assert json_text(urlencode({"a": "b", "payload": text, "c": "d"}).encode()) == text


@pytest.mark.parametrize("as_form", [False, True])
@pytest.mark.parametrize(
    "bulk", [[{}] * (SIZE // 4), "\U0001f600" + "{" * SIZE], ids=["objects", "text"]
)
def test_a_large_payload_takes_a_small_multiple_of_its_size(bulk, as_form):
    body = json.dumps({"commits": bulk, "ref": "main"}).encode()
    body = urlencode({"payload": body}).encode() if as_form else body
    tracemalloc.start()
    try:
        assert parse_payload(json_text(body))["ref"] == "main"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(body)


def test_a_large_push_runs_unless_its_bulk_cannot_be_left_out(service, mock):
    team = Project(service, None, mock)
    assert team.receive(*team.push(any_commit(), commits=["x" * 99] * 20_000)).outcome == "queued"
    with pytest.raises(ApiError, match="over the limit"):
        team.receive(*team.push(any_commit(), more=dict.fromkeys(range(200_000))))
