"""Nobody may believe that a command has changed a service whose database it never touched."""

import pytest
from parity_service.access.tokens import list_tokens
from parity_service.settings import Settings
from parity_service.startup import open_service

from tests.service.harness import Server, free_port, parity

pytestmark = pytest.mark.long

CREATE = "token", "create", "ci"


def test_a_token_is_not_made_in_a_new_database_beside_a_running_service(server, tmp_path):
    done = parity(*CREATE, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--data-dir" in done.stderr and list(tmp_path.iterdir()) == []
    named = parity(*CREATE, "--data-dir", "new", cwd=tmp_path, port=free_port())
    assert named.returncode == 0 and "Creating a new database" in named.stderr
    assert f"not apply to `parity {' '.join(server.arguments)}`" in named.stderr


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_token_goes_only_to_the_database_that_the_service_has(request, tmp_path, kind):
    old = open_service(Settings(data_dir=tmp_path / ".parity")).database
    right, wrong = {"data_dir": tmp_path / "data"}, {"data_dir": tmp_path / ".parity"}
    if kind == "postgres":
        new_database = request.getfixturevalue("postgres").new_database
        right, wrong = ({"database_url": new_database()} for _ in range(2))
    with Server(tmp_path, "--no-worker", **right) as server:
        port = server.port
        for command, settings in (
            (CREATE, {}),
            (("backup", "backup.db"), {}),
            (CREATE, wrong | {"port": port}),
            (("token", "revoke", "ci"), wrong | {"port": port}),
        ):
            done = parity(*command, cwd=tmp_path, **settings)
            assert (done.returncode, done.stdout) == (2, ""), command
            assert "Nothing was done" in done.stderr
        assert list_tokens(old) == [] and "has no token" in server.log

        done = parity(*CREATE, port=port, **right)
        assert f"applies at once to `parity serve --port {port}" in done.stderr
        assert server.http.get("/v1/jobs").status_code == 401


def test_the_default_database_needs_no_name_even_while_its_service_starts(tmp_path):
    open_service(Settings(data_dir=tmp_path / ".parity"))
    server = Server(tmp_path, "--no-worker", data_dir=".parity").launch()
    try:
        assert parity(*CREATE, cwd=tmp_path).returncode == 0
        assert server.wait_until_ready().http.get("/v1/jobs").status_code == 401
    finally:
        server.stop()
