"""What a job's page shows of the verdict, and what can be done from it."""

import math

import pytest
import torch
from parity_service.dashboard.export import standalone_page
from parity_service.jobs import lifecycle
from parity_service.notify import outbox
from playwright.sync_api import expect

import parity
from tests.engine.sides.mock_server import Mock, save_checkpoint, serving
from tests.service.dashboard.reports import case, report, store


def compared(candidate, **options):
    x = torch.randn(50, 100, generator=torch.Generator().manual_seed(0)).bfloat16()
    return parity.compare(torch.tanh, candidate, x, checks="forward", probes="none", **options)


def test_the_pictures_of_a_failure_agree_with_its_limit(site, page):
    wrong = compared(lambda x: x.tanh() + 0.3 * (x > 2.5), contract={"dtypes": ["bfloat16"]})
    page.goto(f"{site.url}/jobs/{store(site.service, wrong)}/cases/0")
    row = wrong.cases[0].tensors[0]
    over = row.detail.histogram.over
    assert row.detail.heat_map.limit == row.limit and over > 0
    assert 0 < page.locator("#tensor > .chart.heat circle").count() <= over
    bars = page.locator("#tensor .bars .over title").all_text_contents()
    assert sum(int(text.split()[0]) for text in bars) == over
    expect(page.locator("#tensor .values .chart")).to_have_count(3)


def test_a_passing_tensor_shows_nothing_over_a_limit(site, page):
    sound = compared(lambda x: 2 * (2 * x).sigmoid() - 1)
    assert sound.verdict == "pass" and sound.cases[0].tensors[0].max_abs > 0
    page.goto(f"{site.url}/jobs/{store(site.service, sound)}/cases/0")
    expect(page.locator("#tensor .chart .strong").first).to_be_attached()
    expect(page.locator("#tensor :is(.level3, .level4, .level5, .over, circle)")).to_have_count(0)


def test_a_missed_memory_budget_is_no_difference():
    options = {"checks": ["forward", {"memory": {"budget": 1}}], "probes": "none"}
    summary = parity.compare(torch.tanh, torch.tanh, torch.randn(64, 64), **options).summary
    assert "misses its budget" in summary and "differs" not in summary


@pytest.mark.parametrize("exported", [False, True])
def test_the_map_of_80_layers_and_the_text(site, page, tmp_path, exported):
    modules = [
        {"name": f"model.layers.{layer}.{kind}", "forward": 0.2, "backward": 0.3}
        for layer in range(80)
        for kind in ("input_layernorm", "self_attn.q_proj", "self_attn", "mlp")
    ]
    modules[4 * 61]["backward"] = math.inf
    top = [[" mat", 0.6], [" rug", 0.3]]
    text = [
        {"token": token, "kl": kl, "reference": top, "candidate": top[:: -1 if kl > 1 else 1]}
        for token, kl in ((" on", 0.01), (" the", 2.0))
    ]
    tokens = {"positions": 2, "top_token_differs": 1, "mean_kl": 1, "max_kl": 2, "text": text}
    probes = [
        {"name": "lengths", "status": "pass", "ratio": 0.1},
        {"name": "widths", "status": "refused", "detail": "the width must be even"},
    ]
    coverage = {"total": 1, "not_checked": {"logic below rounding": "it takes one dtype"}}
    coverage["not_checked"]["the probe widths, on which it raised"] = "the width must be even"
    parts = {"modules": modules, "probes": probes, "coverage": coverage}
    finished = report(case(ratio=9, diagnosis={"tokens": tokens}, **parts))
    if exported:
        (tmp_path / "report.html").write_text(standalone_page(finished))
        page.goto((tmp_path / "report.html").as_uri())
    else:
        page.goto(f"{site.url}/jobs/{store(site.service, finished)}")
    for words in ("Other sizes.", "the width must be even", "it takes one dtype"):
        expect(page.locator(".facts").get_by_text(words)).to_be_in_viewport()
    assert page.locator(".maps .scroll").first.evaluate("e => e.scrollWidth <= e.clientWidth")
    page.locator(".map").get_by_text("✕").click()
    expect(page.locator(".opened:target")).to_contain_text("model.layers.61.input_layernorm")
    expect(page.locator(".tokens .flipped")).to_have_text(" the")
    page.locator(".tokens a").first.click()
    expect(page.locator(".predictions .opened:visible")).to_contain_text('After " on"')


def test_a_cancelled_sweep_keeps_its_failures(site, page):
    job = site.submit({"model": "sdpa", "matrix": {"seed": [0, 1, 2]}}, commit="c0ffee")
    with site.service.database.write() as connection:
        lifecycle.store_cases(connection, job, [case(ratio=9, module="norm")])
    site.http.post(f"/v1/jobs/{job}/cancel")
    page.goto(f"{site.url}/jobs/{job}")
    expect(page.locator(".verdict.fail")).to_contain_text("2 did not run")
    page.locator(".menu summary").click()
    expect(page.get_by_role("link", name="JSON report")).to_be_visible()
    partial = site.http.get(f"/jobs/{job}/report.json").json()
    assert partial["verdict"] == "fail" and partial["cases"][0]["tensors"]
    assert "commit c0ffee" in site.http.get(f"/jobs/{job}/report.html").text


def test_a_reproduction_says_that_it_waits_and_takes_no_number(site, page):
    job = store(site.service, report(case(ratio=9)))
    page.goto(f"{site.url}/jobs/{job}")
    page.get_by_role("link", name="Download the reproduction").click()
    expect(page.locator("#reproduction")).to_contain_text("waits for a worker")
    following = site.submit({"model": "sdpa"})
    assert site.job(following)["number"] == site.job(job)["number"] + 1


def test_the_list_knows_every_model_the_dtypes_and_the_checks(site, page):
    specs = [{"model": name} for name in ("sdpa", "bert-attention", "fairseq-mha", "gpt2-lm")]
    specs[-1] |= {"dtype": "float16", "checks": ["training"]}
    job = site.submit(specs)
    for query in ("model=gpt2-lm", "q=float16+training"):
        page.goto(f"{site.url}/?{query}")
        expect(page.locator(f"tr:has(#job-{job})")).to_contain_text("float32, float16")
    expect(page.get_by_role("button", name="Run the example that fails")).to_be_visible()


def test_variants_of_a_candidate_go_by_their_settings():
    variants = [{"name": "chunked", "query_block": size} for size in (4, 8)]
    spec = {"model": "sdpa", "candidate": variants, "probes": "none", "checks": ["forward"]}
    labels = [each.parameters["candidate"] for each in parity.run(spec).cases]
    assert labels == ["chunked (query_block=4)", "chunked (query_block=8)"]


def test_the_sent_messages_refresh(site, page):
    page.goto(f"{site.url}/ops")
    where = {"subject": "s", "destination": "d", "address": "http://127.0.0.1:9", "body": "{}"}
    message = outbox.NewMessage(kind="status", job_id=None, title="sent later", **where)
    with site.service.database.write() as connection:
        outbox.enqueue(connection, message)
    expect(page.locator("#outgoing")).to_contain_text("sent later")


def test_under_a_stated_tolerance_the_element_that_fails_leads():
    x = torch.full((8, 8), 100.0).index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(0.0))
    tolerance = {"rtol": 0.01, "atol": 0.001}
    found = parity.compare(torch.clone, lambda x: x * 1.001 + 0.05, x, tolerance=tolerance)
    detail = found.cases[0].tensors[0].detail
    assert detail.worst_elements[0].index == [2, 3] and math.isnan(detail.heat_map.limit)


def test_a_servers_page_shows_its_tokens(site, page, tmp_path):
    spec = {"model": "hf", "pretrained": str(tmp_path), "effort": "quick", "probes": "none"}
    with serving(Mock(*save_checkpoint(tmp_path), "temperature").answer) as url:
        sides = {"candidate": {"name": "server", "url": url}, "inputs": {"text": "Is it the same?"}}
        found = parity.run(spec | sides)
    page.goto(f"{site.url}/jobs/{store(site.service, found)}")
    expect(page.locator(".verdict.fail")).to_be_visible()
    expect(page.locator(".tokens")).to_contain_text("the same")
    page.locator(".tokens a").last.click()
    expect(page.locator(".predictions .opened:visible")).to_contain_text("After")


def test_module_charts_say_that_a_stated_tolerance_is_not_their_limit(site, page):
    spec = {"model": "bert-attention", "config": {"hidden_size": 16, "num_attention_heads": 2}}
    spec["candidate"] = {"name": "fused", "config": {"layer_norm_eps": 1e-3}}
    for tolerance, count in (({"rtol": 1e-3, "atol": 1e-4}, 3), ("auto", 0)):
        job = store(site.service, parity.run(spec | {"tolerance": tolerance, "probes": "none"}))
        page.goto(f"{site.url}/jobs/{job}/cases/0")
        expect(page.get_by_text("The verdict uses the stated tolerance")).to_have_count(count)


def test_a_refusal_is_one_sentence_said_once(site, page):
    def picky(x):
        if x.shape[1] != 16:
            raise ValueError("not a whole tile")
        return x.tanh()

    found = parity.compare(torch.tanh, picky, torch.randn(2, 16, 8), checks="forward")
    page.goto(f"{site.url}/jobs/{store(site.service, found)}")
    facts = page.locator(".facts").inner_text()
    assert facts.count("not a whole tile") == 1 and "it also refused" in facts


def test_the_junit_file_names_the_commit(site):
    job = store(site.service, report(case()), commit="abc123")
    assert 'name="commit" value="abc123"' in site.http.get(f"/jobs/{job}/report.xml").text


def test_an_export_advises_a_reproduction_only_if_the_report_has_a_spec():
    assert "parity repro" in standalone_page(report(case(ratio=5)))
    failed = compared(torch.sigmoid, diagnose=False)
    assert failed.verdict == "fail"
    assert "parity repro" not in standalone_page(failed)
