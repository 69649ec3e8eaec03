"""Looks a spec's names up in the registries, and checks its settings against what they name."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from parity.core.descriptors import Family, Implementation
from parity.core.errors import Problem, SpecError, unknown_name
from parity.core.registry import CANDIDATES, CHECKS, MODELS, PROBES, load
from parity.core.settings import canonical, validate
from parity.spec.contract import Contract
from parity.spec.optimizer import OptimizerSettings
from parity.spec.schema import KernelBenchModel, PythonModel, Side, Spec, check_entries
from parity.spec.tolerance import Budget

# These are chosen by a key, and have no name in a registry.
_PYTHON, _KERNELBENCH = "parity.models.python", "parity.models.kernelbench"
#: The keys that put a side outside the job's process.
_APART = {
    "ranks": "several ranks",
    "dump": "a dump",
    "bundle": "a bundle",
    "environment": "in another environment",
}
#: For each special kind of side: its name in messages, the role that it is limited to, and the keys
#: that it cannot take.
_SPECIAL_SIDES = {
    "server": ("a server", "candidate", {"config", "environment", "weights"}),
    "dump": (
        "a dump",
        "candidate",
        {"config", "environment", "weights", "python", "kernelbench", "ranks"},
    ),
    "bundle": ("a bundle", "reference", set(Side.model_fields) - {"bundle"}),
    "ranks": ("several ranks", "candidate", {"environment", "weights"}),
    "kernelbench": ("kernelbench", None, {"python", "config", "weights", "ranks"}),
}


@dataclass(frozen=True, kw_only=True)
class ResolvedSide:
    spec: Side
    implementation: Implementation
    #: An instance of the implementation's `options` settings.
    options: Any

    @property
    def label(self) -> str:
        if self.spec.bundle:
            return PurePath(self.spec.bundle).name
        own = self.spec.python or self.spec.kernelbench or self.spec.dump
        return self.spec.label if own else self.implementation.name


def resolve_family(spec: Spec) -> Family:
    if isinstance(spec.model, str):
        family = MODELS.find(spec.model, "model")
    else:
        family = load(f"{_PYTHON if isinstance(spec.model, PythonModel) else _KERNELBENCH}:FAMILY")
    if spec.pretrained and not family.pretrained:
        able = ", ".join(name for name, other in MODELS.items() if other.pretrained)
        raise SpecError.at(
            "pretrained",
            f"{family.name} cannot load {spec.pretrained!r}. Remove it, or use one of: {able}.",
        )
    if spec.revision and not spec.pretrained:
        raise SpecError.at("revision", "It pins a checkpoint. Set pretrained, or remove it.")
    if spec.size == "tiny" and not family.shrinks:
        raise SpecError.at("size", f"{family.name} has no tiny size. Set its sizes in config.")
    return family


def resolve_config(family: Family, spec: Spec, overrides: Mapping[str, Any], field: str) -> Any:
    """The config under one side's overrides. With `pretrained`, the keys that are not set come
    from the checkpoint, so `check`, which compares keys, waits until that is loaded."""
    replaced = {canonical(key) for key in overrides}
    kept = {key: value for key, value in spec.config.items() if canonical(key) not in replaced}
    config = validate(family.config, {**kept, **overrides}, field)
    if not spec.pretrained and (check := getattr(config, "check", None)):
        try:
            check()
        except SpecError as error:
            raise error.within(field) from None
    return config


def implementations(family: Family) -> dict[str, Implementation]:
    """The family's own implementations, then those for any model."""
    found = {each.name: each for each in family.implementations}
    for name, each in CANDIDATES.items():
        if not each.models or family.name in each.models:
            found.setdefault(name, each)
    return found


def resolve_side(
    family: Family, spec: Spec, side: Side, role: str, config_of: Callable[..., Any]
) -> ResolvedSide:
    """`config_of` is `resolve_config`, or remembers its results."""
    if side.dump:
        implementation = load("parity.dumps:IMPLEMENTATION")
    elif side.kernelbench:
        implementation = load(f"{_KERNELBENCH}:IMPLEMENTATION")
    elif side.python:
        implementation = load(f"{_PYTHON}:IMPLEMENTATION")
    else:
        known = implementations(family)
        name = side.name or (family.reference if role == "reference" else family.candidate)
        if name is None:
            is_task = isinstance(spec.model, KernelBenchModel)
            own = "{kernelbench: mine.py}" if is_task else "{python: file.py:function}"
            raise SpecError.at(
                role,
                f"This model has no default candidate. Write {own}, "
                f"or name one of: {', '.join(known)}.",
            )
        if canonical(name) not in known:
            raise SpecError.at(role, unknown_name(f"implementation of {family.name}", name, known))
        implementation = known[canonical(name)]
    check_side(spec, side, role, "server" if implementation.remote else None)
    check_contract_dtype(side.contract, spec.dtype, f"{role}.contract")
    if side.config:
        own = config_of(family, spec, side.config, f"{role}.config")
        check_overrides(family, spec, config_of(family, spec, {}, "config"), own, role, {})
    if side.optimizer:
        validate(OptimizerSettings, side.optimizer, f"{role}.optimizer")
    if implementation.lossy and not isinstance(spec.tolerance, Budget):
        raise SpecError.at(
            "tolerance",
            f"{implementation.name} is inexact on purpose, so it needs a budget. "
            "Write tolerance: {min_snr_db: 20}, or use max_kl or min_top1 for logits.",
        )
    return ResolvedSide(
        spec=side, implementation=implementation, options=_options(implementation, side, role)
    )


def check_side(spec: Spec, side: Side, role: str, kind: str | None) -> None:
    """Refuse the settings that do not go with a dump, a server, a bundle and the like. `kind` names
    one of those, if the side's own keys do not."""
    given = {key for key in side.model_fields_set if getattr(side, key)} | (
        {kind} if kind else set()
    )
    if problems := [Problem(*each) for each in _conflicts(spec, side, role, given)]:
        raise SpecError(*problems)


def _conflicts(spec: Spec, side: Side, role: str, given: set[str]) -> Iterator[tuple[str, str]]:
    server, dump = "server" in given, "dump" in given
    for kind in sorted(given & _SPECIAL_SIDES.keys()):
        title, only_role, excluded = _SPECIAL_SIDES[kind]
        if only_role not in (None, role):
            field = role if kind == "server" else f"{role}.{kind}"
            yield field, f"Such a side can only be the {only_role}. Move it to the {only_role}."
        for key in sorted(given & excluded):
            yield f"{role}.{key}", f"It does not go with {title}. Remove it."
    if title := "a server" if server else "a dump" if dump else "":
        if spec.mode == "train":
            yield "mode", f"With {title}, only eval mode is compared. Remove it."
        if named_probes(spec):
            yield "probes", f"These cannot run on {title}. Write auto or none."
        if spec.reference.bundle or spec.reference.environment:
            yield "reference", f"Beside {title}, the reference must run in this process."
    if dump and spec.accepted:
        yield "accepted", "It does not apply to a dump. Remove it."
    if server and not spec.pretrained:
        yield "pretrained", "Name the checkpoint that the server should match."
    if server and spec.size == "tiny":
        yield "size", "A server has the full size. Remove it."
    if side.kernelbench and not isinstance(spec.model, KernelBenchModel):
        yield f"{role}.kernelbench", "It needs its task. Write model: {kernelbench: task.py}."
    if side.ranks and not side.python:
        yield f"{role}.ranks", "Write python: file.py:function too, to spread the model over them."
    if side.bundle and (spec.data.inputs or spec.data.upstream):
        yield "data", "The bundle has its own inputs. Remove this, or record again."
    if role == "reference" and "contract" in given and side.contract != Contract():
        yield "reference.contract", "A contract is the candidate's. Move it there."


def check_contract_dtype(contract: Contract, dtype: str, field: str) -> None:
    if contract.dtypes and dtype not in contract.dtypes:
        raise SpecError.at(
            f"{field}.dtypes",
            f"It allows only {', '.join(contract.dtypes)}, and the job is in {dtype}. "
            f"Set dtype to {contract.dtypes[0]}.",
        )


def _options(implementation: Implementation, side: Side, role: str) -> Any:
    # Options may be written next to the side's keys, so suggest both kinds for a misspelt key.
    schema = implementation.options
    if schema.model_config.get("extra") != "allow":
        allowed = {canonical(name) for name in schema.model_fields}
        for key in side.options:
            if canonical(key) not in allowed:
                message = unknown_name("key", key, [*schema.model_fields, *Side.model_fields])
                raise SpecError.at(f"{role}.{key}", message)
    return validate(schema, {"target": side.python} if side.python else side.options, role)


def resolve_checks(
    spec: Spec, supported: Collection[str], sides: Sequence[ResolvedSide] = ()
) -> dict[str, Any]:
    forward_only = [side.label for side in sides if not side.implementation.backward]
    apart = ["a server" for side in sides if side.implementation.remote]
    apart += [title for key, title in _APART.items() for side in sides if getattr(side.spec, key)]
    checks: dict[str, Any] = {}
    defaults = [name for name in ("forward", "backward") if name in supported]
    for name, settings in check_entries(spec.checks or defaults):
        check = CHECKS.find(name, "checks")
        if check.name not in supported and check.run.startswith("parity.checks."):
            raise SpecError.at(
                "checks",
                f"{spec.model_name} has no {check.name} check. It has: {', '.join(supported)}.",
            )
        for title in () if check.name in ("forward", "backward") else apart:
            if (title, check.name) != ("several ranks", "training"):
                message = f"{check.name} needs both sides in one process, and one is {title}."
                raise SpecError.at("checks", message)
        if check.needs_backward and forward_only and spec.checks:
            raise SpecError.at(
                "checks",
                f"{check.name} needs gradients, and {forward_only[0]} has no backward pass. "
                f"Take {check.name} out of the list.",
            )
        checks[check.name] = validate(check.settings, settings, f"checks.{check.name}")
    for role, side in zip(("reference", "candidate"), sides, strict=False):
        if side.spec.optimizer and "training" not in checks:
            raise SpecError.at(f"{role}.optimizer", "Only the training check uses it. Add that.")
    return checks


def named_probes(spec: Spec) -> tuple[str, ...]:
    """Those that the user asked for by name. `auto` in a list asks for whichever suit the case."""
    names = [*(() if isinstance(spec.probes, str) else spec.probes), *["vary"][: len(spec.vary)]]
    return tuple(PROBES.find(name, "probes").name for name in names if name != "auto")


def resolve_probes(spec: Spec) -> tuple[str, ...]:
    every = spec.probes == "auto" or (isinstance(spec.probes, list) and "auto" in spec.probes)
    return tuple(PROBES) if every else tuple(dict.fromkeys(named_probes(spec)))


def _known(spec: Spec, config: Any, key: str, sizes: Mapping[str, Any]) -> Any:
    """None if it is not known yet."""
    if key not in config.model_fields_set and (spec.pretrained or key in sizes):
        return sizes.get(key)
    return getattr(config, key, None)


def check_inputs(
    family: Family, spec: Spec, config: Any, inputs: Any, sizes: Mapping[str, Any]
) -> None:
    """`sizes` are the model's own, from its checkpoint, if the caller has read them."""
    if getattr(inputs, "text", None) and family.pretrained and not spec.pretrained:
        raise SpecError.at(
            "inputs.text", "Text needs a tokenizer. Set pretrained, or give batch and seq_len."
        )
    for key in () if getattr(inputs, "text", None) else family.positions:
        if isinstance(most := _known(spec, config, key, sizes), int) and 0 < most < inputs.seq_len:
            fix = "Lower it." if spec.pretrained else f"Lower it, or raise {key}."
            raise SpecError.at(
                "inputs.seq_len", f"Got {inputs.seq_len} tokens; the model takes {most}. {fix}"
            )


def check_overrides(
    family: Family, spec: Spec, config: Any, overridden: Any, role: str, sizes: Mapping[str, Any]
) -> None:
    """`overridden` is one side's config."""
    for key in family.weight_sizes:
        shared, own = _known(spec, config, key, sizes), _known(spec, overridden, key, {})
        if shared is not None and own is not None and own != shared:
            raise SpecError.at(
                f"{role}.config",
                f"{key} is {own} on this side and {shared} on the other, so they cannot share "
                "weights. Set it in the spec's own config.",
            )
