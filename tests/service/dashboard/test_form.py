"""The form in a browser: what it calls valid, and what it keeps."""

import pytest
import yaml
from parity_service.access.scopes import Scope
from parity_service.access.tokens import create_token
from playwright.sync_api import expect

from tests.service.dashboard.conftest import Site
from tests.service.dashboard.reports import case, report, store


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"inputs": {"seq_len": 300}}, "the model takes 256"),
        ({"inputs": {"text": "Hello"}}, "Text needs a tokenizer"),
        ({"candidate": {"name": "sdpa", "config": {"n_embd": 64}}}, "cannot share weights"),
        ({"candidate": {"name": "sdpa", "config": {"n_inner": 8}}}, "cannot share weights"),
    ],
)
def test_a_spec_that_could_only_end_in_an_error_is_refused(site, spec, words):
    answer = site.http.post("/v1/jobs", json={"model": "gpt2-lm", **spec})
    assert answer.status_code == 422 and words in answer.text


def test_a_device_that_no_worker_has(server, page):
    page.goto(f"{server.url}/new?model=sdpa")
    page.get_by_label("device").fill("cuda:7")
    expect(page.locator("#errors-device")).to_contain_text("has no 'cuda:7'")


def test_every_wrong_field_is_marked_at_once(site, page):
    page.goto(f"{site.url}/new?model=gpt2-lm")
    wrong = {"seed": "soon", "n_layer": "0", "seq_len": "300", "probes": "lenghts"}
    for name, text in wrong.items():
        page.get_by_label(name, exact=True).fill(text)
    expect(page.locator("#standing")).to_contain_text("4 problems")
    for name in wrong:
        expect(page.get_by_label(name, exact=True)).to_have_attribute("aria-invalid", "true")


def test_nothing_typed_is_lost(site, page):
    page.goto(f"{site.url}/new?model=bert-attention")
    candidate, block = page.get_by_label("candidate", exact=True), page.get_by_label("query_block")
    page.get_by_label("hidden_size").fill("48")
    candidate.select_option("chunked-sdpa")
    block.fill("5")
    candidate.select_option("sdpa")
    expect(block).to_have_count(0)
    candidate.select_option("chunked-sdpa")
    expect(block).to_have_value("5")

    page.get_by_role("link", name="History").click()
    page.go_back()
    expect(page.get_by_label("hidden_size")).to_have_value("48")
    expect(block).to_have_value("5")

    page.get_by_label("matrix").fill("dtype: [unclosed")
    page.get_by_role("link", name="Paste YAML").click()
    text = page.get_by_label("Spec").input_value()
    assert yaml.safe_load(text)["candidate"]["options"] == {"query_block": 5}
    assert "# matrix: dtype: [unclosed" in text


def test_ticking_one_check_says_what_it_turns_off(site, page):
    page.goto(f"{site.url}/new?model=gpt2-lm")
    page.get_by_label("training").check()
    expect(page.locator("#turned-off")).to_contain_text("turns off forward and backward")


def test_a_form_that_is_sent_twice_starts_one_job(site, page):
    page.goto(f"{site.url}/new?example=pass")
    posted = {name: page.locator(f"[name={name}]").input_value() for name in ("once", "spec")}
    places = [site.http.post("/new", data=posted).headers["location"] for _ in range(2)]
    edited = site.http.post("/new", data=posted | {"spec": "model: sdpa"})
    assert places[0] == places[1] != edited.headers["location"]
    page.get_by_role("button", name="Run", exact=True).dblclick()
    page.wait_for_url(f"**{places[0]}")


def test_signing_in_again_returns_to_the_page_and_what_was_typed(tmp_path, page):
    with Site(tmp_path) as guarded:
        writer = create_token(guarded.service.database, "writer", Scope.SUBMIT)
        reader = create_token(guarded.service.database, "reader", Scope.READ)
        job = store(guarded.service, report(case(ratio=9)), "secret job")

        def sign_in(token):
            page.get_by_label("API token").fill(token)
            page.get_by_role("button", name="Sign in").click()

        page.goto(f"{guarded.url}/new?model=sdpa")
        sign_in(writer)
        page.get_by_label("name", exact=True).wait_for()
        page.context.clear_cookies()
        page.get_by_label("name", exact=True).fill("typed")
        sign_in(writer)
        page.wait_for_url("**/new?model=sdpa")
        expect(page.get_by_label("name", exact=True)).to_have_value("typed")

        page.goto(f"{guarded.url}/jobs/{job}")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/sign-in")
        page.go_back()
        expect(page.get_by_text("secret job")).to_have_count(0)

        sign_in(reader)
        page.wait_for_url(f"**/jobs/{job}")
        links = page.locator("a[href^='/']")
        for link in links.evaluate_all("all => all.map(a => a.getAttribute('href'))"):
            assert page.request.get(guarded.url + link).ok, link


def test_yaml_survives_a_reload_and_the_form_a_visit_to_it(site, page):
    page.goto(f"{site.url}/new?model=gpt2-lm")
    page.get_by_label("seq_len").fill("9")
    page.get_by_role("button", name="Edit as YAML").click()
    page.wait_for_url("**/new?yaml=1")
    page.get_by_label("Spec").fill("model: sdpa\nseed: 7")
    page.goto(page.url, referer=f"{site.url}/sign-in")
    expect(page.get_by_label("Spec")).to_have_value("model: sdpa\nseed: 7")
    page.get_by_role("link", name="gpt2-lm").click()
    expect(page.get_by_label("seq_len")).to_have_value("9")


def test_a_width_that_suits_no_default_hides_no_other_problem(site, page):
    page.goto(f"{site.url}/new?model=bert-attention")
    typed = {"hidden_size": "30", "num_attention_heads": "4", "text": "hi"}
    for name, text in typed.items():
        page.get_by_label(name, exact=True).fill(text)
    expect(page.locator("#standing")).to_contain_text("2 problems")


def test_a_spec_is_not_called_valid_while_its_models_sizes_are_unknown(site, page):
    page.goto(f"{site.url}/new?yaml=1")
    page.get_by_label("Spec").fill("{model: hf, config: {model_type: whisper}}")
    expect(page.locator("#standing")).to_contain_text("checked when the job starts")
    page.get_by_label("Spec").fill("{model: gpt2-lm}")
    expect(page.locator("#standing")).to_contain_text("The spec is valid")
