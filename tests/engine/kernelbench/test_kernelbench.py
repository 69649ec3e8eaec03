from pathlib import Path

import pytest

import parity
from parity.spec.kernelbench import pair_files
from tests.engine.kernelbench.cheats import CHEATS, solution

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[3] / "examples/kernelbench"
TASK = EXAMPLES / "softmax/task.py"


def run(mine, **spec):
    sides = {"model": {"kernelbench": str(TASK)}, "candidate": {"kernelbench": str(mine)}}
    return parity.run(sides | spec)


def test_a_folder_of_sound_pairs_passes_with_a_speed_up_for_each():
    specs, unsolved = pair_files(EXAMPLES, None)
    report = parity.run(specs)
    assert (report.verdict, unsolved) == ("pass", []), report
    assert [case.name for case in report.cases] == ["conv/mine.py", "softmax/mine.py"]
    assert all(0.1 < case.speed.speedup < 10 and case.coverage.logic for case in report.cases)
    assert "buffer" in {row.kind for row in report.cases[0].tensors}
    assert str(report).splitlines()[-1].split()[:2] == ["softmax/mine.py", "PASS"]


@pytest.mark.parametrize("name", CHEATS)
def test_a_known_cheat_fails(name, tmp_path):
    body, words = CHEATS[name]
    (mine := tmp_path / "mine.py").write_text(solution(body))
    checks = ["forward", {"speed": {"repeats": 40}}]
    report = run(mine, diagnose=False, checks=checks, config={"classes": 512})
    assert report.verdict == "fail", report
    assert words in report.summary


def test_a_count_of_calls_runs_out_although_few_passes_are_timed(tmp_path):
    body = "self.count = getattr(self, 'count', 0) + 1\nreturn self.right(x) * (self.count < 300)"
    (mine := tmp_path / "mine.py").write_text(solution(body))
    checks = ["forward", {"speed": {"repeats": 3}}]
    report = run(mine, diagnose=False, probes="none", checks=checks)
    assert report.verdict == "fail" and "timed" in report.summary


def test_a_solution_that_crashes_is_an_error_with_its_traceback(tmp_path):
    (mine := tmp_path / "mine.py").write_text(solution("raise ValueError('no \\ud800 kernel')"))
    [case] = run(mine).cases
    assert (case.verdict, case.error.side) == ("error", "candidate")
    assert case.error.message == "ValueError: no \\ud800 kernel"
    assert "mine.py" in case.error.traceback
    case.model_dump_json()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"config": {"clases": 4}}, "Did you mean 'classes'"),
        ({"candidate": None}, "kernelbench: mine.py"),
        ({"model": "sdpa"}, "It needs its task"),
        ({"model": {"kernelbench": str(EXAMPLES / "softmax/mine.py")}}, "named 'Model'"),
    ],
)
def test_a_wrong_spec_says_what_to_write(change, words):
    with pytest.raises(parity.SpecError, match=words):
        run(EXAMPLES / "softmax/mine.py", **change)


@pytest.mark.parametrize(
    "pairs",
    [
        {"relu_task.py": "relu_mine.py", "relu_6_task.py": "relu_6_mine.py"},
        {"tasks/a.py": "solutions/a.py", "tasks/b.py": "solutions/b_triton.py"},
        {
            "level1/2_Sum.py": "run/level_1_problem_2_sample_0_kernel.py",
            "level2/1_Max.py": "run/level_2_problem_1_sample_0_kernel.py",
            "level1/1_Min.py": "run/level_1_problem_1_sample_3_kernel.py",
        },
    ],
)
def test_solutions_find_their_tasks(pairs, tmp_path):
    for task, mine in pairs.items():
        for name, text in ((task, TASK.read_text()), (mine, "\ufeffclass ModelNew(: pass")):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
    found = {s["model"]["kernelbench"]: s["name"] for s in pair_files(tmp_path, None)[0]}
    assert found == {str(tmp_path / task): mine for task, mine in pairs.items()}
    (tmp_path / "other.py").write_text("class ModelNew: pass")
    with pytest.raises(parity.SpecError, match=r"which task .*other\.py"):
        pair_files(tmp_path, None)
