"""Which of the candidate's modules stands for which of the reference's."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import is_compiled

# Wrappers nest: a function that holds a compiled module that holds a checkpointed one.
_WRAPPERS = 3


def paired_modules(
    reference: Instance, candidate: Instance
) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Each side's modules under the reference's names: by name, and then by the weights held.

    What has no counterpart is left out, and so counts as part of the nearest module around it.
    """
    names = {id(module): name for name, module in reference.module.named_modules()}
    holdings = _holdings(reference), _holdings(candidate)
    in_reference: dict[str, nn.Module] = {}
    in_candidate: dict[str, nn.Module] = {}
    taken: set[nn.Module] = set()

    def add(first: nn.Module, second: nn.Module) -> None:
        one, other = holdings[0].get(first), holdings[1].get(second)
        # Weights say more than a name does: a fused `Sequential` numbers its children afresh.
        if (
            (name := names[id(first)]) in in_reference
            or second in taken
            or (one and other and not one & other)
        ):
            return
        in_reference[name], in_candidate[name] = first, second
        taken.add(second)
        left, right = _children(first, second)
        for child in (child for child in left if child in right):
            add(left[child], right[child])

    add(reference.module, candidate.module)
    holders = defaultdict(list)
    for module, weights in holdings[1].items():
        holders[weights].append(module)
    for module, weights in holdings[0].items():
        if free := [other for other in holders[weights] if other not in taken]:
            # A layer's counterpart is the innermost holder of its weights, a block's the outermost.
            add(module, free[-1] if next(module.children(), None) is None else free[0])
    return in_reference, in_candidate


def _children(first: nn.Module, second: nn.Module) -> tuple[dict[str, nn.Module], ...]:
    """Both modules' children, from inside any wrapper that only one of them has."""
    options = [
        (left, right)
        for left in _insides(first, _WRAPPERS)
        for right in _insides(second, _WRAPPERS)
    ]
    return max(options, key=lambda option: len(option[0].keys() & option[1].keys()))


def _insides(module: nn.Module, depth: int) -> Iterator[dict[str, nn.Module]]:
    children = dict(module.named_children())
    yield children
    if depth and len(children) == 1:
        yield from _insides(next(module.children()), depth - 1)


def _holdings(instance: Instance) -> dict[nn.Module, frozenset[str]]:
    """Each module that has any, outermost first, with the reference's weights that it holds."""
    sources: dict[int, set[str]] = defaultdict(set)
    for link in instance.map.links:
        if (tensor := instance.tensors.get(link.target.name)) is not None:
            sources[id(tensor)].add(link.source.name)
    return {
        module: weights
        for module in instance.module.modules()
        if (weights := frozenset(n for p in module.parameters() for n in sources.get(id(p), ())))
    }


def outside_compiled(modules: dict[str, nn.Module], root: nn.Module) -> dict[str, nn.Module]:
    """Those whose calls are still made by Python when `root` runs compiled."""
    inside = {
        id(child)
        for module in root.modules()
        if is_compiled(module)
        for child in module.modules()
        if child is not module
    }
    return {name: module for name, module in modules.items() if id(module) not in inside}
