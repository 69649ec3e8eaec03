"""One call of a model: its arguments, and what is known about them and about its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from parity.sides import tree


def _everything(output: Any) -> Any:
    return output


@dataclass(frozen=True, kw_only=True)
class Example:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: What the report calls each positional argument.
    names: tuple[str, ...] = ()
    #: The inputs that hold data, as opposed to masks and tables. Probes may change their values,
    #: and those that are floating point get gradients.
    data: tuple[str, ...] = ()
    #: The inputs that are held as bytes, each with the dtype that a side gets it in.
    stored_as: Mapping[str, str] = field(default_factory=dict)
    #: The arguments that hold the outputs after a call, where the reference returns none.
    results: tuple[str, ...] = ()
    #: The query and key inputs of a model that takes them ready made, for the attention probes.
    queries_and_keys: tuple[str, ...] = ()
    #: Picks and names the outputs to compare, from what the module returns. The one named `loss`
    #: is what the training check minimises.
    select: Callable[[Any], Any] = _everything
    #: By input or output name, a boolean tensor that broadcasts to it and is false at padding.
    real: Mapping[str, Tensor] = field(default_factory=dict)
    #: By input or output name, a word for each axis: batch, position, head, feature, vocabulary.
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: By output name, the user's own upstream gradient. Other outputs get a seeded random one.
    upstream: Mapping[str, Tensor] = field(default_factory=dict)
    #: How upstream gradients lie in memory. `expanded` repeats the first row, with a stride of 0.
    upstream_layout: Literal["contiguous", "strided", "expanded"] = "contiguous"
    #: The inputs whose gradients are differentiated once more. A custom autograd function takes
    #: part only if it has a double backward of its own, unless that is `required`.
    second_order: tuple[str, ...] = ()
    second_order_required: bool = False
    #: Outputs that the candidate need not give, or may detach. They get no upstream gradient.
    omitted: tuple[str, ...] = ()
    #: Said in the report.
    notes: tuple[str, ...] = ()

    def named(self) -> dict[str, Any]:
        names = [*self.names, *(f"args.{i}" for i in range(len(self.names), len(self.args)))]
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def tensors(self) -> dict[str, Tensor]:
        return tree.tensors(self.named())

    def arguments(self) -> dict[str, Any]:
        return dict(tree.leaves(self.named()))

    def integers(self) -> dict[str, int]:
        """The arguments that are Python integers."""
        return {name: leaf for name, leaf in self.arguments().items() if type(leaf) is int}

    def with_values(self, values: Mapping[str, Any]) -> "Example":
        """With the named arguments replaced. A tensor needs a gradient if the old one did."""

        def new(name: str, tensor: Tensor) -> Tensor:
            if name not in values:
                return tensor
            value: Tensor = values[name].detach()
            return value.requires_grad_(tensor.requires_grad)

        return self.map(new).map_leaves(
            lambda name, leaf: leaf if isinstance(leaf, Tensor) else values.get(name, leaf)
        )

    def with_arguments(self, values: Mapping[str, Any]) -> "Example":
        """With whole arguments replaced, or added as keywords."""
        named = list((self.named() | dict(values)).items())
        args = tuple(value for _, value in named[: len(self.args)])
        return replace(self, args=args, kwargs=dict(named[len(self.args) :]))

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Example":
        """This example with each tensor changed. One passed twice stays one tensor, since
        `query is key` selects a path in attention modules."""
        done: dict[int, Tensor] = {}

        def once(name: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in done:
                done[id(tensor)] = change(name, tensor)
            return done[id(tensor)]

        return self.map_leaves(lambda n, leaf: once(n, leaf) if isinstance(leaf, Tensor) else leaf)

    def map_leaves(self, change: Callable[[str, Any], Any]) -> "Example":
        values = list(tree.map_leaves(change, self.named()).values())
        kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        return replace(self, args=tuple(values[: len(self.args)]), kwargs=kwargs)

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Example":
        """Moved, with every floating-point input cast: masks too, as SDPA in float64 is silently
        wrong with a float32 mask."""
        if device is not None and device.type == "cpu":  # MPS has no float64, so they leave first.
            return self.map(lambda _, tensor: cast(tensor.to(device), dtype))
        return self.map(lambda _, tensor: cast(tensor, dtype).to(device))


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A floating-point tensor in `dtype`. A finite mask value stays finite in a narrower one."""
    is_castable = tensor.is_floating_point() and tensor.itemsize > 1
    if dtype is None or tensor.dtype == dtype or not is_castable:
        return tensor
    limit = torch.finfo(dtype).max
    if limit < torch.finfo(tensor.dtype).max:
        wide = tensor if tensor.element_size() > 2 else tensor.float()
        tensor = torch.where(wide.isfinite(), wide.clamp(-limit, limit), wide)
    return tensor.to(dtype)


def real_part(example: Example, name: str, tensor: Tensor) -> Tensor | None:
    """Where the named tensor is not padding, in its shape; None if that is everywhere."""
    real = example.real.get(name)
    if real is None or real.ndim > tensor.ndim:
        return None
    sizes = zip(reversed(real.shape), reversed(tensor.shape), strict=False)
    if any(size not in (1, full) for size, full in sizes) or real.all():
        return None
    return real.to(tensor.device).expand(tensor.shape)
