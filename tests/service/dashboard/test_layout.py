"""What a page shows first, and how much of a large job."""

from parity_service.dashboard.export import standalone_page
from parity_service.store.columns import now
from parity_service.store.tables import workers
from playwright.sync_api import expect

from tests.service.dashboard.reports import case, full_case, report, store


def listed(members, specs):
    return report(*members).model_copy(update={"spec": specs})


def test_a_sweeps_grid_is_on_the_first_screen(site, page):
    members = [full_case(parameters={"a": a, "b": b}) for a in range(4) for b in range(4)]
    page.goto(f"{site.url}/jobs/{store(site.service, report(*members))}")
    expect(page.locator("#sweep")).to_be_in_viewport(ratio=1)


def test_a_long_list_shows_its_failure_and_not_every_spec(site, page):
    specs = [{"model": "sdpa", "name": f"spec-{n}-"} for n in range(150)]
    members = [case(spec["name"], 9 if spec is specs[140] else 0.1) for spec in specs]
    page.goto(f"{site.url}/jobs/{store(site.service, listed(members, specs))}")
    expect(page.locator("#sweep .cell")).to_have_count(100)
    expect(page.locator("#sweep .cell.fail")).to_have_id("cell-140")
    expect(page.locator("#sweep h2")).to_contain_text("100 of 150 cases")
    expect(page.get_by_text("Spec 141 of 150")).to_be_visible()
    assert page.locator("#spec").text_content() == "model: sdpa\nname: spec-140-\n"


def test_search_finds_any_cases_module_in_any_letter_case(site, page):
    members = case("a", 9, "first.norm"), case("b", 9, "second.Größe")
    job = store(site.service, report(*members), "Übergang")
    for words in ("SECOND.GRÖSSE", "übergang"):
        page.goto(f"{site.url}/?q={words}")
        expect(page.locator(".jobs tbody th a")).to_have_id(f"job-{job}")


def test_the_export_of_a_list_has_its_names_number_and_date(site, page, tmp_path):
    specs = [{"model": "sdpa", "name": name} for name in ("sound", "faulty")]
    finished = listed([case("sound"), case("faulty", 9)], specs)
    job = site.job(store(site.service, finished, "sound, faulty"))
    file = tmp_path / "report.html"
    file.write_text(standalone_page(finished))
    page.goto(file.as_uri())
    expect(page.locator("h1")).to_contain_text("sound, faulty")
    file.write_text(site.http.get(f"/jobs/{job['id']}/report.html").text)
    page.reload()
    expect(page.locator("h1")).to_contain_text(f"sound, faulty #{job['number']}")
    expect(page.locator(".heading .meta")).to_contain_text(job["created_at"][:10])


def test_the_totals_of_workers_agree_with_their_rows(site, page):
    offer = {"devices": {}, "labels": [], "versions": {}, "slots": 2, "threads": 1, "memory": 1}
    # A heartbeat in the future keeps a worker live for as long as the test takes.
    states = {"live": (False, 600), "draining": (True, 600), "silent": (False, -600)}
    with site.service.database.write() as connection:
        for name, (draining, ahead) in states.items():
            row = {"id": name, "host": "h", "pool": "p", "offer": offer, "started_at": now()}
            beat = {"draining": draining, "heartbeat": now().timestamp() + ahead}
            connection.execute(workers.insert(), row | beat)
    page.goto(f"{site.url}/ops")
    expect(page.locator(".figures dd").nth(2)).to_have_text("1 and 1 draining and 1 silent")
    expect(page.locator(".figures dd").nth(3)).to_have_text("0 of 2, and 0 draining")
    expect(page.locator("#workers tbody td.figure:not(.muted)")).to_contain_text(
        ["0 of 2", "0 draining", "not known"]
    )


def test_the_banner_of_a_silent_service_stays_in_view(site, page, complaints):
    page.set_viewport_size({"width": 800, "height": 300})
    page.goto(f"{site.url}/ops")
    page.locator("footer").scroll_into_view_if_needed()
    page.route("**/ops", lambda route: route.abort())
    expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 100
    page.goto("about:blank")
    complaints.clear()
