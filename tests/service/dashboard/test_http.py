"""What holds without a browser: headers, refusals, and forms as plain posts."""

import hashlib
import html
import re
import subprocess

import pytest
from parity_service.dashboard.templating import STATIC

from tests.programs import require
from tests.service.dashboard.conftest import Site
from tests.service.dashboard.reports import case, full_case, report, store


def shown(response, element_id):
    """The text of an element that holds no other of its kind."""
    found = re.search(rf'<(\w+) id="{element_id}"[^>]*>(.*?)</\1>', response.text, re.DOTALL)
    return html.unescape(re.sub("<[^>]+>", "", found[2]))


def test_htmx_is_the_file_that_its_notice_describes():
    digest = hashlib.sha256((STATIC / "vendor/htmx.min.js").read_bytes()).hexdigest()
    assert f"sha256: {digest}" in (STATIC / "vendor/htmx.txt").read_text()


@pytest.mark.parametrize("path", ["/", "/docs", "/jobs/none", "/v1/jobs", "/static/icon.svg"])
def test_every_answer_has_a_strict_policy(site, path):
    policy = site.http.get(path).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_the_reference_has_every_route(site):
    text = site.http.get("/docs").text
    assert all(
        f"<code>{path}</code>" in text for path in site.http.get("/openapi.json").json()["paths"]
    )
    assert set(re.findall('href="#(schema-[^"]+)"', text)) <= set(re.findall('id="([^"]+)"', text))


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://example.invalid"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_no_form_takes_a_post_from_another_site(site, headers):
    job = site.submit({"model": "sdpa"})
    before = site.http.get("/v1/jobs").json()
    paths = ["/new", "/new/check", f"/jobs/{job}/cancel", f"/jobs/{job}/again", "/ops/approve"]
    for path in [*paths, "/ops/messages/1/redeliver", "/sign-in", "/sign-out"]:
        answer = site.http.post(path, data={"spec": "model: sdpa"}, headers=headers)
        assert answer.status_code == 403 and "may not use this service" in answer.text, path
    assert site.http.get("/v1/jobs").json() == before


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [
        ("/nowhere", 404, "Not Found"),
        ("/jobs/none", 404, "There is no job"),
        ("/jobs/{job}/cases/1", 404, "no result for case 1"),
        ("/jobs/{job}/cases/" + "9" * 30, 404, "no result for case"),
        ("/jobs/{job}/cases/0?tensor=1", 404, "no tensor number 1"),
        ("/jobs/{job}/cases/0?sort=colour", 422, "max_abs"),
        ("/jobs/{job}/report.pdf", 422, "json"),
        ("/?staus=fail", 422, "Did you mean 'status'?"),
        ("/?before=" + "9" * 30, 422, "before"),
        ("/new?model=gpt2", 404, "Did you mean 'gpt2-lm'?"),
        ("/new?job={job}&smallest=0", 404, "no such spec"),
        ("/history/none", 404, "history key"),
        ("/compare?a={job}&b=%23" + "9" * 30, 404, "There is no job"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(site, path, status, reason):
    job = store(site.service, report(case()))
    answer = site.http.get(path.format(job=job), headers={"Accept": "text/html"})
    assert answer.status_code == status and answer.headers["content-type"].startswith("text/html")
    assert reason in html.unescape(answer.text)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("config.n_layer", "0", "Got 0"),
        ("config.n_layer", "[1,", "YAML"),
        ("inputs.padding", "above", "above"),
        ("candidate.name", "optimised", "Did you mean 'optimized'?"),
        ("candidate.options.head_pieces", "x", "'x'"),
        ("candidate.config", "n_embed: 4", "Did you mean 'n_embd'?"),
        ("candidate.config", "4", "key: value"),
        ("tolerance", "{rtol: 1}", "atol"),
        ("matrix", "dtype: []", "empty"),
        ("pretrained", "/a/folder", "PARITY_ALLOWED_FOLDERS"),
    ],
)
def test_an_error_stands_beside_its_field(site, field, value, reason):
    answer = site.http.post("/new", data={"model": "gpt2-lm", field: value})
    assert answer.status_code == 422
    assert reason in shown(answer, "errors-" + field.replace(".", "-"))


def test_each_models_form_is_served(site):
    for model in site.http.get("/v1/models").json():
        text = site.http.get("/new", params={"model": model["name"]}).text
        for part in ("config", "inputs"):
            assert all(f'name="{part}.{key}"' in text for key in model[part]["properties"])


@pytest.mark.parametrize(
    "form",
    [
        {"model": "sdpa", "name": "it's $(echo) `echo` \\n", "inputs.causal": "false"},
        {"spec": "model: sdpa\r\nname: it's $(echo) `echo` \\n\r\ninputs: {causal: false}"},
    ],
)
def test_the_command_submits_what_the_form_would(site, form):
    require("curl")
    command = shown(site.http.post("/new/check", data=form), "command").replace("wait=60", "wait=0")
    subprocess.run(["sh", "-c", f"{command} --noproxy '*'"], check=True, capture_output=True)
    assert site.http.post("/new", data=form).status_code == 303
    specs = {
        shown(site.http.get(f"/jobs/{job['id']}"), "spec")
        for job in site.http.get("/v1/jobs", params={"limit": 2}).json()["jobs"]
    }
    assert len(specs) == 1 and "it's $(echo) `echo` \\n" in specs.pop()


def test_a_form_past_its_limits_is_refused(site):
    assert site.http.post("/new", content=b"a=1&" * 1100).status_code == 400
    assert site.http.post("/new", content=b"spec=\xff").status_code == 400
    assert site.http.post("/new", data={"spec": "x" * 2**21 + "x"}).status_code == 422


def test_a_job_that_ended_with_no_case_has_a_page_and_downloads(site):
    job = store(site.service, report())
    for rest in ("", "/log", "/report.html", "/report.xml"):
        assert site.http.get(f"/jobs/{job}{rest}").status_code == 200
    assert "No case ran." in site.http.get(f"/jobs/{job}").text


def test_behind_a_proxy_every_link_starts_with_its_path(tmp_path):
    with Site(tmp_path, public_url="http://127.0.0.1/parity") as site:
        job = store(site.service, report(full_case(), case()), commit="abcd", history_key="key")
        pages = ("/", "/new", "/history", "/history/key", "/ops", "/docs", "/compare?a=1&b=1")
        for path in (*pages, f"/jobs/{job}", f"/jobs/{job}/cases/0"):
            links = re.findall(
                '(?:href|src|action|hx-get|hx-post)="([^"#]+)', site.http.get(path).text
            )
            assert links and all(link.startswith("/parity/") for link in links), path
        assert site.http.post(f"/jobs/{job}/again").headers["location"].startswith("/parity/jobs/")
