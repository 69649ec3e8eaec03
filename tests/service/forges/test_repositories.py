"""`parity repo`, in this process."""

import pytest
from parity_service.cli import build_app
from parity_service.errors import SetupError
from parity_service.forges.repositories import default_api_url, get_repository
from parity_service.jobs.queries import get_job
from typer.testing import CliRunner

from tests.service.forges.projects import Project, any_commit

CLONE = ("--clone-url", "https://forge.test/acme/kernels.git")


@pytest.fixture
def repo(service, monkeypatch):
    monkeypatch.delenv("PARITY_DATABASE_URL", raising=False)
    monkeypatch.delenv("PARITY_CALLBACK_HOSTS", raising=False)
    monkeypatch.setenv("PARITY_SANDBOX", "off")

    def run(*arguments, token="private-token\n"):
        command = ["repo", *map(str, arguments), "--data-dir", str(service.settings.data_dir)]
        result = CliRunner().invoke(build_app(), command, input=token, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert "private" not in result.output
        return result.stdout

    return run


def test_a_registration_is_added_replaced_and_removed(repo, service, tmp_path):
    (secret := tmp_path / "secret").write_text("private-secret\n")
    assert "/v1/hooks/gitlab" in repo("add", "gitlab", "acme/kernels", *CLONE)
    repo("add", "gitlab", "ACME/kernels", *CLONE, "--secret-file", secret, "--label", "gpu")
    with service.database.read() as connection:
        stored = get_repository(connection, "acme/kernels")
    assert (stored.secret.get_secret_value(), stored.labels) == ("private-secret", ["gpu"])
    assert repo("list").split() == ["acme/kernels", "gitlab", "parity.yaml", CLONE[1]]
    with pytest.raises(SetupError, match="only one forge"):
        repo("add", "github", "acme/kernels", *CLONE)
    with pytest.raises(SetupError, match="Did you mean 'acme/kernels'"):
        repo("remove", "acme/kernel")
    repo("remove", "acme/kernels")
    assert repo("list") == ""


def test_a_bad_registration_is_refused_with_its_cause(repo):
    api = ("--api-url", "https://forge.test/api")
    for arguments, cause in (
        (("kernels", *CLONE), "owner/name"),
        (("acme/..", *CLONE, *api), "owner/name"),
        (("a/b", "--clone-url", "https://x:private@forge.test/a/b"), "password"),
        (("a/b", "--clone-url", "git@forge.test:a/b.git"), "--api-url"),
        (("a/b", "--clone-url", "ext::x", *api), "clone URL is not valid"),
        (("acme/kernels", *CLONE, "--spec", "../x"), "inside the repository"),
        (("acme/kernels", *CLONE, "--context", ""), "--context"),
        (("acme/kernels", *CLONE, "--token-file", "private"), "Cannot read the API token"),
        (("acme/kernels", *CLONE, "--callback", "http://127.0.0.1"), "Callbacks are off"),
    ):
        with pytest.raises(SetupError, match=cause) as caught:
            repo("add", "github", *arguments)
        assert "private" not in str(caught.value)
    for token in ("", "two words"):
        with pytest.raises(SetupError, match="token is empty"):
            repo("add", "github", "acme/kernels", *CLONE, token=token)


def test_a_held_commit_is_listed_approved_and_run_again(repo, service, mock):
    team, commit = Project(service, None, mock), any_commit()
    assert team.receive(*team.request(commit, fork=True)).outcome == "held"
    assert repo("held").split()[:3] == [team.name, commit, "#7"]
    first = repo("approve", team.name, commit).strip()
    assert repo("held") == ""
    assert repo("rerun", first).strip() not in ("", first)
    with service.database.read() as connection:
        number = get_job(connection, first).number
    assert repo("rerun", f"#{number}").strip() not in ("", first)


@pytest.mark.parametrize(
    ("forge", "site", "api"),
    [
        ("github", "https://github.com", "https://api.github.com"),
        ("github", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("github", "https://forge.test", "https://forge.test/api/v3"),
        ("gitlab", "https://forge.test:8443", "https://forge.test:8443/api/v4"),
        ("gitea", "http://forge.test/git", "http://forge.test/git/api/v1"),
    ],
)
def test_the_api_is_found_from_the_clone_url(forge, site, api):
    assert default_api_url(forge, "a/b/c", f"{site}/A/b/c.git") == api
