"""A plug-in as it was written for release f99a588. It must keep working unchanged."""

import torch

from parity.checks import Check
from parity.checks.outcome import Outcome
from parity.diagnosis.causes import Cause
from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.operations import Alteration
from parity.plugins import Example, Family, Implementation, Model, Probe, Settings, Trial


class Inputs(Settings):
    batch: int = 4


class Cosine(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).cos()


class CosineModel(Model):
    def module(self, overrides):
        return Cosine(8, 8)

    def example(self, inputs):
        return Example(args=(torch.randn(inputs.batch, 8),), names=("x",), data=("x",))


def same(module, context):
    return module


def clipped(module, context):
    return lambda x: torch.addmm(module.bias, x, module.weight.clamp(-100, 100).T).cos()


def sine(module, context):
    return lambda x: torch.addmm(module.bias, x, module.weight.T).sin()


def huge(pair):
    weights = {"weight": pair.reference.weights["weight"].detach() * 1024}
    yield Trial(example=pair.example.map(lambda _, x: x / 1024), weights=weights, label="huge")


def small(pair, settings):
    outcome = Outcome()
    outcome.find("small", "fail", f"it has {len(pair.reference.weights)} weights")
    return outcome


def sine_for_cosine(experiments: Experiments):
    def is_cosine(op):
        return op.name == "cos"

    for site in experiments.sites(is_cosine):
        change = Alteration(is_cosine, lambda op: op.args[0].sin(), site.numbers)
        yield Hypothesis("it takes a sine", change)


FAMILY = Family(
    name="cosine",
    summary="",
    model="acme:CosineModel",
    config=Settings,
    inputs=Inputs,
    implementations=(Implementation(name="plain", summary="", build="acme:same"),),
    reference="plain",
    candidate="clipped",
)
IMPLEMENTATIONS = [
    Implementation(name=name, summary="", build=f"acme:{name}") for name in ("clipped", "sine")
]
PROBE = Probe(name="huge", summary="", run="acme:huge")
CHECK = Check(name="small", summary="", run="acme:small")
CAUSE = Cause(name="sine", summary="", run="acme:sine_for_cosine")
