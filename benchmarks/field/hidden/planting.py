"""Makes entries from a reference and the kernels that replace its parts."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from ..entries import Entry, Sides

Inputs = tuple[Tensor, ...]
#: A reference model and its ordinary input.
Hosted = tuple[nn.Module, Inputs]


def _replace(model: nn.Module, kind: type[nn.Module], kernel: type[nn.Module]) -> None:
    # Changing the class keeps every weight under its name.
    for module in model.modules():
        if type(module) is kind:
            module.__class__ = kernel


def planted(
    name: str,
    summary: str,
    host: Callable[[], Hosted],
    module: str,
    kernel: type[nn.Module],
    elsewhere: type[nn.Module] | None = None,
) -> Entry:
    """Put `kernel` at `module`, and the sound kernel `elsewhere` at the others of its kind."""

    def make() -> Sides:
        reference, args = host()
        candidate = copy.deepcopy(reference.eval())
        target = candidate.get_submodule(module)
        if elsewhere is not None:
            _replace(candidate, type(target), elsewhere)
        target.__class__ = kernel
        return Sides(reference, candidate, args)

    return Entry(name=f"hidden/{name}", summary=summary, make=make, fault=True, module=module)


def rewritten(
    name: str,
    summary: str,
    host: Callable[[], Hosted],
    kind: type[nn.Module],
    kernel: type[nn.Module],
) -> Entry:
    """Replace every module of `kind` by a sound kernel."""

    def make() -> Sides:
        reference, args = host()
        candidate = copy.deepcopy(reference.eval())
        _replace(candidate, kind, kernel)
        return Sides(reference, candidate, args)

    return Entry(name=f"hidden/{name}", summary=summary, make=make, fault=False)


def function(
    name: str,
    summary: str,
    reference: Callable[..., object],
    candidate: Callable[..., object],
    inputs: Callable[[], Inputs],
    *,
    fault: bool,
) -> Entry:
    def make() -> Sides:
        args = tuple(x.requires_grad_(x.is_floating_point()) for x in inputs())
        return Sides(reference, candidate, args)

    return Entry(name=f"hidden/{name}", summary=summary, make=make, fault=fault)
