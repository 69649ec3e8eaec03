"""Looks a spec's names up in the registries, and checks its settings against what they name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from parity.core.descriptors import Family, Implementation
from parity.core.errors import Problem, SpecError, unknown_name
from parity.core.registry import CANDIDATES, CHECKS, MODELS, PROBES, load
from parity.core.settings import canonical, validate
from parity.spec.agreement import check_overrides
from parity.spec.contract import Contract
from parity.spec.optimizer import OptimizerSettings
from parity.spec.schema import KernelBenchModel, PythonModel, Side, Spec, check_entries
from parity.spec.tolerance import Budget

# These are chosen by a key, and have no name in a registry.
_PYTHON, _KERNELBENCH = "parity.models.python", "parity.models.kernelbench"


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
        check_dump(spec, side, role)
        implementation = load("parity.dumps:IMPLEMENTATION")
    elif side.kernelbench:
        _check_solution(spec, side, role)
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
    if side.bundle and role != "reference":
        raise SpecError.at(f"{role}.bundle", "A bundle records a reference. Move it there.")
    for key in sorted(side.model_fields_set - {"bundle"}):
        if side.bundle and getattr(side, key):
            raise SpecError.at(f"{role}.{key}", "The bundle already fixes this. Remove it.")
    if side.bundle and (spec.data.inputs or spec.data.upstream):
        raise SpecError.at("data", "The bundle has its own inputs. Remove this, or record again.")
    if role == "reference" and side.contract.model_fields_set and side.contract != Contract():
        raise SpecError.at("reference.contract", "A contract is the candidate's. Move it there.")
    if implementation.remote:
        _check_server(spec, side, role)
    if side.ranks and (objection := _objection_to_ranks(side, role)):
        raise SpecError.at(f"{role}.ranks", objection)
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


def _check_solution(spec: Spec, side: Side, role: str) -> None:
    if not isinstance(spec.model, KernelBenchModel):
        raise SpecError.at(
            f"{role}.kernelbench", "It needs its task. Write model: {kernelbench: task.py}."
        )
    for key in ("python", "config", "weights", "ranks"):
        if getattr(side, key):
            raise SpecError.at(f"{role}.{key}", "It does not go with kernelbench. Remove it.")


def check_dump(spec: Spec, side: Side, role: str) -> None:
    objections = {
        f"{role}.dump": role == "reference" and "A dump can only be the candidate. Swap the sides.",
        "mode": spec.mode == "train" and "A dump is compared in eval mode. Remove it.",
        "probes": bool(named_probes(spec)) and "A dump cannot be run again. Write auto or none.",
        "accepted": bool(spec.accepted) and "It does not apply to a dump. Remove it.",
        "reference": bool(spec.reference.bundle or spec.reference.environment)
        and "Beside a dump, the reference must run in this process.",
    }
    for key in ("python", "kernelbench", "config", "environment", "weights", "ranks"):
        objections[f"{role}.{key}"] = bool(getattr(side, key)) and "A dump cannot take it."
    if problems := [Problem(field, text) for field, text in objections.items() if text]:
        raise SpecError(*problems)


def _check_server(spec: Spec, side: Side, role: str) -> None:
    objections = {
        "reference": role == "reference" and "A server can only be the candidate. Swap the sides.",
        "pretrained": not spec.pretrained and "Name the checkpoint that the server should match.",
        "size": spec.size == "tiny" and "A server has the full size. Remove it.",
        "mode": spec.mode == "train" and "A server does not train. Remove it.",
        "probes": bool(named_probes(spec)) and "A server has its own. Write auto or none.",
        "reference.bundle": bool(spec.reference.bundle or spec.reference.environment)
        and "Beside a server, the reference must run in this process.",
    }
    for key in ("config", "environment", "weights"):
        objections[f"{role}.{key}"] = bool(getattr(side, key)) and "A server cannot take it."
    if problems := [Problem(field, text) for field, text in objections.items() if text]:
        raise SpecError(*problems)


def _objection_to_ranks(side: Side, role: str) -> str | None:
    if role == "reference":
        return "The reference is one process. Move it to the candidate."
    if not side.python:
        return "Write python: file.py:function too, to spread the model over the ranks."
    if side.environment or side.weights:
        return "It does not go with environment or weights. Remove one of them."
    return None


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


def _remote_side(sides: Sequence[ResolvedSide], check: str) -> str | None:
    """For an error message: why one side is out of this check's reach. None if neither is."""
    if any(side.implementation.remote for side in sides):
        return "a server"
    if check != "training" and any(side.spec.ranks for side in sides):
        return "several"
    if any(side.spec.dump for side in sides):
        return "a dump"
    if any(side.spec.bundle for side in sides):
        return "a bundle"
    return "in another environment" if any(side.spec.environment for side in sides) else None


def resolve_checks(
    spec: Spec, supported: Collection[str], sides: Sequence[ResolvedSide] = ()
) -> dict[str, Any]:
    forward_only = [side.label for side in sides if not side.implementation.backward]
    checks: dict[str, Any] = {}
    defaults = [name for name in ("forward", "backward") if name in supported]
    for name, settings in check_entries(spec.checks or defaults):
        check = CHECKS.find(name, "checks")
        if check.name not in supported and check.run.startswith("parity.checks."):
            raise SpecError.at(
                "checks",
                f"{spec.model_name} has no {check.name} check. It has: {', '.join(supported)}.",
            )
        if check.name not in ("forward", "backward") and (
            remote := _remote_side(sides, check.name)
        ):
            raise SpecError.at(
                "checks", f"{check.name} needs both sides in one process, and one is {remote}."
            )
        if check.needs_backward and forward_only and spec.checks:
            raise SpecError.at(
                "checks",
                f"{check.name} needs gradients, and {forward_only[0]} has no backward pass. "
                f"Take {check.name} out of the list.",
            )
        checks[check.name] = validate(check.settings, settings, f"checks.{check.name}")
    if "training" not in checks:
        unused = [
            Problem(f"{role}.optimizer", "Only the training check uses it. Add that to checks.")
            for role, side in zip(("reference", "candidate"), sides, strict=False)
            if side.spec.optimizer
        ]
        if unused:
            raise SpecError(*unused)
    return checks


def named_probes(spec: Spec) -> tuple[str, ...]:
    """Those that the user asked for by name. `auto` in a list asks for whichever suit the case."""
    names = [*(() if isinstance(spec.probes, str) else spec.probes), *["vary"][: len(spec.vary)]]
    return tuple(PROBES.find(name, "probes").name for name in names if name != "auto")


def resolve_probes(spec: Spec) -> tuple[str, ...]:
    every = spec.probes == "auto" or (isinstance(spec.probes, list) and "auto" in spec.probes)
    return tuple(PROBES) if every else tuple(dict.fromkeys(named_probes(spec)))
