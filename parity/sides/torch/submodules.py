"""Records the calls of a side's modules, runs one module as a side, and alters one call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.descriptors import Implementation
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import measure
from parity.judge.thresholds import USED_WEIGHT_UNITS
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import snapshot
from parity.sides.request import ModuleCall, Request
from parity.sides.result import Key, Result, named_outputs
from parity.sides.runner import Runner
from parity.sides.torch.arguments import example_of, positional_names
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.compilers import has_compiled_part
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import uncompiled
from parity.sides.torch.runner import ModuleRunner
from parity.sides.torch.weights.inference import is_constant
from parity.sides.torch.weights.mapping import establish, identity_map


@dataclass(frozen=True)
class RecordedCall:
    arguments: Example
    #: By name, each tensor that it returned, without its values.
    outputs: Mapping[str, Tensor]
    #: The gradient that reached each of them.
    upstream: dict[str, Tensor] = field(default_factory=dict)


def record_calls(
    instance: Instance, request: Request, modules: Mapping[str, nn.Module]
) -> dict[ModuleCall, RecordedCall]:
    """Make the pass, and return the calls of `modules` that are not inside one another."""
    calls: dict[ModuleCall, RecordedCall] = {}
    inside = False

    def record(invocation: Invocation) -> Any:
        nonlocal inside
        if inside:
            return invocation.run()
        live = example_of(invocation.module, invocation.args, invocation.kwargs)
        tracked = tuple(name for name, tensor in live.tensors().items() if tensor.requires_grad)
        arguments = snapshot(replace(live, data=tracked or live.data))
        inside = True
        try:
            result = invocation.run()
        finally:
            inside = False
        outputs = {
            n: t
            for n, t in named_outputs(result).items()
            if isinstance(t, Tensor) and not t.is_nested
        }
        shapes = {
            n: t.detach().to("meta").requires_grad_(t.requires_grad) for n, t in outputs.items()
        }
        call = calls[invocation.call] = RecordedCall(arguments, shapes)
        for name, tensor in outputs.items():
            if tensor.requires_grad and request.backward:
                tensor.register_hook(partial(_keep, call.upstream, name))
        return result

    with uncompiled(), intercepted(modules, record), _without_matrix_gradients(instance):
        instance.run(request)
    return calls


@contextmanager
def _without_matrix_gradients(instance: Instance) -> Iterator[None]:
    """They are a third of a large model's pass. Gradients still flow back to its embeddings."""
    layers = (m for m in instance.module.modules() if instance.is_large and type(m) is nn.Linear)
    tables = {id(m.weight) for m in instance.module.modules() if isinstance(m, nn.Embedding)}
    # The head of a model that was cut down has no weight.
    weights = (w for m in layers for name, w in m.named_parameters() if name == "weight")
    frozen = [weight for weight in weights if weight.requires_grad and id(weight) not in tables]
    try:
        for weight in frozen:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(True)


def _keep(upstream: dict[str, Tensor], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        upstream[name] = gradient.detach().clone(memory_format=torch.contiguous_format)


def module_runner(side: Runner, instance: Instance, module: nn.Module, plain: nn.Module) -> Runner:
    """`module`, which is part of `instance`, as a side whose results go by the names in `plain`."""
    compiled = has_compiled_part(module)
    implementation = Implementation(name=side.name, summary="", costly=compiled, user_code=True)
    own: dict[str, Any] = {
        "plain": plain,
        "implementation": implementation,
        "part_of_large": instance.is_large,
    }
    return ModuleRunner(
        **side.common_fields() | own,
        switches=instance.switches,
        patches=instance.patches,
        module=module,
        map=identity_map(plain) if module is plain else establish(plain, module, []),
    )


def derived_constants(side: Runner) -> list[int]:
    """The sizes of its tensors that stand for none of the reference's, and hold a single value."""
    derived = (t for name, t in side.instance().tensors.items() if name in side.weight_map.derived)
    return [tensor.numel() for tensor in derived if tensor.numel() and is_constant(tensor)]


def uses_weight(side: Runner, request: Request, name: str) -> bool:
    """Whether its outputs follow the tensors that it holds for this weight of the reference's."""
    instance = side.instance(None, request.weights, fresh=True, writable=not side.is_streamed)
    before = instance.run(request).outputs
    for link in instance.map.by_source[name]:
        if (tensor := instance.tensors.get(link.target.name)) is not None:
            tensor.data = tensor.detach() / 2 + 0.25
    moved = [measure(before[key], t) for key, t in instance.run(request).outputs.items()]
    return any(
        m.between.rms > USED_WEIGHT_UNITS * rounding_unit(side.dtype) * m.size.rms for m in moved
    )


def run_with_deviation(
    instance: Instance, request: Request, call: ModuleCall, deviation: Mapping[Key, Tensor]
) -> Result:
    """A pass in which `deviation` is added to one call's outputs, or to its inputs' gradients."""

    def to_gradient(name: str, tensor: Tensor) -> Tensor:
        if (extra := deviation.get(Key("input_grad", name))) is not None and tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda gradient: gradient + extra.to(gradient))
        return tensor

    def deviate(invocation: Invocation) -> Any:
        if invocation.call != call:
            return invocation.run()
        names = positional_names(invocation.module, len(invocation.args), invocation.kwargs)
        inputs = Example(args=invocation.args, kwargs=invocation.kwargs, names=names).map(
            to_gradient
        )
        result = invocation.function(*inputs.args, **inputs.kwargs)
        extras = {id(t): deviation.get(Key("output", n)) for n, t in named_outputs(result).items()}
        return tree.map_tensors(
            lambda _, t: t if (extra := extras.get(id(t))) is None else t + extra.to(t), result
        )

    with intercepted({call.name: instance.submodule(call.name)}, deviate):
        return instance.run(request)
