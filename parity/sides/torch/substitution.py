"""A side in which some modules are replaced by the reference's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from parity.sides.runner import Runner
from parity.sides.torch.instance import Instance
from parity.sides.torch.parts import Parts
from parity.sides.torch.patches import Patches, current, patched
from parity.sides.torch.runner import ChangedRunner, TorchRunner, Wanted, linked_copy
from parity.sides.torch.weights.links import Link
from parity.sides.torch.weights.mapping import WeightMap, weights_of


class Substitute(NamedTuple):
    module: nn.Module
    #: From the plain model's weights to this module's own.
    map: WeightMap


def substitute_for(reference: Instance, name: str) -> Substitute:
    module = reference.submodule(name)
    return Substitute(module, WeightMap(_renamed(reference.map, reference.tensors, module).links))


def _renamed(weight_map: WeightMap, before: Mapping[str, Any], module: nn.Module) -> WeightMap:
    """The map to those of the tensors in `before` that `module` holds, under its names."""
    own = {id(tensor): name for name, tensor in reversed(weights_of(module).items())}
    names = {name: own[id(tensor)] for name, tensor in before.items() if id(tensor) in own}
    links = (
        replace(link, target=replace(link.target, name=names[link.target.name]))
        for link in weight_map.links
        if link.target.name in names
    )
    derived = (names[name] for name in weight_map.derived if name in names)
    return replace(weight_map, links=tuple(links), derived=tuple(derived))


class _Unpatched:
    """Runs a module without the candidate's patches to its class or to torch."""

    def __init__(self, originals: Patches) -> None:
        self._originals = originals

    def __deepcopy__(self, memo: object) -> "_Unpatched":
        return self

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with patched(self._originals):
            return type(module).forward(module, *args, **kwargs)


@dataclass(kw_only=True, eq=False)
class SubstitutedRunner(ChangedRunner):
    #: By the name that the module to replace has in `inner`.
    substitutes: Mapping[str, Substitute]
    originals: Patches = field(default_factory=dict)

    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]:
        module, weight_map = self.inner._make(wanted)
        before, modules, added = weights_of(module), dict(module.named_modules()), list[Link]()
        for name, substitute in self.substitutes.items():
            new = linked_copy(self._template(substitute.module), substitute.map, wanted)
            # In place, because a closure or a compiled wrapper may hold the old module too.
            old = modules[name]
            old.__class__, old.__dict__ = type(new), vars(new)
            if self.originals and "forward" not in vars(old):
                old.forward = partial(_Unpatched(self.originals), old)
            added += _renamed(substitute.map, weights_of(old), module).links
        kept = _renamed(weight_map, before, module)
        replaced = {link.source.name for link in added}
        differing = tuple(name for name in kept.differing if name not in replaced)
        return module, replace(kept, links=(*kept.links, *added), differing=differing)


def substituted(side: Runner, parts: Parts, substitutes: Mapping[str, Substitute]) -> Runner:
    """`substitutes` go by the reference's names."""
    assert isinstance(side, TorchRunner)
    names = {module: name for name, module in parts.instance.module.named_modules()}
    return SubstitutedRunner(
        **side.common_fields(),
        switches=side.switches,
        inner=side,
        substitutes={names[parts.own[name]]: each for name, each in substitutes.items()},
        originals=current(parts.instance.patches),
    )
