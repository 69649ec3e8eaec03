from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from parity.report.base import Verdict
from parity.report.junit import render_junit
from tests.engine.report.made_reports import case, report


def parsed(made, **more):
    return ElementTree.fromstring(render_junit(made, **more).encode())


def test_only_a_pass_reads_as_passed():
    root = parsed(report(*(case(verdict) for verdict in Verdict)))
    children = {t.get("name"): [child.tag for child in t] for t in root.iter("testcase")}
    assert children == {
        "the pass case": ["system-out"],
        "the fail case": ["failure"],
        "the inconclusive case": ["error"],
        "the error case": ["error"],
    }
    for element in (root, root.find("testsuite")):
        counts = [element.get(key) for key in ("tests", "failures", "errors", "skipped", "time")]
        assert counts == ["4", "1", "2", "0", "1.500"]


def test_a_failure_has_its_message_module_and_link_in_the_text():
    made = report(case("fail", summary="It differs.", module="layers.7.attn"))
    root = parsed(made, url="http://ci.test/jobs/1", tags={"commit": "abc"})
    failure = root.find(".//failure")
    assert failure.get("message") == "It differs."
    assert failure.text.startswith("It differs.")
    assert "layers.7.attn" in failure.text
    assert failure.text.endswith("http://ci.test/jobs/1")
    assert root.find(".//property[@name='commit']").get("value") == "abc"


def test_a_job_that_broke_off_is_an_error_whatever_its_cases_say():
    for cases in ([], [case("pass")]):
        made = report(*cases).model_copy(update={"verdict": Verdict.ERROR, "summary": "No file."})
        assert parsed(made).find(".//error").get("message") == "No file."


def test_cases_that_share_a_name_are_kept_apart():
    made = report(*(case("pass", name) for name in ("a", "a", "a #2", "a", "\0", "\1")))
    assert len({test.get("name") for test in parsed(made).iter("testcase")}) == 6


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(st.characters() | st.sampled_from("<>&\"']\0\x1b\uffff"), min_size=1))
def test_any_text_gives_well_formed_xml(text):
    root = parsed(report(case("fail", text, text, text)), tags={"branch": text})
    assert len(root.findall(".//failure")) == 1
