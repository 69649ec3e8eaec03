import sqlite3

import pytest

from tests.service.harness import TINY, Server, free_port, parity


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    with Server(folder, "--no-worker", max_queued_jobs=2, max_upload_size=100) as server:
        yield server


@pytest.fixture(scope="module")
def tokens(guarded):
    made = {s: guarded.command("token", "create", s, "--scope", s) for s in ("read", "submit")}
    return {scope: done.stdout.strip() for scope, done in made.items()}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "rebound.example"}, "foreign-host"),
        ({"Host": "localhost.example:8000"}, "foreign-host"),
        ({"X-Forwarded-For": "203.0.113.5"}, "foreign-host"),
        ({"Origin": "https://page.example"}, "foreign-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign-origin"),
        ({"Origin": "null"}, "foreign-origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "foreign-origin"),
    ],
)
def test_without_tokens_a_web_page_cannot_drive_the_service(server, headers, code):
    response = server.http.post("/v1/jobs", json=TINY, headers=headers)
    assert (response.status_code, response.json()["code"]) == (403, code)


def test_without_tokens_its_own_pages_and_links_to_them_work(server):
    for headers in ({"Origin": server.url}, {"Host": "[::1]:80"}, {"Sec-Fetch-Site": "cross-site"}):
        assert server.http.get("/v1/jobs", headers=headers).status_code == 200


def test_serving_beyond_loopback_without_tokens_is_refused(tmp_path):
    done = parity("serve", "--no-worker", "--host", "0.0.0.0", "--port", free_port(), cwd=tmp_path)
    assert done.returncode == 2
    assert "parity token create" in done.stderr


def test_a_service_with_a_public_address_is_never_open(tmp_path):
    """A proxy may make others' requests look as if they came from this machine."""
    with Server(tmp_path, "--no-worker", public_url="https://parity.example.com") as server:
        assert server.http.get("/v1/jobs").status_code == 401
        assert "parity token create" in server.log
        assert server.http.post("/v1/hooks/github").json()["code"] == "hooks-off"


def test_once_there_is_a_token_every_route_but_health_needs_one(guarded, tokens):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        if path.startswith("/v1/hooks/"):  # They have signatures of their own.
            continue
        for method in methods:
            for headers in ({}, bearer("parity_wrong")):
                response = guarded.http.request(
                    method, path.replace("{index}", "0"), headers=headers
                )
                assert response.status_code == (200 if path in ("/healthz", "/readyz") else 401), (
                    path
                )


def test_a_scope_allows_only_what_it_names(guarded, tokens):
    read, submit = bearer(tokens["read"]), bearer(tokens["submit"])
    job = guarded.http.post("/v1/jobs", json=TINY, headers=submit).json()
    assert job["submitter"] == "submit"
    assert guarded.http.get(f"/v1/jobs/{job['id']}", headers=read).status_code == 200
    for path in ("/v1/jobs", "/v1/uploads", f"/v1/jobs/{job['id']}/cancel"):
        assert guarded.http.post(path, json=TINY, headers=read).json()["code"] == "scope-too-narrow"
    cancelled = guarded.http.post(f"/v1/jobs/{job['id']}/cancel", headers=submit).json()
    assert cancelled["summary"] == "Cancelled by submit."


def test_a_token_is_stored_hashed_and_can_be_revoked(guarded, tokens):
    token = guarded.command("token", "create", "leaver").stdout.strip()
    assert guarded.http.get("/v1/jobs", headers=bearer(token)).status_code == 200
    dump = "".join(sqlite3.connect(guarded.folder / "data/parity.db").iterdump())
    assert "leaver" in dump
    assert token.removeprefix("parity_") not in dump + guarded.log
    assert guarded.command("token", "revoke", "leaver").returncode == 0
    assert guarded.http.get("/v1/jobs", headers=bearer(token)).status_code == 401
    assert "revoked" in guarded.command("token", "list").stdout.splitlines()[-1]


def test_a_full_queue_answers_429_until_there_is_room(guarded, tokens):
    headers = bearer(tokens["submit"])
    *accepted, refused = [guarded.http.post("/v1/jobs", json=TINY, headers=headers) for _ in "abc"]
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    assert "PARITY_MAX_QUEUED_JOBS" in refused.json()["detail"]
    for response in accepted:
        guarded.http.post(response.headers["Location"] + "/cancel", headers=headers)
    again = guarded.http.post("/v1/jobs", json=TINY, headers=headers)
    assert guarded.http.post(again.headers["Location"] + "/cancel", headers=headers).is_success


def test_an_upload_past_the_limit_is_refused(guarded, tokens):
    headers = bearer(tokens["submit"])
    assert guarded.http.post("/v1/uploads", content=b"x" * 100, headers=headers).status_code == 201
    refused = guarded.http.post("/v1/uploads", content=b"x" * 101, headers=headers)
    assert refused.status_code == 413
    assert "PARITY_MAX_UPLOAD_SIZE" in refused.json()["detail"]
