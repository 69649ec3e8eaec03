"""What must not exhaust the API. `benchmarks.speed submissions` has the times."""

import asyncio
from types import SimpleNamespace

import pytest
from parity_service.api.waiting import Waiters
from parity_service.jobs.submission import Submission, submit

from parity.spec import cases
from parity.spec.loading import parse_specs, specs_from_data
from tests.service.api.large_specs import LARGE_SPECS
from tests.service.harness import TINY, Server


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("api"), "--no-worker") as running:
        yield running


@pytest.mark.parametrize(
    "name", [name for name, (status, _) in LARGE_SPECS.items() if status == 422]
)
def test_a_spec_that_expands_too_far_is_refused_briefly(api, name):
    answer = api.http.post("/v1/jobs", content=LARGE_SPECS[name][1])
    assert answer.status_code == 422 and len(answer.text) < 20_000


def test_a_config_is_checked_once_for_all_the_cases_that_share_it(monkeypatch):
    checked, check = [], cases.resolve_config
    monkeypatch.setattr(cases, "resolve_config", lambda *given: checked.append(1) or check(*given))
    parse_specs(LARGE_SPECS["21,000 labels in two variants"][1])
    assert len(checked) == 2


@pytest.mark.parametrize(
    "text", ["!!binary aGk=", "!!set {a}", "!!timestamp 2001-01-01", "1" * 400]
)
@pytest.mark.parametrize("field", ["seed", "tolerance", "config.hidden_size", "matrix"])
def test_any_yaml_in_the_form_gets_an_answer(api, field, text):
    value = f"seed: [{text}]" if field == "matrix" else text
    for more in ({}, {"as-yaml": "1"}):
        answer = api.http.post("/new/check", data={"model": "bert-attention", field: value, **more})
        assert answer.status_code == 200


def test_code_is_refused_unless_the_service_runs_uploads(api):
    answer = api.http.post("/v1/jobs", data={"spec": "model: sdpa"}, files={"file": ("a.py", "")})
    assert (answer.status_code, answer.json()["code"]) == (403, "uploads-off")


def test_a_long_poll_ends_with_its_client(store):
    async def gone():
        return True

    job = submit(store, Submission(specs=specs_from_data([TINY])))
    waiting = Waiters(store).wait(SimpleNamespace(is_disconnected=gone), job, 3600)
    assert asyncio.run(asyncio.wait_for(waiting, 60)).state == "queued"
