"""Switches a transformers model to another attention, or says why the model will not have it."""

import copy
import zlib
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers import utils as installed

from parity.core.errors import Refusal, describe
from parity.core.user_code import load_function
from parity.sides.torch.compiler_cache import use_persistent_cache
from parity.sides.torch.compilers import outside_modes
from parity.sides.torch.context import Context

_INSTEAD = "try compile or export, or candidate: eager with checks: [decode] to test its cache"


def sdpa(module: Any, context: Context) -> nn.Module:
    return _switched(module, "sdpa", module._supports_sdpa)


def flex(module: Any, context: Context) -> nn.Module:
    use_persistent_cache()
    name = "flex_attention"
    if context.dtype == torch.float64 and module._supports_flex_attn:
        # No dispatch mode can enter FlexAttention; uncompiled, it keeps float64 by itself.
        attend, mask = AttentionInterface()[name], AttentionMaskInterface()[name]
        name = "parity_float64_flex_attention"
        AttentionInterface.register(name, outside_modes(attend))
        AttentionMaskInterface.register(name, mask)
    return _switched(module, name, module._supports_flex_attn)


def _flash(version: int, module: Any, context: Context) -> nn.Module:
    name = f"flash_attention_{version}"
    # If the package is missing or does not suit the model, transformers downloads another kernel.
    if not getattr(installed, f"is_flash_attn_{version}_available")():
        raise Refusal(f"{name} needs a GPU and its flash-attn package, and one is missing here")
    suited = name in (getattr(module, "_compatible_flash_implementations", None) or [name])
    if context.dtype.itemsize > 2:
        raise Refusal(f"{name} computes in 16 bits only; set dtype to float16 or bfloat16")
    return _switched(module, name, module._supports_flash_attn and suited)


flash_2, flash_3 = partial(_flash, 2), partial(_flash, 3)


def custom(module: Any, context: Context) -> nn.Module:
    options = context.options
    function = load_function(options.function, "candidate.function")
    region = f"attention function {options.function.rpartition(':')[2]}"

    def attend(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(region):
            returned = function(*args, **kwargs)
        return (returned, None) if isinstance(returned, torch.Tensor) else returned

    # A hash, since the registries are global and transformers reacts to words such as `flash`.
    name = f"parity_{zlib.crc32(repr((options, id(function))).encode())}"
    AttentionInterface.register(name, attend)
    # With no mask registered, the function would get None and lose padding and causality.
    AttentionMaskInterface.register(name, AttentionMaskInterface()[options.mask])
    if not module._can_set_attn_implementation():
        raise Refusal(f"{type(module).__name__} does not take an attention function; {_INSTEAD}")
    return _switched(module, name, True)


def _switched(module: Any, name: str, supported: bool) -> nn.Module:
    kind = type(module).__name__
    if not supported:
        raise Refusal(f"{kind} does not support {name}; {_INSTEAD}")
    parts: list[Any] = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    try:
        if not all(part._can_set_attn_implementation() for part in parts):
            return _rebuilt(module, name)
        for part in parts:
            part.set_attn_implementation(name)
    except (ValueError, ImportError, KeyError) as error:
        raise Refusal(f"{kind} refuses {name} ({describe(error)[:300]})") from error
    for part in module.modules():
        # Some layers copy the setting while they are built.
        for copied in vars(part).keys() & {"_attn_implementation", "attn_implementation"}:
            setattr(part, copied, name)
    assert isinstance(module, nn.Module)
    return module


def _rebuilt(module: Any, name: str) -> nn.Module:
    """For a model that picks its attention classes while it is built. It keeps the same tensors."""
    twin: nn.Module = type(module)._from_config(
        copy.deepcopy(module.config), attn_implementation=name
    )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for path, tensor in (parameters | dict(module.named_buffers(remove_duplicate=False))).items():
        owner, _, leaf = path.rpartition(".")
        setattr(twin.get_submodule(owner), leaf, tensor)
    return twin
