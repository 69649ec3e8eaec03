"""Feeds tokens through a model's own cache, to be compared with one full pass.

Right padding is moved to the end of the prompt, before the tokens decoded after it. Each row must
still match its unpadded result. This catches a recurrent state that absorbs padding.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import Refusal, SpecError
from parity.models.hf.examples import Examples
from parity.runners.example import Example

# Models name this argument differently, and silently ignore a cache passed under a wrong name.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "past_buckets_states", "mems")
# Config keys of windowed attention. By design, a window counts padded cache slots too.
_LOCAL = ("sliding_window", "attention_chunk_size", "window_size", "sliding_window_size")
_RECURRENT = re.compile("linear|mamba|recurrent|hybrid|conv")


class Decoder:
    def __init__(self, examples: Examples, model_class: Any) -> None:
        self._takes, name = examples.takes, model_class.__name__
        cache = next((each for each in _CACHE_NAMES if each in self._takes), None)
        if examples.task != "causal-lm" and not examples.has_decoder:
            raise SpecError.at(
                "checks",
                f"decode needs a model that generates, and {name} does not. Take it out of the "
                "list, or set config.task to causal-lm if the type has such a head.",
            )
        if cache is None:
            raise SpecError.at("checks", f"{name} keeps no cache. Take decode out of the list.")
        self._cache = cache
        prefix = "decoder_" if examples.has_decoder else ""
        self._ids, self._mask = f"{prefix}input_ids", f"{prefix}attention_mask"
        self._positioned = "position_ids" in self._takes and not prefix
        local = any(getattr(examples.text, key, None) for key in _LOCAL)
        kinds = set(getattr(examples.text, "layer_types", None) or ())
        self._recurrent = bool(
            _RECURRENT.search(" ".join(kinds)) or cache in ("cache_params", "state")
        )
        self._attends = not self._recurrent or bool(kinds - {"linear_attention", "mamba"})
        #: Whether the model claims to skip pads that lie between real tokens.
        self.skips_gaps = self._recurrent or (self._positioned and not local)

    def full_pass(self, example: Example) -> Example:
        kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}
        mask = kwargs.get(self._mask)
        # Pass positions as `generate` does. With no padding, the model gets them from its cache.
        if self._positioned and mask is not None and not mask.all():
            kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return replace(example, kwargs=kwargs, select=lambda out: _per_token(example.select(out)))

    def decode(self, module: Callable[..., Any], example: Example, steps: list[int]) -> Any:
        arguments = dict(zip(example.names, example.args, strict=True)) | dict(example.kwargs)
        order = self._order(arguments[self._ids], arguments.get(self._mask), steps[0])
        sliced = [name for name in (self._ids, "position_ids") if name in arguments]
        for name in {*sliced, self._mask} & arguments.keys():
            arguments[name] = arguments[name].gather(1, order)
        carried: dict[str, Any] = {}
        outputs = []
        for start, end in pairwise([0, *self._ends(arguments.get(self._mask), steps)]):
            step = arguments | {name: arguments[name][:, start:end] for name in sliced} | carried
            if self._mask in arguments:
                # A model without attention takes a mask only for the prompt, as in `generate`.
                wanted = self._attends or start == 0
                step[self._mask] = arguments[self._mask][:, :end] if wanted else None
            if "cache_position" in self._takes:
                step["cache_position"] = torch.arange(start, end, device=order.device)
            args = [step.pop(name) for name in example.names]
            returned = module(*args, **step, use_cache=True)
            carried = {self._cache: _cache_of(returned)}
            outputs.append(example.select(returned))
        rows = torch.arange(len(order), device=order.device)[:, None]
        return {
            name: torch.cat([each[name] for each in outputs], 1)[rows, order.argsort(1)]
            for name in outputs[0]
        }

    def _ends(self, mask: Tensor | None, steps: list[int]) -> list[int]:
        """Where each step ends. A recurrent layer assumes that a single new token is not padding,
        so the prompt is extended to cover the pads."""
        ends = list(accumulate(steps))
        if mask is None or not self._recurrent:
            return ends
        followed = mask.flip(1).cumsum(1).flip(1) > 0
        pads = (followed & (mask == 0)).any(0).nonzero()
        prompt = max(ends[0], int(pads.max()) + 1 if len(pads) else 0)
        return [prompt, *(end for end in ends if end > prompt)]

    def _order(self, ids: Tensor, mask: Tensor | None, prompt: int) -> Tensor:
        """For each row, the positions in the order that they are fed: trailing pads move to the
        end of the prompt, which always keeps at least one real token."""
        order = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        if mask is None or not self.skips_gaps:
            return order
        for row, real in zip(order, mask.bool(), strict=True):
            count = int(real.sum())
            if real[:count].all():
                kept = max(1, prompt - (len(row) - count))
                row[kept:] = row[kept:].roll(prompt - kept)
        return order


def _per_token(outputs: dict[str, Any]) -> dict[str, Any]:
    return {name: outputs[name] for name in ("logits", "last_hidden_state") if name in outputs}


def _cache_of(returned: Any) -> Any:
    for name in _CACHE_NAMES:
        cache = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if cache is not None:
            return cache
    raise Refusal("it returns no cache under use_cache=True, so it cannot decode step by step")
