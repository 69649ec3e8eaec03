"""The README and the manual: their examples run, and their links lead somewhere."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from parity.spec.loading import load_specs, parse_specs
from tests.service.harness import parity

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_readmes_curl_checks_a_pretrained_model(server):
    (command,) = (block for block in blocks(PAGES[0], "sh") if block.startswith("curl"))
    command = command.replace("http://127.0.0.1:8000", server.url)
    job = json.loads(subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout)
    assert job["report"]["verdict"] == "pass", job["report"]["summary"]


def test_the_readmes_failure_reads_as_shown():
    (session,) = blocks(PAGES[0], "console")
    command, *shown, _ = session.splitlines()
    ran = parity(*command.split()[2:], cwd=ROOT)

    def words(text):
        return re.sub(r"[\d.]+ times|\d+ more", "", " ".join(text.split()))

    assert ran.returncode == 1
    assert words(ran.stdout).startswith(words("\n".join(shown)))


@pytest.mark.parametrize("name", ["README.md", "docs/library.md"])
def test_the_python_examples_run(name):
    examples = blocks(ROOT / name, "python")
    assert examples
    for example in examples:
        exec(example, {})


def test_the_specs_in_the_manual_are_valid():
    specs = [b for page in PAGES for b in blocks(page, "yaml") if re.search("^model:", b, re.M)]
    assert len(specs) > 3
    assert all(parse_specs(spec) for spec in specs)


def test_the_example_specs_are_valid():
    paths = [path for path in ROOT.glob("examples/*/*.yaml") if path.parent.name != "ci"]
    assert len(paths) > 8
    assert all(load_specs(path) for path in paths)


def test_the_example_of_a_users_own_model_passes():
    assert parity("run", ROOT / "examples/own/spec.yaml").returncode == 0


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
