"""Makes an entry from a reference model and a rewrite of one kind of its modules."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..entries import Entry, Sides

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Workload:
    """A float32 reference model and its input."""

    model: nn.Module
    args: tuple[Tensor, ...] = ()
    kwargs: Mapping[str, Tensor] = field(default_factory=dict)
    train: bool = False


@dataclass(frozen=True)
class Variant:
    """Which version of a rewrite to build."""

    dtype: torch.dtype
    #: The name of the entry whose mistake to make; empty for the sound version.
    flaw: str = ""


@dataclass(frozen=True)
class Recipe:
    workload: Callable[[], Workload]
    #: The class of the modules to replace, or the names of such classes.
    kind: type[nn.Module] | tuple[str, ...]
    rewrite: Callable[[Any, Variant], nn.Module]
    #: Replace only the module with this dotted name.
    only: str | None = None

    def build(self, dtype: torch.dtype, flaw: str = "", site: str = "") -> Sides:
        """Build both sides. Replacements that hold `site`, or lie in it, get the flaw."""
        workload = self.workload()
        reference = workload.model.to(dtype).train(workload.train)
        candidate = copy.deepcopy(reference)
        kinds = self.kind if isinstance(self.kind, tuple) else (self.kind.__name__,)
        for name, module in list(candidate.named_modules()):
            if type(module).__name__ not in kinds or self.only not in (None, name):
                continue
            flawed = _holds(name, site) or _holds(site, name)
            replacement = self.rewrite(module, Variant(dtype, flaw if flawed else ""))
            if name:
                candidate.set_submodule(name, replacement)
            else:
                candidate = replacement
        return Sides(
            reference,
            candidate.train(workload.train),
            tuple(x.to(dtype) if x.is_floating_point() else x for x in workload.args),
            dict(workload.kwargs),
            {"mode": "train"} if workload.train else {},
        )


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def fault(name: str, summary: str, recipe: Recipe, dtype: torch.dtype, module: str) -> Entry:
    make = partial(recipe.build, dtype, name, module)
    return Entry(name=f"unseen/{name}", summary=summary, make=make, fault=True, module=module)


def sound(name: str, summary: str, recipe: Recipe, dtype: torch.dtype) -> Entry:
    make = partial(recipe.build, dtype)
    return Entry(name=f"unseen/{name}", summary=summary, make=make, fault=False)


def derived(value: Tensor, dtype: torch.dtype) -> nn.Parameter:
    """Make a parameter from the reference's.

    Store it under a name that the reference lacks: its gradient is another quantity.
    """
    return nn.Parameter(value.detach().to(dtype).contiguous().clone())
