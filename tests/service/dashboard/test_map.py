"""The map of a model, and what else a case's page says of how far the check reached."""

import re

import pytest
import torch
from parity_service.dashboard.export import standalone_page
from playwright.sync_api import expect

import parity
from tests.service.dashboard.reports import case, report, store, tensor

TEXT = "The kernel was twice as fast, and the tests still passed, so we shipped it."
SWAP = """
import torch

def optimize(model):
    model.transformer.h[2].mlp.act = torch.nn.GELU()
    return model
"""


def opened(page, cell):
    cell.click()
    return page.locator(".opened:target")


@pytest.mark.long
def test_a_trained_models_fault_is_on_the_map_and_stays_there_once_accepted(site, page, tmp_path):
    (tmp_path / "swap.py").write_text(SWAP)
    spec = {"model": "hf", "pretrained": "distilbert/distilgpt2", "inputs": {"text": TEXT}}
    spec |= {"candidate": {"python": f"{tmp_path}/swap.py:optimize"}, "checks": ["forward"]}
    spec |= {"probes": "none", "scope": "modules"}
    job = store(site.service, parity.run(spec))
    page.goto(f"{site.url}/jobs/{job}")
    expect(opened(page, page.locator(".map").get_by_text("✕"))).to_contain_text("h.2.mlp.act")
    expect(page.locator(".tokens")).to_contain_text("the tests still passed")

    known = site.http.get(f"/jobs/{job}/known.json", params={"reason": "It has one GELU."})
    (tmp_path / "known.json").write_text(known.text)
    accepted = parity.run(spec | {"accepted": str(tmp_path / "known.json")})
    assert accepted.verdict == "pass", accepted.summary
    page.goto(f"{site.url}/jobs/{store(site.service, accepted)}")
    detail = opened(page, page.locator(".map").get_by_text("≈"))
    expect(detail).to_contain_text(re.compile(r"h\.2\.mlp\.act · accepted: .* It has one GELU\."))
    expect(detail.locator(".ratio")).to_have_count(0)


@pytest.mark.parametrize("exported", [False, True])
def test_branches_gaps_a_dump_and_a_generation_have_their_place(site, page, tmp_path, exported):
    gaps = [
        {"what": "layers.1.norm alone", "why": "it could not be run by itself"},
        {"what": "logits", "why": "it is not finite", "probe": "widths", "cleared_by": "a rerun"},
    ]
    branches = {"reached": 5, "total": 6, "missed": ["x > 20 in model.py:14"]}
    paired = {"name": "t7", "module": "layers.0.mlp", "verdict": "fail", "relative": 1, "ratio": 4}
    unjudged = paired | {"module": "norm", "verdict": "inconclusive", "ratio": 0}
    uncovered = [
        {"modules": ["layers.0.norm"], "judged_at": "layers.0.mlp"},
        {"modules": ["layers.1.mlp"]},
    ]
    parting = {"step": 3, "row": 0, "before": " sat on", "reference": " the", "candidate": " a"}
    parting |= {"margin": 2.5, "rounding": 0.1}
    found = case(
        ratio=4,
        coverage={"total": 1, "gaps": gaps, "branches": branches},
        dump={"paired": [paired, unjudged], "unpaired": ["scratch"], "uncovered": uncovered},
        generation={"steps": 8, "divergence": parting, "first_failing_step": 2},
    )
    if exported:
        (tmp_path / "report.html").write_text(standalone_page(report(found)))
        page.goto((tmp_path / "report.html").as_uri())
    else:
        page.goto(f"{site.url}/jobs/{store(site.service, report(found))}")
    cells = page.locator(".map a")
    expect(cells).to_have_text(["✕", "?", "→", "?", "?"])
    expect(opened(page, cells.nth(0))).to_contain_text("its output is t7 in the dump")
    expect(opened(page, cells.nth(2))).to_contain_text("its error counts at layers.0.mlp")
    expect(opened(page, cells.nth(3))).to_contain_text("it could not be run by itself")
    for words in ("5 of the 6 sides", "model.py:14", "scratch", "with other sizes", "a rerun"):
        expect(page.locator("#coverage-0")).to_contain_text(words)
    expect(page.locator(".parting dd")).to_have_text([" sat on the", " sat on a"])
    expect(page.locator("#generation-0")).to_contain_text("rounding does not explain it")


def fact(page, label):
    return page.locator(f".facts dt:text-is('{label}') + dd")


def test_how_bad_gives_the_figure_that_the_list_shows(site, page):
    rows = [tensor(ratio=3), tensor("weight", 41, kind="param_grad")]
    members = case("first", 41, "norm", tensors=rows), case("second", 77)
    job = store(site.service, report(members[0]))
    page.goto(site.url)
    expect(page.locator(f"tr:has(#job-{job}) .ratio")).to_contain_text("41")
    page.click(f"#job-{job}")
    expect(fact(page, "How bad")).to_contain_text("The gradient of weight differs by 4.1e-5")
    expect(fact(page, "How bad").locator(".ratio")).to_contain_text("41")
    page.goto(f"{site.url}/jobs/{store(site.service, report(*members))}")
    expect(fact(page, "In case")).to_contain_text("The worst is second, at 77")


def test_where_holds_only_places(site, page):
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    last_row = (torch.arange(16) == 15)[:, None]
    for wrong, label, absent, words in (
        (lambda x: x.tanh() * 1.01, "Error is", "Where", "a constant factor of 1.01"),
        (lambda x: x.tanh() + last_row, "Where", "Error is", "only the last index of axis 0"),
    ):
        found = parity.compare(torch.tanh, wrong, x, checks="forward", probes="none")
        page.goto(f"{site.url}/jobs/{store(site.service, found)}")
        expect(fact(page, label)).to_contain_text(words)
        expect(fact(page, absent)).to_have_count(0)
