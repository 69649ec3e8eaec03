"""The baseline: import torch, run both sides once, and call `assert_close`.

It takes its modules and inputs from our model classes, so that both do the same arithmetic, and
uses nothing else of the engine.
"""

import copy
import sys

import torch

from parity.core.registry import load
from parity.sides.torch.context import Context
from parity.sides.tree import tensors
from parity.spec.cases import expand
from parity.spec.loading import load_specs


def outputs(module, example):
    return tensors(example.select(module(*example.args, **example.kwargs)))


def one_pass(module, example):
    example = example.map(
        lambda name, t: t.clone().requires_grad_(name in example.data and t.is_floating_point())
    )
    found = outputs(module, example)
    torch.manual_seed(1)
    torch.autograd.backward([*found.values()], [torch.randn_like(t) for t in found.values()])
    return found, [t.grad for t in example.tensors().values() if t.requires_grad]


def losses(module, example, steps):
    optimizer, found = torch.optim.AdamW(module.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = outputs(module, example)["loss"]
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return found


def main(path, both_modes):
    for case in expand(load_specs(path)):
        torch.manual_seed(0)
        model = load(case.family.model)(case)
        dtype = getattr(torch, case.spec.dtype)
        reference, example = model.cast(model.module({}), dtype).eval(), model.example(case.inputs)
        context = Context(
            options=case.candidate.options,
            example=example,
            dtype=dtype,
            device=torch.device("cpu"),
        )
        candidate = load(case.candidate.implementation.build)(copy.deepcopy(reference), context)
        sides = reference, candidate.eval()
        if training := case.checks.get("training"):
            results = [losses(side, example, training.steps) for side in sides]
        else:
            results = [one_pass(side, example) for side in sides]
        torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
        if both_modes:
            with torch.no_grad():
                results = [outputs(side, example) for side in sides]
            torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    main(sys.argv[-1], both_modes="--both-modes" in sys.argv)
