"""Makes a reproduction, and confirms in a fresh process that it fails."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from parity.checks.case import check_pair
from parity.checks.outcome import Outcome
from parity.comparison.from_spec import pair_of_case
from parity.comparison.pair import Pair
from parity.comparison.pictures import shown_sample
from parity.comparison.rows import Comparison
from parity.comparison.trial import Trial
from parity.core.errors import Raised, Refusal
from parity.core.settings import validate
from parity.core.version import VERSION
from parity.diagnosis.accepted_cause import with_accepted_causes
from parity.diagnosis.diagnoser import Diagnoser
from parity.judge.statistics import identical
from parity.report.assembly import assemble, resolved
from parity.report.schema import CaseReport, Report, Verdict
from parity.repro import loading
from parity.repro.loading import CODE
from parity.sides.environment import describe_environment
from parity.sides.example import Example
from parity.sides.isolation import isolated
from parity.spec.cases import expand
from parity.spec.imports import imported
from parity.spec.paths import local_paths, with_paths
from parity.spec.schema import Spec

# The limit for each of weights, inputs, results and data files. A shrunk case is far below it, and
# below GitHub's 25 MB for attachments. Larger weights are drawn again from the seed.
PART_BYTES = 64 * 2**20
_CONFIRM_SECONDS = 600
_NAME = "reproduction"
_SHRUNK = (
    "The case was shrunk as far as it still fails in the same place, so the figures below may "
    "differ from those of the first report."
)

_SCRIPT = '''"""Reproduces a difference between two implementations. README.md has the report.

Exit status: 1 while they differ, 0 once they match, 3 if they could not be compared.
"""

import sys
from pathlib import Path

from parity.repro import load

case = load(Path(__file__).parent)

# To look for yourself: case.reference(*case.args, **case.kwargs), and the same of case.candidate.
report = case.check(explain="--brief" not in sys.argv)
print(report)
sys.exit({"pass": 0, "fail": 1}.get(report.verdict, 3))
'''


def write_bundle(spec: Spec, destination: Path) -> Report:
    """Write a zip file for a spec of one case, and return the report on the case in it.

    Raises `Refusal` if the case does not fail, here or in a fresh process.
    """
    with isolated(), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, _NAME)
        folder.mkdir()
        given, (pair, failure, case) = spec, _run(spec)
        if case.diagnosis and case.diagnosis.smallest:
            smallest = case.diagnosis.smallest
            if (smaller := validate(Spec, smallest.spec)) != spec:
                spec = smaller
                pair, failure, case = _run(spec)
            # Keep the first run's account of the shrinking: the second has nothing left to shrink.
            found = case.diagnosis and case.diagnosis.model_copy(update={"smallest": smallest})
            case = case.model_copy(update={"diagnosis": found})
        portable, outside = gather(spec, folder, PART_BYTES)
        report = assemble(resolved([portable]), [case], describe_environment())
        (folder / loading.SPEC).write_text(json.dumps(portable.to_data(), indent=2) + "\n")
        _save_tensors(folder, spec, pair, failure)
        (folder / "repro.py").write_text(_SCRIPT)
        readme = _readme(report, folder, outside, shrunk=spec is not given)
        (folder / "README.md").write_text(readme, encoding="utf-8")
        archive = Path(shutil.make_archive(str(folder), "zip", scratch, _NAME))
        _confirm(archive)
        shutil.copyfile(archive, destination)
    return report


def _run(spec: Spec) -> tuple[Pair, Outcome | None, CaseReport]:
    cases = expand([spec])
    if len(cases) != 1:
        raise Refusal(f"A reproduction is of one case, and this spec has {len(cases)}.")
    try:
        pair = pair_of_case(cases[0])
    except Raised as error:
        raise Refusal(f"The {error.side} could not be built: {error}") from None
    checked = check_pair(pair, with_accepted_causes, name=cases[0].name, model=spec.model_name)
    report = Diagnoser().diagnose(checked) if spec.diagnose else checked.report
    if report.verdict != Verdict.FAIL:
        raise Refusal(
            f"There is nothing to reproduce: the verdict is {report.verdict}. {report.summary}"
        )
    return checked.pair, checked.failure, report


def _save_tensors(folder: Path, spec: Spec, pair: Pair, outcome: Outcome | None) -> None:
    """A probe's own weights and inputs are stored, so that a plain call shows the difference."""
    original, failure = Trial(example=pair.example), outcome.failure if outcome else None
    failed = (outcome.trial if outcome else None) or original
    # Only a plain trial can replace the spec's inputs. For any other, the script reruns the probe.
    ordinary = failed.precision and failed.values and not (failed.tied or failed.guarded)
    # A model that was cut down for the probes has other weights than the spec's.
    ordinary = ordinary and not (outcome and outcome.pair and failed.weights)
    trial = failed if ordinary and _is_like(failed.example, pair.example) else original
    seeded = {n: t for n, t in pair.reference.weights.items() if isinstance(t, nn.Parameter)}
    choices = [trial.weights] if spec.pretrained else [{**seeded, **trial.weights}, trial.weights]
    if not any(_save(folder / loading.WEIGHTS, weights) for weights in choices):
        trial = original
    _save(folder / loading.INPUTS, trial.example.tensors())
    tensors = failed.example.tensors()
    if (
        trial is not failed
        and not failed.weights
        and tensors.keys() == pair.example.tensors().keys()
    ):
        layout = {
            "strides": {name: t.stride() for name, t in tensors.items() if not t.is_contiguous()},
            "integers": failed.example.integers(),
        }
        _save(folder / loading.FAILING_INPUTS, tensors, {"layout": json.dumps(layout)})
    if failure:
        _save(folder / "results.safetensors", _results(failure))


def _is_like(example: Example, original: Example) -> bool:
    """Whether only the values of its data differ, which leaves its padding where it was."""
    tensors, before = example.tensors(), original.tensors()
    return (
        tensors.keys() == before.keys()
        and example.integers() == original.integers()
        and all(
            t.stride() == before[name].stride() and t.shape == before[name].shape
            if name in example.data
            else identical(t, before[name])
            for name, t in tensors.items()
        )
    )


def _results(failure: Comparison) -> dict[str, Tensor]:
    results = {}
    for row in [row for row in failure.rows if row.verdict == Verdict.FAIL and row.worst][:4]:
        sample = shown_sample(failure, row)
        results[f"reference.{row.kind}.{row.name}"] = sample.reference
        results[f"candidate.{row.kind}.{row.name}"] = sample.candidate
    return results


def _save(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> bool:
    """False if they are too large to store."""
    dense = {n: t for n, t in tensors.items() if t.layout == torch.strided and not t.is_nested}
    if sum(tensor.nbytes for tensor in dense.values()) > PART_BYTES:
        return False
    if dense:
        save_file(
            {n: t.detach().cpu().contiguous().clone() for n, t in dense.items()}, path, metadata
        )
    return True


_FILES = {
    "repro.py": "Runs both sides and compares them.",
    loading.SPEC: "The model, its sizes and the two implementations.",
    loading.WEIGHTS: "The reference's weights, as far as the spec does not give them.",
    loading.INPUTS: "The arguments, by name.",
    loading.FAILING_INPUTS: "The arguments that a probe made from those, on which it fails.",
    "results.safetensors": "The first tensors that differed, from both sides.",
    loading.CODE: "The Python files that the spec names, and their own imports.",
    "data": "The other files that the spec names.",
}


def _readme(report: Report, folder: Path, outside: list[str], *, shrunk: bool) -> str:
    environment = report.environment
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    lines = [
        "# Reproduction",
        "",
        f"With parity {VERSION} or later installed, run `python repro.py`. It exits with 1 for "
        "as long as the two sides differ.",
        "",
        *([_SHRUNK, ""] if shrunk else []),
        *(f"    {line}".rstrip() for line in str(report).splitlines()),
        "",
        f"Confirmed in a fresh process on {environment.platform}, with {versions}.",
        "",
        *(f"- `{name}`: {text}" for name, text in _FILES.items() if (folder / name).exists()),
        *(f"- Needed, and not included: `{path}`" for path in outside),
    ]
    return "\n".join(lines) + "\n"


def _confirm(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(scratch)
        try:
            done = subprocess.run(
                [sys.executable, "repro.py", "--brief"],
                cwd=Path(scratch, _NAME),
                env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_CONFIRM_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Refusal(
                f"The reproduction was still running after {_CONFIRM_SECONDS} s."
            ) from None
    # Python's own status for an exception is 1 as well.
    if done.returncode != 1 or not any(
        line.startswith("FAIL") for line in done.stdout.splitlines()
    ):
        said = " ".join(done.stdout.split()[:60]) or done.stderr.strip().rpartition("\n")[2]
        raise Refusal(
            "The case fails here but not from its bundle in a fresh process, so none was written. "
            f"It may need a file or state that the spec does not name. That process said: {said}"
        )


def gather(spec: Spec, folder: Path, room: int) -> tuple[Spec, list[str]]:
    """The spec with paths inside `folder`, and those that were left as they are: folders, such as
    a checkpoint's or an environment's, and files past `room` bytes. The spec must have run."""
    paths, outside, scripts = {}, [], []
    for local in local_paths([spec], Path.cwd()):
        source = local.under(Path.cwd())
        script = local.is_code and source.suffix == ".py"
        if not source.is_file() or (local.is_code and not script) or source.stat().st_size > room:
            outside.append(str(source))
            continue
        room -= source.stat().st_size
        target = folder / (CODE if script else "data") / source.name
        if target.exists() and target.read_bytes() != source.read_bytes():
            target = target.parent / local.field / source.name
        _copy(source, target)
        scripts += [source] if script else []
        suffix = local.text.removeprefix(local.written_path)
        paths[local.field.rpartition(".")[2], local.text] = (
            target.relative_to(folder).as_posix() + suffix
        )
    # Nothing else there is taken, since the bundle is meant to be sent to others.
    for source, relative in imported(scripts, [*(each.parent for each in scripts), Path.cwd()]):
        _copy(source, folder / CODE / relative)
    return (with_paths(spec, paths) if paths else spec), outside


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
