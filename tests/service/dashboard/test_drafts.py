"""The form in a browser: a job runs exactly the text and the files that were last given."""

import hashlib
import json

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.conftest import Site
from tests.service.harness import FAILING, TINY

OWN = json.dumps(TINY | {"candidate": "kernel.py:optimize"})


@pytest.fixture(scope="module")
def coding(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("coding"), run_uploads="true", sandbox="auto") as running:
        yield running


def described(name, text):
    return f"{name} {len(text)} bytes, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def choose(page, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    page.get_by_label("Attached files").set_input_files(file)


def run(page):
    page.get_by_role("button", name="Run", exact=True).click()
    page.wait_for_url("**/jobs/*")
    return page.url.rpartition("/")[2]


def edit(page, site, files, spec=OWN):
    parts = [("file", each) for each in files.items()]
    job = site.http.post("/v1/jobs", data={"spec": spec}, files=parts).json()["id"]
    page.goto(f"{site.url}/jobs/{job}")
    page.get_by_role("link", name="Edit").click()


def test_back_runs_the_changed_file_again(coding, page):
    edit(page, coding, {"kernel.py": "sound"})
    expect(page.locator("#attached")).to_have_text(described("kernel.py", "sound"))
    choose(page, "kernel.py", "faulty")
    for _ in range(2):
        expect(page.locator("#attached")).to_have_text(described("kernel.py", "faulty"))
        job = run(page)
        expect(page.locator("#files")).to_have_text(described("kernel.py", "faulty"))
        coding.http.post(f"/v1/jobs/{job}/cancel")
        page.go_back()
        page.reload()


def test_a_file_that_was_replaced_just_before_run_never_comes_back(coding, page):
    edit(page, coding, {"kernel.py": "sound"})
    page.route("**/new/check", lambda route: route.fulfill(status=204))
    choose(page, "kernel.py", "faulty")
    run(page)
    expect(page.locator("#files")).to_have_text(described("kernel.py", "faulty"))
    page.unroute("**/new/check")
    with page.expect_response("**/new/check"):
        page.go_back()
    expect(page.locator("#attached")).not_to_contain_text(described("kernel.py", "sound"))


def test_a_late_answer_does_not_bring_the_older_file_back(coding, page):
    edit(page, coding, {"kernel.py": "sound"})
    held = []
    page.route("**/new/check", lambda route: held.append(route), times=1)
    with page.expect_request("**/new/check"):
        page.get_by_label("Spec").fill(OWN)
    choose(page, "kernel.py", "faulty")
    held[0].continue_()
    expect(page.locator("#attached")).to_have_text(described("kernel.py", "faulty"))


def test_a_chosen_file_replaces_the_one_in_a_folder_or_is_refused(coding, page):
    edit(page, coding, {"kernel.py": "ab", "ops/norm.py": "old", "a/x.py": "11", "b/x.py": "22"})
    choose(page, "norm.py", "newer")
    expect(page.locator("#attached label").nth(1)).to_have_text(described("ops/norm.py", "newer"))
    choose(page, "x.py", "which")
    expect(page.locator("#errors")).to_contain_text("could replace 'a/x.py' or 'b/x.py'")
    expect(page.locator("#attached label")).to_have_count(4)
    assert page.get_by_label("Attached files").input_value()


def test_pasted_yaml_and_its_files_outlast_a_models_tab(coding, page):
    page.goto(f"{coding.url}/new?yaml=1")
    page.get_by_label("Spec").fill(OWN)
    expect(page.locator("#errors")).to_contain_text("Choose 'kernel.py' under \"Attached")
    choose(page, "kernel.py", "mine")
    expect(page.locator("#standing")).to_contain_text("The spec is valid")
    page.get_by_role("link", name="gpt2-lm").click()
    page.get_by_role("link", name="Paste YAML").click()
    expect(page.get_by_label("Spec")).to_have_value(OWN)
    expect(page.locator("#attached")).to_have_text(described("kernel.py", "mine"))


def test_back_shows_each_jobs_own_draft(site, page):
    for name in ("first", "second"):
        page.goto(f"{site.url}/new?job={site.submit({'model': 'sdpa', 'name': name})}")
        page.get_by_label("Spec").fill(f"model: sdpa\nname: {name}, edited")
    page.go_back()
    expect(page.locator("#command")).to_contain_text("first, edited")
    page.go_forward()
    expect(page.locator("#command")).to_contain_text("second, edited")


@pytest.mark.parametrize("scripts", [True, False])
def test_run_cancel_back_run_starts_a_job(site, browser, scripts):
    with browser.new_context(java_script_enabled=scripts) as context:
        page = context.new_page()
        page.goto(f"{site.url}/new?example=pass")
        started = []
        for _ in range(3):
            started.append(run(page))
            assert site.job(started[-1])["state"] == "queued"
            site.http.post(f"/v1/jobs/{started[-1]}/cancel")
            page.go_back()
    assert len(set(started)) == 3


def test_a_service_that_takes_no_code_takes_only_what_the_spec_names_as_data(site, page):
    def post(spec, **files):
        parts = [("file", (name.replace("_", "."), text)) for name, text in files.items()]
        return site.http.post("/v1/jobs", data={"spec": json.dumps(spec)}, files=parts)

    accepting = TINY | {"accepted": "known.json"}
    assert post(accepting, known_json="{}").status_code == 202
    for refused in (
        post(accepting, known_json="{}", other_py="x"),
        post(json.loads(OWN) | {"accepted": "kernel.py"}, kernel_py="x"),
    ):
        assert refused.json()["code"] == "uploads-off"

    edit(page, site, {"known.json": "{}"}, json.dumps(accepting))
    expect(page.locator("#attached")).to_have_text(described("known.json", "{}"))
    choose(page, "known.json", "{ }")
    expect(page.locator("#attached")).to_have_text(described("known.json", "{ }"))
    choose(page, "known (1).json", "{  }")
    expect(page.locator("#errors")).to_contain_text("the spec does not name it as data")
    page.get_by_role("checkbox", name="known (1).json").uncheck()
    run(page)
    expect(page.locator("#files")).to_have_text(described("known.json", "{ }"))


@pytest.mark.long
def test_a_difference_is_accepted_on_a_default_service(server, page, tmp_path):
    page.goto(f"{server.url}/jobs/{server.run(FAILING | {'name': 'lived with'})['id']}")
    page.get_by_label("Why this difference is acceptable").fill("We train with it.")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download known.json").click()
    download.value.save_as(tmp_path / "known.json")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Spec").fill(page.get_by_label("Spec").input_value() + "accepted: known.json")
    page.get_by_label("Attached files").set_input_files(tmp_path / "known.json")
    run(page)
    expect(page.locator(".verdict.pass")).to_contain_text("accepted")


def test_a_missing_files_message_points_to_the_chooser(site, page):
    page.goto(f"{site.url}/new?yaml=1")
    page.get_by_label("Spec").fill(json.dumps(TINY | {"accepted": "known.json"}))
    expect(page.locator("#errors")).to_contain_text('under "Attached files", below')
