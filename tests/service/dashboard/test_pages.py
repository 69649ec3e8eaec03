"""Each page in a browser, over stored jobs whose every figure is known."""

import math

import pytest
from parity_service.access.scopes import Scope
from parity_service.access.tokens import create_token, revoke_token
from parity_service.notify import outbox
from parity_service.store.columns import now
from playwright.sync_api import expect

from tests.service.dashboard.conftest import Site
from tests.service.dashboard.reports import HOSTILE, case, descend, full_case, report, store, tensor
from tests.service.forges.mocks import MockForge
from tests.service.forges.projects import Project, any_commit
from tests.service.harness import TINY


def texts(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def test_an_empty_service_offers_examples(site, page):
    page.goto(site.url)
    page.get_by_role("button", name="Run the example that fails").click()
    expect(page.locator("#live")).to_contain_text("Waiting for a worker, next in line")
    page.get_by_role("link", name="See the workers").click()
    expect(page.locator("#workers")).to_contain_text("parity worker")
    page.locator("#queue").get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_contain_text("cancelled")


def test_counts_filter_and_the_address_keeps_the_state(site, page):
    for number in range(60):
        ratio = 9 if number % 20 == 7 else 0.1
        store(site.service, report(case(ratio=ratio)), f"paged {number:02} 100%")
    page.goto(site.url)
    page.keyboard.press("/")
    page.keyboard.type("PAGED 0%")
    page.keyboard.press("Enter")
    expect(page.locator(".filters a")).to_have_text(["All 60", "✕ Fail 3", "✓ Pass 57"])
    names = page.locator("tbody th > a")
    first = texts(names)
    assert first == [f"paged {number:02} 100%" for number in range(59, 9, -1)]
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_count(10)
    page.get_by_role("link", name="Newer").click()
    expect(names).to_have_text(first)
    expect(page.get_by_role("link", name="Newer")).to_have_count(0)
    page.get_by_role("link", name="Fail 3").click()
    page.wait_for_url("**status=fail*")
    page.reload()
    expect(names).to_have_text(["paged 47 100%", "paged 27 100%", "paged 07 100%"])
    assert "No job matches" in site.http.get("/", params={"q": "p_ged"}).text


def test_tensors_come_worst_first_and_sort(site, page):
    rows = [tensor("b", 0.5), tensor("a", 3), tensor("d", math.nan), tensor("c", 40, kind="update")]
    job = store(site.service, report(case(ratio=40, tensors=rows), case(), case(ratio=2)))
    page.goto(f"{site.url}/jobs/{job}/cases/0")
    names = page.locator("#tensors tbody th a")
    expect(names).to_have_text(["d", "c", "a", "b"])
    expect(page.locator("#tensors .ratio").first).to_have_text("NaN")
    for expected in (["a", "b", "c", "d"], ["d", "c", "b", "a"]):
        page.locator("thead").get_by_role("link", name="Tensor").click()
        expect(names).to_have_text(expected)
    names.last.click()
    expect(page.locator("#tensor h2 code")).to_have_text("a")
    expect(names).to_have_text(["d", "c", "b", "a"])
    page.keyboard.press("j")
    page.wait_for_url("**/cases/2")


def test_history_finds_the_break_and_what_changed(site, page):
    def run(commit, torch, *ratios):
        members = [case(name, ratio, "norm") for name, ratio in zip("xy", ratios, strict=True)]
        finished = report(*members, versions={"torch": torch})
        return store(site.service, finished, "nightly", commit=commit, branch="main")

    descend(site.service, "aaaa", "bbbb", "dddd", "eeee", "ffff")
    run("aaaa", "2.12", 7, 0.1)
    run("bbbb", "2.12", 0.1, 0.1)
    store(site.service, report(case(verdict="error")), "nightly", commit="cccc")
    run("dddd", "2.13", 7, 0.1)
    known, widened = run("eeee", "2.13", 8, 0.1), run("ffff", "2.13", 8, 5)
    store(site.service, report(case()), "steady", commit="ffff")
    store(site.service, report(case()), "nightly", commit="9999", branch="mend", pull_request=1)
    store(site.service, report(case(verdict="error")), "nightly", commit="9999", pull_request=1)

    page.goto(f"{site.url}/history")
    expect(page.locator("#commits thead a")).to_have_text(["nightly", "steady"])
    page.get_by_role("link", name="Hide those that pass").click()
    expect(page.locator("#commits thead a")).to_have_text(["nightly"])
    page.locator("#commits thead a").click()
    expect(page.locator(".verdict .meta > span")).to_contain_text(["bbbb", "dddd", "eeee", "ffff"])
    assert texts(page.locator("tbody .label"))[:3] == ["new", "known", "new"]
    page.get_by_label("Branch").select_option("")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".chart .mark")).to_have_count(8)
    page.get_by_role("link", name="What changed between them").first.click()
    expect(page.locator("#environment tbody :is(th, td)")).to_have_text(
        ["versions.torch", "2.12", "2.13"]
    )
    expect(page.locator("#cases .label")).to_have_text(["new failure", "unchanged"])
    page.goto(f"{site.url}/compare?a={widened}&b={known}")
    expect(page.locator("#cases .label")).to_have_text(["known failure", "fixed"])


def test_choosing_a_candidate_brings_its_options(site, page, complaints):
    page.goto(f"{site.url}/new?model=bert-attention")
    page.get_by_label("name", exact=True).fill("kept")
    page.get_by_label("candidate", exact=True).select_option("chunked-sdpa")
    page.get_by_label("candidate's query_block").fill("-4")
    page.get_by_label("candidate's query_block").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not started")
    expect(page.locator("#errors-candidate-options-query_block")).to_contain_text("-4")
    expect(page.get_by_label("candidate's query_block")).to_be_focused()
    expect(page.get_by_label("name", exact=True)).to_have_value("kept")
    assert "422" in complaints.pop()


def test_a_failed_message_can_be_sent_again(site, page):
    words = dict.fromkeys(("subject", "destination", "address", "body"), site.url)
    with site.service.database.write() as connection:
        message = outbox.NewMessage(kind="callback", job_id=None, title=HOSTILE, **words)
        outbox.enqueue(connection, message)
    attempt = outbox.Attempt(at=now(), status=410, reply=HOSTILE, seconds=0.1)
    claimed = outbox.claim(site.service, "callback")
    outbox.record_result(site.service, claimed, outbox.SendResult(attempt, "failed"))
    page.goto(f"{site.url}/ops")
    expect(page.locator("#outgoing .badge")).to_contain_text("failed")
    page.get_by_text("1 attempt; the last got 410").click()
    expect(page.locator("#outgoing dd")).to_have_text(HOSTILE)
    page.get_by_role("button", name="Redeliver").click()
    expect(page.locator("#outgoing .badge")).to_contain_text("waiting")


def test_approving_a_forks_commit_starts_its_job(site, page):
    with MockForge() as forge:
        team, commit = Project(site.service, site.http, forge), any_commit()
        assert team.receive(*team.request(commit, fork=True)).outcome == "held"
        page.goto(f"{site.url}/ops")
        page.locator("#held tr", has_text=commit).get_by_role("button", name="Approve").click()
        page.wait_for_url("**/jobs/*")
        job = site.job(page.url.rpartition("/")[2])
        assert (job["commit"], job["state"]) == (commit, "queued")
        page.goto(f"{site.url}/ops")
        expect(page.locator("#held")).to_have_count(0)


@pytest.fixture(scope="module")
def hostile_pages(site):
    members = [full_case(HOSTILE), full_case(HOSTILE, verdict="error")]
    finished = report(*members, versions={HOSTILE: HOSTILE}, name=HOSTILE)
    fields = dict.fromkeys(("repository", "branch", "commit", "model", "submitter"), HOSTILE)
    earlier = store(site.service, report(case()), HOSTILE, history_key="hostile", **fields)
    job = store(site.service, finished, HOSTILE, HOSTILE, history_key="hostile", **fields)
    queued = site.submit({**TINY, "name": HOSTILE}, label=HOSTILE)
    under_job = ("", "/cases/0", "/log")
    return [
        *(f"/jobs/{job}{rest}" for rest in under_job),
        *("/", f"/?branch={HOSTILE}&q={HOSTILE}", "/history", "/history/hostile", "/ops"),
        *(f"/jobs/{queued}", f"/new?job={job}", f"/compare?a={earlier}&b={job}"),
    ]


def test_users_text_stays_text_and_fits_a_phone(site, page, hostile_pages):
    page.set_viewport_size({"width": 360, "height": 700})
    for path in [*hostile_pages, "/new", "/docs"]:
        assert page.goto(site.url + path).ok, path
        assert page.locator("#injected, main script").count() == 0, path
        assert path in ("/new", "/docs") or "{{7*7}}" in page.locator("main").text_content(), path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_the_keyboard_and_the_theme(site, page):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{site.url}/compare")
    body = page.locator("body")
    expect(body).to_have_css("background-color", "rgb(14, 17, 22)")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_label("A", exact=True)).to_be_focused()
    page.get_by_role("button", name="Switch between light and dark").press("Enter")
    page.reload()
    expect(body).to_have_css("background-color", "rgb(246, 247, 249)")


def test_signing_in_and_out(tmp_path, page, complaints):
    with Site(tmp_path) as guarded:
        job = store(guarded.service, report(case()))
        token = create_token(guarded.service.database, "viewer", Scope.READ)
        for path in ("/", "/ops", "/history", "/new", f"/jobs/{job}/report.json"):
            assert guarded.http.get(path).headers["location"].startswith("/sign-in")
        for elsewhere in ("//example.invalid", "/\\example.invalid", "/\t/x", "https://x.invalid"):
            answer = guarded.http.post("/sign-in", data={"token": token, "next": elsewhere})
            assert answer.headers["location"] == "/"
        for path in ("/new", f"/jobs/{job}/again", f"/jobs/{job}/cancel", "/ops/approve"):
            assert guarded.http.post(path).status_code == 403

        def sign_in(secret):
            page.get_by_label("API token").fill(secret)
            page.get_by_role("button", name="Sign in").click()

        page.goto(f"{guarded.url}/jobs/{job}")
        sign_in("wrong")
        expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
        assert "403" in complaints.pop()
        sign_in(token)
        page.wait_for_url(f"**/jobs/{job}")
        expect(page.get_by_role("button", name="Run again")).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/sign-in")
        page.goto(f"{guarded.url}/ops")
        sign_in(token)
        page.wait_for_url("**/ops")
        revoke_token(guarded.service.database, "viewer")
        page.wait_for_url("**/sign-in?next=%2Fops")


def test_the_form_works_without_scripts(site, browser):
    with browser.new_context(java_script_enabled=False) as context:
        tab = context.new_page()
        tab.goto(f"{site.url}/new?yaml=1")
        tab.get_by_label("Spec").fill("model: sdpa\nsed: 1")
        tab.get_by_role("button", name="Check").click()
        expect(tab.locator("#errors")).to_contain_text("Did you mean 'seed'?")
        tab.get_by_label("Spec").fill("model: sdpa")
        tab.get_by_role("button", name="Run").click()
        expect(tab.locator("#status")).to_contain_text("queued")
