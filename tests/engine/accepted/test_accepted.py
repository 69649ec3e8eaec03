"""An accepted difference passes, and nothing else does."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity.report.accepted import WHOLE_MODEL, file_text, merged, read_accepted
from parity.report.accepting import to_accept
from tests.engine.verdict.models import NormKernel, deep, rms_norm


class Act(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    residual = 1

    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(16), nn.Linear(16, 32)
        self.act, self.down = nn.GELU(), nn.Linear(32, 16)

    def forward(self, x):
        return x * self.residual + self.down(self.act(self.up(self.norm(x))))


TANH = partial(F.gelu, approximate="tanh")
torch.manual_seed(0)
MODEL, X = nn.Sequential(Block(), Block(), Block()), torch.randn(2, 6, 16)


def with_act(function, layers=(0, 1)):
    model = copy.deepcopy(MODEL)
    for layer in layers:
        model[layer].act = Act(function)
    return model


def accept(report, path):
    assert report.verdict == "fail", report
    earlier = read_accepted(path, "") if path.exists() else []
    stored = parity.Report.model_validate_json(report.model_dump_json())
    path.write_text(
        file_text(merged([*earlier, *to_accept(stored.cases, "as the paper does").values()]))
    )
    return path


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    report = parity.compare(MODEL, with_act(TANH), X)
    return accept(report, tmp_path_factory.mktemp("accepted") / "known.json")


def test_it_passes_after_the_whole_search_and_says_so(known):
    report = parity.assert_parity(MODEL, with_act(TANH), X, accepted=known)
    assert report.summary.startswith("apart from 1 accepted difference (*.act: as the paper does)")
    sound = parity.compare(MODEL, copy.deepcopy(MODEL), X).cases[0]
    searched = [{p.name for p in c.probes if p.status == "pass"} for c in (report.cases[0], sound)]
    assert searched[0] == searched[1]
    assert report.cases[0].coverage.logic


def test_it_passes_on_other_inputs(known):
    other = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(1))
    parity.assert_parity(MODEL, with_act(TANH), other, accepted=known, seed=3, effort="quick")


def test_the_file_is_short_and_says_where_how_much_and_why(known):
    [entry] = json.loads(known.read_text())["differences"]
    assert (list(entry["modules"]), entry["reason"]) == (["0.act", "1.act"], "as the paper does")
    assert "GELU" in entry["cause"]
    assert 1e-5 < entry["modules"]["0.act"]["output"]["rms"] < 1e-3
    assert len(known.read_text().splitlines()) < 30


def doubled():
    return with_act(lambda x: 2 * TANH(x) - F.gelu(x))


def in_one_more_layer():
    return with_act(TANH, (0, 1, 2))


def smaller_and_downstream():
    model = with_act(TANH)
    model[2].down.register_forward_hook(lambda _, __, y: y * (1 + 1e-5))
    return model


def in_the_block_around_it():
    model = with_act(TANH)
    model[1].residual = 1 + 1e-5
    return model


def clamped_inside():
    return with_act(lambda x: TANH(x.clamp(max=4)))


def wrong_at_odd_lengths():
    return with_act(lambda x: TANH(x) * (1.01 if x.shape[1] % 2 else 1))


def without_a_gradient():
    return with_act(lambda x: TANH(x).detach())


@pytest.mark.parametrize(
    ("candidate", "module", "status"),
    [
        (doubled, "0.act", "grown"),
        (in_one_more_layer, "2.act", "accepted"),
        (smaller_and_downstream, "2.down", "accepted"),
        (in_the_block_around_it, "1", "accepted"),
        (clamped_inside, "0.act", "accepted"),
        (wrong_at_odd_lengths, "0.act", "accepted"),
        (without_a_gradient, "1.act", "grown"),
    ],
)
def test_any_other_difference_fails_at_its_place(known, candidate, module, status):
    report = parity.compare(MODEL, candidate(), X, accepted=known)
    assert (report.verdict, report.diagnosis.module) == ("fail", module), report
    assert [each.status for each in report.cases[0].accepted] == [status]


def test_a_second_difference_is_accepted_beside_the_first(known, tmp_path):
    (both := tmp_path / "both.json").write_text(known.read_text())
    compare = partial(parity.compare, MODEL, in_the_block_around_it(), X, effort="quick")
    report = compare(accepted=accept(compare(accepted=both), both))
    assert report.summary.startswith("apart from 2 accepted differences"), report
    assert report.verdict == "pass"


def sigmoid_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def unexplained(x):
    return F.gelu(x) + 0.01 * torch.sin(3 * x)


def last_channel_scaled(function):
    return lambda x: function(x) * torch.tensor([1] * (x.shape[-1] - 1) + [0.96]).to(x)


def only_in_bfloat16(function):
    def kernel(x):
        if x.dtype != torch.bfloat16:
            raise TypeError("it is built for bfloat16")
        return function(x.float()).bfloat16()

    return kernel


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("function", [sigmoid_gelu, unexplained])
def test_a_smaller_fault_inside_the_accepted_module_fails(tmp_path, function, kernel):
    def compare(function, x=X, **options):
        candidate = with_act(only_in_bfloat16(function) if kernel else function)
        dtype = "bfloat16" if kernel else "float32"
        return parity.compare(MODEL, candidate, x, dtype=dtype, effort="quick", **options)

    known = accept(compare(function), tmp_path / "known.json")
    [entry] = read_accepted(known, "")
    assert bool(entry.confirmed) != bool(entry.fingerprints)
    assert kernel or bool(entry.confirmed) == (function is sigmoid_gelu)
    other = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(1))
    for options in ({}, {"x": other, "seed": 3}):
        report = compare(function, accepted=known, **options)
        assert report.verdict == "pass", report
        report = compare(last_channel_scaled(function), accepted=known, diagnose=False, **options)
        assert report.verdict == "fail", report


@pytest.mark.parametrize("function", [TANH, unexplained])
def test_a_fault_that_was_not_shown_is_not_accepted_with_one_that_was(tmp_path, function):
    compare = partial(parity.compare, F.gelu, lambda x: function(x.clamp(max=6)), X)
    known = accept(compare(), tmp_path / "known.json")
    report = compare(accepted=known)
    assert (report.verdict, bool(report.cases[0].trigger)) == ("fail", True), report
    assert compare(accepted=accept(report, known)).verdict == "pass"


def test_only_the_difference_that_was_shown_is_taken_from_a_job():
    candidates = TANH, lambda x: TANH(x) * 1.39, lambda x: TANH(x)
    cases = [
        parity.compare(F.gelu, each, X, probes="none").cases[0].model_copy(update={"index": at})
        for at, each in enumerate(candidates)
    ]
    assert list(to_accept(cases, "a reason")) == [0, 2]
    assert list(to_accept(cases, "a reason", 1)) == [1]
    with pytest.raises(parity.SpecError, match="These do: 0, 1, 2"):
        to_accept(cases, "a reason", 7)


def test_a_file_of_format_1_still_holds_and_says_what_it_cannot_see():
    released = Path(__file__).with_name("format-1.json")
    report = parity.assert_parity(MODEL, with_act(TANH), X, accepted=released)
    assert "not checked: smaller differences at *.act" in report.summary
    assert parity.compare(MODEL, doubled(), X, accepted=released, diagnose=False).verdict == "fail"


def test_an_entry_that_is_no_longer_needed_is_reported(known):
    report = parity.assert_parity(MODEL, with_act(F.gelu), X, accepted=known, effort="quick")
    assert report.summary.endswith("The accepted difference at *.act is no longer needed.")


def test_an_epsilon_is_accepted_although_small_inputs_magnify_it(tmp_path):
    candidate = copy.deepcopy(MODEL)
    for block in candidate:
        block.norm.eps = 1e-3
    known = accept(parity.compare(MODEL, candidate, X), tmp_path / "known.json")
    parity.assert_parity(MODEL, candidate, X, accepted=known)


def test_a_function_is_accepted_as_a_whole(tmp_path):
    known = accept(parity.compare(F.gelu, TANH, X), tmp_path / "known.json")
    assert list(read_accepted(known, "")[0].modules) == [WHOLE_MODEL]
    parity.assert_parity(F.gelu, TANH, X, accepted=known)
    assert parity.compare(F.gelu, lambda x: TANH(x) * 1.001, X, accepted=known).verdict == "fail"
    assert parity.compare(F.gelu, TANH, X.half(), accepted=known).verdict == "fail"


def test_a_patch_to_a_class_is_accepted(tmp_path):
    (tmp_path / "patch.py").write_text(
        "import torch\n"
        "def optimize(model):\n"
        "    torch.nn.LayerNorm.forward = lambda self, x: torch.nn.functional.layer_norm(\n"
        "        x, self.normalized_shape, self.weight, self.bias, 1e-2)\n"
        "    return model\n"
    )
    spec = {"model": "bert-attention", "candidate": f"{tmp_path}/patch.py:optimize"}
    spec["effort"] = "quick"
    known = accept(parity.run(spec), tmp_path / "known.json")
    assert list(read_accepted(known, "")[0].modules) == ["output.LayerNorm"]
    assert parity.run(spec | {"accepted": str(known)}).verdict == "pass"


def test_below_the_rounding_of_an_opaque_kernel_growth_still_fails(tmp_path):
    def compare(count, **options):
        reference, candidate, x = deep(layers=3)
        candidate[1].norm = NormKernel(candidate[1].norm, partial(rms_norm, count=count))
        return parity.compare(reference, candidate, x, effort="quick", **options)

    known = accept(compare(63.4), tmp_path / "known.json")
    assert compare(63.4, accepted=known).verdict == "pass"
    assert compare(62.8, accepted=known, diagnose=False).verdict == "fail"


@pytest.mark.parametrize(
    ("candidate", "options", "words"),
    [
        (F.gelu, {}, "nothing to accept"),
        (TANH, {"diagnose": False}, "without `diagnose: false`"),
        (lambda x: F.gelu(x) / (x > 0), {}, "only a finite difference"),
        (lambda x: F.gelu(x.mul_(1 + 0 * x).add_(1) - 1), {}, "only a finite difference"),
    ],
)
def test_what_cannot_be_accepted_says_why(candidate, options, words):
    report = parity.compare(F.gelu, candidate, X, probes="none", checks="forward", **options)
    with pytest.raises(parity.SpecError, match=words):
        to_accept(report.cases, "a reason")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "Cannot read known.json"),
        ('{"format": 3, "differences": []}', "Upgrade"),
        ('{"differences": [{"model": "compare"}]}', "differences.0.dtype"),
        ('{"verdict": "fail"}', "parity accept"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(parity.SpecError, match=words):
        parity.compare(F.gelu, TANH, X, accepted=tmp_path / "known.json")
