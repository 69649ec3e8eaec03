"""What is known of each model, implementation, check, probe and cause before torch is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from parity.core.settings import NoSettings, Settings

#: The `evidence` that code from `torch.compile` ran.
COMPILED = r"Torch-Compiled Region|CompiledFunction"


@dataclass(frozen=True, kw_only=True)
class Implementation:
    """One way to compute a model, usable on either side."""

    name: str
    summary: str
    #: `module:function`. It takes a private copy of the plain module, on the side's device and in
    #: its dtype, and the `Context`; it returns a module or callable with the same signature.
    #: None for the plain module itself.
    build: str | None = None
    #: `module:function`, for a side that torch does not run. It makes the side's `Runner` from the
    #: one that would run the plain module.
    runner: str | None = None
    options: type[Settings] = NoSettings
    #: False if it has no backward pass: its gradients are then reported as unchecked.
    backward: bool = True
    #: False if it cannot compute in float64, which leaves the logic question open.
    float64: bool = True
    #: Inexact on purpose, so that it needs a budget as its tolerance.
    lossy: bool = False
    #: Each new shape or set of weights costs seconds, so `probes: auto` tries fewer of them.
    costly: bool = False
    #: From its options, the dtype that it computes in whatever the job's. The case then runs in
    #: that one, so that the candidate is held to the reference's error in the same dtype.
    working_dtype: Callable[[Any], str] | None = None
    #: A pattern for a kernel or region that must have run. If none did, it fell back.
    evidence: str | None = None
    #: The models that it suits, for one registered apart from its model. Empty means all.
    models: tuple[str, ...] = ()
    #: It is an inference server: a candidate only, which is asked for nothing but completions.
    remote: bool = False
    #: It runs the user's code, which may patch libraries, keep state or depend on anything.
    user_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    summary: str
    #: `module:class`, a subclass of `parity.plugins.Model`.
    model: str
    config: type[Settings]
    inputs: type[Settings]
    implementations: tuple[Implementation, ...]
    reference: str
    candidate: str | None
    checks: tuple[str, ...] = ("forward", "backward", "memory", "speed")
    pretrained: bool = False
    #: Whether it honours `size: tiny`.
    shrinks: bool = False
    #: The `model_type` of a config.json that stands for this family when pasted as a whole spec.
    #: `*` takes those that no other family does.
    model_type: str | None = None
    #: From (config, inputs), about how many numbers the weights and one pass hold; 0 if unknown.
    elements: Callable[[Any, Any], int] = lambda config, inputs: 0
    #: The dotted spec keys that diagnosis may shrink, each with the word for it.
    sizes: Mapping[str, str] = field(default_factory=dict)
    #: The config keys that give weights their shapes, which the two sides must share.
    weight_sizes: tuple[str, ...] = ()
    #: The config keys that may say how many tokens it takes.
    positions: tuple[str, ...] = ()
    #: `module:function`, from (spec, config, a checkpoint's config.json) to the values of those
    #: keys, as far as they are known without torch. By default, that config.json has them.
    own_sizes: str | None = None
    #: The user's code builds it, so it is not known which shapes and masks it accepts.
    user_code: bool = False
    #: False if it stands for many architectures, some of which may need small attention scores.
    one_architecture: bool = True
    #: Its verdict depends on timing, so its cases must not share cores with others.
    timed: bool = False


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    summary: str
    #: `module:function`, from (Pair, settings) to an `Outcome`. Checks that name the same
    #: function share one call of it.
    run: str
    settings: type[Settings] = NoSettings
    needs_backward: bool = False


@dataclass(frozen=True, kw_only=True)
class Probe:
    name: str
    summary: str
    #: `module:function`. From a `Pair`, it yields `Trial`s or `Change`s to be run and judged,
    #: `Finding`s of its own, or notes. If it does not suit, it raises `NotApplicable`.
    run: str
    #: It also runs after a failure, because what it finds would explain that.
    explains: bool = False
    #: Its faults are large enough to show in the whole model, so modules are not judged alone.
    gross: bool = False
    #: Neighbouring probes of one group have their `Change`s tried together.
    group: str | None = None
    #: It also runs under `effort: quick`.
    quick: bool = False


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    summary: str
    #: `module:function`. From `Experiments`, it yields each `Hypothesis` worth trying. One is
    #: reported only if it closes the gap.
    run: str
    #: It changes nothing but gradients.
    backward: bool = False
    #: It changes rounding and not the mathematics, so it is tried in the job's dtype.
    rounding: bool = False
    #: A fallback: it is tried only if no more specific cause explains the error.
    general: bool = False
