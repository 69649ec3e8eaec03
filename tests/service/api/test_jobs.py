import codecs
import json
import math
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from prometheus_client.parser import text_string_to_metric_families

from parity import Report
from tests.service.harness import FAILING, TINY, eventually, misbehaving

YAML = """\
# As someone saved it.
model: BERT-Attention
config: {hidden_size: 16, num_attention_heads: 2, layer_norm_eps: 1e-5}
dtype: bf16
probes: none
""".replace("\n", "\r\n")


@pytest.mark.parametrize(
    "spec",
    [
        {"model": "bert-attention", "config": {"hidden_size": 32, "num_attention_heads": 4}},
        {"model": "gpt2-lm", "config": {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 64}},
        {"model": "fairseq-mha", "config": {"embed_dim": 16, "num_heads": 2}},
    ],
    ids=lambda spec: spec["model"],
)
def test_each_model_goes_from_post_to_report(server, spec):
    response = server.http.post("/v1/jobs?wait=240", json=spec)
    assert response.status_code == 200
    job = response.json()
    report = Report.model_validate(job["report"])
    assert (job["state"], job["verdict"], report.verdict) == ("done", "pass", "pass"), (
        report.summary
    )
    assert {"output", "param_grad"} <= {row.kind for row in report.cases[0].tensors}
    assert report.environment.versions["torch"]
    assert server.http.get(response.headers["Location"]).json() == job


def test_a_fault_is_a_finished_job_whose_verdict_is_fail(server):
    job = server.run(FAILING)
    assert (job["state"], job["verdict"]) == ("done", "fail")
    assert job["margin"] > 1
    assert job["summary"] == job["report"]["summary"]
    [row] = server.http.get(f"/v1/jobs/{job['id']}/cases").json()
    assert (row["index"], row["verdict"]) == (0, "fail")
    assert server.http.get(f"/v1/jobs/{job['id']}/cases/0").json() == job["report"]["cases"][0]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (json.dumps(TINY).encode(), "application/x-www-form-urlencoded"),
        (codecs.BOM_UTF8 + YAML.encode(), "application/x-www-form-urlencoded"),
        (YAML.encode("utf-16"), "application/yaml"),
    ],
    ids=["curl json", "curl yaml", "utf-16"],
)
def test_a_body_is_read_whatever_its_content_type(server, body, content_type):
    headers = {"Content-Type": content_type}
    response = server.http.post("/v1/jobs?wait=240", content=body, headers=headers)
    assert response.json()["verdict"] == "pass", response.text


@pytest.mark.parametrize("first_line", ["model: bert-attention", "model: bert-attention  # ours"])
def test_yaml_that_curl_has_flattened_is_refused_not_half_read(server, first_line):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post("/v1/jobs", content=f"{first_line}dtype: bf16", headers=headers)
    assert response.status_code == 422
    assert "--data-binary" in response.json()["detail"]


def test_nan_survives_as_strict_json(server):
    job_id = server.run(misbehaving("not_a_number", diagnose=False))["id"]
    text = server.http.get(f"/v1/jobs/{job_id}").text
    job = json.loads(text, parse_constant=lambda word: pytest.fail(f"bare {word}"))
    assert job["verdict"] == "fail"
    rows = Report.model_validate(job["report"]).cases[0].tensors
    assert any(row.worst and math.isnan(row.worst.candidate) for row in rows)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"model": "bert-atention"}, "model", "Did you mean 'bert-attention'?"),
        ({**TINY, "dtpye": "fp16"}, "dtpye", "Did you mean 'dtype'?"),
        (
            {**TINY, "config": {"hidden_size": 10, "num_attention_heads": 4}},
            "config.num_attention_heads",
            "does not divide",
        ),
        ({**TINY, "device": "cuda:63"}, "device", "no 'cuda:63'"),
        ({**TINY, "inputs": {"batch": 2**20, "seq_len": 512}}, "inputs", "PARITY_MAX_CASE_MEMORY"),
        ({**TINY, "matrix": {"seed": [*range(99)], "name": [*range(99)]}}, "matrix", "limit"),
        ([], "", "empty"),
    ],
)
def test_a_bad_spec_is_refused_with_its_field_and_the_fix(server, body, field, words):
    response = server.http.post("/v1/jobs", json=body)
    assert (response.status_code, response.headers["content-type"]) == (
        422,
        "application/problem+json",
    )
    problem = response.json()
    assert (problem["status"], problem["code"]) == (422, "invalid-spec")
    assert problem["errors"][0]["field"] == field
    assert words in problem["errors"][0]["message"]


@pytest.mark.parametrize(
    ("method", "url", "status", "words"),
    [
        ("GET", "/v1/jobs/absent", 404, "no job 'absent'"),
        ("POST", "/v1/jobs/%00/cancel", 404, "no job"),
        ("GET", "/v1/models/gtp2-lm", 404, "Did you mean 'gpt2-lm'?"),
        ("GET", "/v1/jobs?verdit=fail", 422, "Did you mean 'verdict'?"),
        ("GET", "/v1/jobs?limit=0", 422, "limit"),
        ("POST", "/v1/jobs?wait=nan", 422, "wait"),
        ("POST", "/v1/jobs?requires=torch>>2", 422, "torch>=2.13"),
        ("DELETE", "/v1/jobs", 405, "DELETE"),
        ("GET", "/v1/nothing", 404, "/v1/nothing"),
    ],
)
def test_every_error_has_the_one_shape(server, method, url, status, words):
    response = server.http.request(method, url)
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    assert words in response.json()["detail"]


def test_a_body_past_a_limit_is_refused(server):
    def chunks():
        yield from [b" " * 2**20] * 3

    for body in (b" " * (2**21 + 1), chunks()):
        response = server.http.post("/v1/jobs", content=body)
        assert response.status_code == 413
        assert "2,097,152" in response.json()["detail"]
    aliases = "a0: &a0 [x, x]\n" + "".join(
        f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 26)
    )
    for body in (aliases, "[" * 50_000):
        response = server.http.post("/v1/jobs", content=body)
        assert response.status_code == 422
        assert "limit" in response.json()["detail"]


def test_a_job_that_no_worker_can_take_says_so_and_can_be_cancelled(server):
    job_id = server.submit(TINY, label="h100", requires="torch<1", wait=0.05)
    job = server.job(job_id)
    assert job["state"] == "queued"
    assert "lacks the label h100 and torch<1" in job["progress"]["blocked"]
    assert server.run(TINY, requires="torch>=2")["verdict"] == "pass"
    job = server.http.post(f"/v1/jobs/{job_id}/cancel").json()
    assert (job["state"], job["verdict"], job["report"]) == ("cancelled", None, None)


def test_cancelling_a_running_job_frees_its_slot(server):
    job_id = server.submit(misbehaving("hang"))

    def hanging():
        running = server.job(job_id)["progress"]["running"]
        return running and running[0]["side"] == "candidate"

    eventually(hanging)
    assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    done = server.run(TINY)
    assert done["verdict"] == "pass"
    assert server.http.post(f"/v1/jobs/{done['id']}/cancel").json() == done


def test_an_idempotency_key_makes_one_job(server):
    headers = {"Idempotency-Key": uuid4().hex}

    def post(spec):
        return server.http.post("/v1/jobs", json=spec, headers=headers)

    with ThreadPoolExecutor(6) as threads:
        assert len({response.json()["id"] for response in threads.map(post, [TINY] * 6)}) == 1
    conflict = post({**TINY, "seed": 1})
    assert (conflict.status_code, conflict.json()["code"]) == (409, "idempotency-conflict")


def test_jobs_are_listed_by_filter_and_page(server):
    tags = {"repository": uuid4().hex, "label": "nobody"}
    names = ["a_c", "abc", "100%", "Ünï"]
    ids = [server.submit({**TINY, "name": name}, branch=name, **tags) for name in names]
    for job_id in ids:
        server.http.post(f"/v1/jobs/{job_id}/cancel")

    def page(**query):
        query["repository"] = tags["repository"]
        found = server.http.get("/v1/jobs", params=query).json()
        return [job["name"] for job in found["jobs"]], found["next"]

    first, cursor = page(limit=3)
    assert first == names[:0:-1]
    assert page(limit=3, before=cursor) == (["a_c"], None)
    assert page(search="A_C")[0] == ["a_c"]
    assert page(search="%")[0] == ["100%"]
    assert page(branch="Ünï", state="cancelled")[0] == ["Ünï"]
    assert page(verdict="pass")[0] == []


def test_models_are_listed_with_implementations_and_schemas(server):
    models = {model["name"]: model for model in server.http.get("/v1/models").json()}
    assert {"bert-attention", "gpt2-lm", "fairseq-mha"} <= set(models)
    bert = models["bert-attention"]
    assert {"eager", "fused", "sdpa"} <= {each["name"] for each in bert["implementations"]}
    assert "hidden_size" in bert["config"]["properties"]


def test_metrics_and_logs_follow_a_job(server):
    def passed():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert any(s.name == "parity_slots" and s.value == 1 for s in samples)
        return next(s.value for s in samples if s.labels.get("status") == "pass")

    server.run(TINY)  # So that nothing of another test's is still to finish.
    before, job_id = passed(), server.run(TINY)["id"]
    assert passed() == before + 1

    def logged():
        lines = [json.loads(line) for line in server.log.splitlines() if job_id in line]
        return [line["message"].split()[0] for line in lines if line["job_id"] == job_id]

    eventually(lambda: logged() == ["Accepted", "Started", "Ended"])
