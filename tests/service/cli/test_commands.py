import json
import re
import signal
import subprocess
import sys

import numpy
import psutil
import pytest

from parity import Report
from tests.programs import require
from tests.service.harness import (
    CANDIDATES,
    FAILING,
    PARITY,
    TINY,
    Process,
    Server,
    environment,
    eventually,
    free_port,
    misbehaving,
    parity,
)

pytestmark = pytest.mark.long


def write(folder, spec):
    (path := folder / "spec.json").write_text(json.dumps(spec))
    return path


def test_run_prints_the_terminal_report_and_exits_with_the_verdict(tmp_path):
    done = parity("run", write(tmp_path, [TINY, FAILING]))
    assert done.returncode == 1
    assert done.stdout.startswith("FAIL")
    assert "[2/2] fail" in done.stderr


def test_an_interrupted_run_prints_what_it_had_found_and_is_no_pass(tmp_path):
    spec = write(tmp_path, misbehaving("hangs_in_the_search", probes="auto"))
    with subprocess.Popen(
        [*PARITY, "run", spec, "--json"],
        env=environment({"GATE": tmp_path}),
        stdout=subprocess.PIPE,
    ) as process:
        eventually((tmp_path / "hanging").exists)
        process.send_signal(signal.SIGINT)
        report = Report.model_validate_json(process.stdout.read())
    assert (process.returncode, report.verdict) == (130, "inconclusive")
    assert "hangs_in_the_search matches" in report.cases[0].notes[0]


def test_a_name_that_the_locale_cannot_spell_does_not_cost_the_report():
    ran = parity("run", "-", input=json.dumps({**TINY, "name": "café"}), PYTHONIOENCODING="ascii")
    assert (ran.returncode, ran.stdout.split()[1]) == (0, "café:")


def test_a_candidate_can_neither_spoil_the_json_nor_choose_the_exit_status(tmp_path):
    (tmp_path / "kernels.py").write_text((CANDIDATES / "misbehaving.py").read_text())
    spec = write(tmp_path, {**TINY, "candidate": ["kernels.py:chatter", "kernels.py:exit_quietly"]})
    done = parity("run", spec, "--json")
    assert done.returncode == 3
    assert [case.verdict for case in Report.model_validate_json(done.stdout).cases] == [
        "pass",
        "error",
    ]
    assert "from Python\nfrom C" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["run", "-"], {}, "Did you mean 'gpt2-lm'?"),
        (["run", "absent.yaml"], {}, "Cannot read 'absent.yaml'"),
        (["run", "spec.json", "--html", "."], {}, "Cannot write to ."),
        (["submit", "spec.json", "--server", "ftp://x"], {}, "not a server's address"),
        (["record", "spec.json", "-o", "."], {}, "--output: Cannot write ."),
        (["repro", "spec.json", "-o", "absent/a.zip"], {}, "--output: Cannot write absent"),
        (["models", "brt"], {}, "No model named 'brt'"),
        (["serve", "--port", "70000"], {}, "PARITY_PORT"),
        (["serve", "--allow", "absent"], {}, "absent is not a folder"),
        (["worker"], {"job_memory": "lots"}, "PARITY_JOB_MEMORY"),
        (["token", "create", "a"], {"database_url": "mysql://u:hunter2@h/d"}, "postgresql://"),
        (["serve", "--port", "0", "--run-uploads"], {"PATH": "/absent"}, "apt install bubblewrap"),
        (["accept", "spec.json", "--reason", "x"], {}, "is not a report"),
        (["run", "task.py"], {}, "Name its solution too"),
        (["backup", "out.db"], {}, "There is no database"),
        (["restore", "spec.json"], {}, "not from `parity backup`"),
    ],
)
def test_bad_usage_is_status_2_with_a_message(tmp_path, arguments, settings, words):
    write(tmp_path, TINY)
    done = parity(*arguments, cwd=tmp_path, input="model: gtp2-lm", **settings)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr


def test_a_port_in_use_is_named(server, tmp_path):
    done = parity("serve", "--port", server.url.rpartition(":")[2], cwd=tmp_path)
    assert done.returncode == 2
    assert "--port" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        (["--help"], {"torch", "pydantic", "sqlalchemy", "fastapi", "httpx"}),
        (["run", "-"], {"torch", "sqlalchemy", "fastapi", "httpx"}),
    ],
)
def test_help_and_a_refusal_import_nothing_heavy(arguments, unneeded):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "parity_service", *arguments],
        input="modle: gpt2-lm",
        env=environment({}),
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & unneeded


def test_the_api_process_never_loads_torch(server):
    server.run(TINY)
    assert not any("libtorch" in m.path for m in psutil.Process(server.process.pid).memory_maps())


def test_models_lists_and_describes():
    assert "fused (default candidate)" in parity("models").stdout
    assert "hidden_size" in parity("models", "bert-attention").stdout
    assert "\nconfig\n" not in parity("models", "sdpa").stdout


def test_help_cuts_no_commands_summary_short():
    assert not re.search(r"\w\.\.\.$", parity("--help", COLUMNS=80).stdout, re.M)


def test_submit_waits_for_the_report_and_tags_the_job(server, tmp_path):
    spec = write(tmp_path, FAILING)
    done = parity("submit", spec, "--server", server.url, "--json", "--commit", "c0ffee")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "fail")
    job_id = done.stderr.split("/jobs/")[1].split()[0]
    assert server.job(job_id)["commit"] == "c0ffee"


def test_submit_uploads_the_specs_data_and_the_job_runs_on_it(server, tmp_path):
    numpy.savez(
        tmp_path / "inputs.npz", hidden_states=numpy.random.default_rng(0).random((3, 5, 16))
    )
    spec = {key: TINY[key] for key in ("model", "config", "probes")}
    spec = write(tmp_path, {**spec, "matrix": {"data.inputs": ["inputs.npz"]}})
    done = parity("submit", spec, "--json", server=server.url)
    assert done.returncode == 0, done.stdout + done.stderr
    report = Report.model_validate_json(done.stdout)
    assert report.cases[0].parameters["data.inputs"].startswith("upload:")
    assert report.cases[0].tensors[0].shape == [3, 5, 16]
    again = ["submit", spec, "--json", "--no-wait", "--idempotency-key", tmp_path.name]
    first, second = (json.loads(parity(*again, server=server.url).stdout) for _ in range(2))
    history = server.http.get("/v1/jobs", params={"history_key": first["history_key"]}).json()
    assert first["id"] == second["id"] and len(history["jobs"]) == 2


def test_submit_uploads_a_folder_that_is_a_dump(server, tmp_path):
    spec = {"model": "sdpa", "inputs": {"seq_len": 4}, "candidate": {"dump": "dump"}}
    (tmp_path / "dump").mkdir()
    numpy.save(tmp_path / "dump/stray.npy", numpy.random.default_rng(0).random((3, 5)))
    done = parity("submit", write(tmp_path, spec), "--json", server=server.url)
    report = Report.model_validate_json(done.stdout)
    assert report.spec["candidate"]["dump"].startswith("upload:")
    assert (report.verdict, report.cases[0].dump.unpaired) == ("inconclusive", ["stray"])


def test_an_accepted_difference_passes_and_says_so(server, tmp_path):
    failed = server.run(FAILING)
    (tmp_path / "report.json").write_text(json.dumps(failed["report"]))
    done = parity("accept", "report.json", "--reason", "agreed in review", cwd=tmp_path)
    assert "Accepted: output.LayerNorm" in done.stdout
    offered = server.http.get(f"/jobs/{failed['id']}/known.json?reason=agreed in review")
    assert offered.text == (tmp_path / "known.json").read_text()
    done = parity(
        "submit", write(tmp_path, FAILING | {"accepted": "known.json"}), server=server.url
    )
    assert done.returncode == 0 and "accepted" in done.stdout.splitlines()[0]


def test_submit_shows_the_servers_refusal(server, tmp_path):
    done = parity("submit", write(tmp_path, {**TINY, "device": "cuda:63"}), server=server.url)
    assert done.returncode == 2
    assert "no 'cuda:63'" in done.stderr


def test_submit_rides_out_an_outage_with_one_job(tmp_path):
    server = Server(tmp_path, "--no-worker")
    client = Process(tmp_path, "submit", write(tmp_path, TINY), "--server", server.url).launch()
    try:
        eventually(lambda: "Waiting for" in client.log)
        with server:
            eventually(lambda: "No worker is live" in client.log)
            server.kill()
            server.start()
            [job] = server.http.get("/v1/jobs").json()["jobs"]
            server.http.post(f"/v1/jobs/{job['id']}/cancel")
            assert client.process.wait(120) == 3
    finally:
        client.stop()
    assert "Cancelled" in client.log


def test_submit_gives_up_on_a_server_that_stays_away(tmp_path):
    server = f"127.0.0.1:{free_port()}"
    done = parity("submit", write(tmp_path, TINY), "--server", server, "--patience", "0.3")
    assert done.returncode == 3
    assert "Gave up" in done.stderr


def test_doctor_tries_the_engine_and_names_what_is_wrong(tmp_path):
    require("bwrap")
    url = f"postgresql://parity:hunter2@127.0.0.1:{free_port()}/parity"
    done = parity("doctor", "--json", cwd=tmp_path, database_url=url, slot=2)
    found = {each["subject"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 3
    assert (found["engine"]["status"], found["database"]["status"]) == ("ok", "problem")
    assert found["sandbox"]["status"] == "ok", found["sandbox"]
    assert "pip install" not in done.stdout, "make install has every extra"
    assert "Did you mean 'PARITY_SLOTS'?" in found["settings"]["message"]
    assert "hunter2" not in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []
