"""What a server is asked: the case's own prompts, and then what tends to break in serving."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from parity.core.errors import SideError
from parity.sides.devices import generator
from parity.sides.server.client import Rejected
from parity.sides.server.replies import Completion
from parity.sides.server.runner import ServerRunner

# Tokens to generate. Unless quick, more than a paged cache's page, which commonly holds 16.
_NEW = {"quick": 5, "normal": 24, "thorough": 72}
# Past the 512 tokens that servers commonly prefill at once; thorough, past a window of 4,096.
_LONG = {"quick": 160, "normal": 600, "thorough": 4200}
# A shared prefix of over four pages, which ends inside a page.
_PREFIX = 70
_SMALLEST = {"quick": 48, "normal": 192, "thorough": 768}
SMALL_EMBEDDINGS = "small-embeddings"


class Asked(NamedTuple):
    label: str
    #: When a fault that only this shows occurs.
    trigger: str
    completions: list[Completion]


@dataclass
class Prompts:
    server: ServerRunner
    given: list[list[int]]
    #: The most tokens that the reference takes.
    positions: int
    effort: str
    #: The server's answers to the given prompts.
    answers: list[Completion] = field(default_factory=list)

    def _complete(self, prompt: list[int], *, echo: bool = False) -> Completion:
        new = max(1, min(_NEW[self.effort], self.positions - len(prompt)))
        return self.server.complete(prompt, new, echo=echo)

    def _made_up(self, length: int, *purpose: object) -> list[int]:
        """Tokens that the model has read or written. Its start recurs at the end, so that what
        follows depends on the furthest tokens."""
        length = max(2, min(length, self.positions - _NEW[self.effort]))
        known = torch.tensor([token for each in self.answers for token in each.tokens[1:]])
        source = generator(self.server.seed, "prompt", length, *purpose)
        drawn: list[int] = known[torch.randint(len(known), (length,), generator=source)].tolist()
        again = min(8, length // 4)
        return [self.given[0][0], *drawn[1 : length - again], *drawn[1 : 1 + again]]

    @property
    def echoes(self) -> bool:
        return any(min(each.predictions) < len(each.prompt) - 1 for each in self.answers)

    def as_given(self) -> Asked:
        found = [self._complete(prompt, echo=True) for prompt in self.given]
        self.answers = [each for each in found if each.predictions]
        for prompt in () if self.echoes else self.given:
            lengths = sorted({len(prompt) * part // 8 for part in range(1, 8)} - {0})
            found += [self.server.complete(prompt[:length], 1) for length in lengths]
        return Asked("", "", found)

    def prefill(self) -> Iterator[Asked]:
        """Positions that were decoded, now as the end of a prompt; and those, decoded."""
        ends = [
            each.tokens[:-back]
            for each in self.answers[:2]
            for back in (1, 3)
            if each.tokens[back:]
        ]
        found = [self.server.complete(prompt, 1) for prompt in ends]
        yield Asked("generated tokens as a prompt", "only in prefill", found)
        one = [self._complete(self.given[0][:1])]
        yield Asked("a prompt of one token", "only when decoding from a prompt of one token", one)

    def shared_prefix(self) -> Iterator[Asked]:
        prefix = self._made_up(_PREFIX + 8, "prefix")
        first = self._complete(prefix)
        yield Asked(f"{len(prefix)} tokens", f"only on a prompt of {len(prefix)} tokens", [first])
        # The last has the same pages after the first, which a cache must not take for a hit.
        other = self._made_up(len(prefix), "other")
        prompts = prefix, prefix[:-8] + other[-8:], other[:16] + prefix[16:]
        found = [self._complete(prompt) for prompt in prompts]
        yield Asked(
            "its prefix again", "only when a prompt shares tokens with an earlier one", found
        )

    def together(self) -> Iterator[Asked]:
        prompts = [self._made_up(length, "together") for length in (5, 17, 33, 50)]
        found = self.server.complete_together(prompts, min(_NEW[self.effort], self.positions // 2))
        yield Asked(f"{len(prompts)} requests at once", "only when requests come together", found)

    def small_embeddings(self) -> Iterator[Asked]:
        """Prompts of one token each, on which a norm's epsilon counts most."""
        embed: Any = self.server.plain
        sizes = torch.linalg.vector_norm(embed.get_input_embeddings().weight.detach(), dim=-1)
        # A row of zeros was never trained.
        tokens = sizes.where(sizes > 0, torch.inf).argsort()[: _SMALLEST[self.effort]].tolist()
        found = [self.server.complete([token], 1) for token in tokens]
        yield Asked(f"{len(found)} tokens", "only on tokens with small embeddings", found)

    def long_prompt(self) -> Iterator[Asked]:
        """The longest that the server takes, by halving."""
        length = _LONG[self.effort]
        while True:
            prompt = self._made_up(length, "long")
            try:
                found = [self._complete(prompt)]
                break
            except SideError as error:
                length = len(prompt) // 2
                if not isinstance(error.cause, Rejected) or length < _PREFIX:
                    raise
        yield Asked(f"{len(prompt)} tokens", f"only on a prompt of {len(prompt)} tokens", found)


PROBES: dict[str, Callable[[Prompts], Iterator[Asked]]] = {
    "prefill": Prompts.prefill,
    SMALL_EMBEDDINGS: Prompts.small_embeddings,
    "shared-prefix": Prompts.shared_prefix,
    "together": Prompts.together,
    "long-prompt": Prompts.long_prompt,
}
