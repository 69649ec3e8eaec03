"""Fetching a commit, and what its parity.yaml may name."""

import json
import threading
from pathlib import Path

import pytest
from parity_service.forges.checkout import check_out
from parity_service.forges.source import Source
from parity_service.forges.specs import read_checkout_specs

from parity.core.errors import Refusal
from tests.service.forges import projects
from tests.service.forges.mocks import TOKEN, Receiver
from tests.service.forges.projects import SUITE, Project, any_commit


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setattr("parity_service.forges.checkout._RETRY_FETCH.sleep", lambda _: None)

    def run(team, commit, seconds=120):
        folder = tmp_path / "checkout"
        folder.mkdir(exist_ok=True)
        where = {"branch": "main", "ref": "refs/heads/main", "base_branch": None, "site": ""}
        source = Source(repository=team.name, commit=commit, **where)
        check_out(team.repository, source, folder, seconds)
        return folder

    return run


@pytest.mark.parametrize("server", ["current", "only refs", "sha256"])
def test_the_exact_commit_is_fetched_though_its_branch_has_moved(service, mock, fetch, server):
    team = Project(service, None, mock)
    if server == "only refs":
        mock.git_protocol = lambda _: ""
    elif server == "sha256":
        (mock.root / team.name).mkdir(parents=True)
        projects.git(mock.root / team.name, "init", "-q", "--object-format=sha256")
    wanted = team.commit({"a/kernel.py": "old", ".gitattributes": "a/* export-ignore"})
    team.commit({"a/kernel.py": "new"})
    folder = fetch(team, wanted)
    assert (folder / "a/kernel.py").read_text() == "old"
    assert sorted(path.name for path in folder.iterdir()) == [".gitattributes", "a"]
    assert not any(TOKEN in request.path for request in mock.requests)


def test_a_fetch_rides_out_one_failure(service, mock, fetch):
    team = Project(service, None, mock)
    mock.replies.append((502, {}, ""))
    assert (fetch(team, team.commit({"x": "1"})) / "x").exists()


def test_a_fetch_that_fails_says_why(service, mock, fetch):
    team, locked_out = Project(service, None, mock), Project(service, None, mock, token="stale")
    commit = team.commit({})
    with pytest.raises(Refusal, match=r"Cannot fetch .* not our ref"):
        fetch(team, any_commit())
    with pytest.raises(Refusal, match="refused the token"):
        fetch(locked_out, commit)
    mock.replies.extend([(500, {"Content-Type": "text/plain"}, f"I saw {TOKEN}")] * 3)
    with pytest.raises(Refusal, match=r"I saw \*\*\*"):
        fetch(team, commit)
    with Receiver() as elsewhere, pytest.raises(Refusal, match="302"):
        mock.replies.extend([(302, {"Location": f"{elsewhere.url}/info/refs"}, "")] * 3)
        fetch(team, commit)
    assert elsewhere.requests == []


def test_a_fetch_that_hangs_is_ended(service, mock, fetch):
    released = threading.Event()
    mock.answer = lambda _: (released.wait(60) and 500, {}, "")
    with pytest.raises(Refusal, match="PARITY_FETCH_TIMEOUT"):
        fetch(Project(service, None, mock), any_commit(), seconds=0.3)
    released.set()


@pytest.fixture
def read(tmp_path):
    """Reads a checkout that has `outside/` and `listed/` beside it."""
    for folder in ("outside", "listed"):
        (tmp_path / folder).mkdir()
        for file in ("kernel.py", "python3", "parity.yaml"):
            (tmp_path / folder / file).write_text("private words")

    def run(files, name="parity.yaml", **spec):
        written = {"parity.yaml": json.dumps({"model": "bert-attention", **spec})} if spec else {}
        projects.commit_files(tmp_path / "checkout", SUITE | written | files)
        return read_checkout_specs(tmp_path / "checkout", name, [tmp_path / "listed"])

    return run


@pytest.mark.parametrize(
    ("files", "spec", "cause"),
    [
        ({"parity.yaml": None}, {}, "has no parity.yaml"),
        ({"parity.yaml": "model: [a"}, {}, "parity.yaml: Line . is not JSON or YAML"),
        ({"parity.yaml": "model: bert-atention"}, {}, "Did you mean 'bert-attention'"),
        ({"parity.yaml": Path("../outside/parity.yaml")}, {}, "link that leads out"),
        ({"parity.yaml": Path("parity.yaml")}, {}, "has no parity.yaml"),
        ({"kernel.py": None}, {}, "'kernel.py' is not in this commit"),
        ({"kernel.py": Path("../outside/kernel.py")}, {}, "leads out"),
        ({}, {"candidate": "../outside/kernel.py:f"}, "leads out"),
        ({"lib": Path("../outside")}, {"candidate": "lib/kernel.py:f"}, "leads out"),
        ({}, {"matrix": {"candidate": ["fused", "../outside/kernel.py:f"]}}, "leads out"),
        ({"w/config.json": Path("../../outside/kernel.py")}, {"pretrained": "w"}, "holds the link"),
        (
            {"python3": Path("../outside/python3")},
            {"candidate": {"name": "fused", "environment": "./python3"}},
            "leads out",
        ),
    ],
)
def test_a_suite_that_cannot_run_says_why(read, files, spec, cause):
    with pytest.raises(Refusal, match=cause) as caught:
        read(files, **spec)
    assert "private words" not in str(caught.value)


def test_links_may_lead_within_the_checkout_or_to_a_listed_folder(read, tmp_path):
    links = {
        "same.py": Path("kernel.py"),
        "theirs.py": Path("../listed/kernel.py"),
        "stray": Path("../outside"),
    }
    read(links, candidate=["same.py:f", "theirs.py:f", f"{tmp_path}/listed/kernel.py:f"])
    assert [name for name in links if (tmp_path / "checkout" / name).is_symlink()] == [*links][:2]


def test_paths_start_from_the_specs_own_folder(read):
    (spec,) = read({f"ci/{name}": text for name, text in SUITE.items()}, "ci/parity.yaml")
    assert spec.candidates[0].python == "./ci/kernel.py:optimize"


def test_a_gitlab_url_without_its_suffix_is_fetched(service, mock, fetch):
    name = "acme/plain"
    team = Project(service, None, mock, "gitlab", name=name, clone_url=f"{mock.url}/{name}/")
    team.name = name
    assert (fetch(team, team.commit({"a.txt": "a"})) / "a.txt").read_text() == "a"


def test_a_github_app_fetches_with_its_token_or_says_that_it_is_not_installed(service, mock, fetch):
    team = Project(service, None, mock, token=mock.install_app(), app_id="1234")
    commit = team.commit({"a.txt": "a"})
    mock.replies.append((404, {}, "Not Found"))
    with pytest.raises(Refusal, match="installed on the repository"):
        fetch(team, commit)
    assert (fetch(team, commit) / "a.txt").read_text() == "a"
