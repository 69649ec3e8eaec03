import copy
import time

import pytest

import parity
from parity.sides.server.replies import completion, parse

from .mock_server import Mock, save_checkpoint, serving


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, save_checkpoint(folder)


def run(checkpoint, url, options=None, **more):
    side = {"name": "server", "url": url} | (options or {})
    spec = {"model": "hf", "pretrained": str(checkpoint[0]), "candidate": side}
    spec["effort"] = "quick"
    return parity.run(spec | {"inputs": {"text": ["Is it the same?", "Yes, it is."]}} | more)


def case_of(checkpoint, fault=None, ids=True, **more):
    with serving(Mock(*checkpoint[1], fault, ids).answer) as url:
        return run(checkpoint, url, **more).cases[0]


@pytest.mark.parametrize("ids", [True, False])
def test_a_sound_server_passes_every_probe(checkpoint, ids):
    case = case_of(checkpoint, ids=ids)
    assert case.verdict == "pass", case.summary
    assert [probe.status for probe in case.probes] == ["pass"] * 5
    assert "".join(each.token for each in case.diagnosis.tokens.text)[:3] in ("Is ", "Yes")


def test_another_choice_of_token_derails_nothing(checkpoint):
    assert case_of(checkpoint, "takes the second token", probes="none").verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "probe"),
    [
        ("temperature", None),
        ("one token", "prefill"),
        ("cache ignores earlier pages", "shared-prefix"),
        ("batching", "together"),
        ("long", "long-prompt"),
    ],
)
def test_a_fault_is_found_by_its_probe(checkpoint, fault, probe):
    effort = "normal" if fault == "long" else "quick"
    case = case_of(checkpoint, fault, effort=effort, inputs={"text": "Is it the same model?"})
    assert (case.verdict, case.failures[0].probe) == ("fail", probe)
    assert bool(case.trigger) == bool(probe)
    assert case.diagnosis.tokens.max_kl > 0
    assert "give a budget" in " ".join(case.notes)


@pytest.mark.parametrize(
    ("fault", "ids", "cause"),
    [
        ("adds BOS to text", True, "first-token"),
        ("adds BOS to text", False, "first-token"),
        ("adds BOS to ids", True, "first-token"),
        ("lower case", True, "tokenisation"),
        ("truncates", True, "truncation"),
    ],
)
def test_other_tokens_are_named_as_the_cause(checkpoint, fault, ids, cause):
    case = case_of(checkpoint, fault, ids)
    assert (case.verdict, case.diagnosis.cause_kind) == ("fail", cause)
    assert case.diagnosis.cause in case.summary


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-6, "pass"), (1e-4, "fail")])
def test_an_epsilon_that_hides_in_rounding_is_found_by_its_direction(checkpoint, epsilon, verdict):
    model = copy.deepcopy(checkpoint[1][0]).bfloat16().float()
    for norm in (each for each in model.modules() if hasattr(each, "variance_epsilon")):
        norm.variance_epsilon = epsilon
    with serving(Mock(model, checkpoint[1][1]).answer) as url:
        (case,) = run(checkpoint, url, dtype="bfloat16").cases
    assert (case.verdict, case.failures) == (verdict, [])
    assert case.diagnosis.cause_kind == {"fail": "epsilon", "pass": None}[verdict]


def test_the_long_prompt_is_cut_to_what_the_server_takes(checkpoint):
    probe = case_of(checkpoint, "short context").probes[-1]
    assert (probe.status, probe.detail) == ("pass", "80 tokens")


@pytest.mark.parametrize(("most", "verdict"), [(1e-3, "pass"), (1e-7, "fail")])
def test_a_budget_is_on_the_divergence(checkpoint, most, verdict):
    budget = {"max_kl": most, "min_top1": 1}
    assert case_of(checkpoint, "temperature", tolerance=budget).verdict == verdict


def test_the_key_is_sent_and_reaches_no_report(checkpoint, monkeypatch):
    monkeypatch.setenv("PARITY_INFERENCE_KEY", "sk-secret")
    with serving(lambda path, body, key: (401, {"error": f"{key} is wrong"})) as url:
        report = run(checkpoint, url)
    assert "Bearer ... is wrong" in report.summary
    assert "sk-secret" not in report.model_dump_json()
    with pytest.raises(parity.SpecError, match="no user, password or query") as raised:
        run(checkpoint, "http://me:sk-secret@127.0.0.1/v1")
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("fails", "text", "verdict"),
    [
        (lambda body: body["logprobs"], "Out of range float values are not JSON compliant", "fail"),
        (lambda body: body["logprobs"] and len(body["prompt"]) > 40, "Server Error", "fail"),
        (lambda body: body.get("echo"), "Server Error", "pass"),
        (lambda body: (body["logprobs"] or 0) > 1, "-inf is not JSON compliant", "error"),
        (lambda body: body["logprobs"], "Server Error", "error"),
        (lambda body: len(body["prompt"]) > 40, "Server Error", "error"),
    ],
    ids=["NaN", "NaN if long", "no echo", "masked tokens", "no log-probabilities", "a crash"],
)
def test_status_500_is_a_failure_only_where_it_means_nan(checkpoint, fails, text, verdict):
    sound = Mock(*checkpoint[1])

    def answer(path, body, key):
        if not path.endswith("/completions"):
            return sound.answer(path, body, key)
        if fails(body):
            return 500, text.encode()
        return sound.complete(body | {"logprobs": body["logprobs"] or 0})

    with serving(answer) as url:
        report = run(checkpoint, url)
    assert report.verdict == verdict, report.summary
    assert ("are NaN" in report.summary) == (verdict == "fail")


USAGE = {"prompt_tokens": 15, "completion_tokens": 1}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda *_: time.sleep(1), "did not answer in 0.2 s"),
        (lambda *_: (200, b"<html>"), "which is not JSON"),
        (lambda *_: (200, {"choices": []}), "no completion (choices"),
        (lambda *_: (200, {"choices": [{}], "usage": USAGE}), "gave no log-probabilities"),
        (lambda *_: (503, {"error": "loading"}), "answered 503"),
        (lambda *_: (307, {}), "answered 307"),
    ],
)
def test_a_broken_server_is_an_error(checkpoint, answer, message):
    with serving(answer) as url:
        report = run(checkpoint, url, {"model": "tiny", "timeout": 0.2})
    assert report.verdict == "error"
    assert message in report.summary


def test_a_server_that_is_down_is_an_error(checkpoint):
    with serving(None) as url:
        pass
    assert "cannot be reached" in run(checkpoint, url).summary


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"pretrained": None, "config": {"model_type": "llama"}, "inputs": {}}, "pretrained"),
        ({"checks": "speed"}, "checks"),
        ({"probes": "lengths"}, "probes"),
    ],
)
def test_what_a_server_cannot_do_is_refused(checkpoint, change, field):
    with pytest.raises(parity.SpecError, match=f"^{field}: "):
        run(checkpoint, "http://127.0.0.1:1", **change)


def test_tokens_after_one_that_llama_cpp_left_out_are_not_used():
    content = [
        {"id": token, "token": text, "top_logprobs": [{"id": token, "logprob": -1}]}
        for token, text in ((5, "a"), (7, "é"), (8, "b"))
    ]
    usage = {"prompt_tokens": 2, "completion_tokens": 4}
    reply = parse({"choices": [{"logprobs": {"content": content}}], "usage": usage})
    found = completion(reply, [1, 2], lambda text: None)
    assert (found.tokens, found.predictions) == ([1, 2, 5], {1: {5: -1}})
