"""History in a browser, when commits arrive out of order and specs change under it."""

import hashlib
import itertools

import pytest
from parity_service.jobs.planning import history_key
from playwright.sync_api import expect

from parity.spec.schema import Spec
from tests.service.dashboard.reports import case, descend, report, store, tensor
from tests.service.dashboard.test_history import label

_names = itertools.count()


class Line:
    """A spec of its own, and the commits 1 to 5 of its repository."""

    def __init__(self, site, page, *, ordered=True):
        self.site, self.page, self.name = site, page, f"line-{next(_names)}-"
        self.commits = [hashlib.sha1(f"{self.name}{n}".encode()).hexdigest() for n in range(6)]
        if ordered:
            descend(site.service, *self.commits, repository=self.name)

    def run(self, commit, *members, specs=None, branch="main", **columns):
        members = [case(ratio=each) if isinstance(each, int | float) else each for each in members]
        finished = report(*members)
        finished = finished.model_copy(update={"spec": specs or finished.spec})
        commit = self.commits[commit] if isinstance(commit, int) else commit
        tags = {"repository": self.name, "commit": commit, "branch": branch}
        return store(self.site.service, finished, self.name, **tags, **columns)

    def rows(self):
        self.page.goto(f"{self.site.url}/history?q={self.name}")
        return self.page.locator("#specs .named")

    def told(self, status):
        """What its page says, reached from its row in the overview."""
        row = self.rows()
        expect(row.locator(".symbol")).to_have_attribute("aria-label", status)
        row.locator("a").click()
        return self.page.locator(".verdict")

    def blames(self, last_pass, first_fail, verdict=None):
        spans = (verdict or self.told("fail")).locator(".meta > span")
        expect(spans).to_contain_text([self.commits[n][:8] for n in (last_pass, first_fail)])

    def label(self, job):
        return label(self.page, self.site, job)


@pytest.fixture
def line(site, page):
    return Line(site, page)


def test_a_late_pass_mends_nothing(line):
    line.run(1, 0.1), line.run(3, 9)
    expect(line.told("fail")).to_contain_text(f"{line.commits[2][:8]} (not run)")
    assert line.label(line.run(2, 0.1)) == ""
    line.blames(2, 3)
    expect(line.page.locator(".suspects")).to_have_count(0)
    line.rows()
    expect(line.page.locator("#commits tbody .mono")).to_have_text(
        [line.commits[n][:8] for n in (3, 2, 1)]
    )


def test_a_late_failure_takes_the_blame(line):
    _, third = line.run(1, 0.1), line.run(3, 9)
    line.page.goto(f"{line.site.url}/?q={line.name}")
    expect(line.page.locator(".jobs .label")).to_have_text(["new"])
    second = line.run(2, 9)
    line.page.reload()
    expect(line.page.locator(".jobs .label")).to_have_text(["new", "known"])
    line.blames(1, 2)
    assert [line.label(second), line.label(third)] == ["new", "known"]


def test_an_unknown_order_blames_nobody_until_the_parents_come(site, page):
    line = Line(site, page, ordered=False)
    _, third = line.run(1, 0.1), line.run(3, 9)
    expect(line.told("fail")).to_contain_text("No commit is blamed")
    assert line.label(third) == ""
    expect(page.locator(".verdict")).to_contain_text("order of its branch's commits is not known")
    line.run(2, 0.1)
    expect(line.told("inconclusive")).to_contain_text("has the newer code is not known")
    text = "\n".join(f"{new} {old}" for old, new in itertools.pairwise(line.commits))
    sent = site.http.post("/v1/commits", params={"repository": line.name}, content=text)
    assert sent.json() == {"commits": 5}
    line.blames(2, 3)
    refused = site.http.post("/v1/commits", content="abc123 HEAD")
    assert refused.status_code == 422 and "whole hash" in refused.text


def test_a_pass_with_another_dtype_or_input_erases_no_failure(line):
    line.run(1, 9)
    line.run(1, case(reference={"name": "eager", "dtype": "float16"}))
    line.run(1, 0.1, specs={"model": "bert-attention", "inputs": {"seq_len": 1}})
    expect(line.told("fail")).to_contain_text("Failing since")
    line.rows()
    expect(line.page.locator("#commits .cell")).to_have_class(["cell fail"])
    line.run(1, 0.1)
    expect(line.told("pass")).to_contain_text("passed when run again")


def test_a_short_hash_is_the_same_commit(line):
    line.run(1, 0.1), line.run(2, 9), line.run(line.commits[1][:7].upper(), 0.1)
    line.blames(1, 2)


def test_a_dropped_failure_is_not_fixed_and_keeps_its_start(line):
    other = case(candidate={"name": "sdpa"})
    line.run(1, 0.1), line.run(2, 9)
    assert line.label(line.run(3, other)) == ""
    expect(line.told("inconclusive")).to_contain_text("no longer run as it was")
    assert line.label(line.run(4, case(ratio=9), other)) == "known"
    line.blames(1, 2)


def test_dropping_the_failing_one_of_two_variants_fixes_nothing(line):
    def specs(*blocks):
        return {"model": "sdpa", "candidate": [{"name": "fused", "block": n} for n in blocks]}

    both = line.run(1, 9, 0.1, specs=specs(4, 8))
    one = line.run(2, 0.1, specs=specs(8))
    assert line.label(one) == ""
    line.told("inconclusive")
    line.page.goto(f"{line.site.url}/compare?a={both}&b={one}")
    expect(line.page.locator("#cases .label")).to_have_text(["no longer checked", "unchanged"])


def test_each_case_has_its_own_start(line):
    for commit, ratios in enumerate([(0.1, 0.1), (9, 0.1), (9, 9), (0.1, 9)], 1):
        line.run(commit, *map(case, "xy", ratios))
    line.blames(2, 3)
    expect(line.page.locator(".verdict")).to_contain_text("Case y")


def test_a_cancelled_commit_is_a_suspect(line):
    tags = {"repository": line.name, "commit": line.commits[2], "branch": "main"}
    cancelled = line.site.submit({"model": "sdpa"}, **tags)
    line.site.http.post(f"/v1/jobs/{cancelled}/cancel")
    key = line.site.job(cancelled)["history_key"]
    _, job = line.run(1, 0.1, history_key=key), line.run(3, 9, history_key=key)
    suspect = f"{line.commits[2][:8]} (#{line.site.job(cancelled)['number']}, cancelled)"
    for path in (f"history/{key}", f"jobs/{job}"):
        line.page.goto(f"{line.site.url}/{path}")
        expect(line.page.locator(".suspects")).to_contain_text(suspect)


def test_a_red_row_opens_its_own_branch(line):
    line.run(1, 0.1), line.run(2, 9, branch="side")
    expect(line.told("fail")).to_contain_text("on side")


def test_a_commit_that_was_amended_away_counts_no_more(line):
    descend(line.site.service, line.commits[1], amended := "a" * 40, repository=line.name)
    line.run(1, 0.1), line.run(2, 9), line.run(amended, 0.1), line.run(2, 9)
    expect(line.told("pass")).to_contain_text("no longer on the branch")


def test_a_head_that_cannot_run_is_not_green(line):
    line.run(1, 9), line.run(3, case(verdict="error")), line.run(2, 0.1)
    expect(line.told("error").first).to_contain_text("could not run")
    expect(line.page.locator(".verdict.pass")).to_have_count(0)


def test_each_spec_of_a_list_keeps_its_history_and_its_partner(line):
    old = [{"model": "sdpa", "name": "named"}, {"model": "sdpa", "seed": 1}]
    added = {"model": "sdpa", "seed": 2}

    def run(commit, specs, *ratios):
        members = [
            case(
                spec.get("name", f"sdpa [spec={n}]"),
                ratio,
                parameters={} if "name" in spec else {"spec": n},
                tensors=[tensor(f"of seed {spec.get('seed')}", ratio)],
            )
            for n, (spec, ratio) in enumerate(zip(specs, ratios, strict=True), 1)
        ]
        return line.run(commit, *members, specs=specs, history_key=f"{line.name}{len(specs)}")

    run(1, old, 0.1, 0.1)
    before, after = run(2, old, 0.1, 9), run(3, [added, *old], 5, 0.1, 9)
    expect(line.rows().locator(".symbol")).to_have_text(["✕", "✓", "✕"])
    key = history_key([Spec(**old[1])], line.name)
    line.page.goto(f"{line.site.url}/history/{key}")
    line.blames(1, 2, line.page.locator(".verdict"))
    assert len(line.site.http.get("/v1/jobs", params={"history_key": key}).json()["jobs"]) == 3

    line.page.goto(f"{line.site.url}/jobs/{after}")
    expect(line.page.locator(".verdict")).to_contain_text("in 1 case; 1 known")
    line.page.get_by_role("link", name="History").last.click()
    expect(line.page.locator("#specs .named")).to_have_count(3)

    line.page.goto(f"{line.site.url}/compare?a={before}&b={after}")
    expect(line.page.locator("#cases .label")).to_have_text(
        ["new failure", "known failure", "unchanged"]
    )
    expect(line.page.locator("#specs tbody tr")).to_have_count(1)
    expect(line.page.locator("#tensors tbody th")).to_have_text(["the output of seed 2"])
