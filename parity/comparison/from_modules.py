"""Builds the two sides from modules or callables that the caller already has."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.padding import with_padding
from parity.comparison.pair import Pair
from parity.core.descriptors import Implementation
from parity.runners.devices import dtype_name, resolve_device
from parity.runners.example import cast
from parity.runners.torch.arguments import example_of
from parity.runners.torch.copying import Function, as_module, is_plain, private_copy
from parity.runners.torch.runner import GivenSide
from parity.runners.torch.weights.links import push
from parity.runners.torch.weights.mapping import (
    establish,
    identity_map,
    requested_links,
    weights_of,
)
from parity.runners.tracing import COMPILED
from parity.spec.resolve import resolve_checks, resolve_probes
from parity.spec.schema import Spec

CHECKS = ("forward", "backward", "training", "memory", "speed")


def title(module: nn.Module) -> str:
    inner = module.function if isinstance(module, Function) else module
    if (compiled := getattr(inner, "_orig_mod", None)) is not None:
        return f"compiled {type(compiled).__name__}"
    return str(getattr(inner, "__name__", type(inner).__name__))


def _main(tensors: Iterable[Tensor], trait: Callable[[Tensor], Any]) -> Any:
    """The dtype or device that most of the numbers have."""
    counts: Counter[Any] = Counter()
    for tensor in tensors:
        counts[trait(tensor)] += tensor.numel()
    return max(counts, key=lambda value: counts[value], default=None)


def _parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in weights_of(module).values() if isinstance(tensor, nn.Parameter)]


def _is_compiled(module: nn.Module) -> bool:
    return any(
        hasattr(part, "_torchdynamo_orig_callable")
        for child in module.modules()
        for part in (
            vars(child).get(name) for name in ("function", "forward", "_compiled_call_impl")
        )
    ) or any(type(child).__name__ == "OptimizedModule" for child in module.modules())


def pair_of(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    spec: Spec,
) -> Pair:
    """`spec` holds the caller's options; its dtype and device count only if they were set."""
    modules = as_module(reference), as_module(candidate)
    example = example_of(modules[0], args, kwargs)
    inputs = list(example.tensors().values())
    data = [t for name, t in example.tensors().items() if name in example.data and is_plain(t)]
    own = [_main(_parameters(m), lambda t: t.dtype) for m in modules]
    given = _main(data, lambda t: t.dtype) or own[0] or torch.float32
    notes = []
    forced: torch.dtype | None = None
    if "dtype" in spec.model_fields_set:
        forced = getattr(torch, spec.dtype)
    elif None not in own and own[0] != own[1]:
        forced = max(reversed(own), key=lambda dtype: torch.finfo(dtype).eps)
        notes.append(
            f"The reference is {dtype_name(own[0])} and the candidate {dtype_name(own[1])}, so "
            f"both were compared in {dtype_name(forced)}."
        )
    dtype = forced or own[0] or given
    example = example.to(dtype=forced)

    def copied(module: nn.Module, current: torch.dtype | None) -> nn.Module:
        def convert(name: str, tensor: Tensor) -> Tensor:
            if not is_plain(tensor) or own[0] == own[1] == forced:
                return tensor.clone()
            # A side that is in this dtype already keeps any tensors that it holds wider on
            # purpose, but with the values that the other side's are rounded to.
            rounded = cast(tensor, forced)
            return rounded.to(tensor.dtype if current == forced else None, copy=True)

        return private_copy(module, convert)

    plain, twin = copied(modules[0], own[0]), copied(modules[1], own[1])
    requested = spec.candidates[0].weights
    links = requested_links(requested, plain, twin, "weights") if requested else []
    push(links, weights_of(plain), weights_of(twin))

    def side(role: str, module: nn.Module, label: str) -> GivenSide:
        stored = [*module.parameters(), *module.buffers()]
        device = _main(stored or inputs, lambda t: t.device) or torch.device("cpu")
        compiled = _is_compiled(module)
        return GivenSide(
            role=role,
            name=label,
            implementation=Implementation(
                name="given",
                summary="",
                build="",
                costly=compiled,
                evidence=COMPILED if compiled else None,
            ),
            plain=plain,
            device=resolve_device(spec.device) if "device" in spec.model_fields_set else device,
            dtype=dtype,
            seed=spec.seed,
            train=spec.mode == "train",
            module=module,
            map=identity_map(plain) if module is plain else establish(plain, module, links),
        )

    labels = [title(module) for module in modules]
    labels = ["the reference", "the candidate"] if labels[0] == labels[1] else labels
    ours = side("reference", plain, labels[0])
    return Pair(
        reference=ours,
        candidate=side("candidate", twin, labels[1]),
        example=with_padding(example, ours.given),
        tolerance=spec.tolerance,
        checks=resolve_checks(spec, CHECKS),
        checks_explicit=spec.checks is not None,
        probes=resolve_probes(spec),
        probes_explicit=not isinstance(spec.probes, str),
        notes=notes,
    )
