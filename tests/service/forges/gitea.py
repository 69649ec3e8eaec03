"""A real Gitea on loopback, with two users."""

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.programs import require
from tests.service.harness import eventually, free_port

PASSWORD = "a-password-for-tests"
_CONFIG = """
RUN_USER = {user}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {home}/gitea.db
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2$1000$16
[webhook]
ALLOWED_HOST_LIST = loopback
[queue]
TYPE = channel
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = Warn
"""


class Gitea:
    def __init__(self, url):
        self.url = url

    def api(self, user, method, path, **body):
        response = httpx.request(
            method,
            f"{self.url}/api/v1{path}",
            json=body or None,
            auth=(user, PASSWORD),
            timeout=120,
            trust_env=False,
            verify=False,  # There is no TLS, and loading the certificates is slow.
        )
        assert response.is_success, response.text
        return response.content and response.json()

    def push_url(self, user, repository):
        return f"{self.url.replace('//', f'//{user}:{PASSWORD}@')}/{repository}.git"


@contextmanager
def running_gitea():
    """The users are `team`, an administrator, and `visitor`."""
    program, port = require("gitea"), free_port()
    # Gitea refuses to run as root, and pytest's folders are closed to anyone else.
    account = pwd.getpwnam("nobody") if os.getuid() == 0 else pwd.getpwuid(os.getuid())
    home = Path(tempfile.mkdtemp(prefix="gitea-"))
    (home / "app.ini").write_text(_CONFIG.format(user=account.pw_name, port=port, home=home))
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "USER": account.pw_name}
    options = {"cwd": home, "env": variables | {"GITEA_WORK_DIR": str(home)}}
    if os.getuid() == 0:
        for path in (home, home / "app.ini"):
            os.chown(path, account.pw_uid, account.pw_gid)
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    command = [program, "--config", str(home / "app.ini")]
    administrator = f"--username team --password {PASSWORD} --email team@example.invalid --admin"
    process = None
    try:
        for step in ("migrate", f"admin user create {administrator}"):
            done = subprocess.run([*command, *step.split()], capture_output=True, **options)
            assert done.returncode == 0, done.stdout + done.stderr
        with (home / "log.txt").open("w") as log:
            process = subprocess.Popen([*command, "web"], stdout=log, stderr=log, **options)
        gitea = Gitea(f"http://127.0.0.1:{port}")

        def ready():
            assert process.poll() is None, (home / "log.txt").read_text()
            with suppress(httpx.TransportError):
                return gitea.api("team", "GET", "/version")

        eventually(ready)
        visitor = {"username": "visitor", "email": "visitor@example.invalid", "password": PASSWORD}
        gitea.api("team", "POST", "/admin/users", **visitor, must_change_password=False)
        yield gitea
    finally:
        if process:
            process.kill()
            process.wait()
        shutil.rmtree(home, ignore_errors=True)
