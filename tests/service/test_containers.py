"""No container engine is assumed: the compose file is validated, and its commands and settings are
run as plain processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import require
from tests.service.harness import TINY, Process, Server, environment, parity

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


def compose_config(*options, **variables):
    command = [
        require("docker-compose"),
        "--env-file",
        os.devnull,
        "--profile",
        "gpu",
        *options,
        "config",
    ]
    return subprocess.run(
        [*command, "--format", "json"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )


def services(password, **variables):
    done = compose_config(POSTGRES_PASSWORD=password, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_there_is_no_default_password():
    done = compose_config()
    assert done.returncode != 0
    assert "POSTGRES_PASSWORD" in done.stderr


def test_workers_can_scale_and_only_the_api_is_published():
    found = services("x", WORKERS="3", GPUS="2")
    assert found["worker"]["deploy"]["replicas"] == 3
    assert found["gpu-worker"]["command"] == ["worker", "--slots", "2"]
    assert found["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1
    assert [name for name, service in found.items() if "ports" in service] == ["api"]
    assert not any("container_name" in service for service in found.values())
    assert found["gpu-worker"]["profiles"] == ["gpu"]
    for name in ("api", "worker", "gpu-worker"):
        assert f" AS {found[name]['build']['target']}\n" in DOCKERFILE


def test_the_sandboxs_options_go_to_the_workers_alone():
    files = "-f", "compose.yaml", "-f", "docker/compose.sandbox.yaml"
    found = json.loads(compose_config(*files, POSTGRES_PASSWORD="x").stdout)["services"]
    for name in ("api", "worker", "gpu-worker"):
        assert {"PARITY_RUN_UPLOADS", "PGPASSWORD"} <= set(found[name]["environment"])
        assert ("seccomp=unconfined" in found[name]["security_opt"]) == (name != "api")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_is_not_root_and_has_the_pinned_torch_and_its_files(target):
    stage = DOCKERFILE.split(f" AS {target}\n")[1].split("\nFROM ")[0]
    assert re.findall(r"^USER (.*)", stage, re.MULTILINE) == ["10001"]
    assert re.search(r"torch==\S+", (ROOT / "constraints.txt").read_text())[0] in stage
    let_in = (ROOT / ".dockerignore").read_text().split()
    for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE):
        for source in line.split():
            assert (ROOT / source).exists()
            assert f"!{source}" in let_in


def test_the_compose_files_commands_and_settings_run_a_job(postgres, tmp_path):
    found = services(postgres.password)
    database = postgres.new_database().partition("@")[2]

    def settings(name):
        given = found[name]["environment"]
        url = given["PARITY_DATABASE_URL"].replace("postgres:5432/parity", database)
        return given | {"PARITY_DATABASE_URL": url, "health_file": tmp_path / name / "heartbeat"}

    def healthy(name, port):
        check = [sys.executable, ROOT / "docker/healthcheck.py"]
        return not subprocess.call(check, env=environment(settings(name) | {"port": port}))

    for name in ("api", "worker"):
        (tmp_path / name).mkdir()
    api = Server(tmp_path / "api", *found["api"]["command"][1:], **settings("api"))
    worker = Process(tmp_path / "worker", *found["worker"]["command"], **settings("worker"))
    port = api.url.rpartition(":")[2]
    assert not healthy("worker", port)
    token = api.command("token", "create", "admin", "--scope", "admin").stdout.strip()
    with worker:
        assert healthy("worker", port)
        assert not healthy("api", port)
        with api:
            assert healthy("api", port)
            done = parity("submit", "-", input=json.dumps(TINY), server=api.url, token=token)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "api/data").exists()
    assert not (tmp_path / "worker/data").exists()
