"""Pairs the two sides' tensors by name."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from parity.sides.torch.internals import without_wrappers
from parity.sides.torch.weights.links import Link, Piece

_ATTRIBUTE = "parity_torch_name"


class TorchName(NamedTuple):
    """What torch would call a tensor of another framework, and whether it would transpose it."""

    own: str
    in_torch: str
    transposed: bool


_UNCHANGED = TorchName("", "", False)


def name_in_torch(tensor: Tensor, name: TorchName) -> None:
    setattr(tensor, _ATTRIBUTE, name)


def _spelling(name: str, tensor: Tensor) -> str:
    other = getattr(tensor, _ATTRIBUTE, _UNCHANGED)
    return without_wrappers(name).removesuffix(other.own) + other.in_torch


def link_by_name(source: str, in_source: Tensor, target: str, in_target: Tensor) -> Link | None:
    """The link between two namesakes, if their shapes allow one."""
    first, second = (getattr(t, _ATTRIBUTE, _UNCHANGED) for t in (in_source, in_target))
    transposed = first.transposed != second.transposed
    shape = in_target.shape[::-1] if transposed else in_target.shape
    # Flax keeps an axis for the heads in an attention's bias.
    reshaped = first != second and not transposed and min(in_source.ndim, in_target.ndim) == 1
    fits = in_source.numel() == in_target.numel() if reshaped else in_source.shape == shape
    if not fits or (transposed and in_target.ndim != 2):
        return None
    return Link(Piece(source), Piece(target), transposed)


def same_names_of(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> dict[str, str]:
    """By target, the source of the same name, seeing through a wrapper on either side."""

    def views(names: Mapping[str, Tensor]) -> list[dict[str, str]]:
        whole = {_spelling(name, tensor): name for name, tensor in names.items()}
        prefixes = {"".join(f"{p}." for p in n.split(".")[:-1][:d]) for n in whole for d in (1, 2)}
        return [
            {short.removeprefix(p): name for short, name in whole.items() if short.startswith(p)}
            for p in sorted({"", *prefixes}, key=lambda prefix: (len(prefix), prefix))
        ]

    in_source, in_target = views(sources), views(targets)
    if in_source[0].keys() & in_target[0].keys():
        return {in_target[0][n]: in_source[0][n] for n in in_target[0] if n in in_source[0]}
    # Under a wrapper the whole of one side must be found, or `fc1.weight` would pair with `weight`.
    wrapped = [(in_source[0], view) for view in in_target if _mostly_in(in_source[0], view)]
    wrapped += [(view, in_target[0]) for view in in_source if _mostly_in(in_target[0], view)]
    if len(wrapped) != 1:
        return {}
    return {name: wrapped[0][0][n] for n, name in wrapped[0][1].items() if n in wrapped[0][0]}


def _mostly_in(names: Mapping[str, str], others: Mapping[str, str]) -> bool:
    return 2 * len(names.keys() & others.keys()) > len(names)
