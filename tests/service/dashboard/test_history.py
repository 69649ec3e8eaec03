"""History and comparison in a browser: which commit is blamed, and what is called new."""

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.reports import case, descend, full_case, report, store, tensor

UNFINISHED = {"verdict": None, "summary": None, "margin": None}


@pytest.fixture(scope="module", autouse=True)
def order(site):
    descend(site.service, "aaaa", "bbbb", "cccc", "dddd")


def runner(site, name, **shared):
    def run(commit, ratio, branch="main", **columns):
        finished = report(case(ratio=ratio, module="norm" if ratio > 1 else None))
        tags = {"commit": commit, "branch": branch, **shared, **columns}
        return store(site.service, finished, name, **tags)

    return run


def label(page, site, job):
    page.goto(f"{site.url}/jobs/{job}")
    return "".join(page.locator(".verdict .label").all_inner_texts())


def open_history(page, site, name):
    page.goto(f"{site.url}/history/{name.encode().hex()}")
    return page.locator(".verdict")


def test_a_rerun_of_an_older_commit_and_another_branch_mend_nothing(site, page):
    run = runner(site, "rerun")
    run("aaaa", 0.1), run("bbbb", 9)
    again, _ = run("aaaa", 0.1), run("eeee", 0.1, "elsewhere")
    expect(open_history(page, site, "rerun")).to_contain_text("Failing since")
    following = run("cccc", 9)
    milestones = open_history(page, site, "rerun").locator(".meta > span")
    expect(milestones).to_contain_text(["aaaa", "bbbb", "on main"])
    assert (label(page, site, again), label(page, site, following)) == ("", "known")
    run("dddd", 0.1)
    expect(open_history(page, site, "rerun")).to_contain_text("Passing again")


def test_a_failing_spec_is_listed_whatever_its_newest_run(site, page):
    for name, newest in {
        "hidden by queued": {"state": "queued", **UNFINISHED},
        "hidden by cancelled": {"state": "cancelled", **UNFINISHED},
        "hidden by branch": {"branch": "side"},
    }.items():
        run = runner(site, name, repository="listed")
        run("1111", 9, summary="needle"), run("1111", 0.1, **newest)
    runner(site, "hidden rightly", repository="listed")("1111", 0.1)
    for query in ("failing=1&q=hidden", "q=needle"):
        page.goto(f"{site.url}/history?{query}")
        expect(page.locator("#specs .named .symbol.fail")).to_have_count(3)
        expect(page.locator("#specs tbody tr")).to_have_count(3)
    page.goto(f"{site.url}/history?q=cancelled")
    expect(page.locator("#commits .cell")).to_have_class(["cell fail"])


def test_a_failure_that_grew_is_new_and_another_model_fixes_nothing(site, page):
    run = runner(site, "grown")
    run("aaaa", 2)
    same, grown = run("bbbb", 3), run("cccc", 60_000)
    other = store(site.service, report(case(model="sdpa")), "grown", branch="main", model="sdpa")
    assert [label(page, site, job) for job in (same, grown, other)] == ["known", "new", ""]


def test_the_smallest_case_stays_out_of_its_jobs_history(site, page):
    smallest = {"spec": {"model": "sdpa", "name": "shrinks"}, "trigger": "length 1"}
    failing = case(ratio=9, diagnosis={"module": "norm", "smallest": smallest})
    page.goto(f"{site.url}/jobs/{store(site.service, report(failing), 'shrinks')}")
    page.get_by_role("link", name="Open the smallest case").click()
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("h1")).to_contain_text("shrinks, smallest case")
    assert site.job(page.url.rpartition("/")[2])["history_key"] != b"shrinks".hex()


def test_columns_are_told_apart_on_a_phone(site, page):
    names = [f"columns of a long name that differ only at the end, {n}" for n in ("one", "two")]
    for repository in ("team/first", "team/second"):
        for name in names:
            runner(site, name, repository=repository, history_key=name + repository)("2222", 0.1)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{site.url}/history?q=columns")
    assert len(set(page.locator("#commits thead th").all_inner_texts())) == 4
    expect(page.locator("#commits tbody").get_by_text("main").first).to_be_visible()


def test_compare_puts_what_crossed_its_limit_first(site, page):
    def job(*ratios):
        rows = [tensor(name, ratio) for name, ratio in zip("abc", ratios, strict=True)]
        modules = [{"name": f"layers.{n}", "forward": ratio} for n, ratio in enumerate(ratios)]
        return store(site.service, report(case(ratio=max(ratios), tensors=rows, modules=modules)))

    page.goto(f"{site.url}/compare?a={job(50, 0.1, 0.2)}&b={job(60, 0.1, 3)}")
    expect(page.locator("#tensors tbody th")).to_have_text(
        [f"the output {name}" for name in ("c crossed", "a", "b")]
    )
    expect(page.locator("#modules tbody th").first).to_have_text("layers.2, forward crossed")
    page.locator("#tensors tbody a").nth(1).click()
    expect(page.locator("#tensor h2 code")).to_have_text("c")


def test_a_job_that_never_ran_removed_and_changed_nothing(site, page):
    done = store(site.service, report(case("x"), case("y")))
    page.goto(f"{site.url}/compare?a={done}&b={site.submit({'model': 'sdpa'})}")
    expect(page.locator("#cases .label")).to_have_text(["not run", "not run"])
    expect(page.locator("#environment")).to_contain_text("not known")


def test_dropping_a_candidate_leaves_the_others_failure_known(site, page):
    def named(candidate, ratio):
        sides = {"candidate": {"name": candidate}, "parameters": {"candidate": candidate}}
        return case(f"pair [candidate={candidate}]", ratio, **sides)

    both = store(site.service, report(named("sdpa", 0.1), named("fused", 9)), "pair")
    one = store(site.service, report(case("pair", 9)), "pair")
    assert label(page, site, one) == "known"
    page.goto(f"{site.url}/compare?a={both}&b={one}")
    expect(page.locator("#cases .label")).to_have_text(["known failure", "removed"])


def test_a_mistyped_job_keeps_the_form(site, page, complaints):
    page.goto(f"{site.url}/compare?a=1&b=oops")
    expect(page.get_by_role("alert")).to_contain_text("There is no job 'oops'")
    expect(page.get_by_label("B", exact=True)).to_have_value("oops")
    assert "404" in complaints.pop()


def test_another_models_pass_ends_no_failure_and_a_rerun_does_not_move_its_start(site, page):
    def other_model(commit):
        tags = {"commit": commit, "branch": "main", "model": "sdpa"}
        store(site.service, report(case(model="sdpa")), "dropped", **tags)

    run = runner(site, "dropped")
    first = run("aaaa", 9)
    run("aaaa", 9), other_model("aaaa")
    verdict = open_history(page, site, "dropped")
    expect(verdict).to_contain_text(f"Failing since #{site.job(first)['number']}")
    other_model("bbbb")
    expect(open_history(page, site, "dropped")).to_contain_text("What failed is no longer run")


def test_a_fault_that_has_moved_is_blamed_on_the_commit_that_moved_it(site, page):
    def run(commit, module):
        finished = report(case(ratio=9, module=module))
        return site.job(store(site.service, finished, "moved", commit=commit, branch="main"))

    first, moved, _ = run("aaaa", "one"), run("bbbb", "other"), run("cccc", "other")
    expect(open_history(page, site, "moved")).to_contain_text(
        f"since #{first['number']}, and as it does now since #{moved['number']}, at other."
    )


def probed(status):
    return {"probes": [{"name": "lengths", "status": status}], "checks": ["forward", "backward"]}


ACCEPTED = {"accepted": [dict(full_case().accepted[0])]}
NOT_RUN = "What failed is no longer run"


@pytest.mark.parametrize(
    ("name", "fields", "spec", "expected"),
    [
        ("mended", {}, {}, "Passing again"),
        ("check off", {"checks": ["forward"]}, {}, NOT_RUN),
        ("probe off", {"probes": []}, {}, NOT_RUN),
        ("probe refused", probed("refused"), {}, NOT_RUN),
        ("other dtype", {"reference": {"name": "eager", "dtype": "bfloat16"}}, {}, NOT_RUN),
        ("loosened", {}, {"tolerance": {"rtol": 1}}, NOT_RUN),
        ("lived with", ACCEPTED, {}, "which accepts the difference"),
    ],
)
def test_a_failure_is_fixed_only_by_a_run_that_looks_for_it(
    site, page, name, fields, spec, expected
):
    store(site.service, report(case(ratio=9, **probed("fail"))), name)
    later = store(site.service, report(case(**probed("pass") | fields), **spec), name)
    expect(open_history(page, site, name)).to_contain_text(expected)
    assert label(page, site, later) == ("fixed" if name == "mended" else "")


def test_failures_that_a_cancelled_run_found_are_not_forgotten(site, page):
    run, cancelled = runner(site, "cut short"), {"state": "cancelled", "verdict": None}

    def is_listed():
        page.goto(f"{site.url}/history?failing=1&q=cut+short")
        return page.locator("#specs tbody tr").count() == 1

    run("aaaa", 0.1), run("bbbb", 0.1, **cancelled)
    assert not is_listed()
    run("cccc", 9, **cancelled)
    assert is_listed()
    expect(open_history(page, site, "cut short")).to_contain_text("First fail: #")
    run("dddd", 0.1), run("aaaa", 9, **cancelled)
    assert not is_listed()


def test_the_margins_line_follows_one_branch(site, page):
    run = runner(site, "lined")
    run("aaaa", 9), run("eeee", 0.1, "side"), run("bbbb", 9)
    open_history(page, site, "lined")
    assert len(page.locator("polyline.trace").get_attribute("points").split()) == 2


def test_many_specs_leave_the_commit_readable_on_a_phone(site, page):
    for number in range(12):
        runner(site, f"crowded {number}")("3333abcd", 0.1)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{site.url}/history?q=crowded")
    assert page.locator("#commits tbody tr").bounding_box()["height"] < 80


def test_a_dtype_is_searched_by_any_of_its_names_and_whole(site, page):
    for dtype in ("float16", "bfloat16"):
        runner(site, f"typed {len(dtype)}", traits=f"{dtype}, forward")("4444", 0.1)
    for word, name in (("float16", "typed 7"), ("BF16", "typed 8")):
        page.goto(f"{site.url}/history?q=typed+{word}")
        expect(page.locator("#specs .named a")).to_have_text([name])
