"""No container engine is assumed: the compose file is validated, and its commands and settings are
run as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from parity_service.isolation.sandbox import SPARE_PROC

from tests.programs import require
from tests.service.forges.conftest import mock  # noqa: F401
from tests.service.forges.mocks import TOKEN
from tests.service.forges.projects import commit_files, signed
from tests.service.harness import TINY, Process, Server, environment, eventually, parity

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
IN_THE_SANDBOX = {
    "parity.yaml": json.dumps(TINY | {"candidate": "kernel.py:optimize"}),
    "kernel.py": "import os\nassert os.environ['USER'] == 'job'\noptimize = lambda module: module",
}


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


def test_the_gpu_worker_has_shared_memory_and_a_proc_for_its_sandbox():
    config = json.loads(compose_config(POSTGRES_PASSWORD="x").stdout)
    worker = config["services"]["gpu-worker"]
    assert int(worker["shm_size"]) >= 2**30
    mounted = {each["target"]: each["source"] for each in worker["volumes"]}
    assert config["volumes"][mounted[SPARE_PROC]]["driver_opts"]["type"] == "proc"
    assert mounted["/home/parity/.cache"] == "cache"


def test_the_sandboxs_options_go_to_the_workers_alone():
    found = services("x")
    needed = {f"{name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")}
    for name in ("api", "worker", "gpu-worker"):
        options = {"no-new-privileges:true", *(needed if name != "api" else ())}
        assert (set(found[name]["security_opt"]), found[name]["cap_drop"]) == (options, ["ALL"])
        assert not {"PARITY_RUN_UPLOADS", "PARITY_SANDBOX"} & set(found[name]["environment"])


def test_uploaded_code_is_turned_on_by_its_own_file():
    files = "-f", "compose.yaml", "-f", "docker/compose.sandbox.yaml"
    found = json.loads(compose_config(*files, POSTGRES_PASSWORD="x").stdout)["services"]
    for name in ("api", "worker", "gpu-worker"):
        assert {"PARITY_RUN_UPLOADS", "PGPASSWORD"} <= set(found[name]["environment"])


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


def test_the_manuals_steps_for_compose_run_a_job_and_gate_a_commit(postgres, mock, tmp_path):  # noqa: F811
    require("bwrap")
    section = (ROOT / "docs/service.md").read_text().split("### Docker")[1].split("\n### ")[0]
    steps = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines()
    script = "\n".join(step for step in steps if not step.startswith("docker "))
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    variables = {"PATH": os.environ["PATH"], "POSTGRES_PASSWORD": postgres.password}
    config = [require("docker-compose"), "config", "--format", "json"]
    found = json.loads(subprocess.check_output(config, cwd=tmp_path, env=variables))["services"]
    database = postgres.new_database().partition("@")[2]

    def settings(name):
        given = found[name]["environment"]
        url = given["PARITY_DATABASE_URL"].replace("postgres:5432/parity", database)
        # The API's container cannot make a sandbox.
        own = {"PATH": "/absent"} if name == "api" else {"sandbox": ""}
        own["health_file"] = tmp_path / name / "heartbeat"
        return given | own | {"PARITY_DATABASE_URL": url}

    def healthy(name, port):
        check = [sys.executable, ROOT / "docker/healthcheck.py"]
        return not subprocess.call(check, env=environment(settings(name) | {"port": port}))

    def run(words):
        (step,) = (
            step for step in steps if step.startswith(f"docker compose run --rm api {words}")
        )
        step = step.replace("https://github.com", mock.url)
        done = parity(
            *step.split()[5:], cwd=tmp_path / "api", input=TOKEN, port=port, **settings("api")
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    for name in ("api", "worker"):
        (tmp_path / name).mkdir()
    api = Server(tmp_path / "api", *found["api"]["command"][1:], **settings("api"))
    worker = Process(tmp_path / "worker", *found["worker"]["command"], **settings("worker"))
    port = api.port
    assert not healthy("worker", port)
    token = run("token create")
    with worker:
        assert healthy("worker", port)
        assert not healthy("api", port)
        with api:
            assert healthy("api", port)
            done = parity("submit", "-", input=json.dumps(TINY), server=api.url, token=token)
            assert done.returncode == 0, done.stderr

            run("repo add")
            commit = commit_files(mock.root / "acme/kernels", IN_THE_SANDBOX)
            about = {"full_name": "acme/kernels"}
            body = json.dumps({"ref": "refs/heads/main", "after": commit, "repository": about})
            headers = signed(
                "github", "push", body.encode(), settings("api")["PARITY_WEBHOOK_SECRET"]
            )
            assert api.http.post("/v1/hooks/github", content=body, headers=headers).is_success
            verdict = eventually(
                lambda: set(mock.states("acme/kernels", commit)) - {"pending"}, 240
            )
    assert verdict == {"success"}, worker.log
    assert not (tmp_path / "api/data").exists()
    assert not (tmp_path / "worker/data").exists()
