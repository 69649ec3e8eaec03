"""A person at a browser, against a real worker."""

import json
import shlex
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from parity_service.dashboard.examples import EXAMPLES
from playwright.sync_api import expect

from tests.service.harness import FAILING, misbehaving, parity

pytestmark = pytest.mark.long


def download(page, name):
    if not page.get_by_role("link", name=name, exact=True).is_visible():
        page.locator(".menu summary").click()
    with page.expect_download() as started:
        page.get_by_role("link", name=name, exact=True).click()
    return Path(started.value.path())


def test_from_the_form_to_the_failing_tensor(server, page):
    page.goto(f"{server.url}/new?model=bert-attention")
    page.get_by_label("hidden_size").fill("many")
    expect(page.locator("#errors-config-hidden_size")).to_contain_text("'many'")
    expect(page.get_by_label("hidden_size")).to_be_focused()
    page.get_by_label("hidden_size").fill("16")
    page.get_by_label("probes").fill("none")
    page.get_by_label("candidate's config").fill("layer_norm_eps: 1e-2")
    expect(page.locator("#command")).to_contain_text("layer_norm_eps")
    expect(page.locator("#errors-config-hidden_size")).to_be_empty()
    shown = json.loads(shlex.split(page.locator("#command").text_content())[-1])
    assert shown == {
        "model": "bert-attention",
        "candidate": {"config": {"layer_norm_eps": 0.01}},
        "config": {"hidden_size": 16},
        "probes": "none",
    }

    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("h1 .badge")).to_contain_text("fail")
    report = server.job(page.url.rpartition("/")[2])["report"]
    assert report["spec"]["config"] == shown["config"]
    expect(page.locator(".culprit")).to_have_text("output.LayerNorm")
    for part in (".verdict", ".culprit", ".lead .chart"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator(".settings")).to_contain_text("config.layer_norm_eps")

    assert json.loads(download(page, "JSON report").read_text()) == report
    assert ElementTree.parse(download(page, "JUnit XML")).find(".//failure") is not None
    assert zipfile.ZipFile(download(page, "Reproduction")).namelist()

    page.keyboard.press("Escape")
    page.locator("dt:text('How bad') + dd a").click()
    expect(page.locator("#tensor h2 .badge")).to_contain_text("fail")
    expect(page.locator("#tensor .chart.heat circle").first).to_be_attached()
    page.locator("#tensors tbody").get_by_role("link", name="output", exact=True).click()
    expect(page.locator("#tensor .chart.heat [data-cell=masked]").first).to_be_visible()
    expect(page.locator("#tensor .chart.bars .over").first).to_be_visible()
    expect(page.locator("#tensor tbody tr")).to_have_count(10)


def test_watching_cancelling_and_running_again(server, page):
    first = server.submit(misbehaving("hang"), branch="watched")
    page.goto(f"{server.url}/jobs/{first}")
    expect(page.locator("#live")).to_contain_text("candidate")
    expect(page.locator("#status")).to_contain_text("running")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_contain_text("cancelled")

    page.get_by_role("button", name="Run again").click()
    expect(page.locator("#live")).to_be_visible()
    second = page.url.rpartition("/")[2]
    assert second != first and server.job(second)["branch"] == "watched"
    server.http.post(f"/v1/jobs/{second}/cancel")
    expect(page.locator(".verdict")).to_have_text("Cancelled.")


def test_a_crash_names_its_side_and_opens_the_log(server, page):
    page.goto(f"{server.url}/jobs/{server.run(misbehaving('segfault'))['id']}")
    expect(page.locator("dt:text('Side') + dd")).to_have_text("candidate")
    expect(page.locator("#log .trouble").first).to_be_visible()


def test_the_examples_end_as_they_promise(server):
    for example in EXAMPLES:
        answer = server.http.post("/new", data={"spec": example.text})
        job = server.finished(answer.headers["location"].rpartition("/")[2])
        assert job["verdict"] == example.verdict


def test_the_report_as_one_file(tmp_path, page):
    (tmp_path / "spec.json").write_text(json.dumps(FAILING))
    assert parity("run", "spec.json", "--html", "report.html", cwd=tmp_path).returncode == 1
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert requests == [page.url]
    expect(page.locator("script")).to_have_count(0)
    # The policy admits the style by its hash, which must therefore be right.
    expect(page.locator("h1 .badge")).to_have_css("text-transform", "uppercase")
    page.locator("dt:text('How bad') + dd a").click()
    expect(page.locator(":target .chart.heat")).to_be_in_viewport()
    for target in page.locator("a[href]").evaluate_all(
        "all => all.map(a => a.getAttribute('href'))"
    ):
        assert page.locator(target).count() == 1
