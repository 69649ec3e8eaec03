import pytest
from markdown_it import MarkdownIt

from parity.report.markdown import render_markdown
from tests.engine.report.made_reports import case, report

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def structure(text):
    """The kinds of element in the rendered page, in order."""
    tokens = (each for token in PARSER.parse(text) for each in (token, *(token.children or ())))
    return [token.type for token in tokens if token.type != "text"]


def test_a_failure_leads_and_passes_are_folded():
    made = report(case("pass"), case("fail", module="layers.7.self_attn"))
    text = render_markdown(made, "http://ci.test/jobs/1", {"pull_request": 7})
    assert text.startswith("## ❌ parity: FAIL\n")
    assert "1 fail, 1 pass · pull request 7 · [Full report](http://ci.test/jobs/1)" in text
    assert "| ❌ FAIL | the fail case | eager → fused | layers.7.self_attn | 41 | 3 of 3 |" in text
    assert text.index("the fail case |") < text.index("<details>") < text.index("the pass case")


def test_a_pass_shows_its_coverage_unfolded():
    text = render_markdown(report(case("pass")))
    assert "parity: PASS" in text
    assert "| 0.50 | 3 of 3 |" in text
    assert "<details>" not in text


def test_no_cases_is_not_a_pass():
    assert "INCONCLUSIVE" in render_markdown(report())


@pytest.mark.parametrize(
    "words",
    [
        "<img src=x>",
        "a | b \\| c",
        "![x](http://x.test) [y](z)",
        "*a* _b_ __c__ ~~d~~ `e`",
        "x\n```\n# title\n" + "`" * 30 + "\n<b>",
        "- item &amp;",
    ],
)
def test_users_words_stay_text(words):
    def rendered(text):
        return render_markdown(report(case("fail", text, text, text)), tags={"branch": text})

    assert structure(rendered(words)) == structure(rendered("plain"))


def test_the_largest_report_fits_a_comment():
    long = "*" * 5000
    cases = [case(verdict, long, long, long) for verdict in ("fail", "pass") for _ in range(100)]
    sides = {"reference": cases[0].reference.model_copy(update={"name": long})}
    text = render_markdown(report(*(each.model_copy(update=sides) for each in cases)))
    assert len(text) < 65_535
    assert "And 70 more cases." in text
