"""Feeds tokens through a transformers model's own cache, to be compared with one full pass.

Right padding is moved to the end of the prompt, before the tokens decoded after it. Each row must
still match its unpadded result. This catches a recurrent state that absorbs padding.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal, SpecError
from parity.sides.example import Example

# Models name this argument differently, and silently ignore a cache passed under a wrong name.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "past_buckets_states", "mems")
# Config keys of windowed attention. By design, a window counts padded cache slots too.
_LOCAL = ("sliding_window", "attention_chunk_size", "window_size", "sliding_window_size")
_TOKENS = ("batch", "position")
_RECURRENT = re.compile("linear|mamba|recurrent|hybrid|conv")


def generator_in(module: nn.Module) -> Any:
    """The transformers model that generates, perhaps inside PEFT's or torch's wrapper; or None."""
    inner: Any = module
    while inner is not None and not hasattr(type(inner), "can_generate"):
        inner = next(inner.children(), None)
    return inner if inner is not None and inner.can_generate() else None


def with_decoder_start(module: nn.Module, example: Example) -> Example:
    """An encoder-decoder that was given only a source starts as it does in `generate`."""
    model = generator_in(module)
    if not (model and model.config.is_encoder_decoder) or "decoder_input_ids" in example.tensors():
        return example
    settings, source = model.generation_config, next(iter(example.tensors().values()))
    start = settings.decoder_start_token_id
    start = settings.bos_token_id or 0 if start is None else start
    ids = torch.full((len(source), 1), start, device=source.device)
    kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}
    return replace(example, kwargs=kwargs | {"decoder_input_ids": ids})


class Decoder:
    def __init__(self, model_class: Any, config: Any, *, causal: bool, has_encoder: bool) -> None:
        self._takes = list(inspect.signature(model_class.forward).parameters)[1:]
        name, text = model_class.__name__, config.get_text_config()
        cache = next((each for each in _CACHE_NAMES if each in self._takes), None)
        if not (causal or has_encoder):
            raise SpecError.at(
                "checks",
                f"decode needs a model that generates, and {name} does not. Take it out of the "
                "list, or set config.task to causal-lm if the type has such a head.",
            )
        if cache is None:
            raise SpecError.at("checks", f"{name} keeps no cache. Take decode out of the list.")
        self._cache, self._has_encoder = cache, has_encoder
        prefix = "decoder_" if has_encoder else ""
        self._ids, self._mask = f"{prefix}input_ids", f"{prefix}attention_mask"
        self._positioned = "position_ids" in self._takes and not prefix
        local = any(getattr(text, key, None) for key in _LOCAL)
        kinds = set(getattr(text, "layer_types", None) or ())
        self._recurrent = bool(
            _RECURRENT.search(" ".join(kinds)) or cache in ("cache_params", "state")
        )
        self._attends = not self._recurrent or bool(kinds - {"linear_attention", "mamba"})
        #: Whether the model claims to skip pads that lie between real tokens.
        self.skips_gaps = self._recurrent or (self._positioned and not local)

    def decoding(self, example: Example) -> Example:
        kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}
        mask = kwargs.get(self._mask)
        # Pass positions as `generate` does. With no padding, the model gets them from its cache.
        if self._positioned and mask is not None and not mask.all():
            kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return replace(example, kwargs=kwargs, select=lambda out: _per_token(example.select(out)))

    def prompt(self, example: Example) -> Tensor:
        if (ids := self._arguments(example).get(self._ids)) is None or ids.ndim != 2:
            raise SpecError.at("checks", f"decode needs {self._ids}, by batch and position.")
        assert isinstance(ids, Tensor)
        return ids

    def _arguments(self, example: Example) -> dict[str, Any]:
        # A wrapper's own signature may name nothing.
        names = example.names if len(example.names) == len(example.args) else self._takes
        given = {name: value for name, value in example.kwargs.items() if value is not None}
        return dict(zip(names, example.args, strict=False)) | given

    def continued(self, example: Example, new: Tensor) -> Example:
        """The full pass over the prompts, padded on the left as `generate` wants, and `new`."""
        prompt, arguments = self.prompt(example), self._arguments(example)
        for name in ("labels", "position_ids", "use_cache", "return_dict"):
            arguments.pop(name, None)
        mask = arguments.get(self._mask)
        order = (torch.ones_like(prompt) if mask is None else mask).argsort(dim=1, stable=True)
        new = new.to(prompt)
        for name, more in ((self._ids, new), (self._mask, new * 0 + 1), ("token_type_ids", None)):
            if (given := arguments.get(name)) is not None:
                given = given.gather(1, order)
                more = given[:, -1:].expand(new.shape) if more is None else more.to(given)
                arguments[name] = torch.cat([given, more], 1)
        real = {} if mask is None else {"logits": arguments[self._mask].bool()[..., None]}
        names = tuple(self._takes[: len(example.args)])
        whole = replace(
            example,
            args=tuple(arguments.pop(name) for name in names),
            names=names,
            kwargs=arguments,
            data=tuple(dict.fromkeys((self._ids, *example.data))),
            real=real,
            axes={self._ids: _TOKENS, "logits": (*_TOKENS, "vocabulary")},
        )
        return self.decoding(whole)

    def greedy(self, prompt: int, module: Callable[..., Any], example: Example) -> Tensor:
        """The tokens that the module chooses to follow the first `prompt` of a full pass."""
        ids = self.prompt(example)
        steps = [prompt, *[1] * (ids.shape[1] - prompt - 1)]
        logits: Tensor = self.decode(module, example, steps, choosing=True)["logits"]
        return logits[:, prompt - 1 :].argmax(-1)

    def decode(
        self,
        module: Callable[..., Any],
        example: Example,
        steps: list[int],
        *,
        choosing: bool = False,
    ) -> Any:
        """With `choosing`, each step is followed by its own top token, and not by the example's."""
        arguments = {k: v for k, v in self._arguments(example).items() if v is not None}
        order = self._order(arguments[self._ids], arguments.get(self._mask), steps[0])
        sliced = [
            name for name in (self._ids, "position_ids", "token_type_ids") if name in arguments
        ]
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
            if start and not self._has_encoder:  # An image, say, goes in with the prompt alone.
                step |= dict.fromkeys(self._once(arguments, sliced))
            args = [step.pop(name, None) for name in example.names]
            returned = module(*args, **step | {"use_cache": True})
            carried = {self._cache: _cache_of(returned)}
            outputs.append(example.select(returned))
            if choosing:
                arguments[self._ids][:, end] = outputs[-1]["logits"][:, -1].argmax(-1)
        order = order[:, : sum(steps)]
        rows = torch.arange(len(order), device=order.device)[:, None]
        return {
            name: torch.cat([each[name] for each in outputs], 1)[rows, order.argsort(1)]
            for name in outputs[0]
        }

    def _once(self, arguments: dict[str, Any], sliced: list[str]) -> list[str]:
        tensors = (name for name, value in arguments.items() if isinstance(value, Tensor))
        kept = (*sliced, self._mask, "encoder_hidden_states", "encoder_attention_mask")
        return [name for name in tensors if name not in kept]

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


def _per_token(outputs: Any) -> dict[str, Any]:
    outputs = outputs if isinstance(outputs, Mapping) else {"logits": outputs[0]}
    return {name: outputs[name] for name in ("logits", "last_hidden_state") if name in outputs}


def _cache_of(returned: Any) -> Any:
    for name in _CACHE_NAMES:
        cache = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if cache is not None:
            return cache
    raise Refusal("it returns no cache under use_cache=True, so it cannot decode step by step")
