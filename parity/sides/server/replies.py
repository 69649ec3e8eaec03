"""Reads a completion's log-probabilities, in either of the shapes that servers give them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydantic import BaseModel, Field, ValidationError

from parity.core.errors import Refusal

# Below this a probability underflows float32, and servers write a number of their own.
_LEAST = -80.0


class _Token(BaseModel):
    id: int | None = None
    token: str = ""
    #: JSON has null for NaN.
    logprob: float | None = None


class _Generated(_Token):
    top_logprobs: list[_Token]


class _Logprobs(BaseModel):
    #: llama.cpp's shape, with ids.
    content: list[_Generated] = []
    #: OpenAI's, with text. vLLM writes `token_id:N` when asked to; SGLang does not.
    tokens: list[str] = []
    top_logprobs: list[dict[str, float | None] | None] = []

    def steps(self) -> list[_Generated]:
        tops = (
            [_Token(token=t, logprob=p) for t, p in (top or {}).items()]
            for top in self.top_logprobs
        )
        pairs = zip(self.tokens, tops, strict=False)
        return self.content or [_Generated(token=token, top_logprobs=top) for token, top in pairs]


class _Choice(BaseModel):
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    #: The prompt and what the server generated, as far as its ids are known.
    tokens: list[int]
    #: By position, the log-probabilities of the likeliest next tokens.
    predictions: Mapping[int, Mapping[int, float]]
    #: How many tokens the server says that the prompt had.
    counted: int


def parse(data: object) -> Reply:
    try:
        return Reply.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:80] or "the reply"
        raise Refusal(f"its reply is no completion ({place}: {first['msg']})") from None


def completion(reply: Reply, prompt: list[int], id_of: Callable[[str], int | None]) -> Completion:
    """`id_of` gives the one token that has some text, if there is just one."""

    def identify(token: _Token) -> int | None:
        number = token.token.removeprefix("token_id:")
        if token.id is None and number != token.token and number.isdecimal():
            return int(number)
        return id_of(token.token) if token.id is None else token.id

    steps, usage = (reply.choices[0].logprobs or _Logprobs()).steps(), reply.usage
    echoed = len(steps) - usage.completion_tokens if len(steps) > usage.completion_tokens else 0
    if len(steps) < usage.completion_tokens:
        # llama.cpp leaves out a token that ends inside a character, so the later ones are lost.
        whole = [step.token.isascii() and step.token != "" for step in steps]
        steps = steps[: [*whole, False].index(False)]
    tokens, predictions = list(prompt), dict[int, dict[int, float]]()
    for at, step in enumerate(steps, len(prompt) - 1 - echoed):
        top = {
            known: math.nan if each.logprob is None else each.logprob
            for each in step.top_logprobs
            if (known := identify(each)) is not None and not (each.logprob or 0) < _LEAST
        }
        predictions |= {at: top} if top and at >= 0 else {}
        if at >= len(prompt) - 1:
            if (chosen := identify(step)) is None:
                break
            tokens.append(chosen)
    return Completion(prompt, tokens, predictions, usage.prompt_tokens)
