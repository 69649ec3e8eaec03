import io
import json
import zipfile

import pytest

from tests.service.harness import parity

pytestmark = pytest.mark.long

# `sdpa` needs no transformers, which each of these tests' processes would import.
SIZES = {"batch": 2, "heads": 2, "seq_len": 6, "head_dim": 4}
SWEEP = {
    "model": "sdpa",
    "inputs": SIZES,
    "probes": "none",
    "matrix": {"tolerance": ["auto", {"rtol": 0, "atol": 0}]},
}


def test_the_download(server):
    job = server.run(SWEEP)
    assert [case["verdict"] for case in job["report"]["cases"]] == ["pass", "fail"]
    url = f"/v1/jobs/{job['id']}/cases/{{}}/repro.zip"
    assert server.http.get(url.format(0)).json()["code"] == "nothing-to-reproduce"
    assert server.http.get(url.format(2)).status_code == 404
    early = server.http.get(url.format(1), params={"wait": 0})
    assert (early.status_code, early.headers["retry-after"]) == (202, "2")
    answer = server.http.get(url.format(1), params={"wait": 300}, timeout=310)
    assert answer.status_code == 200, answer.text
    assert answer.headers["content-disposition"].startswith("attachment")
    names = zipfile.ZipFile(io.BytesIO(answer.content)).namelist()
    assert {f"reproduction/{n}" for n in ("repro.py", "spec.json", "inputs.safetensors")} < {*names}
    assert server.http.get(url.format(1), params={"wait": 0}).content == answer.content


def test_the_command_takes_a_report(server, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(server.run(SWEEP)))
    refused = parity("repro", "job.json", "--case", 2, cwd=tmp_path)
    assert (refused.returncode, refused.stderr) == (
        2,
        "error: --case: Got 2; the cases are 0 to 1.\n",
    )
    done = parity("repro", "job.json", "-o", "bug.zip", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    spec = json.loads(zipfile.ZipFile(tmp_path / "bug.zip").read("reproduction/spec.json"))
    assert spec["tolerance"]["atol"] == 0
