"""The README and the manual: their examples run, and their links lead somewhere."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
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
from parity.recording import record
from parity.spec.loading import load_specs, parse_specs
from tests.service.forges.stores import CALLBACK_SECRET
from tests.service.harness import environment, free_port, parity

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
GUIDE = ROOT / "docs/guide.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

#: The reference pages' commands that are not run here, each with the reason.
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


def test_the_guide_runs_as_written(tmp_path):
    """Its shell blocks run in order as one script, which starts a service of its own."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    files = [*blocks(GUIDE, "yaml"), *blocks(GUIDE, "python")]
    for text in (text for text in files if text.startswith("# ")):
        file_name = text.splitlines()[0].removeprefix("# ")
        (tmp_path / file_name).write_text(text)
    install, *steps = blocks(GUIDE, "sh")
    assert install.startswith("make install")
    port, log = free_port(), tmp_path / "output.log"
    settings = {"port": port, "server": f"http://127.0.0.1:{port}", "PATH": PATH}
    settings["data_dir"] = tmp_path / "data"  # Other tests' services are running too.
    stop_the_service = "kill $!; wait"
    with log.open("w") as output:
        script = subprocess.Popen(
            ["sh", "-ec", "".join(steps) + stop_the_service],
            cwd=tmp_path,
            env=environment(settings),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert script.wait(900) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
    assert len(re.findall("^PASS", log.read_text(), re.M)) >= 4, log.read_text()
    assert (tmp_path / "junit.xml").exists() and (tmp_path / "report.html").exists()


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


def test_every_command_is_one_that_parity_takes():
    found = [re.search(r"parity (.*)", c) for p in PAGES for c in commands(p) if "curl " not in c]
    assert len(found) > 15
    for each in found:
        command, arguments = get_command(build_app()), shlex.split(each[1].removesuffix("&"))
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("parity", arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
def test_the_readmes_failure_reads_as_shown(monkeypatch):
    (session,) = blocks(README, "console")
    command, *shown, _ = session.splitlines()
    _, setting, _, *arguments = command.split()
    monkeypatch.setenv(*setting.split("="))
    ran = parity(*arguments, cwd=ROOT)

    def words(text):
        return re.sub(r"[\d.]+%", "", " ".join(text.split()))

    assert ran.returncode == 1
    assert words(ran.stdout).startswith(words("\n".join(shown)))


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


def test_the_detection_benchmark_finds_its_place_in_the_manual():
    text = detection.PAGE.read_text()
    assert text.count(detection.START) == text.count(detection.END) == 1


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
