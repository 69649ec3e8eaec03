"""JUnit XML in the shape that GitLab, Jenkins and GitHub's reporting actions all read."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree as Xml

from parity.report.base import Verdict
from parity.report.schema import CaseReport, Report
from parity.report.terminal import render_case

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# Report an inconclusive case as an error, because CI tools show a skipped test as harmless.
_PROBLEMS = {Verdict.FAIL: "failure", Verdict.ERROR: "error", Verdict.INCONCLUSIVE: "error"}
# GitLab reads files of up to 30 MB, which a sweep of thousands of failures must stay under.
_DETAILED_CASES, _DETAIL_LENGTH, _MESSAGE_LENGTH = 200, 20_000, 1000


def render_junit(
    report: Report, url: str | None = None, tags: Mapping[str, object] | None = None
) -> str:
    """A test case for each case. `url` is the job's page; `tags` say which code was tested."""
    suite = Xml.Element("testsuite", name="parity")
    if properties := {**(tags or {}), **({"url": url} if url else {})}:
        holder = Xml.SubElement(suite, "properties")
        for name, value in properties.items():
            Xml.SubElement(holder, "property", name=name, value=str(value))
    suite.extend(_test_cases(report, url))
    totals = {
        "tests": str(len(suite.findall("testcase"))),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(suite.findall("testcase/error"))),
        "skipped": "0",
        "time": f"{report.seconds:.3f}",
    }
    suite.attrib |= totals
    root = Xml.Element("testsuites", {"name": "parity", **totals})
    root.append(suite)
    Xml.indent(root)
    text = _legal(Xml.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _test_cases(report: Report, url: str | None) -> Iterator[Xml.Element]:
    problems = 0
    for case, name in zip(report.cases, _distinct_names(report.cases), strict=True):
        test = Xml.Element(
            "testcase", classname=f"parity.{case.model}", name=name, time=f"{case.seconds:.3f}"
        )
        if case.verdict == Verdict.PASS:
            Xml.SubElement(test, "system-out").text = case.summary[:_MESSAGE_LENGTH]
        else:
            problems += 1
            detail = render_case(case)[:_DETAIL_LENGTH] if problems <= _DETAILED_CASES else None
            _add_problem(test, case.verdict, case.summary, detail, url)
        yield test
    # A job that broke off, or never had a case, must not read as a list of passes.
    if report.verdict not in (Verdict.PASS, *(case.verdict for case in report.cases)):
        test = Xml.Element("testcase", classname="parity", name="the whole job", time="0.000")
        _add_problem(test, report.verdict, report.summary, url)
        yield test


def _add_problem(test: Xml.Element, verdict: Verdict, summary: str, *details: str | None) -> None:
    message = summary[:_MESSAGE_LENGTH]
    # GitLab shows only the element's text, so repeat the message there.
    text = "\n\n".join([message, *filter(None, details)])
    Xml.SubElement(test, _PROBLEMS[verdict], message=message, type=verdict).text = text


def _distinct_names(cases: Sequence[CaseReport]) -> Iterator[str]:
    """GitLab drops all but one of the tests that share a name."""
    seen: Counter[str] = Counter()
    for case in cases:
        name = _legal(case.name)
        while seen[name]:
            seen[name] += 1
            name = f"{name} #{seen[name]}"
        seen[name] = 1
        yield name


def _legal(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
