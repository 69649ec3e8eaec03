"""A transformers model with eager attention, inputs for it, and decoding through its cache."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from parity.comparison.decoding import Decoder
from parity.core.errors import SpecError, describe
from parity.models.hf import Inputs
from parity.models.hf.configuration import Blueprint, blueprint
from parity.models.hf.examples import Examples
from parity.models.pretrained import quiet
from parity.models.tokens import TextModel
from parity.sides.example import Example
from parity.spec.cases import Case


class TransformersModel(TextModel):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        with quiet():
            self._plan = blueprint(case, self.checkpoint, {})
        self.notes += self._plan.notes
        sides = (case.reference.implementation, case.candidate.implementation)
        self._costly = any(side.costly for side in sides)
        self._examples = Examples(
            self._plan, self.checkpoint, labelled=all(side.backward for side in sides)
        )
        if "decode" in case.checks and self._decoder.skips_gaps:
            self.notes.append(
                "In decode, right padding pads the prompt; the tokens after it must give what the "
                "unpadded row gives."
            )

    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        with quiet():
            plan = blueprint(self.case, self.checkpoint, overrides) if overrides else self._plan
            if overrides:
                _outline(plan)
            if self.checkpoint and not plan.tiny:
                module: Any = self.checkpoint.load(plan.model_class, copy.deepcopy(plan.config))
            else:
                module = _new(plan.model_class, plan.config, torch.float32)
        if plan.task == "causal-lm" and module.loss_type is None:
            # transformers falls back to this loss anyway, but warns unless it is set.
            module.loss_type = "ForCausalLM"
        assert isinstance(module, nn.Module)
        return module

    def outline(self) -> nn.Module:
        return _outline(self._plan)

    def cast(self, module: Any, dtype: torch.dtype) -> Any:
        """Cast as `from_pretrained(dtype=...)` does: rotary tables and some layers stay float32."""
        if dtype.itemsize > 2:
            return module.to(dtype)
        with quiet(), torch.device("meta"):
            meta_model = _new(type(module), module.config, dtype)
        dtypes = {
            n: t.dtype for n, t in (*meta_model.named_parameters(), *meta_model.named_buffers())
        }
        wide = set(module._keep_in_fp32_modules_strict or ())
        wide |= set(module._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            kept = any(re.search(pattern.replace("*", ".*"), name) for pattern in wide)
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if kept else dtypes.get(name, dtype))
        return module

    def example(self, inputs: Inputs) -> Example:
        return self._examples.draw(inputs)

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        examples, found = self._examples, dict[str, Mapping[str, Any]]()
        if examples.main == "pixel_values":
            found["another batch size"] = {"batch": 2 if self.case.inputs.batch != 2 else 3}
        # These change the call's signature, so a costly side would compile or export again.
        elif not self._costly or not isinstance(self.case.spec.probes, str):
            found["no mask"] = {"padding": "none", "mask": "auto"}
            found["a mask that hides nothing"] = {"padding": "none", "mask": "always"}
        if examples.labelled and examples.task.endswith("-lm"):
            found["uneven numbers of ignored labels"] = {"labels": "uneven"}
        return found

    def decoding(self, example: Example) -> Example:
        return self._decoder.decoding(example)

    def decode(self, module: Callable[..., Any], example: Example, steps: list[int]) -> Any:
        return self._decoder.decode(module, example, steps)

    @cached_property
    def _decoder(self) -> Decoder:
        plan, has_encoder = self._plan, self._examples.has_decoder
        causal = plan.task == "causal-lm"
        return Decoder(plan.model_class, plan.config, causal=causal, has_encoder=has_encoder)


def _new(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    # Copy the config, because building a model changes it.
    return model_class._from_config(copy.deepcopy(config), dtype=dtype)


def _outline(plan: Blueprint) -> nn.Module:
    try:
        with quiet(), torch.device("meta"), torch.random.fork_rng(devices=[]):
            module: nn.Module = _new(plan.model_class, plan.config, torch.float32)
    except Exception as error:
        name = plan.model_class.__name__
        message = f"transformers cannot build {name} from it ({describe(error)[:300]})."
        raise SpecError.at("config", message) from error
    return module
