"""The README and the manual: their examples run, and their links lead somewhere."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy
import pytest
import standardwebhooks
import yaml
from parity_service.cli import build_app
from parity_service.notify.callbacks import signed_headers
from parity_service.settings import Settings, WebhookSettings
from typer.main import get_command

from benchmarks.detection import __main__ as detection
from parity.core.version import VERSION
from parity.recording import record
from parity.spec.loading import load_specs, parse_specs
from tests.service.forges.stores import CALLBACK_SECRET
from tests.service.harness import environment, free_port, parity

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
CHANGELOG = ROOT / "CHANGELOG.md"
GUIDE = ROOT / "docs/guide.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

#: The commands that are not run here, each with the reason.
NOT_RUN = {
    "parity serve": "never ends",
    "parity worker": "never ends",
    "--label h100": "needs such a worker",
    "repo approve": "needs a commit from a fork",
    "postgresql://": "needs Postgres",
    "kernelbench/": "test_kernelbench.py runs it",
    "parity repro": "test_repro.py runs it",
    "/repro.zip": "test_repro.py runs it",
}
#: Specs that are only validated here, because they take minutes or another environment.
SLOW = re.compile("pretrained:|compile|environment:|examples/")
#: For `spec.yaml` and `parity.yaml`. It needs no transformers, which is slow to import.
SMALL = {"model": "sdpa", "inputs": {"seq_len": 4}, "probes": "none"}


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)
    return [textwrap.dedent(block) for block in found]


def commands(page):
    """The page's `parity` and curl commands. A quoted argument may span lines."""
    lines = re.findall(r"(?:[^'#\n]|'[^']*')+|#.*", "".join(blocks(page, "sh")))
    ours = r"(echo .*\| |\w+=\S+ )?(\.venv/bin/)?(parity|curl) "
    return [line.strip() for line in lines if re.match(ours, line)]


def specs(page):
    """The page's YAML. A fragment is completed with a model, and a weight map with its side."""
    for text in blocks(page, "yaml"):
        data = yaml.safe_load(text)
        if "weights" in data:
            data = {"candidate": {"name": "fused", **data}}
        whole = isinstance(data, list) or "model" in data
        yield whole, text if whole else json.dumps({"model": "bert-attention", **data})


def shell(command, folder, server):
    """Its output. Whichever service it names, it reaches `server`."""
    named = r"(http://)?(127\.0\.0\.1|localhost):8000|https://parity\.example\.com"
    command = re.sub(named, server.url, command).replace(".venv/bin/", "")
    own = {"data_dir": folder / "data", "port": free_port(), "sandbox": "off"}
    done = subprocess.run(
        ["sh", "-c", command],
        cwd=folder,
        env=environment({"server": server.url, "PATH": PATH, **own}),
        input="a-forge-token\n",
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def run_script(page, script, folder):
    """The output of a page's shell lines, run beside the files that the page shows."""
    (folder / "examples").symlink_to(ROOT / "examples")
    for text in (*blocks(page, "yaml"), *blocks(page, "python")):
        if text.startswith("# "):
            (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    port, log = free_port(), folder / "output.log"
    settings = {"port": port, "server": f"http://127.0.0.1:{port}", "PATH": PATH}
    settings["data_dir"] = folder / "data"  # Other tests' services are running too.
    with log.open("w") as output:
        process = subprocess.Popen(
            ["sh", "-ec", script],
            cwd=folder,
            env=environment(settings),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert process.wait(500) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return log.read_text()


def test_the_guide_runs_as_written(tmp_path):
    install, *steps = blocks(GUIDE, "sh")
    assert install.startswith("make install")
    output = run_script(GUIDE, "".join(steps), tmp_path)
    assert len(re.findall("^PASS", output, re.M)) >= 2, output


def test_the_kernel_tests_pass_as_written(tmp_path):
    page = ROOT / "docs/kernels.md"
    assert "2 passed" in run_script(page, blocks(page, "sh")[0], tmp_path)


def test_a_teams_service_starts_as_written(tmp_path):
    page, stop_the_service = ROOT / "docs/service.md", "kill $!; wait"
    output = run_script(page, blocks(page, "sh")[0] + stop_the_service, tmp_path)
    assert re.search("^PASS", output, re.M), output


def test_the_guides_kernel_failure_names_its_cause():
    example = blocks(GUIDE, "python")[0]
    exec(example, names := {})
    assert "GELU" in names["report"].diagnosis.cause


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != GUIDE and commands(page)], ids=lambda page: page.name
)
def test_the_commands_run(page, server, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("spec.yaml", "parity.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(SMALL))
    numpy.savez(
        tmp_path / "inputs.npz", hidden_states=numpy.random.default_rng(0).random((2, 8, 64))
    )
    upload = ""
    for command in commands(page):
        if any(words in command for words in NOT_RUN):
            continue
        output = shell(command.replace("upload:5f0c...", upload), tmp_path, server)
        if "/v1/uploads" in command:
            upload = json.loads(output)["path"]
        elif command.startswith("curl"):
            assert "id" in json.loads(output), output
            job = server.finished(json.loads(output)["id"])
            assert job["verdict"] == "pass", job["summary"]
        for written in re.findall(r"--(?:junit|markdown|html) (\S+)", command):
            assert (tmp_path / written).exists(), command


def test_every_command_is_one_that_parity_takes():
    found = [re.search(r"parity (.*)", c) for p in PAGES for c in commands(p) if "curl " not in c]
    assert len(found) > 15
    for each in found:
        command, arguments = get_command(build_app()), shlex.split(each[1].removesuffix("&"))
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("parity", arguments)


def test_the_readmes_five_lines_fail_as_shown(capsys):
    (example,), (shown,) = blocks(README, "python"), blocks(README, "text")
    assert len([line for line in example.splitlines() if line]) == 5
    exec(example, {})

    def words(text):
        """Without the percentages, which depend on the random input."""
        return re.sub(r"[\d.]+%", "", " ".join(text.split()))

    assert words(capsys.readouterr().out).startswith(words(shown.removesuffix("...\n")))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
def test_the_job_in_the_readmes_picture_fails_as_shown(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    ran = parity("run", "examples/failing/kernel.yaml", cwd=ROOT)
    assert ran.returncode == 1
    shown = r"at transformer\.h\.3\.ln_2: its output is 0\.05\d% too small on average"
    assert re.search(shown, " ".join(ran.stdout.split())), ran.stdout


def test_the_python_examples_run():
    examples = [example for page in PAGES for example in blocks(page, "python")]
    assert len(examples) > 2
    # What a callback's receiver has in hand.
    given = {"secret": CALLBACK_SECRET, "body": "{}", "standardwebhooks": standardwebhooks}
    for example in examples:
        exec(example, {**given, "headers": signed_headers(CALLBACK_SECRET, "msg_1", "{}")})


def test_the_specs_are_valid_and_the_quick_ones_pass(server, tmp_path):
    found = [spec for page in PAGES for spec in specs(page)]
    assert all(parse_specs(text) for _, text in found)
    quick = [text for whole, text in found if whole and not SLOW.search(text)]
    assert len(quick) > 1
    for text in quick:
        data = yaml.safe_load(text)
        if "bundle:" in text:
            record(parse_specs("{model: gpt2-lm, probes: none}")[0], bundle := tmp_path / "bundle")
            uploaded = server.http.post("/v1/uploads?name=bundle", content=bundle.read_bytes())
            data["reference"]["bundle"] = uploaded.json()["path"]
        job = server.run(data)
        assert job["verdict"] == "pass", job["summary"]


def test_the_example_specs_are_valid():
    paths = [path for path in ROOT.glob("examples/*/*.yaml") if path.parent.name != "ci"]
    assert len(paths) > 8
    assert all(load_specs(path) for path in paths)


def test_every_setting_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    names = [f"PARITY_{n.upper()}" for n in (*Settings.model_fields, *WebhookSettings.model_fields)]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()
    ] == []


def test_the_package_and_the_changelog_have_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == VERSION
    assert re.findall(r"^## ([\d.]+) ", CHANGELOG.read_text(), re.M)[0] == VERSION


def test_the_detection_benchmark_finds_its_place_in_the_manual():
    text = detection.PAGE.read_text()
    assert text.count(detection.START) == text.count(detection.END) == 1


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
