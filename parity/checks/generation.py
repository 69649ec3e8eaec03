"""Where greedy generation goes another way, and whether rounding explains that.

The candidate is fed the reference's tokens. Until it would choose another, that is its own path.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.decoding import Decoder, generator_in
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import PRECISION_MULTIPLES
from parity.report.base import Verdict
from parity.report.measurements import Divergence, Generation
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.result import Key

_LOGITS = Key("output", "logits")
_POSITIONS = ("max_target_positions", "max_position_embeddings")


@dataclass(frozen=True)
class Continuation:
    decoder: Decoder
    prompt: int
    #: What the reference chose, by row and step.
    tokens: Tensor
    #: One pass over the prompts and all but the last of those.
    example: Example

    @property
    def steps(self) -> list[int]:
        return [self.prompt, *[1] * (self.tokens.shape[1] - 1)]


def continue_prompts(pair: Pair, count: int) -> Continuation | None:
    """None if the reference is no transformers generator, or the prompts leave it no room."""
    if (model := generator_in(pair.reference.plain)) is None:
        return None
    config = model.config
    decoder = Decoder(type(model), config, causal=True, has_encoder=config.is_encoder_decoder)
    rows, prompt = decoder.prompt(pair.example).shape
    sizes = (getattr(config.get_text_config(), name, None) for name in _POSITIONS)
    # RoBERTa's positions start at 2.
    count = min(count, next((size - prompt - 2 for size in sizes if size and size > 0), count))
    if count < 2:
        return None
    blank = decoder.continued(pair.example, torch.zeros(rows, count, dtype=torch.long))
    request = Request(example=blank, call=partial(decoder.greedy, prompt))
    tokens = pair.reference.run(request).outputs["output"]
    return Continuation(decoder, prompt, tokens, decoder.continued(pair.example, tokens[:, :-1]))


def describe_generation(
    pair: Pair, continuation: Continuation, comparison: Comparison, outcome: Outcome
) -> None:
    if any(row.question == "structure" for row in comparison.rows):
        return
    step = _first_failing_step(continuation, comparison) if comparison.failed else None
    found = _divergence(pair, continuation, comparison)
    steps = continuation.tokens.shape[1]
    outcome.sections["generation"] = Generation(
        steps=steps, divergence=found, first_failing_step=step
    )
    clauses = [f"the logits are first wrong at step {step}"] if step else []
    if found is None:
        clauses.append(f"both sides generate the same {steps} tokens")
    else:
        clauses.append(
            f"generation goes another way at token {found.step} of prompt {found.row}, with "
            f"{found.candidate!r} for {found.reference!r}"
            f"{', at a near tie' if found.is_near_tie else ''}: their logits are "
            f"{found.margin:.2g} apart, and rounding explains {found.rounding:.2g}"
        )
    unexplained = found is not None and not found.is_near_tie and pair.rule.is_automatic
    verdict = Verdict.FAIL if comparison.failed or unexplained else Verdict.PASS
    outcome.find("decode", verdict, "; ".join(clauses))


def _first_failing_step(continuation: Continuation, comparison: Comparison) -> int | None:
    """The first step takes the whole prompt."""
    whole = comparison.sample(_LOGITS, False)
    real = torch.ones_like(whole.reference, dtype=torch.bool) if whole.real is None else whole.real
    positions = torch.arange(real.shape[1], device=real.device)[:, None]

    def fails_by(step: int) -> bool:
        so_far = real & (positions < continuation.prompt + step - 1)
        row = comparison.judge(replace(whole, real=so_far), False)
        return row is not None and row.verdict == Verdict.FAIL

    steps = range(1, continuation.tokens.shape[1] + 1)
    at = bisect_left(steps, True, key=fails_by)
    return steps[at] if at < len(steps) else None


def _divergence(
    pair: Pair, continuation: Continuation, comparison: Comparison
) -> Divergence | None:
    runs, tokens = comparison.reference, continuation.tokens.cpu()
    found, rounded, exact = (
        result[_LOGITS][:, continuation.prompt - 1 :].cpu()
        for result in (comparison.candidate.result(False), runs.result(False), runs.oracle(False))
    )
    chosen = found.argmax(-1)
    if not len(places := (chosen != tokens).T.nonzero()):
        return None
    at, row = places[0].tolist()
    expected, other = int(tokens[row, at]), int(chosen[row, at])
    two, errors = exact[row, at, [expected, other]], rounded[row, at] - exact[row, at]
    # A shift of all logits changes no choice. Each of the two has an error, and is then rounded.
    noise = math.sqrt(2) * float(errors[errors.isfinite()].std())
    last_rounding = rounding_unit(pair.dtype) * float(two.abs().sum())
    spell = _speller(pair)
    return Divergence(
        step=at + 1,
        row=row,
        before=spell(tokens[row, :at].tolist()),
        reference=spell([expected]),
        candidate=spell([other]),
        margin=float((two[0] - two[1]).abs()),
        rounding=PRECISION_MULTIPLES.largest * noise + last_rounding,
    )


def _speller(pair: Pair) -> Callable[[list[int]], str]:
    """With the tokenizer of the model's checkpoint, if that is at hand. Otherwise, ids."""
    from transformers import AutoTokenizer

    tokenizer: Any = None
    with suppress(Exception):
        if pair.model:
            tokenizer = pair.model.tokenizer()
        elif name := generator_in(pair.reference.plain).config.name_or_path:
            tokenizer = AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
    # Without its files, transformers may make a tokenizer that knows only the special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        return lambda tokens: " ".join(map(str, tokens))
    return lambda tokens: str(tokenizer.decode(tokens))
