"""Builds the two sides from modules or callables that the caller already has."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.decoding import with_decoder_start
from parity.comparison.memory_plan import demand_of, plan_memory
from parity.comparison.padding import with_padding
from parity.comparison.pair import Pair, Plan
from parity.core.descriptors import COMPILED, Implementation
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.judge.rule import Rule
from parity.report.accepted import read_accepted
from parity.report.progress import Progress
from parity.sides.devices import resolve_device
from parity.sides.example import cast
from parity.sides.torch.arguments import example_of
from parity.sides.torch.compilers import has_compiled_part
from parity.sides.torch.copying import Template, as_module, holds_a_graph, is_plain
from parity.sides.torch.runner import ModuleRunner
from parity.sides.torch.titles import title
from parity.sides.torch.weights.links import push
from parity.sides.torch.weights.mapping import (
    establish,
    identity_map,
    requested_links,
    weights_of,
)
from parity.sides.torch.weights.sharing import Borrowed, can_be_shared, writes_to_matrices
from parity.sides.torch.weights.storage import STREAMED, stored_copy
from parity.spec.contract import Contract
from parity.spec.resolve import check_contract_dtype, named_probes, resolve_checks, resolve_probes
from parity.spec.schema import Spec

CHECKS = ("forward", "backward", "training", "decode", "memory", "speed")


def _most_common(tensors: Iterable[Tensor], trait: Callable[[Tensor], Any]) -> Any:
    """The dtype or device that most of the numbers have."""
    counts: Counter[Any] = Counter()
    for tensor in tensors:
        counts[trait(tensor)] += tensor.numel()
    return max(counts, key=lambda value: counts[value], default=None)


def _parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in weights_of(module).values() if isinstance(tensor, nn.Parameter)]


def pair_of_modules(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    spec: Spec,
    progress: Progress | None = None,
) -> Pair:
    """`spec` holds the caller's options; its dtype and device count only if they were set."""
    progress = progress or Progress()
    modules = as_module(reference), as_module(candidate)
    example = example_of(modules[0], args, kwargs)
    inputs = list(example.tensors().values())
    data = [t for name, t in example.tensors().items() if name in example.data and is_plain(t)]
    dtypes = [_most_common(_parameters(m), lambda t: t.dtype) for m in modules]
    forced: torch.dtype | None = None
    if "dtype" in spec.model_fields_set:
        forced = getattr(torch, spec.dtype)
    elif None not in dtypes and dtypes[0] != dtypes[1]:
        forced = max(reversed(dtypes), key=rounding_unit)
        note = (
            f"The reference is {dtype_name(dtypes[0])} and the candidate {dtype_name(dtypes[1])}, "
            f"so both were compared in {dtype_name(forced)}."
        )
        example = replace(example, notes=(note,))
    dtype = forced or dtypes[0] or _most_common(data, lambda t: t.dtype) or torch.float32
    example, contract = example.to(dtype=forced), spec.candidates[0].contract
    if holds_a_graph(modules[1]):
        contract = contract.model_copy(update={"shapes": "fixed", "dtypes": [dtype_name(dtype)]})
    check_contract_dtype(contract, dtype_name(dtype), "contract")

    requested, borrowed = spec.candidates[0].weights, Borrowed()
    large = sum(weight.numel() for weight in _parameters(modules[0])) >= STREAMED
    on = _most_common(_parameters(modules[0]) or inputs, lambda t: t.device) or torch.device("cpu")
    device = resolve_device(spec.device) if "device" in spec.model_fields_set else on
    checks = resolve_checks(spec, CHECKS)
    example = with_decoder_start(modules[0], example) if "decode" in checks else example
    copies = 2 * (device != on or dtypes[0] not in (dtype, None))
    demand = demand_of(
        modules[0], example, dtype, checks, automatic=spec.tolerance == "auto", copies=copies
    )
    placement = plan_memory(demand, device)

    def copied(module: nn.Module, current: torch.dtype | None, loaded: bool) -> nn.Module:
        """With `loaded`, other values will be written to it."""
        matrices = {id(t) for t in _parameters(module)} if large and not loaded else set()
        if (
            matrices
            and current == dtype
            and writes_to_matrices(module, example, train=spec.mode == "train")
        ):
            matrices = set()
        template = Template(module)

        def convert(name: str, tensor: Tensor) -> Tensor:
            if id(template.tensors[name]) in matrices and can_be_shared(tensor):
                if tensor.dtype == dtype:
                    return borrowed.take(name, tensor)
                if current != dtype:
                    return stored_copy(tensor, dtype)
            if not is_plain(tensor) or dtypes[0] == dtypes[1] == forced:
                return tensor.clone()
            # A side that is in this dtype already may hold some tensors wider on purpose. They
            # stay wide, and take the values that the other side's are rounded to.
            return cast(tensor, forced).to(tensor.dtype if current == forced else None, copy=True)

        return template.copy(convert)

    plain, other = map(copied, modules, dtypes, (False, bool(requested)))
    links = requested_links(requested, plain, other, "weights") if requested else []
    push(links, weights_of(plain), weights_of(other))

    def runner(role: str, module: nn.Module, name: str) -> ModuleRunner:
        stored = [*module.parameters(), *module.buffers()]
        device = _most_common(stored or inputs, lambda t: t.device) or torch.device("cpu")
        compiled = has_compiled_part(module)
        evidence = COMPILED if compiled else None
        return ModuleRunner(
            role=role,
            name=name,
            implementation=Implementation(
                name=name, summary="", costly=compiled, evidence=evidence, user_code=True
            ),
            plain=plain,
            device=resolve_device(spec.device) if "device" in spec.model_fields_set else device,
            dtype=dtype,
            seed=spec.seed,
            train=spec.mode == "train",
            contract=Contract() if module is plain else contract,
            progress=progress,
            placement=placement,
            borrowed=borrowed,
            module=module,
            map=identity_map(plain) if module is plain else establish(plain, module, links),
        )

    names = [title(modules[0]), title(modules[1], "the candidate")]
    names = ["the reference", "the candidate"] if names[0] == names[1] else names
    reference_runner, candidate_runner = (
        runner("reference", plain, names[0]),
        runner("candidate", other, names[1]),
    )
    unrounded = None
    narrowed = all(given and given.itemsize > dtype.itemsize for given in dtypes)
    if (
        narrowed
        and candidate_runner.weight_map.derived
        and spec.tolerance == "auto"
        and not contract.dtypes
    ):
        as_given = spec.model_copy(update={"dtype": dtype_name(dtypes[0])})
        unrounded = pair_of_modules(reference, candidate, args, kwargs, as_given)
    return Pair(
        reference=reference_runner,
        candidate=candidate_runner,
        unrounded=unrounded,
        example=with_padding(example, reference_runner),
        rule=Rule(spec.tolerance),
        plan=Plan(
            checks=checks,
            probes=resolve_probes(spec),
            checks_named=spec.checks is not None,
            probes_named=not isinstance(spec.probes, str),
            required_probes=named_probes(spec),
            scope=spec.scope,
            effort=spec.effort,
            given_in_train_mode="mode" not in spec.model_fields_set
            and all(isinstance(m, nn.Module) and m.training for m in (reference, candidate)),
            accepted=read_accepted(spec.accepted, "accepted") if spec.accepted else (),
        ),
    )
