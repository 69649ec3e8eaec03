"""Checks an inference server: the case's prompts, its tokenisation, and then each probe."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from parity.checks.outcome import Outcome
from parity.checks.serving import settings, tokenisation
from parity.checks.serving.predictions import Predictions
from parity.checks.serving.prompts import PROBES, SMALL_EMBEDDINGS, Asked, Prompts
from parity.comparison.pair import Pair
from parity.core.errors import Refusal, SideError, SpecError, describe
from parity.report.base import Verdict
from parity.report.diagnosis import Diagnosis
from parity.report.schema import ProbeResult
from parity.sides.server.client import Rejected
from parity.sides.server.runner import NotANumber, ServerRunner


def check(pair: Pair) -> Outcome:
    checking = _Check(pair)
    try:
        return checking.run()
    except SideError as error:
        if not isinstance(error.cause, NotANumber):
            raise
        return checking.failed_with_nan(error)


class _Check:
    def __init__(self, pair: Pair) -> None:
        assert pair.model is not None and isinstance(pair.candidate, ServerRunner)
        self.pair, self.server, self.outcome = pair, pair.candidate, Outcome()
        module: Any = pair.reference.plain
        if not module.can_generate() or module.config.is_encoder_decoder:
            kind = type(module).__name__
            raise SpecError.at("candidate", f"A server continues text, which {kind} does not.")
        config, self.texts = module.config.get_text_config(), pair.model.case.inputs.text or []
        self.vocabulary, self.tokenizer = config.vocab_size, None
        with suppress(SpecError):
            self.tokenizer = pair.model.tokenizer()
        self.spell: Callable[[int], str] = str
        if tokenizer := self.tokenizer:
            self.spell = lambda token: str(tokenizer.decode([token]))
            self.server.spellings = lambda: list(map(self.spell, range(len(tokenizer))))
        tensors = pair.example.tensors()
        real = tensors.get("attention_mask", torch.ones_like(tensors["input_ids"])).bool()
        given = [ids[kept].tolist() for ids, kept in zip(tensors["input_ids"], real, strict=True)]
        positions = getattr(config, "max_position_embeddings", None) or 2**31
        self.prompts = Prompts(self.server, given, positions, pair.plan.effort)
        self.diagnosis: dict[str, Any] = {}
        self._explains = pair.model.case.spec.diagnose

    def run(self) -> Outcome:
        outcome, asked = self.outcome, self.prompts.as_given()
        if not self.prompts.answers:
            reason = "it gave no log-probabilities of known tokens; start it with those allowed"
            raise SideError("candidate", "completion", Refusal(reason))
        self._judge(asked, None)
        outcome.leave_out("logic below rounding", "a server computes in its own dtype")
        if not self.prompts.echoes:
            outcome.notes.append(
                "The server does not echo a prompt's log-probabilities, so parts of each prompt "
                "were sent to get some of them."
            )
        self._check_text()
        self.server.progress.found(outcome)
        for name in PROBES:
            outcome.probes.append(self._probe(name))
        self.server.progress.probe = None
        if outcome.rows and outcome.rows[0].verdict == Verdict.FAIL and self.pair.rule.is_automatic:
            outcome.notes.append(
                "The server is held to the reference's error in the spec's dtype. If it computes "
                "in a narrower one, set dtype. If it is quantised, give a budget such as "
                "`tolerance: {max_kl: 0.01, min_top1: 0.9}`."
            )
        outcome.sections["diagnosis"] = Diagnosis(**self.diagnosis)
        return outcome

    def failed_with_nan(self, error: SideError) -> Outcome:
        message = (
            "its log-probabilities are NaN: it completes a prompt, but fails when asked for the "
            f"likeliest token's ({describe(error)[:200]})"
        )
        self.outcome.find("log-probabilities", Verdict.FAIL, message)
        if probe := self.server.progress.probe:
            self.outcome.probes.append(ProbeResult(name=probe, status="fail"))
        return self.outcome

    def _judge(self, asked: Asked, probe: str | None) -> float | None:
        """Its error divided by its limit; None if nothing came that can be compared."""
        outcome, ratio = self.outcome, None
        completions = [each for each in asked.completions if each.predictions]
        seen = {
            t
            for each in completions
            for ids in (each.tokens, *each.predictions.values())
            for t in ids
        }
        if difference := tokenisation.in_token_ids(asked.completions):
            self._fail(difference)
        elif foreign := [token for token in seen if not 0 <= token < self.vocabulary]:
            evidence = f"it gives token {foreign[0]}, and the reference has {self.vocabulary:,}"
            self._fail(
                tokenisation.Difference("tokenisation", "it has another vocabulary", evidence)
            )
        elif completions:
            predictions = Predictions(self.pair, completions)
            row = predictions.judge(probe)
            outcome.consider(row)
            if probe is None or row.verdict == Verdict.FAIL:
                outcome.rows = [row]
                self.diagnosis["tokens"] = predictions.summary(self.spell)
            ratio = row.ratio
        outcome.trigger = (asked.trigger or None) if outcome.failed else None
        if ratio is not None and self.pair.rule.is_automatic:
            if outcome.failed and self._explains:
                cause = settings.explain(self.pair, predictions)
                self.diagnosis |= {"cause_kind": cause[0], "cause": cause[1]} if cause else {}
            elif not outcome.failed and probe == SMALL_EMBEDDINGS:
                ratio = max(ratio, self._check_epsilon(predictions))
        return ratio

    def _check_epsilon(self, predictions: Predictions) -> float:
        own = settings.epsilon_of(self.pair)
        if own is None or (found := settings.fit_epsilon(predictions, own)) is None:
            return 0.0
        if found.ratio > 1:
            message = (
                f"its error is within rounding, but is what an epsilon of {found.fitted:.1e} in "
                f"the norms would cause, where the reference's is {own:g}"
            )
            self.outcome.find("epsilon", Verdict.FAIL, message, found.ratio)
            if found.usual:
                cause = settings.epsilon_cause(found.usual, own)
                self.diagnosis |= {"cause": cause, "cause_kind": "epsilon"}
        else:
            least, most = (max(0, found.fitted + sign * found.limit) for sign in (-1, 1))
            self.outcome.notes.append(f"Its norms' epsilon is between {least:.0e} and {most:.0e}.")
        return found.ratio

    def _fail(self, difference: tokenisation.Difference) -> None:
        if not self.outcome.failed:  # Otherwise it does not explain what failed first.
            self.diagnosis |= {"cause": difference.cause, "cause_kind": difference.kind}
        self.outcome.find(difference.kind, Verdict.FAIL, difference.evidence)

    def _check_text(self) -> None:
        try:
            if self.tokenizer is None:
                self.outcome.leave_out("tokenisation", "the checkpoint has no tokenizer")
            elif difference := tokenisation.in_text(self.server, self.tokenizer, self.texts):
                self._fail(difference)
            else:
                self.outcome.find("tokenisation", Verdict.PASS, "it tokenises text alike")
        except SideError as error:
            if not isinstance(error.cause, Rejected):
                raise
            self.outcome.leave_out("tokenisation", f"it takes no text: {describe(error)[:200]}")

    def _probe(self, name: str) -> ProbeResult:
        pair, outcome = self.pair, self.outcome
        if not (pair.plan.probes and pair.wants_probes):
            return ProbeResult(name=name, status="not_applicable", detail="set probes to [auto]")
        if outcome.failed:
            return ProbeResult(name=name, status="not_run")
        self.server.progress.probe, ratios = name, dict[str, float]()
        try:
            for asked in PROBES[name](self.prompts):
                ratio = self._judge(asked, name)
                if outcome.failed:
                    return ProbeResult(name=name, status="fail", ratio=ratio, detail=asked.label)
                ratios |= {} if ratio is None else {asked.label: ratio}
        except SideError as error:
            if not isinstance(error.cause, Rejected):
                raise
            outcome.leave_out(f"the probe {name}, on which it raised", describe(error))
            return ProbeResult(name=name, status="refused", detail=describe(error))
        if not ratios:
            outcome.leave_out(f"the probe {name}", detail := "no known token came back")
            return ProbeResult(name=name, status="not_applicable", detail=detail)
        return ProbeResult(
            name=name, status="pass", ratio=max(ratios.values()), detail="; ".join(ratios)
        )
