"""The runner for an inference server. It makes no passes: it continues prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from parity.core.errors import Refusal
from parity.sides.request import Request
from parity.sides.result import Result
from parity.sides.runner import Abilities, Runner
from parity.sides.server.client import NOT_JSON, Client, Failed, Rejected, Undecodable
from parity.sides.server.replies import Completion, Reply, completion, parse
from parity.sides.torch.built import BuiltRunner


class NotANumber(Refusal):
    """The server's prediction for a prompt is NaN."""


def make_runner(plain: BuiltRunner) -> "ServerRunner":
    return ServerRunner(**plain.common_fields(), options=plain.options)


@dataclass(kw_only=True, eq=False)
class ServerRunner(Runner):
    options: Any
    #: The text of each of the reference's tokens, for a server that gives no ids.
    spellings: Callable[[], Sequence[str]] = list
    _has_answered: bool = False

    @property
    def abilities(self) -> Abilities:
        return Abilities(gradients=False, float64=False, new_weights=False, completions=True)

    def _run(self, request: Request) -> Result:
        raise self.cannot("make a pass; it only continues prompts")

    @cached_property
    def _client(self) -> Client:
        return Client(self.options.timeout)

    @cached_property
    def _model(self) -> str:
        if self.options.model:
            return str(self.options.model)
        try:
            return str(self._client.ask(f"{self.options.url}/models")["data"][0]["id"])
        except (LookupError, TypeError, Rejected):
            message = f"{self.options.url}/models lists no model; check the url, or set model"
            raise Refusal(message) from None

    @cached_property
    def _ids(self) -> dict[str, int]:
        counts = Counter(texts := self.spellings())
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}

    def _ask(self, prompt: list[int] | str, new: int, **more: Any) -> Reply:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": new,
            "temperature": 0,
            "logprobs": self.options.top,
            "ignore_eos": True,
            "return_tokens_as_token_ids": True,
        }
        try:
            reply = self._client.ask(f"{self.options.url}/completions", body | more)
        except Failed as error:
            if not more.get("echo") and self._is_nan(body, error):
                raise NotANumber(str(error)) from None
            raise
        self._has_answered = True
        return parse(reply)

    def _is_nan(self, body: dict[str, Any], error: Failed) -> bool:
        """Whether it completes a prompt, but fails when asked for the top log-probability. A sound
        server may fail on the lower ones, which can be -inf, but never on that one."""

        def answers(logprobs: int | None) -> bool:
            with suppress(Failed):
                self._client.ask(f"{self.options.url}/completions", body | {"logprobs": logprobs})
                return True
            return False

        # Otherwise it may be a server that cannot give log-probabilities at all.
        gives_them = self._has_answered or NOT_JSON in str(error)
        return gives_them and not answers(1) and answers(None)

    def _completion(self, prompt: list[int], new: int, **more: Any) -> Completion:
        try:
            return completion(self._ask(prompt, new, **more), prompt, lambda t: self._ids.get(t))
        except Undecodable:
            nothing = Completion(prompt, prompt, {}, len(prompt))
            return self._completion(prompt, new // 2, **more) if new > 1 else nothing

    def complete(self, prompt: list[int], new: int, *, echo: bool = False) -> Completion:
        """Greedily, by `new` tokens. With `echo`, it is asked for the prompt's predictions too."""
        with self.running("completion"):
            if echo:
                with suppress(Rejected, Failed):
                    return self._completion(prompt, new, echo=True)
            return self._completion(prompt, new)

    def complete_together(self, prompts: Sequence[list[int]], new: int) -> list[Completion]:
        with self.running("completion"), ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self._completion(prompt, new), prompts))

    def count_tokens(self, text: str) -> int | None:
        """How many it makes of a prompt that is sent as text; None if it could not say."""
        with self.running("completion"), suppress(Undecodable):
            return self._ask(text, 1).usage.prompt_tokens
        return None

    def tokenize(self, text: str) -> list[int] | None:
        """None if it has no such route. llama.cpp's takes `content`, and the others' `prompt`."""
        body = {"model": self._model, "prompt": text, "content": text, "add_special": True}
        with suppress(Refusal, LookupError, TypeError, ValueError):
            found = self._client.ask(f"{self.options.url.removesuffix('/v1')}/tokenize", body)
            return [int(token) for token in found["tokens"]]
        return None
