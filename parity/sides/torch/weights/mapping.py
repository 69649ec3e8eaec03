"""Establishes, and checks, which of an implementation's tensors are which of the reference's."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from parity.core.errors import SpecError, unknown_name
from parity.sides.torch.copying import distinct, is_plain, stored_tensors
from parity.sides.torch.weights.inference import infer_links, is_constant, same_values
from parity.sides.torch.weights.links import Link, Piece, joined, pull
from parity.sides.torch.weights.names import link_by_name, same_names_of
from parity.spec.schema import WeightSource


@dataclass(frozen=True)
class WeightMap:
    """Names are each tensor's first, on both sides."""

    links: tuple[Link, ...] = ()
    #: The implementation's tensors that no link explains: folded weights, tables, masks.
    derived: tuple[str, ...] = ()
    #: The reference's parameters whose namesake has other values, and not through a fold.
    differing: tuple[str, ...] = ()
    #: Pairs of names that are one parameter in the reference and two in the implementation.
    untied: tuple[tuple[str, str], ...] = ()

    @cached_property
    def by_source(self) -> Mapping[str, list[Link]]:
        grouped = defaultdict(list)
        for link in self.links:
            grouped[link.source.name].append(link)
        return dict(grouped)

    def as_plain(
        self, values: Mapping[str, Tensor], plain: Mapping[str, Tensor], *, add: bool
    ) -> dict[str, Tensor]:
        """`values`, one for each of the implementation's tensors, under the names and in the
        shapes of the trainable ones of `plain`. Those with no counterpart are absent."""
        found = {
            name: pull(links, plain[name].shape, values, add=add)
            for name, links in self.by_source.items()
            if plain[name].requires_grad
        }
        return {name: tensor for name, tensor in found.items() if tensor is not None}


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The floating-point tensors that a module stores, under every name."""
    return {name: t for name, t in stored_tensors(module).items() if is_plain(t)}


def is_learnt(name: str, tensor: Tensor) -> bool:
    """A parameter or a running statistic, as opposed to a mask or a table."""
    return isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))


def identity_map(module: nn.Module) -> WeightMap:
    return WeightMap(tuple(Link(Piece(n), Piece(n)) for n in distinct(weights_of(module))))


def requested_links(
    requested: Mapping[str, WeightSource], plain: nn.Module, module: nn.Module, field: str
) -> list[Link]:
    """A user's `weights`, with the tensors that it leaves out going by name."""
    sources, targets = weights_of(plain), weights_of(module)
    links = []
    for target, source in requested.items():
        for name, known in ((target, targets), *((n, sources) for n in source.concat)):
            if name not in known:
                raise SpecError.at(f"{field}.{target}", unknown_name("parameter", name, known))
        parts = [sources[name].detach() for name in source.concat]
        try:
            parts = [part.mT if source.transpose and part.ndim > 1 else part for part in parts]
            shape = list(torch.cat(parts, source.dim).shape if parts[1:] else parts[0].shape)
        except (RuntimeError, IndexError):
            shape = None
        if shape != list(targets[target].shape):
            raise SpecError.at(
                f"{field}.{target}",
                f"It has shape {list(targets[target].shape)}, which "
                f"{[list(p.shape) for p in parts]} "
                f"joined along axis {source.dim} do not make. Check transpose and dim.",
            )
        transposed = source.transpose and parts[0].ndim > 1
        if parts[1:]:
            lengths = {n: p.shape[source.dim] for n, p in zip(source.concat, parts, strict=True)}
            links += joined(target, lengths, dim=source.dim, transposed=transposed)
        else:
            links.append(Link(Piece(source.concat[0]), Piece(target), transposed))
    for target, name in same_names_of(sources, targets).items():
        link = link_by_name(name, sources[name], target, targets[target])
        links += [link] if link and target not in requested else []
    return links


def establish(plain: nn.Module, module: nn.Module, known: list[Link]) -> WeightMap:
    """The map from `known` links, those the module declares, equal names, and equal values.

    A link is kept only if both of its ends hold the same numbers.
    """
    sources, targets = weights_of(plain), weights_of(module)
    source_name, target_name = _first_names(sources), _first_names(targets)
    same_names = same_names_of(sources, targets)
    stated = [*known, *_declared(module, sources, targets)]
    spoken_for = {target_name[link.target.name] for link in stated}
    named = [
        link
        for target, name in same_names.items()
        if target_name[target] not in spoken_for
        and (link := link_by_name(name, sources[name], target, targets[target]))
    ]
    holds = {
        link: same_values(*link.views(sources[link.source.name], targets[link.target.name]))
        for link in (*stated, *named)
    }
    links = [link.renamed(source_name, target_name) for link, kept in holds.items() if kept]
    sources_once, targets_once = distinct(sources), distinct(targets)
    unequal = {
        target_name[link.target.name]: link.source.name
        for link in named
        if not holds[link] and is_learnt(link.source.name, sources[link.source.name])
    }
    # A namesake may hold the same numbers transposed, or another parameter's by mistake.
    varied = {name: targets[name] for name in unequal if not is_constant(targets[name])}
    links += (moved := infer_links(sources_once, varied, sources_once.keys()))
    differing = [n for t, n in unequal.items() if all(link.target.name != t for link in moved)]
    # Beside a folded weight, a bias of zeros equals its namesake only by chance.
    folded = {name.rpartition(".")[0] for name in differing}
    links = [
        link
        for link in dict.fromkeys(links)
        if link.source.name.rpartition(".")[0] not in folded
        or not is_constant(sources[link.source.name])
    ]
    closed = {target_name[t] for t, n in same_names.items() if n.rpartition(".")[0] in folded}
    open_targets = {
        name: targets[name] for name in _unexplained(links, targets_once) if name not in closed
    }
    links += infer_links(sources_once, open_targets, {link.source.name for link in links})
    links += _statistics(links, sources_once, targets_once)
    linked = {link.source.name for link in links}
    lost = [t for n, t in sources_once.items() if n.endswith("running_var") and n not in linked]
    if lost and lost[0].element_size() <= 2 and not _unexplained(links, targets_once):
        # A norm has been folded away, by a factor so near 1 that the weights rounded back.
        links = []
    return WeightMap(
        links=tuple(links),
        derived=tuple(_unexplained(links, targets_once)),
        differing=tuple(
            source
            for target, source in unequal.items()
            if source in differing
            and not _is_permuted(sources[source], targets[target])
            and (
                set(same_names.values()) >= sources.keys()
                or not _is_correlated(sources[source], targets[target])
            )
        ),
        untied=_untied(sources, targets, same_names),
    )


def _is_permuted(in_source: Tensor, in_target: Tensor) -> bool:
    """Whether they hold the same numbers in another order, as for another rotary layout."""
    first, second = (t.detach().cpu().flatten().sort().values for t in (in_source, in_target))
    return torch.equal(first, second.to(first))


def _is_correlated(in_source: Tensor, in_target: Tensor) -> bool:
    """Whether one could be the other with a norm or an adapter folded in. Two initialisations
    have a cosine near 0."""
    first, second = (tensor.detach().cpu().float().flatten() for tensor in (in_source, in_target))
    return len(first) < 64 or bool(torch.cosine_similarity(first, second, dim=0).abs() > 0.5)


def _statistics(
    links: list[Link], sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]
) -> list[Link]:
    """A renamed norm's running statistics lie beside its weight."""
    found, done = [], {link.source.name for link in links}
    for link in (link for link in links if link.source.name.endswith("weight")):
        for leaf in ("running_mean", "running_var"):
            source, target = (
                p.name.removesuffix("weight") + leaf for p in (link.source, link.target)
            )
            known = source in sources and source not in done and target in targets
            if known and same_values(sources[source], targets[target]):
                found.append(Link(Piece(source), Piece(target)))
    return found


def _first_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    first = {id(tensor): name for name, tensor in distinct(tensors).items()}
    return {name: first[id(tensor)] for name, tensor in tensors.items()}


def _unexplained(links: list[Link], targets: dict[str, Tensor]) -> list[str]:
    covered: Counter[str] = Counter()
    for piece in {link.target for link in links}:
        covered[piece.name] += piece.of(targets[piece.name]).numel()
    return [name for name, tensor in targets.items() if covered[name] < tensor.numel()]


def _declared(
    module: nn.Module, sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]
) -> list[Link]:
    links = []
    for prefix, child in module.named_modules():
        declares = "weight_links" in vars(child) or hasattr(type(child), "weight_links")
        steps = prefix.split(".")
        for link in getattr(child, "weight_links", ()) if declares else ():
            target = link.target.under(prefix)
            # The implementation may sit inside wrappers that the reference lacks.
            found = (link.source.under(".".join(steps[i:])) for i in range(len(steps) + 1))
            source = next((piece for piece in found if piece.name in sources), None)
            if source is not None and target.name in targets:
                links.append(replace(link, source=source, target=target))
    return links


def _untied(
    sources: dict[str, Tensor], targets: dict[str, Tensor], same_names: Mapping[str, str]
) -> tuple[tuple[str, str], ...]:
    seen: dict[int, tuple[str, Tensor]] = {}
    pairs = []
    for target, name in same_names.items():
        if isinstance(sources[name], nn.Parameter) and sources[name].requires_grad:
            first, tensor = seen.setdefault(id(sources[name]), (name, targets[target]))
            if tensor.data_ptr() != targets[target].data_ptr():
                pairs.append((first, name))
    return tuple(pairs)


def load_parameters(
    module: nn.Module, weights: Mapping[str, Tensor], field: str, source: str
) -> None:
    """Give `module` weights from elsewhere, all of them or none."""
    parameters = dict(module.named_parameters())
    unequal = parameters.keys() ^ weights.keys() or {
        n for n in parameters if parameters[n].shape != weights[n].shape
    }
    if unequal:
        raise SpecError.at(
            field,
            f"The model's parameters differ between here and {source}, in name or shape: "
            f"{', '.join(sorted(unequal)[:5])}. They cannot be given the same weights.",
        )
    for name, parameter in parameters.items():
        parameter.data = weights[name].to(parameter.dtype)
